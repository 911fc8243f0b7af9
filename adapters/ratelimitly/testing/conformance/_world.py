"""What a scenario gets: a runtime, a cluster, and ways to watch and disturb the traffic."""

import logging
import os
import socket
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, Generic, TypeVar

from ratelimitly_core.flow import RateLimitingStrategy
from ratelimitly_core.testing import forge_reply

from ... import (
    AsyncClient,
    AuthKeyInfo,
    FixedSchedule,
    Limit,
    RequestPolicy,
    parse_auth_key,
)
from ...flow import AsyncFlowControlledClient, FlowControlledClient
from ...local import LocalCluster, LocalReplica
from ...local._loop import RawSocket
from . import _expect as expect
from ._awaited import AwaitedClient, awaited
from ._harness import AsyncHarness
from ._instruments import Resolver, Sent, Stopwatch

_T = TypeVar("_T")

ORDERS = Limit("orders", "1000000/minute")
# One round of two seconds: a scenario that is quick under it has not waited for a timer.
PATIENT = RequestPolicy(2000, 0, FixedSchedule(1), final_receive_units=0)
PROMPT = 1.0


class Task(Generic[_T]):
    done = False
    value: _T
    error: Exception | None = None

    async def run(self, coroutine: Coroutine[Any, Any, _T]) -> None:
        try:
            self.value = await coroutine
        except Exception as error:
            self.error = error
        self.done = True


class _Recorder(logging.Handler):
    def __init__(self, lines: list[str]) -> None:
        super().__init__(logging.WARNING)
        self._lines = lines

    def emit(self, record: logging.LogRecord) -> None:
        self._lines.append(self.format(record))


class World:
    def __init__(self, harness: AsyncHarness) -> None:
        self._harness = harness
        self.sleep = harness.sleep
        self.log: list[str] = []
        self.tasks: list[Task[Any]] = []
        self._handler = _Recorder(self.log)
        self._resolvers: list[Resolver] = []
        self._clusters: list[LocalCluster] = []
        self.new_cluster()
        logging.getLogger("ratelimitly").addHandler(self._handler)

    def new_cluster(self, **options: Any) -> LocalCluster:
        """Clients made from now on use it."""
        self.cluster = LocalCluster(record_charges=True, dns_ttl_s=300, **options).start()
        self._clusters.append(self.cluster)
        self.replicas = self.cluster.replicas
        return self.cluster

    def close(self) -> None:
        logging.getLogger("ratelimitly").removeHandler(self._handler)
        for resolver in self._resolvers:
            resolver.hung = False
        for cluster in self._clusters:
            cluster.close()

    def client(self, policy: RequestPolicy = PATIENT, **options: Any) -> AsyncClient:
        """Finds the cluster by SRV lookup, unless it is given a `resolver`."""
        options.setdefault("dns_server", self.cluster.dns_server)
        return self._harness.new_client(self.cluster.auth_key, policy=policy, **options)

    def flow_controlled(self, client: AsyncClient, strategy: RateLimitingStrategy) -> AsyncClient:
        if isinstance(client, AwaitedClient):
            return awaited(FlowControlledClient(client.client, strategy))
        return AsyncFlowControlledClient(client, strategy)

    def resolver(self, answer: object = None, *, hung: bool = False) -> Resolver:
        resolver = Resolver(self.cluster.endpoints if answer is None else answer, hung=hung)
        self._resolvers.append(resolver)
        return resolver

    def mute(self, muted: bool = True) -> None:
        for replica in self.replicas:
            replica.mute(muted)

    def delay(self, delay_ms: float) -> None:
        for replica in self.replicas:
            replica.delay(delay_ms)

    def spawn(self, coroutine: Coroutine[Any, Any, _T]) -> Task[_T]:
        task: Task[_T] = Task()
        self.tasks.append(task)
        self._harness.start(task.run(coroutine))
        return task

    async def cancel(self, seconds: float, coroutine: Coroutine[Any, Any, object]) -> None:
        """Cancel the call after `seconds`. It must be waiting still."""
        cancelled = await self._harness.cancel_after(seconds, coroutine)
        expect.that(cancelled, f"the call to wait until it was cancelled after {seconds} s")

    async def until(self, condition: Callable[[], object], what: str, seconds: float = 5) -> None:
        waited = Stopwatch()
        while not condition():
            expect.that(waited.seconds < seconds, f"{what} within {seconds} s")
            await self.sleep(0.005)

    async def outcomes(self, tasks: Sequence[Task[Any]]) -> list[Any]:
        """What each task returned or raised."""
        await self.until(lambda: all(task.done for task in tasks), "every call to end", 10)
        return [task.value if task.error is None else task.error for task in tasks]

    async def results(self, tasks: Sequence[Task[_T]]) -> list[_T]:
        for outcome in await self.outcomes(tasks):
            if isinstance(outcome, Exception):
                raise outcome
        return [task.value for task in tasks]

    def reply_to(
        self,
        sent: Sent,
        resources: Sequence[tuple[Limit, int, int]],
        *,
        auth_info: AuthKeyInfo | None = None,
        replica: LocalReplica | None = None,
    ) -> bytes:
        """A reply, by default the oldest's, with (limit, tokens used, deficit) entries."""
        return forge_reply(
            auth_info or parse_auth_key(self.cluster.auth_key),
            sent.data,
            (replica or self.replicas[0]).server_id,
            resources,
            random_bytes=os.urandom,
        )

    def inject(self, sent: Sent, *datagrams: bytes) -> None:
        """Send to the client's socket that `sent` came from."""
        sock = RawSocket(socket.AF_INET, socket.SOCK_DGRAM)
        try:
            for data in datagrams:
                sock.sendto(data, ("127.0.0.1", sent.source_port))
        finally:
            sock.close()
