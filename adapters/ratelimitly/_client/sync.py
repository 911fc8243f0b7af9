"""The methods of every sync client."""

from collections.abc import Iterable
from typing import Literal, Self

from ratelimitly_core import Decision, Guard, Limit, ServiceLatencyReport
from ratelimitly_core.arguments import Query, amounts_of, listed, read_query
from ratelimitly_core.checks import BadArgument
from ratelimitly_core.engine import Guards, Label, Resources

from .admission import Admission
from .base import BaseClient, OfficialAnswer
from .runners import run


class SyncClient(BaseClient):
    """The methods of every client whose calls block. Use it to annotate any of them.

    Leaving its `with` block cleanly lets calls in flight finish, and pays what fits of its debts.
    """

    def _take(self, query: Query) -> Decision:
        take = self._store().take
        return run(self._check(take, query)) if self._interceptors else take(query)

    def check(
        self, *limits: Limit | Guard, label: str | None = None, timeout: float | None = None
    ) -> Decision:
        """Ask once, for all the limits and guards or none.

        Args:
            limits: Up to 39, or fewer with guards or a label. Entries for one bucket add up.
            label: A tag for the service's own metrics. Keep its values few, and within 256 bytes.
            timeout: Seconds that bound the whole call. The store's own deadline may come sooner.

        Raises:
            NoDecision: The store gave no answer.
        """
        return self._take(read_query(limits, label, timeout, self._session.settings.auth_info))

    def peek(
        self, *limits: Limit | Guard, label: str | None = None, timeout: float | None = None
    ) -> Decision:
        """The decision that `check` would get now. It spends nothing, and so reserves nothing."""
        return run(self._peek(limits, label, timeout))

    def acquire(
        self,
        *limits: Limit | Guard,
        label: str | None = None,
        timeout: float | None = None,
        on_no_decision: Literal["fail", "wait"] = "fail",
    ) -> Decision:
        """Wait for a grant, in order of arrival among this client's callers.

        Args:
            timeout: Seconds to wait, or `None` for ever. 0 asks once, unless others are waiting.
            on_no_decision: With "wait", the call keeps its place in an outage and asks again four
                times a second. A request whose reply was lost may then be charged twice.

        Raises:
            Denied: The time is up. Its decision is the latest denial, perhaps another caller's.
            NoDecision: There was no answer, and with "wait" the time is up or the client is closed.
            ValueError: A cost is above its limit, so no wait can end in a grant.
        """
        return run(self._acquire(limits, label, timeout, on_no_decision))

    def spend(self, *limits: Limit) -> bool:
        """Charge for work that is done. What doesn't fit is owed, and paid as tokens return.

        It never raises `Denied` or `NoDecision`. Returns whether all of it fitted at once.
        """
        return run(self._spend(list(amounts_of(limits, "spend").values()))) == "charged"

    def settle(self, decision: Decision, /, *limits: Limit) -> bool:
        """Give a grant's true costs. The difference from the estimate is refunded or spent.

        Only the first settlement of a bucket counts. It never raises `Denied` or `NoDecision`.

        Args:
            decision: A grant from `check`, `acquire` or `admit`.
            limits: Some of that grant's limits, each with its true cost.

        Returns:
            Whether the store now holds those costs. The service can't lower one.
        """
        return run(self._settle(decision, limits))

    def reset(self, *limits: Limit) -> bool:
        """Empty these buckets. Returns whether it did, which the service never does."""
        return run(self._reset(limits))

    def admit(
        self,
        *limits: Limit | Guard,
        label: str | None = None,
        timeout: float | None = None,
        wait: bool = False,
    ) -> Admission:
        """A block or decorator that raises `Denied`, or runs the work and reports its latency.

        It asks as `check` does, or with `wait=True` as `acquire` does.
        """
        return Admission(self, limits, label, timeout, wait)

    def report(self, guard: Guard, latency_ms: float) -> bool:
        """Report one measurement. Returns whether it was sent or batched."""
        return run(self._report(guard, latency_ms))

    def warm_up(self) -> None:
        """Find the store ahead of the first request. Raises `NoDecision` if it can't."""
        run(self._store().warm_up())

    def check_rate_limit(
        self,
        resources: Resources | None = None,
        guards: Guards | None = None,
        metrics_label: Label = None,
    ) -> OfficialAnswer:
        """The official client's call. A result is truthy even for a denial: read `success`."""
        try:
            rates = resources if type(resources) is list else listed(resources)
            query = rates, () if guards is None else listed(guards), metrics_label, None
            if self._interceptors or (take := self._store().take_official) is None:
                return run(self._check_rate_limit(query))
            outcome = take(query)
        except BadArgument as error:
            return run(self._refuse(error)), None
        return outcome.status, outcome.result

    def report_latency(self, reports: Iterable[ServiceLatencyReport]) -> int:
        """The official client's call. Returns a status code."""
        return run(self._report_latency(reports))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, error: object, traceback: object) -> None:
        if error_type is None:
            run(self._session.drain(self._new_runtime))
        else:
            self.close()
