"""The methods of every async client. `AsyncClient` documents them."""

from collections.abc import Awaitable, Iterable
from typing import Self

from ratelimitly_core import Complete, Decision, Guard, Limit, RateLimitResult, ServiceLatencyReport
from ratelimitly_core.wire._client import Guards, Label, Resources

from ._admission import AsyncAdmission
from ._base import (
    BaseClient,
    decision_from,
    split,
    start_report,
    start_sample,
    start_warm_up,
    to_ms,
)
from ._driver import AsyncDriver
from ._interfaces import AsyncClient


class AsyncBase(BaseClient[AsyncDriver], AsyncClient):
    def _request(
        self,
        resources: Resources | None,
        guards: Guards | None,
        label: Label,
        timeout_ms: float | None,
    ) -> Awaitable[Complete]:
        """Every request for a decision passes through here."""
        driver: AsyncDriver | None = self._session.driver
        if driver is None or not driver.is_current():
            driver = self._driver()
        return driver.call((resources, guards, label, timeout_ms))

    async def check(
        self, *limits: Limit | Guard, label: str | None = None, timeout: float | None = None
    ) -> Decision:
        rates, guards = split(limits)
        timeout_ms = None if timeout is None else to_ms(timeout)
        return decision_from(await self._request(rates, guards, label, timeout_ms), rates, guards)

    async def acquire(
        self, *limits: Limit | Guard, label: str | None = None, timeout: float | None = None
    ) -> Decision:
        rates, guards = split(limits)
        with self._new_wait(rates, guards, timeout) as wait:
            if timeout == 0:  # may be denied without asking, but must not starve the loop
                await self._driver().checkpoint()
            while True:
                while pause := wait.pause():
                    await self._driver().wait_for(*pause)
                outcome = await self._request(rates, guards, label, wait.request_timeout_ms())
                decision = decision_from(outcome, rates, guards)
                if wait.is_granted(decision):
                    return decision

    def admit(
        self, *limits: Limit | Guard, label: str | None = None, timeout: float | None = None
    ) -> AsyncAdmission:
        return AsyncAdmission(self, limits, label, timeout)

    async def report(self, guard: Guard, latency_ms: float) -> bool:
        return not (await self._driver().call(start_sample(guard, latency_ms))).status

    async def warm_up(self) -> None:
        outcome = await self._driver().call(start_warm_up)
        if outcome.status:
            raise outcome.error()

    async def check_rate_limit(
        self,
        resources: Resources | None = None,
        guards: Guards | None = None,
        metrics_label: Label = None,
    ) -> tuple[int, RateLimitResult | None]:
        try:
            outcome = await self._request(resources, guards, metrics_label, None)
        except (TypeError, ValueError) as error:
            await self._driver().checkpoint()
            return self._refuse(error), None
        return outcome.status, outcome.result

    async def report_latency(self, reports: Iterable[ServiceLatencyReport]) -> int:
        try:
            return (await self._driver().call(start_report(reports))).status
        except (TypeError, ValueError) as error:
            await self._driver().checkpoint()
            return self._refuse(error)

    async def aclose(self) -> None:
        try:
            if self._session.driver is not None:
                driver = self._driver()
                await driver.call(driver.start_closing)
        finally:
            self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, error_type: object, error: object, traceback: object) -> None:
        if error_type is None:
            await self.aclose()
        else:
            self.close()
