"""The sink writer's primitives on trio."""

import contextvars
import math
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import Any, Self

import trio


class TrioRuntime:
    is_async, uses_threads = True, False
    cancellation = None  # trio delivers one again by itself after a shielded wait

    def __init__(
        self, manager: AbstractAsyncContextManager[trio.Nursery], nursery: trio.Nursery
    ) -> None:
        self._manager = manager
        self._nursery = nursery
        # Jobs must not inherit the context of whichever task happened to fill a batch.
        self._context = contextvars.copy_context()
        self._scopes: set[trio.CancelScope] = set()

    @classmethod
    async def start(cls) -> Self:
        manager = trio.open_nursery()
        return cls(manager, await manager.__aenter__())

    def now_ms(self) -> float:
        return trio.current_time() * 1000

    def new_event(self) -> trio.Event:
        return trio.Event()

    async def wait(self, event: trio.Event | None, timeout: float | None) -> None:
        if event is None:
            await trio.lowlevel.checkpoint()
            return
        with trio.move_on_after(math.inf if timeout is None else timeout):
            await event.wait()

    async def wait_shielded(self, event: trio.Event, timeout: float | None) -> None:
        with trio.CancelScope(shield=True):
            await self.wait(event, timeout)

    def spawn(self, job: Callable[[], Any]) -> Callable[[], object]:
        # Shielded, so that the writer outlives a cancellation until its block is left, as on
        # asyncio, and a shielded flush in the user's clean-up still works.
        scope = trio.CancelScope(shield=True)
        self._scopes.add(scope)
        self._context.copy().run(self._nursery.start_soon, self._run, scope, job)
        return scope.cancel

    async def _run(self, scope: trio.CancelScope, job: Callable[[], Any]) -> None:
        try:
            with scope:
                if not scope.cancel_called:
                    await job()
        finally:
            self._scopes.discard(scope)

    async def close(self) -> None:
        for scope in self._scopes:
            scope.cancel()
        # The user's exception stays out of the nursery, which would wrap it in a group, and the
        # shield keeps a cancellation from replacing it.
        self._nursery.cancel_scope.shield = True
        try:
            await self._manager.__aexit__(None, None, None)
        except BaseExceptionGroup as group:  # KeyboardInterrupt or SystemExit in a job
            if len(group.exceptions) > 1:
                raise
            raise group.exceptions[0] from None
