"""The sync client on a simulated network."""

from math import isfinite

from ratelimitly_core.checks import require_number

from .._runtimes.base import Flag
from ..embedding import BaseSyncClient, SyncRuntime
from ._host_runtime import OnHost, SimulatedBase


class _SimulatedRuntime(OnHost, SyncRuntime):
    """To wait is to run the simulation."""

    def is_current(self) -> bool:
        return True

    def new_signal(self) -> Flag:
        return Flag()

    def wait(self, signal: Flag, seconds: float | None) -> None:
        until_ms = None if seconds is None else self.now_ms() + seconds * 1000
        self.host.run_until(lambda: signal.is_set, until_ms)

    def can_wait(self) -> bool:
        """Asked before each call, which a stall must hold up."""
        if self.host.resumes_ms > self.host.now_ms:
            self.host.run_until(lambda: True)
        return True


class SimulatedClient(SimulatedBase, BaseSyncClient):
    """The blocking client's methods in virtual time, for one thread.

    Time passes only inside its calls, in `sleep`, and in `simulation.run`. Leaving its `with`
    block by an exception puts the timeline under the traceback. What a real client logs as a
    warning goes to the timeline, and to the `ratelimitly` logger at the level `INFO`.

    Args:
        simulation: The `Simulation` to join, which clients may share. By default, a new one.
        policy: The `RequestPolicy`.
        **options: Those of any client, except the key, the resolver, the clock and the sockets.
    """

    def sleep(self, seconds: float) -> None:
        """What the code under test should call in place of `time.sleep`."""
        if not isfinite(require_number("seconds", seconds, zero_allowed=True)):
            raise ValueError("seconds must be finite")
        self._host.run_until(lambda: False, self._simulation.now_ms + seconds * 1000)

    def monotonic(self) -> float:
        """What the code under test should call in place of `time.monotonic`."""
        return self._simulation.now_ms / 1000

    def __exit__(self, error_type: object, error: object, traceback: object) -> None:
        with self._checking_exit(error):
            super().__exit__(error_type, error, traceback)

    def new_runtime(self) -> SyncRuntime:
        return _SimulatedRuntime(self._host)
