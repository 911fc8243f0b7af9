"""The body of an httpx or httpx2 response, which holds a slot until it ends, fails or is closed."""

import sys
from collections.abc import AsyncIterator, Iterator
from typing import Any

from .._gate.slots import BaseSlot


class BaseBody:
    def __init__(self, stream: Any, slot: BaseSlot) -> None:
        self._stream = stream
        self._slot = slot
        self._handled_before = sys.exception()
        self._is_closing = False

    @property
    def elapsed(self) -> object:
        """httpx2 reads a response's `elapsed` from its stream."""
        return self._stream.elapsed

    def _read_ended(self, error: BaseException | None) -> None:
        if not self._is_closing:  # else another task's `close` has cut the read short
            self._slot._end(error)

    def _closed(self) -> None:
        """Call it in a `finally`, where it sees what ended the reader or the closing itself."""
        error = sys.exception()
        self._slot._end_by_closing(None if error is self._handled_before else error)


class Body(BaseBody):
    def __iter__(self) -> Iterator[bytes]:
        try:
            yield from self._stream
        except GeneratorExit:  # the reader has stopped, and has yet to close
            raise
        except BaseException as error:
            self._read_ended(error)
            raise
        self._read_ended(None)

    def close(self) -> None:
        self._is_closing = True
        try:
            self._stream.close()
        finally:
            self._closed()


class AsyncBody(BaseBody):
    _chunks: Any = None
    _is_reading = False

    def __aiter__(self) -> AsyncIterator[bytes]:
        # No generator, which a reader that stops early would leave for the loop to finalize.
        self._chunks = aiter(self._stream)
        return self

    async def __anext__(self) -> bytes:
        self._is_reading = True
        try:
            chunk: bytes = await anext(self._chunks)
        except BaseException as error:
            self._read_ended(None if isinstance(error, StopAsyncIteration) else error)
            raise
        finally:
            self._is_reading = False
        return chunk

    async def aclose(self) -> None:
        self._is_closing = True
        try:
            # A generator can't be closed while another task is inside it.
            if hasattr(self._chunks, "aclose") and not self._is_reading:
                await self._chunks.aclose()
            await self._stream.aclose()
        finally:
            self._closed()
