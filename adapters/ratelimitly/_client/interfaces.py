"""The two types that every client has, for annotations and fakes."""

from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Any, ParamSpec, Protocol, Self, TypeVar

from ratelimitly_core import (
    AuthKeyInfo,
    Decision,
    Guard,
    Limit,
    RateLimitResult,
    RequestPolicy,
    ServiceLatencyReport,
    Statistics,
)
from ratelimitly_core.engine import Guards, Label, Resources

from .base import readings_of, split

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class _Admission(Protocol):
    def __enter__(self) -> Decision: ...

    def __exit__(self, error_type: Any, error: Any, traceback: Any, /) -> None: ...

    def __call__(
        self, function: Callable[_Arguments, _Result], /
    ) -> Callable[_Arguments, _Result]: ...


class _AsyncAdmission(Protocol):
    async def __aenter__(self) -> Decision: ...

    async def __aexit__(self, error_type: Any, error: Any, traceback: Any, /) -> None: ...

    def __call__(
        self, function: Callable[_Arguments, Awaitable[_Result]], /
    ) -> Callable[_Arguments, Coroutine[Any, Any, _Result]]: ...


class _Client(Protocol):
    policy: RequestPolicy

    @property
    def auth_info(self) -> AuthKeyInfo: ...

    @property
    def dns_srv(self) -> str: ...

    def statistics(self) -> Statistics: ...

    def close(self) -> None: ...


class SyncClient(_Client, Protocol):
    """A client whose calls block. Leaving its `with` block cleanly lets calls in flight finish."""

    def check(
        self, *limits: Limit | Guard, label: str | None = None, timeout: float | None = None
    ) -> Decision:
        """Ask once, for all the limits and guards or none. Raises `NoDecision` without an answer.

        `timeout`, in seconds, bounds the whole call. `label` tags it in the service's metrics.
        """

    def peek(
        self, *limits: Limit | Guard, label: str | None = None, timeout: float | None = None
    ) -> Decision:
        """The decision that `check` would get now. It spends nothing, and so reserves nothing."""
        rates, guards = split(limits)  # this body serves fakes that were written without `peek`
        reading = self.check(*readings_of(rates), *guards, label=label, timeout=timeout)
        return reading.supposing(rates)

    def acquire(
        self, *limits: Limit | Guard, label: str | None = None, timeout: float | None = None
    ) -> Decision:
        """Wait for a grant. Raises `Denied` after `timeout` seconds, and `NoDecision` at once."""

    def spend(self, *limits: Limit) -> bool:
        """Charge for work that is done. What doesn't fit is owed, and paid as tokens return.

        It never raises `Denied` or `NoDecision`. Returns whether all of it has been charged.
        """
        return bool(self.check(*limits))  # for fakes that were written without this method

    def admit(
        self,
        *limits: Limit | Guard,
        label: str | None = None,
        timeout: float | None = None,
        wait: bool = False,
    ) -> _Admission:
        """A block or decorator that raises `Denied`, or runs the work and reports its latency.

        It asks as `check` does, or with `wait=True` as `acquire` does.
        """

    def report(self, guard: Guard, latency_ms: float) -> bool:
        """Report one measurement. Returns whether it was sent or batched."""

    def warm_up(self) -> None:
        """Look the servers up ahead of the first request. Raises `NoDecision` if there are none."""

    def check_rate_limit(
        self,
        resources: Resources | None = None,
        guards: Guards | None = None,
        metrics_label: Label = None,
    ) -> tuple[int, RateLimitResult | None]:
        """The official client's call. A result is truthy even for a denial: read `success`."""

    def report_latency(self, reports: Iterable[ServiceLatencyReport]) -> int:
        """The official client's call. Returns a status code."""

    def __enter__(self) -> Self: ...

    def __exit__(self, error_type: Any, error: Any, traceback: Any, /) -> None: ...


class AsyncClient(_Client, Protocol):
    """A client whose calls are awaited. They mean what those of `SyncClient` do."""

    async def check(
        self, *limits: Limit | Guard, label: str | None = None, timeout: float | None = None
    ) -> Decision:
        """Ask once, for all the limits and guards or none. Without an answer: `NoDecision`."""

    async def peek(
        self, *limits: Limit | Guard, label: str | None = None, timeout: float | None = None
    ) -> Decision:
        """The decision that `check` would get now. It spends nothing, and so reserves nothing."""
        rates, guards = split(limits)
        reading = await self.check(*readings_of(rates), *guards, label=label, timeout=timeout)
        return reading.supposing(rates)

    async def acquire(
        self, *limits: Limit | Guard, label: str | None = None, timeout: float | None = None
    ) -> Decision:
        """Wait for a grant. Raises `Denied` after `timeout` seconds, and `NoDecision` at once."""

    async def spend(self, *limits: Limit) -> bool:
        """Charge for work that is done. What doesn't fit is owed, and paid as tokens return."""
        return bool(await self.check(*limits))

    def admit(
        self,
        *limits: Limit | Guard,
        label: str | None = None,
        timeout: float | None = None,
        wait: bool = False,
    ) -> _AsyncAdmission:
        """A block or decorator that raises `Denied`, or runs the work and reports its latency.

        It asks as `check` does, or with `wait=True` as `acquire` does.
        """

    async def report(self, guard: Guard, latency_ms: float) -> bool:
        """Report one measurement. Returns whether it was sent or batched."""

    async def warm_up(self) -> None:
        """Look the servers up ahead of the first request. Raises `NoDecision` if there are none."""

    async def check_rate_limit(
        self,
        resources: Resources | None = None,
        guards: Guards | None = None,
        metrics_label: Label = None,
    ) -> tuple[int, RateLimitResult | None]:
        """The official client's call. A result is truthy even for a denial: read `success`."""

    async def report_latency(self, reports: Iterable[ServiceLatencyReport]) -> int:
        """The official client's call. Returns a status code."""

    async def aclose(self) -> None:
        """Refuse new calls, let those in flight finish, and close. Cancellation aborts."""

    async def __aenter__(self) -> Self: ...

    async def __aexit__(self, error_type: Any, error: Any, traceback: Any, /) -> None: ...
