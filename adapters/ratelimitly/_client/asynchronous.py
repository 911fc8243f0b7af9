"""The methods of every async client."""

from collections.abc import Awaitable, Iterable
from typing import Literal, Self

from ratelimitly_core import Decision, Guard, Limit, ServiceLatencyReport
from ratelimitly_core.arguments import Query, amounts_of, listed, read_query
from ratelimitly_core.checks import BadArgument
from ratelimitly_core.engine import Guards, Label, Resources

from .admission import AsyncAdmission
from .base import BaseClient, OfficialAnswer
from .runners import run_async


class AsyncClient(BaseClient):
    """A client whose calls are awaited. They mean what those of `SyncClient` do."""

    def _take(self, query: Query) -> Awaitable[Decision]:
        take = self._store().take_async
        return run_async(self._check(take, query)) if self._interceptors else take(query)

    async def check(
        self, *limits: Limit | Guard, label: str | None = None, timeout: float | None = None
    ) -> Decision:
        return await self._take(
            read_query(limits, label, timeout, self._session.settings.auth_info)
        )

    async def peek(
        self, *limits: Limit | Guard, label: str | None = None, timeout: float | None = None
    ) -> Decision:
        return await run_async(self._peek(limits, label, timeout))

    async def acquire(
        self,
        *limits: Limit | Guard,
        label: str | None = None,
        timeout: float | None = None,
        on_no_decision: Literal["fail", "wait"] = "fail",
    ) -> Decision:
        return await run_async(self._acquire(limits, label, timeout, on_no_decision))

    async def spend(self, *limits: Limit) -> bool:
        return await run_async(self._spend(list(amounts_of(limits, "spend").values()))) == "charged"

    async def settle(self, decision: Decision, /, *limits: Limit) -> bool:
        return await run_async(self._settle(decision, limits))

    async def reset(self, *limits: Limit) -> bool:
        return await run_async(self._reset(limits))

    def admit(
        self,
        *limits: Limit | Guard,
        label: str | None = None,
        timeout: float | None = None,
        wait: bool = False,
    ) -> AsyncAdmission:
        return AsyncAdmission(self, limits, label, timeout, wait)

    async def report(self, guard: Guard, latency_ms: float) -> bool:
        return await run_async(self._report(guard, latency_ms))

    async def warm_up(self) -> None:
        await run_async(self._store().warm_up())

    async def check_rate_limit(
        self,
        resources: Resources | None = None,
        guards: Guards | None = None,
        metrics_label: Label = None,
    ) -> OfficialAnswer:
        try:
            rates = resources if type(resources) is list else listed(resources)
            query = rates, () if guards is None else listed(guards), metrics_label, None
            if self._interceptors or (take := self._store().take_official) is None:
                return await run_async(self._check_rate_limit(query))
            outcome = await take(query)
        except BadArgument as error:
            return await run_async(self._refuse(error)), None
        return outcome.status, outcome.result

    async def report_latency(self, reports: Iterable[ServiceLatencyReport]) -> int:
        return await run_async(self._report_latency(reports))

    async def aclose(self) -> None:
        """Refuse new calls, let those in flight finish, and close. Cancellation aborts."""
        await run_async(self._session.drain(self._new_runtime))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, error_type: object, error: object, traceback: object) -> None:
        if error_type is None:
            await self.aclose()
        else:
            self.close()
