"""The transports of httpx and httpx2, which have the same interface in separate classes.

Each public module mixes these with its library's base classes, and names the library.
"""

import sys
from collections.abc import AsyncIterator, Callable, Hashable, Iterator
from typing import Any, Self

from ratelimitly_core.no_decision import OnNoDecision
from ratelimitly_core.outbound import NotSent

from .._client.asynchronous import AsyncClient
from .._client.runners import run, run_async
from .._client.sync import SyncClient
from .._gate.gates import AsyncGate, Gate
from .._gate.slots import BaseSlot
from ._limiter import Limits, RequestLimiter, origin_of


class _Body:
    """A response's stream, which holds the slot until it ends, fails or is closed."""

    def __init__(self, stream: Any, slot: BaseSlot) -> None:
        self._stream = stream
        self._slot = slot
        self._handled_before = sys.exception()

    def _closed(self) -> None:
        """Call it in a `finally`, where it sees what ended the reader or the closing itself."""
        error = sys.exception()
        self._slot._end_by_closing(None if error is self._handled_before else error)


class Body(_Body):
    def __iter__(self) -> Iterator[bytes]:
        try:
            yield from self._stream
        except GeneratorExit:  # the reader has stopped, and has yet to close
            raise
        except BaseException as error:
            self._slot._end(error)
            raise
        self._slot._end()

    def close(self) -> None:
        try:
            self._stream.close()
        finally:
            self._closed()


class AsyncBody(_Body):
    def __aiter__(self) -> AsyncIterator[bytes]:
        # No generator, which a reader that stops early would leave for the loop to finalize.
        self._chunks: AsyncIterator[bytes] = aiter(self._stream)
        return self

    async def __anext__(self) -> bytes:
        try:
            return await anext(self._chunks)
        except BaseException as error:
            self._slot._end(None if isinstance(error, StopAsyncIteration) else error)
            raise

    async def aclose(self) -> None:
        try:
            if close_chunks := getattr(getattr(self, "_chunks", None), "aclose", None):
                await close_chunks()
            await self._stream.aclose()
        finally:
            self._closed()


class _Transport:
    _library: Any
    _body: type[_Body]
    _limiter: RequestLimiter

    def _inner(self, transport: Any, kind: type, default: Callable[[], Any]) -> Any:
        if transport is not None and not isinstance(transport, kind):
            found = f"{type(transport).__module__}.{type(transport).__name__}"
            raise TypeError(
                f"transport must be an {self._library.__name__}.{kind.__name__}, not {found}"
            )
        return default() if transport is None else transport

    def _check(self, request: Any) -> None:
        """The other library's client would send the request, and then fail a bare assertion."""
        ours, theirs = self._library.__name__, type(request).__module__.partition(".")[0]
        if {ours, theirs} == {"httpx", "httpx2"} and not isinstance(request, self._library.Request):
            raise TypeError(
                f"this transport is for {ours}, but the request comes from {theirs}: "
                f"import the transport from ratelimitly.outbound.{theirs}"
            )

    def _error(self, refusal: NotSent, request: Any) -> Exception:
        kind = self._library.PoolTimeout if refusal.is_timeout else self._library.ConnectError
        error: Exception = kind(str(refusal), request=request)
        return error

    def _hand_over(self, slot: BaseSlot, request: Any, response: Any) -> None:
        self._limiter.answered(slot, _origin(request), response)
        if response.is_closed:  # its body is in memory, so nobody will close it
            slot._end()
        else:
            response.stream = self._body(response.stream, slot)


class SyncTransport(_Transport):
    def __init__(
        self,
        *,
        client: SyncClient,
        limits: Limits | Callable[[Any], Limits],
        on_no_decision: OnNoDecision,
        gate: Gate | None = None,
        transport: Any = None,
        max_retry_after: float = 60,
    ) -> None:
        self._limiter = RequestLimiter(
            client, limits, on_no_decision, gate, max_retry_after, is_awaited=False
        )
        library = self._library
        self._transport = self._inner(transport, library.BaseTransport, library.HTTPTransport)

    def handle_request(self, request: Any) -> Any:
        self._check(request)
        try:
            slot = run(self._limiter.wait(request, _origin(request), _timeout(request)))
        except NotSent as refusal:
            raise self._error(refusal, request) from refusal.cause
        response = None
        try:
            response = self._transport.handle_request(request)
            self._hand_over(slot, request, response)
        except BaseException as error:
            slot._end(error)
            if response is not None:
                response.close()
            raise
        return response

    def close(self) -> None:
        """Close the inner transport. The RateLimitly client stays open."""
        self._transport.close()

    def __enter__(self) -> Self:
        self._transport.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self._transport.__exit__(*error)


class AsyncTransport(_Transport):
    def __init__(
        self,
        *,
        client: AsyncClient,
        limits: Limits | Callable[[Any], Limits],
        on_no_decision: OnNoDecision,
        gate: AsyncGate | None = None,
        transport: Any = None,
        max_retry_after: float = 60,
    ) -> None:
        self._limiter = RequestLimiter(
            client, limits, on_no_decision, gate, max_retry_after, is_awaited=True
        )
        library = self._library
        self._transport = self._inner(
            transport, library.AsyncBaseTransport, library.AsyncHTTPTransport
        )

    async def handle_async_request(self, request: Any) -> Any:
        self._check(request)
        try:
            slot = await run_async(self._limiter.wait(request, _origin(request), _timeout(request)))
        except NotSent as refusal:
            raise self._error(refusal, request) from refusal.cause
        response = None
        try:
            response = await self._transport.handle_async_request(request)
            self._hand_over(slot, request, response)
        except BaseException as error:
            slot._end(error)
            if response is not None:
                await response.aclose()
            raise
        return response

    async def aclose(self) -> None:
        """Close the inner transport. The RateLimitly client stays open."""
        await self._transport.aclose()

    async def __aenter__(self) -> Self:
        await self._transport.__aenter__()
        return self

    async def __aexit__(self, *error: Any) -> None:
        await self._transport.__aexit__(*error)


def _origin(request: Any) -> Hashable:
    return origin_of(request.url.scheme, request.url.host, request.url.port)


def _timeout(request: Any) -> float | None:
    """The `pool` timeout is the one for waiting before anything is sent."""
    seconds: float | None = request.extensions.get("timeout", {}).get("pool")
    return seconds
