"""An adapter that keeps a requests session within its limits."""

import sys
import weakref
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

from ratelimitly_core.no_decision import OnNoDecision
from ratelimitly_core.outbound import NotSent

from .._client.runners import run
from .._client.sync import SyncClient
from .._extras import needs_extra
from .._gate.gates import Gate
from .._gate.slots import Slot
from ._limiter import Limits, RequestLimiter, origin_of

with needs_extra("requests"):
    import requests
    import urllib3
    from requests.adapters import BaseAdapter, HTTPAdapter

__all__ = ["Adapter"]


class Adapter(BaseAdapter):
    """Sends each request through `adapter`, once `gate` and `limits` allow it."""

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
        super().__init__()
        self._limiter = RequestLimiter(
            client, limits, on_no_decision, gate, max_retry_after, is_awaited=False
        )
        if not isinstance(adapter, BaseAdapter | None):
            raise TypeError(f"adapter must be a requests adapter, not {type(adapter).__name__}")
        self._adapter = HTTPAdapter() if adapter is None else adapter

    def send(
        self,
        request: requests.PreparedRequest,
        stream: bool = False,
        timeout: Any = None,
        verify: Any = True,
        cert: Any = None,
        proxies: Any = None,
    ) -> requests.Response:
        url = urlsplit(request.url or "")
        origin = origin_of(url.scheme, url.hostname, url.port)
        try:
            slot = run(self._limiter.wait(request, origin, _connect_timeout(timeout)))
        except NotSent as refusal:
            kind = requests.ConnectTimeout if refusal.is_timeout else requests.ConnectionError
            raise kind(str(refusal), request=request) from refusal.cause
        response: Any = None
        try:
            response = self._adapter.send(
                request, stream=stream, timeout=timeout, verify=verify, cert=cert, proxies=proxies
            )
            response.connection = self  # digest authentication sends its second request there
            self._limiter.answered(slot, origin, response)
            if stream and isinstance(response.raw, urllib3.HTTPResponse):
                _end_with_connection(slot, response.raw)
            else:
                _ = stream or response.content  # the session would read it next, outside the slot
                slot._end()
        except BaseException as error:
            slot._end(error)
            if response is not None:
                response.close()
            raise
        sent: requests.Response = response
        return sent

    def close(self) -> None:
        """Close the inner adapter. The RateLimitly client stays open."""
        self._adapter.close()


def _connect_timeout(timeout: Any) -> float | None:
    if isinstance(timeout, urllib3.Timeout):
        timeout = timeout.connect_timeout
    elif isinstance(timeout, tuple) and timeout:
        timeout = timeout[0]
    # Anything else means no limit, or is for the inner adapter to refuse in its own words.
    return timeout if isinstance(timeout, int | float) else None


def _end_with_connection(slot: Slot, raw: urllib3.HTTPResponse) -> None:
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
                    slot._leave("failed")
                else:
                    slot._end_by_closing(error)

        return call

    for name in ("release_conn", "close"):
        setattr(raw, name, ending_the_slot(getattr(raw, name)))
