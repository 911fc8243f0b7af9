"""The sync client on a simulated network."""

from ratelimitly_core import Complete
from ratelimitly_core.testing._faults import require_time

from .._driver import Start, SyncDriver
from .._session import Session
from .._sync import SyncBase
from ._driver import SimulatedBase, SimulatedDriver


class _Flag:
    is_set = False

    def set(self) -> None:
        self.is_set = True


class _SimulatedSyncDriver(SimulatedDriver, SyncDriver):
    """To wait is to run the simulation."""

    def is_current(self) -> bool:
        return True

    def call(self, start: Start) -> Complete:
        self.host._sit_out_stalls()
        outcomes: list[Complete] = []
        handle = self.begin(start, outcomes.append)
        try:
            self.scheduler.run(done=lambda: outcomes)
        finally:
            self.cancel(handle)
        return outcomes[0]

    def new_signal(self) -> _Flag:
        return _Flag()

    def wait_for(self, signal: _Flag, seconds: float) -> None:
        self.scheduler.run(self.now_ms() + seconds * 1000, lambda: signal.is_set)
        self.host._sit_out_stalls()


class SimulatedClient(SimulatedBase, SyncBase):
    """The blocking client's methods in virtual time, for one thread.

    Time passes only inside its calls, in `sleep`, and in `simulation.run`. Leaving its `with`
    block by an exception puts the timeline under the traceback.
    """

    def sleep(self, seconds: float) -> None:
        """What the code under test should call in place of `time.sleep`."""
        self._simulation.run(require_time("seconds", seconds) * 1000)
        self._host._sit_out_stalls()

    def monotonic(self) -> float:
        """What the code under test should call in place of `time.monotonic`."""
        return self._simulation.now_ms / 1000

    def __exit__(self, error_type: object, error: object, traceback: object) -> None:
        self._explain(error)
        super().__exit__(error_type, error, traceback)
        if error is None:
            self._assert_idle()

    def _make_driver(self, session: Session) -> _SimulatedSyncDriver:
        return _SimulatedSyncDriver(session, self._host)
