"""From a request's limits to a pass or a refusal, for any framework.

A grant is the common case, and takes a short straight path in each of the two judges. All else is
written once, as coroutines. In the sync judge none of them ever suspends, so it runs them to their
end without a loop.
"""

from collections.abc import Awaitable, Callable, Coroutine, Iterable, MutableMapping, Sequence
from inspect import isawaitable, iscoroutine, iscoroutinefunction
from time import monotonic
from types import MethodType
from typing import Any, Generic, Literal, TypeAlias, TypedDict, TypeVar, get_args

from ratelimitly_core import ClientClosed, Decision, Denied, Guard, Limit, NoDecision, RequestPolicy
from ratelimitly_core._checks import require_int, require_number
from ratelimitly_core.engine import is_interrupt

from .._client.asynchronous import AsyncMethods
from .._client.base import BaseClient, split
from .._client.interfaces import AsyncClient, SyncClient
from .._client.sync import SyncMethods
from .._log import Throttle
from ._arguments import read_switch
from ._books import Books, MiddlewareStatistics
from ._check import Check, Limits, as_check, is_callers_fault, is_exempt
from ._log import log_sparingly
from ._request import DECISION_KEY, Request, quoted
from ._response import Response, plain_response, read_reset_headers, refusal_of, response_for
from ._verdict import Clock, Standing, Verdict, longest_wait_ms

# What the default wait adds to the policy's horizon, for time in the client's queue.
_QUEUE_ALLOWANCE_MS = 250
# For this long the first requests may also be waiting for the servers to be looked up.
_LOOKUP_ALLOWANCE_MS = 2000
# Servers take no more, so only a request that picks its own limits leads to more.
MOST_LIMITS = 16
_STANDINGS_KEY = "ratelimitly.standings"
_MOST_STANDINGS = 8
_NO_LOOP = "a sync client has no event loop: its callbacks must be plain functions"

Choice = Literal["allow", "deny", "local"]
Raw = MutableMapping[str, Any]
_Value = TypeVar("_Value")
_Client = TypeVar("_Client", bound=SyncClient | AsyncClient)
Returned: TypeAlias = _Value | Awaitable[_Value]
ChooseLimits = Callable[[Request], Returned[Limits | Literal["exempt"]]]
OnUnavailable = Choice | Callable[[Request, NoDecision], Returned[Choice | Response]]
Respond = Callable[[Request, Decision | Exception, Response], Returned[Response]]
_Items = Sequence[Any]


class Options(TypedDict, total=False):
    """The judge's optional arguments, which each integration passes on."""

    timeout: float | None
    rate_headers: bool
    reset_headers: str | Iterable[str]
    respond: Respond | None
    shadow: bool
    max_local_buckets: int
    on_verdict: Callable[[Verdict], object] | None


class _Unsuccessful(Exception):
    """Tells `admit` that the work ended in an error, or without a response."""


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
        max_local_buckets: int = 16_384,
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
        self._own_client = client if isinstance(client, BaseClient) else None
        methods = AsyncMethods if isinstance(client, AsyncMethods) else SyncMethods
        self._own_admit = MethodType(methods.admit, client)
        self._on_unavailable = on_unavailable
        self._timeout = None if timeout is None else require_number("timeout", timeout)
        self._rate_headers = read_switch("rate_headers", rate_headers)
        self._reset_headers = read_reset_headers(reset_headers)
        self._respond = respond
        self._shadow = read_switch("shadow", shadow)
        self._on_verdict = on_verdict
        self._books = Books(require_int("max_local_buckets", max_local_buckets, 1))
        self._throttle = Throttle()
        self._first_request_ms: float | None = None
        self._steady_wait: tuple[RequestPolicy | None, int] = None, 0

    def statistics(self) -> MiddlewareStatistics:
        """An immutable snapshot of the counters."""
        return self._books.statistics()

    # What the sync and the async judge supply

    def _require_client(self, client: object) -> None:
        raise NotImplementedError

    def _require_callbacks(self, *callbacks: object) -> None:
        pass

    async def _result(self, returned: Returned[_Value]) -> _Value:
        """The value of a call to one of the user's callbacks."""
        raise NotImplementedError

    # Start-up

    def _require_sendable(self, items: Iterable[Limit | Guard]) -> None:
        """Refuse now what the client would refuse for every request."""
        if self._own_client is not None:
            longest_ms = self._own_client.auth_info.rate_window_size_ms_max
            for item in items:
                if isinstance(item, Limit) and item.window_size_ms > longest_ms:
                    raise ValueError(
                        f"the window of {item.rate!r} is over the key's rate_window_size_ms_max "
                        f"of {longest_ms:,} ms: shorten it"
                    )

    # A grant

    def _clock(self) -> Clock:
        return _real_now_ms if self._own_client is None else self._own_client._link().bucket_clock()

    def _default_timeout(self, now_ms: float) -> float:
        """Never less than the horizon, which would cut the policy's replays short."""
        policy, wait_ms = self._steady_wait
        if policy is not self._client.policy:
            policy = self._client.policy
            wait_ms = policy.calculate_horizon_ms() + _QUEUE_ALLOWANCE_MS
            self._steady_wait = policy, wait_ms
        if self._first_request_ms is None:
            self._first_request_ms = now_ms
        since_first_ms = now_ms - self._first_request_ms
        if since_first_ms < _LOOKUP_ALLOWANCE_MS:
            return (wait_ms + _LOOKUP_ALLOWANCE_MS - max(0, since_first_ms)) / 1000
        return wait_ms / 1000

    def _note(self, raw: Raw, verdict: Verdict, decision: Decision, clock: Clock) -> list[Standing]:
        """Put a decision where the application and the request's other judges find it."""
        raw[DECISION_KEY] = verdict.decision = decision
        if self._shadow:
            return []
        standings: list[Standing] = raw.setdefault(_STANDINGS_KEY, [])
        standings.append((decision, self._books, clock))
        if len(standings) > _MOST_STANDINGS:
            del standings[0]
        if self._rate_headers or self._reset_headers:
            verdict._standings = standings
            verdict._rate_headers, verdict._reset_headers = self._rate_headers, self._reset_headers
        return standings

    def _announce(self, verdict: Verdict) -> Verdict:
        if self._on_verdict is not None:
            try:
                self._on_verdict(verdict)
            except Exception as error:
                if is_interrupt(error):
                    raise
                self._log("on_verdict", f"on_verdict() failed: {quoted(repr(error))}")
        return verdict

    # All else

    def _start(self, outcome: Literal["exempt", "denied", "unavailable", "invalid"]) -> Verdict:
        self._books.count(outcome)
        return Verdict(outcome)

    async def _refuse_invalid(self, request: Request, error: ValueError | OverflowError) -> Verdict:
        if not is_callers_fault(error):
            raise error
        self._log("invalid", f"limits() failed for {request!r}: {quoted(repr(error))}")
        return await self._refuse(request, self._start("invalid"), error, plain_response(400, {}))

    async def _follow_denial(self, raw: Raw, verdict: Verdict, decision: Decision) -> Verdict:
        wait_ms = longest_wait_ms(self._note(raw, verdict, decision, self._clock()))
        response = refusal_of(decision, wait_ms, verdict.headers())
        return await self._refuse(Request(raw), verdict, decision, response)

    async def _do_without_servers(self, raw: Raw, items: _Items, error: NoDecision) -> Verdict:
        request, verdict = Request(raw), self._start("unavailable")
        if isinstance(error, ClientClosed):  # the one cause that the client doesn't log
            self._log("closed", f"on_unavailable decides every request, as {error}")
        choice: object = self._on_unavailable
        if callable(self._on_unavailable):
            choice = await self._result(self._on_unavailable(request, error))
        if isinstance(choice, Response):
            verdict.fallback, verdict._is_custom = "response", True
            return await self._refuse(request, verdict, error, choice)
        if choice not in get_args(Choice):
            raise TypeError("on_unavailable() must return 'allow', 'deny', 'local' or a Response")
        verdict.fallback = str(choice)
        if choice == "deny":
            return await self._refuse(request, verdict, error, response_for(error))
        if choice == "local":
            return await self._decide_locally(raw, verdict, *split(items))
        return self._announce(verdict)

    async def _decide_locally(
        self, raw: Raw, verdict: Verdict, limits: list[Limit], guards: list[Guard]
    ) -> Verdict:
        books, clock = self._books, self._clock()
        started_ms = clock()
        decision = books.consult(lambda grants: grants.decide(limits, guards, now_ms=started_ms))
        if not decision:
            return await self._follow_denial(raw, verdict, decision)

        def report(failed: bool) -> None:
            now_ms = clock()
            latency_ms = now_ms - started_ms
            books.consult(lambda it: it.report(guards, latency_ms, failed=failed, now_ms=now_ms))

        self._note(raw, verdict, decision, clock)
        verdict._report_locally = report if guards else None
        return self._announce(verdict)

    async def _refuse(
        self, request: Request, verdict: Verdict, cause: Decision | Exception, response: Response
    ) -> Verdict:
        if self._shadow:
            self._books.count("would_refuse")
            verdict.would_refuse = True
            why = quoted(repr(cause) if isinstance(cause, Decision) else type(cause).__name__)
            self._log("shadow", f"shadow mode: {request!r} would get {response.status}: {why}")
            return self._announce(verdict)
        self._books.count("refused")
        if self._respond is not None:
            verdict._is_custom = True
            response = await self._result(self._respond(request, cause, response))
            if not isinstance(response, Response):
                raise TypeError(
                    "respond() must return a ratelimitly.web.Response, not "
                    f"{type(response).__module__}.{type(response).__name__}"
                )
        verdict.refusal = response
        return self._announce(verdict)

    def _log(self, topic: str, message: str) -> None:
        log_sparingly(self._throttle, topic, message)


class Judge(BaseJudge[SyncClient]):
    """Takes requests from their limits to a pass or a refusal, with a sync client."""

    def decide(self, raw: Raw, limits: Limits | ChooseLimits) -> Verdict:
        """Judge the request with this WSGI environ or ASGI scope.

        `limits` is a list, a `Check`, or a function from the `Request` to those or to "exempt".
        """
        try:
            chosen = limits(Request(raw)) if callable(limits) else limits
            items, rates, label = _read(chosen if type(chosen) is list else _plain(chosen))
        except (ValueError, OverflowError) as error:
            return _run(self._refuse_invalid(Request(raw), error))
        if items is None:
            return self._announce(self._start("exempt"))

        client, clock, block = self._client, self._clock(), None
        asked_ms = clock()
        timeout = self._timeout or self._default_timeout(asked_ms)
        try:
            # A fake or a subclass is promised a call to `admit`. Ours needs it only for guards.
            if rates is items and client.admit == self._own_admit:
                decision = client.check(*items, label=label, timeout=timeout)
            else:
                block = client.admit(*items, label=label, timeout=timeout)
                decision = block.__enter__()
        except Denied as denied:
            decision = denied.decision
        except NoDecision as error:
            return _run(self._do_without_servers(raw, items, error))
        except ValueError as error:  # as for more limits than fit a datagram
            if len(items) <= MOST_LIMITS or not callable(limits):
                raise
            return _run(self._refuse_invalid(Request(raw), error))
        if not decision:
            return _run(self._follow_denial(raw, self._start("denied"), decision))

        verdict = Verdict("granted")
        self._books.count_grant(rates, asked_ms, clock())
        self._note(raw, verdict, decision, clock)
        if block is not None:
            verdict._block = block
            if not decision.guards:
                self.finish(verdict, 200)  # so that the response needn't be watched
        return self._announce(verdict) if self._on_verdict is not None else verdict

    def finish(self, verdict: Verdict, status: int = 500) -> None:
        """Report the time since a grant to its guards. Only the first call does anything.

        Give the response's status, or none if the request ended without a response.
        """
        block, error = _stop_timing(verdict, status)
        if block is not None:
            try:
                block.__exit__(*error)
            except Exception as failure:  # a report never changes the outcome
                if is_interrupt(failure):
                    raise

    def _require_client(self, client: object) -> None:
        if not _may_be_client(client, "__enter__", "__aenter__"):
            raise TypeError(
                "client must be a sync client: ratelimitly.blocking.Client() or "
                "ratelimitly.gevent.Client()"
            )

    def _require_callbacks(self, *callbacks: object) -> None:
        refuse_async(*callbacks)

    async def _result(self, returned: Returned[_Value]) -> _Value:
        return _plain(returned)


class AsyncJudge(BaseJudge[AsyncClient]):
    """The same with an async client. Its callbacks, apart from `on_verdict`, may be async."""

    async def decide(self, raw: Raw, limits: Limits | ChooseLimits) -> Verdict:
        """As `Judge.decide`."""
        try:
            chosen = limits(Request(raw)) if callable(limits) else limits
            is_pending = type(chosen) is not list and isawaitable(chosen)
            items, rates, label = _read(await self._result(chosen) if is_pending else chosen)
        except (ValueError, OverflowError) as error:
            return await self._refuse_invalid(Request(raw), error)
        if items is None:
            return self._announce(self._start("exempt"))

        client, clock, block = self._client, self._clock(), None
        asked_ms = clock()
        timeout = self._timeout or self._default_timeout(asked_ms)
        try:
            if rates is items and client.admit == self._own_admit:
                decision = await client.check(*items, label=label, timeout=timeout)
            else:
                block = client.admit(*items, label=label, timeout=timeout)
                decision = await block.__aenter__()
        except Denied as denied:
            decision = denied.decision
        except NoDecision as error:
            return await self._do_without_servers(raw, items, error)
        except ValueError as error:
            if len(items) <= MOST_LIMITS or not callable(limits):
                raise
            return await self._refuse_invalid(Request(raw), error)
        if not decision:
            return await self._follow_denial(raw, self._start("denied"), decision)

        verdict = Verdict("granted")
        self._books.count_grant(rates, asked_ms, clock())
        self._note(raw, verdict, decision, clock)
        if block is not None:
            verdict._block = block
            if not decision.guards:
                await self.finish(verdict, 200)
        return self._announce(verdict) if self._on_verdict is not None else verdict

    async def finish(self, verdict: Verdict, status: int = 500) -> None:
        """As `Judge.finish`."""
        block, error = _stop_timing(verdict, status)
        if block is not None:
            try:
                await block.__aexit__(*error)
            except Exception as failure:
                if is_interrupt(failure):
                    raise

    def _require_client(self, client: object) -> None:
        if not _may_be_client(client, "__aenter__", "__enter__"):
            raise TypeError(
                "client must be an async client, such as ratelimitly.asyncio.Client(): a sync "
                "one would block the event loop"
            )

    async def _result(self, returned: Returned[_Value]) -> _Value:
        return await returned if isawaitable(returned) else returned


def _read(chosen: object) -> tuple[_Items | None, _Items, str | None]:
    """The limits and guards, or `None` if exempt. Then the limits alone, and the label.

    Without guards the first two are the same object.
    """
    items: _Items
    if type(chosen) is list:
        items, label = chosen, None
    elif is_exempt(chosen):
        return None, (), None
    else:
        check = as_check(chosen)
        items, label = check.limits, check.label
    for item in items:
        if not isinstance(item, Limit):
            return items, split(Check(*items).limits)[0], label
    return items, items, label


def _stop_timing(verdict: Verdict, status: int) -> tuple[Any, tuple[Any, Any, None]]:
    """The `admit` block that is still to be left, if any, and the arguments to leave it with."""
    block, verdict._block = verdict._block, None
    report, verdict._report_locally = verdict._report_locally, None
    # A quick 404 or 401 says as little for the backend's health as a quick crash does.
    failed = status >= 400
    if report is not None:
        report(failed)
    return block, (_Unsuccessful, _Unsuccessful(), None) if failed else (None, None, None)


def _may_be_client(client: object, own_mark: str, other_mark: str) -> bool:
    """A fake need not be a context manager, and then only its use can show which kind it is."""
    return hasattr(client, own_mark) or (
        hasattr(client, "admit") and not hasattr(client, other_mark)
    )


def refuse_async(*callbacks: object) -> None:
    if any(map(iscoroutinefunction, callbacks)):
        raise TypeError(_NO_LOOP)


def _plain(returned: Returned[_Value]) -> _Value:
    if not isawaitable(returned):
        return returned
    if iscoroutine(returned):
        returned.close()
    raise TypeError(_NO_LOOP)


def _run(coroutine: Coroutine[Any, Any, _Value]) -> _Value:
    try:
        coroutine.send(None)
    except StopIteration as end:
        result: _Value = end.value
        return result
    raise AssertionError("a coroutine of the sync judge suspended")


def _real_now_ms() -> float:
    return monotonic() * 1000
