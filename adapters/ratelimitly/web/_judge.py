"""The judges, which join the core's steps to a client, a clock and the log."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from inspect import iscoroutinefunction
from os import getpid
from time import monotonic, time
from typing import Any, ClassVar, Generic, TypedDict, TypeVar, get_args

from ratelimitly_core import Guard, Limit
from ratelimitly_core.checks import require_int, require_number
from ratelimitly_core.web.check import ChargeIf, Limits, require_charge_if
from ratelimitly_core.web.judging import (
    DECISIONS_KEY,
    NO_REFUNDS,
    Choice,
    ChooseLimits,
    Judging,
    OnUnavailable,
    Raw,
    Respond,
    give_back,
)
from ratelimitly_core.web.outages import OutageLog
from ratelimitly_core.web.request import Request, quoted, require_raw
from ratelimitly_core.web.response import read_reset_headers
from ratelimitly_core.web.rules import Rule, Stack
from ratelimitly_core.web.stand_in import StandIn
from ratelimitly_core.web.verdict import HeaderStyles, RequestDecision, Verdict

from .._client.asynchronous import AsyncClient
from .._client.runners import run, run_async
from .._client.sync import SyncClient
from .._lock import STATE_LOCK
from .._log import Throttle
from ._arguments import read_switch, refuse_async, require_function
from ._log import log_sparingly, logger

# What the default wait adds to the policy's horizon, for time in the client's queue.
_QUEUE_ALLOWANCE_MS = 250
# For this long the first requests may also be waiting for the store to be found.
_LOOKUP_ALLOWANCE_MS = 2000
_CHOICES = "'allow', 'deny', 'local' or a function, for requests that get no decision"

_Client = TypeVar("_Client", bound=SyncClient | AsyncClient)


@dataclass(frozen=True, kw_only=True)
class MiddlewareStatistics:
    """One judge's totals in this process. Each check is in one of the first five.

    Attributes:
        exempt: Those for which the store was not asked.
        granted: Those that the store granted.
        denied: Those that it denied.
        unavailable: Those that it gave no decision for.
        invalid: Those whose limits could not be made of the request.
        refused: The refusals that were sent, for any cause.
        would_refuse: Those that shadow mode held back.
    """

    exempt: int = 0
    granted: int = 0
    denied: int = 0
    unavailable: int = 0
    invalid: int = 0

    refused: int = 0
    would_refuse: int = 0


class Options(TypedDict, total=False):
    """The judge's arguments that every middleware and integration passes on."""

    on_unavailable: OnUnavailable
    enabled: bool
    exempt_when: Callable[..., object] | None
    timeout: float | None
    rate_headers: bool
    reset_headers: str | Iterable[str]
    respond: Respond | None
    shadow: bool
    max_local_buckets: int
    on_verdict: Callable[[Verdict], object] | None


class BaseJudge(Generic[_Client]):
    _client_class: ClassVar[type]
    _wrong_client: ClassVar[str]

    def __init__(
        self,
        *,
        client: _Client | None = None,
        on_unavailable: OnUnavailable | None = None,
        enabled: bool = True,
        exempt_when: Callable[[Request], object] | None = None,
        charge_if: ChargeIf | None = None,
        timeout: float | None = None,
        rate_headers: bool = False,
        reset_headers: str | Iterable[str] = (),
        respond: Respond | None = None,
        shadow: bool = False,
        max_local_buckets: int = 100_000,
        on_verdict: Callable[[Verdict], object] | None = None,
    ) -> None:
        """Check the settings. The client is not used until the first request.

        Args:
            client: Required, unless `enabled` is false.
            on_unavailable: Required with a client. Without a decision, a request is served
                ("allow"), gets 503 ("deny"), or is decided by this process's own counts ("local").
                A function of the `Request` and the error returns one of those, or a `Response`.
            enabled: While it is false, every request is exempt. It can be set later.
            exempt_when: A function of the request. If it returns true, no limit applies.
            charge_if: As that of `Check`, for every check that has none.
            timeout: The longest wait for a decision, in seconds. On Redis the default is the URL's
                `socket_timeout`. On the service it is the policy's horizon and 250 ms, with two
                seconds more for a process's first requests.
            rate_headers: Send `X-RateLimit-Limit` and `X-RateLimit-Remaining`.
            reset_headers: "x-ratelimit" for those two and `X-RateLimit-Reset`, "draft-8" for the
                IETF draft's `RateLimit` and `RateLimit-Policy`, or a list of both.
            respond: A function of the `Request`, the `Decision` or error that caused a refusal,
                and its `Response`. It returns the `Response` to send.
            shadow: Charge and log as usual, but refuse nothing and add no headers.
            max_local_buckets: How many buckets "local" remembers.
            on_verdict: A plain function that gets each `Verdict`. Its errors are only logged.

        Raises:
            TypeError: A setting is missing or of the wrong kind.
            ValueError: A setting has a wrong value, or the store can't honour it.
        """
        is_async = self._client_class is AsyncClient
        enabled = read_switch("enabled", enabled)
        self._is_complete = client is not None and on_unavailable is not None
        if enabled and on_unavailable is None:
            raise TypeError(f"on_unavailable is required: {_CHOICES}")
        if not callable(on_unavailable) and on_unavailable not in (*get_args(Choice), None):
            raise ValueError(f"on_unavailable must be {_CHOICES}")
        require_function("exempt_when", exempt_when, "request")
        require_function("respond", respond, "request", "cause", "response")
        require_function("on_verdict", on_verdict, "verdict")
        require_charge_if(charge_if)
        if iscoroutinefunction(on_verdict):
            raise TypeError("on_verdict must be a plain function, not an async one")
        if isinstance(client, type):
            raise TypeError(f"client must be a client, not its class: pass {client.__name__}()")
        if (enabled or client is not None) and not isinstance(client, self._client_class):
            raise TypeError(self._wrong_client)
        if not is_async:
            refuse_async(on_unavailable, exempt_when, respond)
        self._client: Any = client
        self._timeout = None if timeout is None else require_number("timeout", timeout)
        self._needs_timeout = timeout is None and not (client and client._has_own_deadline)
        self._first_request_ms: float | None = None
        self._may_look_up = True
        require_int("max_local_buckets", max_local_buckets, 1)
        shadow = read_switch("shadow", shadow)
        styles = HeaderStyles(
            read_switch("rate_headers", rate_headers),
            read_reset_headers(reset_headers),
            lambda: time() * 1000,
        )
        now_ms = (lambda: monotonic() * 1000) if client is None else client._latest_now_ms
        warn = partial(log_sparingly, Throttle())
        self._judging = Judging(
            on_unavailable=on_unavailable or "deny",
            styles=styles if (styles.counts or styles.resets) and not shadow else None,
            respond=respond,
            shadow=shadow,
            exempt_when=exempt_when,
            charge_if=charge_if,
            on_verdict=on_verdict,
            enabled=enabled,
            client=client,
            is_async=is_async,
            can_refund=client is None or client._can_refund,
            check=self._check,
            now_ms=now_ms,
            warn=warn,
            inform=logger.info,
            stand_in=StandIn(max_local_buckets, STATE_LOCK, now_ms, warn),
            outages=OutageLog(
                on_unavailable, lambda line: logger.warning("process %d: %s", getpid(), line)
            ),
        )
        self._require_possible((), charge_if)

    @property
    def enabled(self) -> bool:
        """Whether limits apply in this process. It can be set at any time."""
        return self._judging.enabled

    @enabled.setter
    def enabled(self, enabled: bool) -> None:
        enabled = read_switch("enabled", enabled)
        if enabled and not self._is_complete:
            raise ValueError("to be switched on, a limiter must be given client and on_unavailable")
        self._judging.enabled = enabled

    def statistics(self) -> MiddlewareStatistics:
        """An immutable snapshot of the counters."""
        return MiddlewareStatistics(**self._judging.counts.copy())

    def _require_possible(self, items: Iterable[Limit | Guard], charge_if: object) -> None:
        """Refuse now what the store would refuse for every request."""
        if self._client is None:
            return
        if charge_if is not None and not self._client._can_refund:
            raise ValueError(NO_REFUNDS)
        longest_ms = self._client.auth_info.rate_window_size_ms_max
        for item in items:
            if isinstance(item, Limit) and item.window_size_ms > longest_ms:
                raise ValueError(
                    f"the window of {item.rate!r} is over the key's rate_window_size_ms_max "
                    f"of {longest_ms:,} ms: shorten it"
                )

    def _reset(self, raw: Raw, name: str | None, prefix: str = "") -> bool:
        own = [each for each in raw.get(DECISIONS_KEY, ()) if each.judging is self._judging]
        return _reset(own, None if name is None else (name, prefix + name))

    def _check(self, items: Sequence[Limit | Guard], label: str | None) -> Any:
        timeout = self._default_timeout() if self._needs_timeout else self._timeout
        return self._client.check(*items, label=label, timeout=timeout)

    def _default_timeout(self) -> float:
        """Never less than the horizon, which would cut the policy's replays short."""
        wait_ms: float = self._client._session.settings.horizon_ms() + _QUEUE_ALLOWANCE_MS
        if self._may_look_up:
            now_ms = self._client._now_ms()
            if self._first_request_ms is None:
                self._first_request_ms = now_ms
            lookup_ms = max(0, _LOOKUP_ALLOWANCE_MS - max(0, now_ms - self._first_request_ms))
            self._may_look_up = lookup_ms > 0
            wait_ms += lookup_ms
        return wait_ms / 1000


class Judge(BaseJudge[SyncClient]):
    """Takes requests from their limits to a pass or a refusal, with a sync client.

    The middlewares and the framework integrations are built on it, and take its settings.
    """

    _client_class = SyncClient
    _wrong_client = (
        "client must be a sync client: ratelimitly.blocking.Client() or ratelimitly.gevent.Client()"
    )

    def decide(self, raw: Raw, limits: Limits | ChooseLimits) -> Verdict:
        """Judge a request.

        Args:
            raw: Its WSGI environ or ASGI scope.
            limits: A list, a `Check`, or a function from the `Request` to those or to "exempt".
                A `ValueError` or `OverflowError` of the function's leads to a refusal with 400.
        """
        return run(self._judging.decide(Verdict(Request(raw)), limits))

    def finish(self, verdict: Verdict, status: int | None = None) -> None:
        """Report the time since a grant to its guards, and refund what `charge_if` doesn't count.

        Give the response's status, or none if the request ended without a response. It then stays
        charged, as something further out may yet answer with a status that counts.
        """
        verdict._stop_timing(status)
        if verdict._is_unfinished:
            run(self._judging.finish([verdict], status))

    def _ask(self, stack: Stack, route: str, rules: Iterable[Rule]) -> Verdict:
        verdict = Verdict(stack.request, route)
        run(self._judging.ask(verdict, stack.collect(route, rules), stack.verdicts))
        return note_in_stack(verdict, stack.verdicts)


class AsyncJudge(BaseJudge[AsyncClient]):
    """A `Judge` with an async client.

    Its callbacks may be async, apart from `charge_if` and `on_verdict`. A plain one runs on the
    event loop, so it must not block.
    """

    _client_class = AsyncClient
    _wrong_client = (
        "client must be an async client, such as ratelimitly.asyncio.Client(): a sync one would "
        "block the event loop"
    )

    async def decide(self, raw: Raw, limits: Limits | ChooseLimits) -> Verdict:
        """As `Judge.decide`."""
        return await run_async(self._judging.decide(Verdict(Request(raw)), limits))

    async def finish(self, verdict: Verdict, status: int | None = None) -> None:
        """As `Judge.finish`. It also carries out a `reset`."""
        verdict._stop_timing(status)
        await run_async(self._judging.finish([verdict], status))


def note_in_stack(verdict: Verdict, stack: list[Verdict]) -> Verdict:
    if verdict.refusal is not None or verdict.would_refuse:
        give_back(stack)
    stack.append(verdict)
    return verdict


def reset(raw: Mapping[str, Any], name: str | None = None) -> bool:
    """Empty the buckets that a request was charged to, as after a successful sign-in.

    It is never awaited. With an async client it takes effect before the response is sent.

    Args:
        raw: The request's ASGI scope or WSGI environ.
        name: Only the limits with this name. Give it if others are shared between callers.

    Returns:
        Whether there were such buckets, and the store has emptied them or is about to. The
        service can't.
    """
    return _reset(require_raw(raw).get(DECISIONS_KEY, ()), None if name is None else (name,))


def _reset(decisions: Sequence[RequestDecision], names: Sequence[str] | None) -> bool:
    results = []
    for each in decisions:
        if limits := [it for it in each.decision._limits if names is None or it.name in names]:
            each.to_reset = [*each.to_reset, *limits]
            judging = each.judging
            results.append(
                judging.can_refund if judging.is_async else run(judging.settle(each, None))
            )
    if names and not results:
        known = sorted({quoted(it.name) for each in decisions for it in each.decision._limits})
        line = f"reset({quoted(str(names[0]))}) found no limit of that name on this request"
        if known:
            decisions[0].judging.warn("reset", f"{line}, which has {', '.join(known)}")
        else:  # as is right for an exempt request
            logger.info("%s, which was charged to none", line)
    return bool(results) and all(results)
