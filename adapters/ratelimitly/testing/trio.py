"""The trio client on a simulated network."""

from collections.abc import Callable
from math import inf

from ratelimitly_core import Complete
from ratelimitly_core.testing import Host

from .._driver import Start
from .._extras import needs_extra
from .._session import Session
from ._driver import SimulatedBase, SimulatedDriver

with needs_extra("trio"):
    import trio

    from .._trio_driver import TrioDriver
    from ..trio import Client

__all__ = ["SimulatedClient"]

_ROUNDING_MS = 1e-6


class _TrioTime:
    """Trio's clock, read as the simulation's time."""

    def __init__(self, now_ms: float) -> None:
        self._clock = trio.lowlevel.current_clock()
        self._origin_s = self._clock.current_time() - now_ms / 1000

    def __call__(self) -> float:
        return round((self._clock.current_time() - self._origin_s) * 1000, 6)

    def deadline_s(self, at_ms: float) -> float:
        return self._origin_s + at_ms / 1000


class _SimulatedTrioDriver(SimulatedDriver, TrioDriver):
    """Its timer task keeps the simulation level with trio's clock."""

    _time: _TrioTime

    def __init__(self, session: Session, host: Host) -> None:
        super().__init__(session, host)
        self._pumping = False
        self._wake_ms = inf

    def now_ms(self) -> float:
        # A task can wake before the timer task does. A pump must not start another inside itself.
        if not self._pumping:
            self.scheduler.catch_up()
        return self.scheduler.now_ms

    def pump(self, now_ms: float) -> None:
        was_pumping, self._pumping = self._pumping, True
        try:
            super().pump(now_ms)
        finally:
            self._pumping = was_pumping

    async def call(self, start: Start) -> Complete:
        while (stalled_ms := self._stalled_ms()) > 0:
            await trio.sleep((stalled_ms + _ROUNDING_MS) / 1000)
        return await super().call(start)

    async def run(self, started: Callable[[], object]) -> None:
        scheduler = self.scheduler
        if not isinstance(scheduler.clock, _TrioTime):
            scheduler.clock = _TrioTime(scheduler.now_ms)
        self._time = scheduler.clock
        scheduler.listeners.append(self._wake_by)
        try:
            await super().run(started)
        finally:
            scheduler.listeners.remove(self._wake_by)
            if not scheduler.listeners:
                scheduler.clock = None

    async def _keep_time(self) -> None:
        while True:
            self._wake_ms = self.scheduler.next_ms
            with trio.CancelScope(deadline=self._time.deadline_s(self._wake_ms)) as self._timer:
                await trio.sleep_forever()
            # Rounding can leave the clock just short of the time that it woke us for.
            self.scheduler.run(max(self._wake_ms, self._time()))

    def _wake_by(self, at_ms: float) -> None:
        if at_ms < self._wake_ms:
            self._wake_ms = at_ms
            self._timer.deadline = self._time.deadline_s(at_ms)

    def _stalled_ms(self) -> float:
        now_ms = self.now_ms()
        return self.host._resumes_ms() - now_ms


class SimulatedClient(SimulatedBase, Client):
    """The trio client, with a simulation whose time follows trio's clock.

    Run it under `trio.testing.MockClock(autojump_threshold=0)`, and pass time with `trio.sleep`.
    """

    async def __aexit__(self, error_type: object, error: object, traceback: object) -> None:
        self._explain(error)
        await super().__aexit__(error_type, error, traceback)
        if error is None:
            self._assert_idle()

    def _new_driver(self, session: Session) -> TrioDriver:
        return _SimulatedTrioDriver(session, self._host)
