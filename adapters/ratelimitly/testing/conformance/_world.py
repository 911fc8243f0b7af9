"""What a scenario gets: a runtime, a cluster, and ways to start calls and wait for them."""

from collections.abc import Callable, Coroutine, Sequence
from typing import Any, Generic, TypeVar

from ... import AsyncClient, FixedSchedule, Limit, RequestPolicy
from ...local import LocalCluster
from . import _expect as expect
from ._harness import AsyncHarness
from ._instruments import Resolver, Stopwatch

_T = TypeVar("_T")

ORDERS = Limit("orders", "1000000/minute")
HOURLY = Limit("hourly", "1/hour")
# One round of two seconds: a scenario that is quick under it has not waited for a timer.
PATIENT = RequestPolicy(2000, 0, FixedSchedule(1), final_receive_units=0)
PROMPT = 1.0


class ScenarioTask(Generic[_T]):
    done = False
    value: _T
    error: Exception | None = None

    async def run(self, coroutine: Coroutine[Any, Any, _T]) -> None:
        try:
            self.value = await coroutine
        except Exception as error:
            self.error = error
        self.done = True


class World:
    patience = 10.0
    """The seconds after which a wait counts as hung."""

    def __init__(self, harness: AsyncHarness) -> None:
        self._harness = harness
        self.sleep = harness.sleep
        self.tasks: list[ScenarioTask[Any]] = []
        self._resolvers: list[Resolver] = []
        self.cluster = LocalCluster(record_charges=True, dns_ttl_s=300).start()
        self.replicas = self.cluster.replicas

    def close(self) -> None:
        for resolver in self._resolvers:
            resolver.hung = False
        self.cluster.close()

    def client(self, policy: RequestPolicy = PATIENT, **options: Any) -> AsyncClient:
        """With `resolver=None` it finds the cluster by SRV lookup."""
        options.setdefault("resolver", lambda _: self.cluster.endpoints)
        options.setdefault("dns_server", self.cluster.dns_server)
        return self._harness.new_client(self.cluster.auth_key, policy=policy, **options)

    def resolver(self, answer: object = None, *, hung: bool = False) -> Resolver:
        answer = self.cluster.endpoints if answer is None else answer
        self._resolvers.append(Resolver(answer, hung=hung, seconds=self.patience))
        return self._resolvers[-1]

    def mute(self, muted: bool = True) -> None:
        for replica in self.replicas:
            replica.mute(muted)

    def delay(self, delay_ms: float) -> None:
        for replica in self.replicas:
            replica.delay(delay_ms)

    def advise_new_port(self) -> None:
        for replica in self.replicas:
            replica.advise_new_port()

    def spawn(self, coroutine: Coroutine[Any, Any, _T]) -> ScenarioTask[_T]:
        task: ScenarioTask[_T] = ScenarioTask()
        self.tasks.append(task)
        self._harness.start(task.run(coroutine))
        return task

    async def cancel(self, seconds: float, coroutine: Coroutine[Any, Any, object]) -> None:
        """Cancel the call after `seconds`. It must be waiting still."""
        cancelled = await self._harness.cancel_after(seconds, coroutine)
        expect.that(cancelled, f"the call to wait until it was cancelled after {seconds} s")

    async def until(self, condition: Callable[[], object], what: str) -> None:
        waited = Stopwatch()
        while not condition():
            expect.that(waited.seconds < self.patience, f"{what} within {self.patience:g} s")
            await self.sleep(0.005)

    async def outcomes(self, tasks: Sequence[ScenarioTask[Any]]) -> list[Any]:
        """What each task returned or raised."""
        await self.until(lambda: all(task.done for task in tasks), "every call to end")
        return [task.value if task.error is None else task.error for task in tasks]

    async def results(self, tasks: Sequence[ScenarioTask[_T]]) -> list[_T]:
        for outcome in await self.outcomes(tasks):
            if isinstance(outcome, Exception):
                raise outcome
        return [task.value for task in tasks]

    async def finish(self, coroutine: Coroutine[Any, Any, _T]) -> _T:
        """As `await`, but a lost wake-up is a failure and not a hang."""
        [result] = await self.results([self.spawn(coroutine)])
        return result
