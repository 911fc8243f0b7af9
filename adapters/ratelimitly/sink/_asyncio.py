"""The sink writer's primitives on asyncio."""

import asyncio
import contextvars
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any


class AsyncioRuntime:
    lock = nullcontext()

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        # Jobs must not inherit the context of whichever task happened to fill a batch.
        self._context = contextvars.copy_context()
        self._tasks: set[asyncio.Task[None]] = set()

    def now_ms(self) -> float:
        return self._loop.time() * 1000

    def new_event(self) -> asyncio.Event:
        return asyncio.Event()

    async def wait(self, event: asyncio.Event | None, timeout: float | None) -> None:
        if event is None:
            await asyncio.sleep(0)
            return
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await event.wait()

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
