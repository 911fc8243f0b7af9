"""The methods of every sync client. `SyncClient` documents them."""

from collections.abc import Iterable
from os import getpid
from typing import Self

from ratelimitly_core import Complete, Decision, Guard, Limit, RateLimitResult, ServiceLatencyReport
from ratelimitly_core.engine import Guards, Label, Resources
from ratelimitly_core.waiting import Bill

from .._io.calls import Report, Request, warm_up
from .._io.links import SyncLink
from .._io.lobby import Visit
from .admission import Admission
from .base import BaseClient, decision_from, listed, readings_of, report_of, split, to_ms
from .interceptors import Purpose
from .interfaces import SyncClient
from .sizes import MAX_ENTRIES, warn_if_oversized


class SyncMethods(BaseClient[SyncLink], SyncClient):
    def _request(self, request: Request, purpose: Purpose = "decide") -> Complete:
        """Every request for a decision passes through here."""
        if request[1] or request[2] or len(request[0] or ()) > MAX_ENTRIES:
            warn_if_oversized(request)
        binding = self._session.binding
        link: SyncLink | None = binding.link
        if link is None or binding.pid != getpid() or not link.is_current():
            link = self._link()
        if not self._interceptors:
            return link.call(request)
        passage = self._passage(link, request, purpose)
        try:
            outcome = passage.enter() or link.call(request)
            passage.leave(outcome)
        except BaseException as error:
            passage.leave(error)
            raise
        return outcome

    def check(
        self, *limits: Limit | Guard, label: str | None = None, timeout: float | None = None
    ) -> Decision:
        rates, guards = split(limits)
        outcome = self._request((rates, guards, label, None if timeout is None else to_ms(timeout)))
        return decision_from(outcome, rates, guards)

    def peek(
        self, *limits: Limit | Guard, label: str | None = None, timeout: float | None = None
    ) -> Decision:
        rates, guards = split(limits)
        timeout_ms = None if timeout is None else to_ms(timeout)
        outcome = self._request((readings_of(rates), guards, label, timeout_ms), "peek")
        return decision_from(outcome, rates, guards).supposing(rates)

    def acquire(
        self, *limits: Limit | Guard, label: str | None = None, timeout: float | None = None
    ) -> Decision:
        visit = self._visit(*split(limits), timeout)
        try:
            return self._ask_in_turn(visit, label)
        except BaseException:
            visit.lobby.departed.append(visit)  # first, so that no second signal comes before
            visit.lobby.tidy()
            raise

    def _ask_in_turn(self, visit: Visit, label: str | None) -> Decision:
        while True:
            while pause := visit.pause():
                self._link().sleep(*pause)
            outcome = self._request((visit.limits, visit.guards, label, visit.request_timeout_ms))
            if visit.is_granted(outcome):
                return decision_from(outcome, visit.limits, visit.guards)

    def spend(self, *limits: Limit) -> bool:
        bill = Bill(limits)
        link = self._link()
        try:
            self._pay(bill)
        finally:
            link.owe(bill.unpaid)
        return bill.is_paid

    def _pay(self, bill: Bill) -> None:
        while payment := bill.next_payment():
            bill.settle(self._request((payment, None, None, None), "spend"))

    def admit(
        self,
        *limits: Limit | Guard,
        label: str | None = None,
        timeout: float | None = None,
        wait: bool = False,
    ) -> Admission:
        return Admission(self, limits, label, timeout, wait)

    def report(self, guard: Guard, latency_ms: float) -> bool:
        return not self._link().call(report_of(guard, latency_ms)).status

    def warm_up(self) -> None:
        outcome = self._link().call(warm_up)
        if outcome.status:
            raise outcome.error()

    def check_rate_limit(
        self,
        resources: Resources | None = None,
        guards: Guards | None = None,
        metrics_label: Label = None,
    ) -> tuple[int, RateLimitResult | None]:
        try:
            rates = resources if type(resources) is list else listed(resources)
            outcome = self._request(
                (rates, None if guards is None else listed(guards), metrics_label, None)
            )
        except (TypeError, ValueError) as error:
            return self._refuse(error), None
        return outcome.status, outcome.result

    def report_latency(self, reports: Iterable[ServiceLatencyReport]) -> int:
        try:
            return self._link().call(Report(listed(reports))).status
        except (TypeError, ValueError) as error:
            return self._refuse(error)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, error: object, traceback: object) -> None:
        try:
            if error_type is None and self._session.start_draining():
                self._link().drain()
        finally:
            self.close()
