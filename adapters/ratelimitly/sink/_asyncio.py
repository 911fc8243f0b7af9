"""The sink writer's primitives on asyncio."""

import asyncio
import contextvars
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any


class _Event(asyncio.Event):
    on_set: Callable[[], object] | None = None

    def set(self) -> None:
        if self.on_set is not None and not self.is_set():
            self.on_set()
        super().set()


class AsyncioRuntime:
    is_async, uses_threads = True, False

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        # Jobs must not inherit the context of whichever task happened to fill a batch.
        self._context = contextvars.copy_context()
        self._tasks: set[asyncio.Task[None]] = set()
        self._timer: asyncio.TimerHandle | None = None
        self.cancellation: asyncio.CancelledError | None = None

    def now_ms(self) -> float:
        return self._loop.time() * 1000

    def new_event(self) -> _Event:
        return _Event()

    def keep_time(self, waits: Iterator[tuple[Any, float | None]]) -> None:
        """Callbacks, not a task: programs often cancel all other tasks, and then drain."""
        if self._timer is not None:
            self._timer.cancel()
        if step := next(waits, None):
            alarm, seconds = step
            alarm.on_set = partial(
                self._loop.call_soon, self.keep_time, waits, context=self._context.copy()
            )
            if alarm.is_set():
                alarm.on_set()
            self._timer = None if seconds is None else self._loop.call_later(seconds, alarm.set)

    async def wait(self, event: asyncio.Event | None, timeout: float | None) -> None:
        if event is None:
            await asyncio.sleep(0)
            return
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await event.wait()

    async def wait_shielded(self, event: asyncio.Event, timeout: float | None) -> None:
        """A cancellation ends only this wait, and is kept for the caller to raise later."""
        try:
            await self.wait(event, timeout)
        except asyncio.CancelledError as cancellation:
            self.cancellation = cancellation

    def spawn(self, job: Callable[[], Any]) -> Callable[[], object]:
        # Not create_task: an eager task factory would run the job inside the driver's own call.
        task = asyncio.Task(job(), loop=self._loop, context=self._context.copy())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task.cancel

    async def close(self) -> None:
        for task in self._tasks:
            if not task.cancelling():
                task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks)
