"""The methods of every async client. `AsyncClient` documents them."""

from collections.abc import Awaitable, Iterable
from os import getpid
from typing import Self

from ratelimitly_core import Complete, Decision, Guard, Limit, RateLimitResult, ServiceLatencyReport
from ratelimitly_core.engine import Guards, Label, Resources
from ratelimitly_core.waiting import Bill

from .._io.calls import Report, Request, warm_up
from .._io.links import AsyncLink
from .._io.lobby import Visit
from .admission import AsyncAdmission
from .base import BaseClient, decision_from, listed, readings_of, report_of, split, to_ms
from .interceptors import Purpose
from .interfaces import AsyncClient
from .sizes import MAX_ENTRIES, warn_if_oversized


class AsyncMethods(BaseClient[AsyncLink], AsyncClient):
    def _request(self, request: Request, purpose: Purpose = "decide") -> Awaitable[Complete]:
        """Every request for a decision passes through here."""
        if request[1] or request[2] or len(request[0] or ()) > MAX_ENTRIES:
            warn_if_oversized(request)
        binding = self._session.binding
        link: AsyncLink | None = binding.link
        if link is None or binding.pid != getpid() or not link.is_current():
            link = self._link()
        return self._intercept(link, request, purpose) if self._interceptors else link.call(request)

    async def _intercept(self, link: AsyncLink, request: Request, purpose: Purpose) -> Complete:
        passage = self._passage(link, request, purpose)
        try:
            if outcome := passage.enter():
                await link.checkpoint()
            else:
                outcome = await link.call(request)
            passage.leave(outcome)
        except BaseException as error:
            passage.leave(error)
            raise
        return outcome

    async def check(
        self, *limits: Limit | Guard, label: str | None = None, timeout: float | None = None
    ) -> Decision:
        rates, guards = split(limits)
        timeout_ms = None if timeout is None else to_ms(timeout)
        outcome = await self._request((rates, guards, label, timeout_ms))
        return decision_from(outcome, rates, guards)

    async def peek(
        self, *limits: Limit | Guard, label: str | None = None, timeout: float | None = None
    ) -> Decision:
        rates, guards = split(limits)
        timeout_ms = None if timeout is None else to_ms(timeout)
        outcome = await self._request((readings_of(rates), guards, label, timeout_ms), "peek")
        return decision_from(outcome, rates, guards).supposing(rates)

    async def acquire(
        self, *limits: Limit | Guard, label: str | None = None, timeout: float | None = None
    ) -> Decision:
        visit = self._visit(*split(limits), timeout)
        try:
            return await self._ask_in_turn(visit, label)
        except BaseException:
            visit.lobby.departed.append(visit)  # first, so that no second signal comes before
            visit.lobby.tidy()
            raise

    async def _ask_in_turn(self, visit: Visit, label: str | None) -> Decision:
        if visit.timeout_ms == 0:  # may be denied without asking, but must not starve the loop
            await self._link().checkpoint()
        while True:
            while pause := visit.pause():
                await self._link().runtime.wait(*pause)
            outcome = await self._request(
                (visit.limits, visit.guards, label, visit.request_timeout_ms)
            )
            if visit.is_granted(outcome):
                return decision_from(outcome, visit.limits, visit.guards)

    async def spend(self, *limits: Limit) -> bool:
        bill = Bill(limits)
        link = self._link()
        try:
            await link.checkpoint()  # a task that is cancelled already then owes it all
            await self._pay(bill)
        finally:
            link.owe(bill.unpaid)
        return bill.is_paid

    async def _pay(self, bill: Bill) -> None:
        while payment := bill.next_payment():
            bill.settle(await self._request((payment, None, None, None), "spend"))

    def admit(
        self,
        *limits: Limit | Guard,
        label: str | None = None,
        timeout: float | None = None,
        wait: bool = False,
    ) -> AsyncAdmission:
        return AsyncAdmission(self, limits, label, timeout, wait)

    async def report(self, guard: Guard, latency_ms: float) -> bool:
        return not (await self._link().call(report_of(guard, latency_ms))).status

    async def warm_up(self) -> None:
        outcome = await self._link().call(warm_up)
        if outcome.status:
            raise outcome.error()

    async def check_rate_limit(
        self,
        resources: Resources | None = None,
        guards: Guards | None = None,
        metrics_label: Label = None,
    ) -> tuple[int, RateLimitResult | None]:
        try:
            rates = resources if type(resources) is list else listed(resources)
            outcome = await self._request(
                (rates, None if guards is None else listed(guards), metrics_label, None)
            )
        except (TypeError, ValueError) as error:
            await self._link().checkpoint()
            return self._refuse(error), None
        return outcome.status, outcome.result

    async def report_latency(self, reports: Iterable[ServiceLatencyReport]) -> int:
        try:
            return (await self._link().call(Report(listed(reports)))).status
        except (TypeError, ValueError) as error:
            await self._link().checkpoint()
            return self._refuse(error)

    async def aclose(self) -> None:
        try:
            if self._session.start_draining():
                await self._link().drain()
        finally:
            self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, error_type: object, error: object, traceback: object) -> None:
        if error_type is None:
            await self.aclose()
        else:
            self.close()
