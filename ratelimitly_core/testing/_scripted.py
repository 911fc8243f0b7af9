"""An engine that the simulation drives, following a script."""

from collections.abc import Callable
from dataclasses import dataclass, field
from math import inf

from .._values import LatencyGuard, RateLimitResult, ResourceRequest, ServiceLatencyReport
from ..engine import ChangePort, Complete, Engine, Resolve, Send
from ..limits import Guard, Limit
from ._faults import require_time
from ._host import Host


@dataclass(eq=False, slots=True)
class Call:
    """One scripted call.

    Attributes:
        status: Its status code. It is `None` until the call completes, and if it is cancelled.
        result: The selected reply, if there was a decision.
        may_have_charged: Whether a replica may have taken its tokens.
        latency_ms: The virtual time from its start to its completion.
    """

    status: int | None = None
    result: RateLimitResult | None = None
    may_have_charged: bool = False
    latency_ms: float | None = None
    _handle: int = field(default=0, repr=False, init=False)
    _started_ms: float = field(default=0, repr=False, init=False)
    _cancel_start: Callable[[], None] | None = field(default=None, repr=False, init=False)

    @property
    def granted(self) -> bool:
        """Whether it has completed with a grant."""
        return self.result is not None and self.result.success


class ScriptedClient:
    """Get one from `Simulation.add_client`. Its calls happen as the simulation runs.

    Each method acts `after_ms` from now. Arguments that the engine refuses raise from the run.
    """

    def __init__(self, host: Host, engine: Engine) -> None:
        self.engine = engine
        self._host = host
        self._calls: dict[int, Call] = {}
        self._cancel_timer: Callable[[], None] | None = None
        self._timer_ms = inf
        host.on_readable = self._read

    @property
    def index(self) -> int:
        """The number by which faults name this client."""
        return self._host.index

    def submit(
        self,
        *limits: Limit | Guard | ResourceRequest | LatencyGuard,
        label: str | None = None,
        timeout_ms: float | None = None,
        after_ms: float = 0,
    ) -> Call:
        """Ask for these limits and guards, as `check` does."""
        guards = [each for each in limits if isinstance(each, Guard | LatencyGuard)]
        resources = [each for each in limits if not isinstance(each, Guard | LatencyGuard)]
        return self._begin(
            lambda now_ms: self.engine.submit(
                resources, guards, label, now_ms=now_ms, timeout_ms=timeout_ms
            ),
            after_ms,
        )

    def report(self, *samples: ServiceLatencyReport, after_ms: float = 0) -> Call:
        """Send latency samples, as made by `Guard.sample`."""
        return self._begin(lambda now_ms: self.engine.report(samples, now_ms=now_ms), after_ms)

    def close(self, *, after_ms: float = 0) -> Call:
        """Refuse new calls. This one completes after all the others."""
        return self._begin(lambda now_ms: self.engine.close(now_ms=now_ms), after_ms)

    def cancel(self, call: Call, *, after_ms: float = 0) -> None:
        """Give a call up, whether it has begun or not."""

        def cancel() -> None:
            if call._cancel_start:
                call._cancel_start()
            if self._calls.get(call._handle) is call:
                self.engine.cancel(call._handle)
                del self._calls[call._handle]
                self._pump()

        self._later(after_ms, cancel)

    def _later(self, after_ms: float, run: Callable[[], None]) -> Callable[[], None]:
        return self._host.call_at(self._host.now_ms + require_time("after_ms", after_ms), run)

    def _begin(self, start: Callable[[float], int], after_ms: float) -> Call:
        def begin() -> None:
            call._started_ms = self._host.now_ms
            call._handle = start(call._started_ms)
            self._calls[call._handle] = call
            self._pump()

        call = Call()
        call._cancel_start = self._later(after_ms, begin)
        return call

    def _read(self, then_tick: bool = False) -> None:
        now_ms = self._host.now_ms
        while (data := self._host.receive()) is not None:
            self.engine.receive_datagram(data, now_ms=now_ms)
        if then_tick:
            self._timer_ms = inf
            self.engine.tick(now_ms=now_ms)
        self._pump()

    def _pump(self) -> None:
        engine, host = self.engine, self._host
        now_ms = host.now_ms
        # Events are taken even when there should be none, so that a checked engine is judged.
        while True:
            for event in engine.events(now_ms=now_ms):
                if isinstance(event, Send):
                    self._send(event)
                elif isinstance(event, Complete):
                    self._complete(event)
                elif isinstance(event, Resolve):
                    self._later(host.lookup_ms, self._look_up)
                elif isinstance(event, ChangePort):
                    engine.port_changed(True, now_ms=now_ms)
            if not engine.has_events:
                break
        deadline_ms = engine.deadline_ms
        deadline_ms = inf if deadline_ms is None else deadline_ms
        if deadline_ms != self._timer_ms:
            if self._cancel_timer:
                self._cancel_timer()
            self._timer_ms = deadline_ms
            self._cancel_timer = host.call_at(deadline_ms, lambda: self._read(then_tick=True))

    def _send(self, send: Send) -> None:
        for endpoint in send.endpoints:
            try:
                self._host.sendto(send.data, endpoint.address)
            except OSError:
                self.engine.send_failed(send, endpoint, now_ms=self._host.now_ms)

    def _complete(self, event: Complete) -> None:
        call = self._calls.pop(event.handle, None)
        if call is not None:
            call.status = event.status
            call.result = event.result
            call.may_have_charged = event.may_have_charged
            call.latency_ms = self._host.now_ms - call._started_ms

    def _look_up(self) -> None:
        self.engine.set_endpoints(self._host.resolve(), now_ms=self._host.now_ms)
        self._pump()
