"""Telling whether anyio's worker threads are at work, so that virtual time can wait for them.

FastAPI runs a plain `def` route or dependency in one. Unlike an executor's job it can't be run in
place, because it may call back into the loop and wait for the answer.
"""

import asyncio
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet


class WorkerThreads:
    """Each worker holds a token of some limiter. It is busy unless it waits for a task."""

    def __init__(self) -> None:
        self.loop_thread = threading.get_ident()
        self._limiters: WeakSet[Any] = WeakSet()
        self._awaited_tasks: set[asyncio.Task[Any]] = set()

    def are_busy(self) -> bool:
        workers: int = sum(limiter.borrowed_tokens for limiter in self._limiters)
        return workers > len(self._awaited_tasks)

    def run_for_thread(self, callback: Callable[..., object], *arguments: Any) -> None:
        """Run a thread's callback. A task that it starts is one that the thread waits for."""
        before = asyncio.all_tasks()
        callback(*arguments)
        for task in asyncio.all_tasks() - before:
            self._awaited_tasks.add(task)
            task.add_done_callback(self._awaited_tasks.discard)

    @contextmanager
    def watching(self, runner: asyncio.Runner) -> Iterator[None]:
        """Learn of the limiters. anyio lists none but its default, so `run_sync` is wrapped."""
        try:
            from anyio import to_thread
        except ModuleNotFoundError:
            yield
            return

        async def note_default() -> None:
            self._limiters.add(to_thread.current_default_thread_limiter())

        async def run_sync(*arguments: Any, **options: Any) -> Any:
            limiter = options.get("limiter")
            if limiter is not None and threading.get_ident() == self.loop_thread:
                self._limiters.add(limiter)
            return await original(*arguments, **options)

        original = to_thread.run_sync
        runner.run(note_default())
        to_thread.run_sync = run_sync  # type: ignore[assignment]
        try:
            yield
        finally:
            to_thread.run_sync = original
