"""The methods of every sync client. `SyncClient` documents them."""

from collections.abc import Iterable
from typing import Self

from ratelimitly_core import (
    Complete,
    Decision,
    Guard,
    Limit,
    RateLimitResult,
    SendFailed,
    ServiceLatencyReport,
)
from ratelimitly_core.wire._client import Guards, Label, Resources

from ._admission import Admission
from ._base import (
    BaseClient,
    decision_from,
    split,
    start_report,
    start_sample,
    start_warm_up,
    to_ms,
)
from ._driver import SyncDriver
from ._interfaces import SyncClient


class SyncBase(BaseClient[SyncDriver], SyncClient):
    def _request(
        self,
        resources: Resources | None,
        guards: Guards | None,
        label: Label,
        timeout_ms: float | None,
    ) -> Complete:
        """Every request for a decision passes through here."""
        driver: SyncDriver | None = self._session.driver
        if driver is None or not driver.is_current():
            driver = self._driver()
        return driver.call((resources, guards, label, timeout_ms))

    def check(
        self, *limits: Limit | Guard, label: str | None = None, timeout: float | None = None
    ) -> Decision:
        rates, guards = split(limits)
        outcome = self._request(rates, guards, label, None if timeout is None else to_ms(timeout))
        return decision_from(outcome, rates, guards)

    def acquire(
        self, *limits: Limit | Guard, label: str | None = None, timeout: float | None = None
    ) -> Decision:
        rates, guards = split(limits)
        with self._new_wait(rates, guards, timeout) as wait:
            while True:
                while pause := wait.pause():
                    self._driver().wait_for(*pause)
                outcome = self._request(rates, guards, label, wait.request_timeout_ms())
                decision = decision_from(outcome, rates, guards)
                if wait.is_granted(decision):
                    return decision

    def admit(
        self, *limits: Limit | Guard, label: str | None = None, timeout: float | None = None
    ) -> Admission:
        return Admission(self, limits, label, timeout)

    def report(self, guard: Guard, latency_ms: float) -> bool:
        try:
            return not self._driver().call(start_sample(guard, latency_ms)).status
        except SendFailed:
            return False

    def warm_up(self) -> None:
        outcome = self._driver().call(start_warm_up)
        if outcome.status:
            raise outcome.error()

    def check_rate_limit(
        self,
        resources: Resources | None = None,
        guards: Guards | None = None,
        metrics_label: Label = None,
    ) -> tuple[int, RateLimitResult | None]:
        try:
            outcome = self._request(resources, guards, metrics_label, None)
        except (TypeError, ValueError) as error:
            return self._refuse(error), None
        except SendFailed as error:
            return error.status, None
        return outcome.status, outcome.result

    def report_latency(self, reports: Iterable[ServiceLatencyReport]) -> int:
        try:
            return self._driver().call(start_report(reports)).status
        except (TypeError, ValueError) as error:
            return self._refuse(error)
        except SendFailed as error:
            return error.status

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, error: object, traceback: object) -> None:
        try:
            if error_type is None and self._session.driver is not None:
                driver = self._driver()
                driver.call(driver.start_closing)
        finally:
            self.close()
