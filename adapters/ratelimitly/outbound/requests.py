"""Keeping a requests session within its limits."""

import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, TypeVar

from ratelimitly_core.no_decision import OnNoDecision
from ratelimitly_core.outbound import NotSent

from .._client.runners import run
from .._client.sync import SyncClient
from .._extras import needs_extra
from .._gate.gates import Gate
from .._gate.slots import BaseSlot
from ._limiter import ATTACHED_TWICE, HttpExchange, Limits, RequestLimiter

with needs_extra("requests"):
    import requests
    import urllib3
    from requests.adapters import BaseAdapter, HTTPAdapter

    from ._urllib3_retries import limited_retries

__all__ = ["Adapter", "attach"]

_Session = TypeVar("_Session", bound=requests.Session)

# What a reader of `iter_content` gets for each of urllib3's errors.
_READ_ERRORS = {
    urllib3.exceptions.ProtocolError: requests.exceptions.ChunkedEncodingError,
    urllib3.exceptions.DecodeError: requests.exceptions.ContentDecodingError,
    urllib3.exceptions.SSLError: requests.exceptions.SSLError,
    urllib3.exceptions.HTTPError: requests.ConnectionError,
}


def attach(
    session: _Session,
    *,
    client: SyncClient,
    limits: Limits | Callable[[requests.PreparedRequest], Limits],
    on_no_decision: OnNoDecision,
    gate: Gate | None = None,
    max_retry_after: float = 60,
) -> _Session:
    """Make each request of `session` wait for a grant, and return `session`.

    It keeps its proxies, TLS settings and adapters, and those that are mounted later are limited
    too. Each redirect, and each retry under an adapter's `max_retries`, waits for its own grant.

    The request's connect timeout, which is unlimited by default, bounds the wait. When that is up
    or the gate's line is full, the request raises `ConnectTimeout`. Without a decision, `"fail"`
    raises `ConnectionError`. Their `__cause__` is the `Denied`, `HeldBack` or `NoDecision`.

    `session` is a `requests.Session`, such as an SDK's subclass of one, and can be attached only
    once. The other arguments are those of `ratelimitly.outbound.httpx.attach` for a sync client,
    and a function given as `limits` gets the `PreparedRequest`.
    """
    if not isinstance(session, requests.Session):
        raise TypeError(f"session must be a requests.Session, not {type(session).__name__}")
    if isinstance(session.adapters, _LimitedAdapters):
        raise ValueError(ATTACHED_TWICE)
    adapters = _LimitedAdapters()
    adapters.limiter = RequestLimiter(
        client, limits, on_no_decision, gate, max_retry_after, is_awaited=False
    )
    adapters.update(session.adapters)
    session.adapters = adapters
    return session


class _LimitedAdapter(BaseAdapter):
    def __init__(self, limiter: RequestLimiter, adapter: BaseAdapter) -> None:
        super().__init__()
        self._limiter = limiter
        self._adapter = adapter

    @property
    def max_retries(self) -> Any:
        """The inner adapter's."""
        return self._adapter.max_retries  # type: ignore[attr-defined]

    @max_retries.setter
    def max_retries(self, retries: Any) -> None:
        self._adapter.max_retries = retries  # type: ignore[attr-defined]

    def send(
        self,
        request: requests.PreparedRequest,
        stream: bool = False,
        timeout: Any = None,
        verify: Any = True,
        cert: Any = None,
        proxies: Any = None,
    ) -> requests.Response:
        options = {"timeout": timeout, "verify": verify, "cert": cert, "proxies": proxies}

        def wait() -> None:
            run(exchange.wait_to_send(request, _connect_timeout(timeout)))

        try:
            with HttpExchange(self._limiter) as exchange:
                wait()
                with limited_retries(self._adapter, exchange.will_retry, wait):
                    response = self._adapter.send(request, stream=stream, **options)
                self._hand_over(exchange, response, stream)
                return response
        except NotSent as refusal:
            kind = requests.ConnectTimeout if refusal.is_timeout else requests.ConnectionError
            raise kind(str(refusal), request=request) from refusal.cause

    def close(self) -> None:
        """Close the inner adapter. The RateLimitly client stays open."""
        self._adapter.close()

    def _hand_over(self, exchange: HttpExchange, response: Any, stream: bool) -> None:
        slot = None
        try:
            response.connection = self  # digest authentication sends its second request there
            if (slot := exchange.answered(response)) is None:
                return
            if not stream:
                _ = response.content  # the session would read it next, outside the slot
            if stream and isinstance(response.raw, urllib3.HTTPResponse):
                _end_with_connection(slot, response.raw)
            else:
                slot._end()
        except BaseException as error:
            if slot is not None:
                slot._end(error)
            response.close()
            raise


class Adapter(_LimitedAdapter):
    """`attach` as an adapter, to limit only the URLs that it is mounted on.

    Args:
        adapter: What sends each request. The default is a new `HTTPAdapter`. The other arguments
            are those of `attach`.
    """

    def __init__(
        self,
        *,
        client: SyncClient,
        limits: Limits | Callable[[requests.PreparedRequest], Limits],
        on_no_decision: OnNoDecision,
        gate: Gate | None = None,
        adapter: BaseAdapter | None = None,
        max_retry_after: float = 60,
    ) -> None:
        if not isinstance(adapter, BaseAdapter | None):
            raise TypeError(f"adapter must be a requests adapter, not {type(adapter).__name__}")
        limiter = RequestLimiter(
            client, limits, on_no_decision, gate, max_retry_after, is_awaited=False
        )
        super().__init__(limiter, HTTPAdapter() if adapter is None else adapter)


class _LimitedAdapters(OrderedDict[str, BaseAdapter]):
    """A session's `adapters`, which limits whatever is mounted."""

    limiter: RequestLimiter

    def __setitem__(self, prefix: str, adapter: BaseAdapter) -> None:
        if not (isinstance(adapter, _LimitedAdapter) and adapter._limiter is self.limiter):
            adapter = _LimitedAdapter(self.limiter, adapter)
        super().__setitem__(prefix, adapter)

    def copy(self) -> Any:
        return OrderedDict(self)


def _connect_timeout(timeout: Any) -> float | None:
    if isinstance(timeout, urllib3.Timeout):
        timeout = timeout.connect_timeout
    elif isinstance(timeout, tuple) and timeout:
        timeout = timeout[0]
    # Anything else means no limit, or is for the inner adapter to refuse in its own words.
    return timeout if isinstance(timeout, int | float) else None


def _end_with_connection(slot: BaseSlot, raw: urllib3.HTTPResponse) -> None:
    """requests has no hook for the end of a body, and users need `raw` to be the real one.

    urllib3 releases the connection after the last byte, and while a read's error is on its way out.
    """
    handled_before = sys.exception()

    def ending_the_slot(method: Callable[[], None]) -> Callable[[], None]:
        weak_method = weakref.WeakMethod(method)  # so that a dropped response is freed at once

        def call() -> None:
            error = None if sys.exception() is handled_before else sys.exception()
            try:
                if original := weak_method():
                    original()
            finally:
                if isinstance(error, urllib3.exceptions.HTTPError):
                    kind = next(kind for kind in _READ_ERRORS if isinstance(error, kind))
                    slot._end(_READ_ERRORS[kind](error))
                else:
                    slot._end_by_closing(error)

        return call

    for name in ("release_conn", "close"):
        setattr(raw, name, ending_the_slot(getattr(raw, name)))
