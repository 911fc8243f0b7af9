"""asyncio's primitives under anyio, which must send nothing from inside a cancelled scope."""

import asyncio
from collections.abc import Awaitable

import anyio.lowlevel

from .asyncio import AsyncioRuntime
from .base import Callback


class ScopedAsyncioRuntime(AsyncioRuntime):
    def __init__(self) -> None:
        super().__init__()
        self._closed = asyncio.Event()

    def before_call(self) -> Awaitable[None]:
        return anyio.lowlevel.checkpoint_if_cancelled()

    async def run(self, started: Callback) -> None:
        started()
        await self._closed.wait()

    def close(self) -> None:
        self._closed.set()
