"""The judges, which join the core's steps to a client, a clock and the log."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from inspect import iscoroutinefunction
from time import time
from typing import Any, Generic, TypedDict, TypeVar, get_args

from ratelimitly_core import Guard, Limit
from ratelimitly_core.checks import require_int, require_number
from ratelimitly_core.ledger import Ledger
from ratelimitly_core.web.check import Limits
from ratelimitly_core.web.judging import (
    NO_LOOP,
    Choice,
    ChooseLimits,
    Judging,
    OnUnavailable,
    Raw,
    Respond,
)
from ratelimitly_core.web.response import read_reset_headers
from ratelimitly_core.web.verdict import Verdict

from .._client.asynchronous import AsyncClient
from .._client.runners import run, run_async
from .._client.sync import SyncClient
from .._lock import STATE_LOCK
from .._log import Throttle
from ._arguments import read_switch
from ._log import log_sparingly

# What the default wait adds to the policy's horizon, for time in the client's queue.
_QUEUE_ALLOWANCE_MS = 250
# For this long the first requests may also be waiting for the servers to be looked up.
_LOOKUP_ALLOWANCE_MS = 2000
# The stand-in's memory is bounded by its grants as well: this many a bucket, or else the minimum.
_LOCAL_GRANTS_PER_BUCKET, _MIN_LOCAL_GRANTS = 5, 100_000

_Client = TypeVar("_Client", bound=SyncClient | AsyncClient)


@dataclass(frozen=True, kw_only=True)
class MiddlewareStatistics:
    """One judge's totals in this process. Each request is in one of the first five."""

    exempt: int = 0
    granted: int = 0
    denied: int = 0
    unavailable: int = 0
    invalid: int = 0

    refused: int = 0
    would_refuse: int = 0


class Options(TypedDict, total=False):
    """The judge's optional arguments, which each integration passes on."""

    timeout: float | None
    rate_headers: bool
    reset_headers: str | Iterable[str]
    respond: Respond | None
    shadow: bool
    max_local_buckets: int
    on_verdict: Callable[[Verdict], object] | None


class BaseJudge(Generic[_Client]):
    def __init__(
        self,
        *,
        client: _Client,
        on_unavailable: OnUnavailable,
        timeout: float | None = None,
        rate_headers: bool = False,
        reset_headers: str | Iterable[str] = (),
        respond: Respond | None = None,
        shadow: bool = False,
        max_local_buckets: int = 100_000,
        on_verdict: Callable[[Verdict], object] | None = None,
    ) -> None:
        """Check the settings. The client is not used until the first request.

        `on_unavailable` says what happens without a decision. `timeout`, in seconds, bounds the
        wait for one; the default follows the client's policy. `respond` is given each refusal,
        with its cause, and returns the one to send. With `shadow`, nothing is refused.
        `on_verdict` sees each verdict, as for metrics.
        """
        if not callable(on_unavailable) and on_unavailable not in get_args(Choice):
            raise ValueError("on_unavailable must be 'allow', 'deny', 'local' or a function")
        for name, callback in (("respond", respond), ("on_verdict", on_verdict)):
            if callback is not None and not callable(callback):
                raise TypeError(f"{name} must be a function, not {type(callback).__name__}")
        if iscoroutinefunction(on_verdict):
            raise TypeError("on_verdict must be a plain function, not an async one")
        if isinstance(client, type):
            raise TypeError(f"client must be a client, not its class: pass {client.__name__}()")
        self._require_client(client)
        self._require_callbacks(on_unavailable, respond)
        self._client = client
        self._timeout = None if timeout is None else require_number("timeout", timeout)
        self._first_request_ms: float | None = None
        require_int("max_local_buckets", max_local_buckets, 1)
        max_grants = max(_LOCAL_GRANTS_PER_BUCKET * max_local_buckets, _MIN_LOCAL_GRANTS)
        self._judging = Judging(
            on_unavailable=on_unavailable,
            rate_headers=read_switch("rate_headers", rate_headers),
            reset_headers=read_reset_headers(reset_headers),
            respond=respond,
            shadow=read_switch("shadow", shadow),
            on_verdict=on_verdict,
            check=self._check,
            report=client._report_work,
            now_ms=client._now_ms,
            unix_ms=lambda: time() * 1000,
            log=partial(log_sparingly, Throttle()),
            lock=STATE_LOCK,
            stand_in=Ledger(max_local_buckets, max_local_buckets, max_grants=max_grants),
        )

    def statistics(self) -> MiddlewareStatistics:
        """An immutable snapshot of the counters."""
        return MiddlewareStatistics(**self._judging.counts.copy())

    def _require_client(self, client: object) -> None:
        raise NotImplementedError

    def _require_callbacks(self, *callbacks: object) -> None:
        pass

    def _require_sendable(self, items: Iterable[Limit | Guard]) -> None:
        """Refuse now what the client would refuse for every request."""
        longest_ms = self._client.auth_info.rate_window_size_ms_max
        for item in items:
            if isinstance(item, Limit) and item.window_size_ms > longest_ms:
                raise ValueError(
                    f"the window of {item.rate!r} is over the key's rate_window_size_ms_max "
                    f"of {longest_ms:,} ms: shorten it"
                )

    def _check(self, items: Sequence[Limit | Guard], label: str | None) -> Any:
        timeout = self._timeout or self._default_timeout()
        return self._client.check(*items, label=label, timeout=timeout)

    def _default_timeout(self) -> float:
        """Never less than the horizon, which would cut the policy's replays short."""
        now_ms = self._client._now_ms()
        if self._first_request_ms is None:
            self._first_request_ms = now_ms
        lookup_ms = max(0, _LOOKUP_ALLOWANCE_MS - max(0, now_ms - self._first_request_ms))
        return (
            self._client._session.settings.horizon_ms() + _QUEUE_ALLOWANCE_MS + lookup_ms
        ) / 1000


class Judge(BaseJudge[SyncClient]):
    """Takes requests from their limits to a pass or a refusal, with a sync client."""

    def decide(self, raw: Raw, limits: Limits | ChooseLimits) -> Verdict:
        """Judge the request with this WSGI environ or ASGI scope.

        `limits` is a list, a `Check`, or a function from the `Request` to those or to "exempt".
        """
        return run(self._judging.decide(raw, limits))

    def finish(self, verdict: Verdict, status: int = 500) -> None:
        """Report the time since a grant to its guards. Only the first call does anything.

        Give the response's status, or none if the request ended without a response.
        """
        _stop_timing(verdict, status)

    def _require_client(self, client: object) -> None:
        if not isinstance(client, SyncClient):
            raise TypeError(
                "client must be a sync client: ratelimitly.blocking.Client() or "
                "ratelimitly.gevent.Client()"
            )

    def _require_callbacks(self, *callbacks: object) -> None:
        refuse_async(*callbacks)


class AsyncJudge(BaseJudge[AsyncClient]):
    """The same with an async client. Its callbacks, apart from `on_verdict`, may be async."""

    async def decide(self, raw: Raw, limits: Limits | ChooseLimits) -> Verdict:
        """As `Judge.decide`."""
        return await run_async(self._judging.decide(raw, limits))

    async def finish(self, verdict: Verdict, status: int = 500) -> None:
        """As `Judge.finish`."""
        _stop_timing(verdict, status)

    def _require_client(self, client: object) -> None:
        if not isinstance(client, AsyncClient):
            raise TypeError(
                "client must be an async client, such as ratelimitly.asyncio.Client(): a sync "
                "one would block the event loop"
            )


def _stop_timing(verdict: Verdict, status: int) -> None:
    report, verdict._report = verdict._report, None
    if report is not None:
        # A quick 404 or 401 says as little for the backend's health as a quick crash does.
        report(status >= 400)


def refuse_async(*callbacks: object) -> None:
    if any(map(iscoroutinefunction, callbacks)):
        raise TypeError(NO_LOOP)
