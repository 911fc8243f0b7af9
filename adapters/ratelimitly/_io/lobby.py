"""The shell around the core's `WaitingRoom`: a clock, a lock, and a signal for each sleeper.

Only the room's own pure code runs under the lock. If an exception cuts that short, or the lock is
not to be had, nobody tries to mend the room: it is replaced, and its waiters enter the new one.

Most calls find the room empty and are granted at once. They stay outside, and take no lock.
Whoever uses the room next first enters such a call, or its grant, as if it had come in itself.
"""

import threading
from collections import deque
from collections.abc import Callable, Hashable
from functools import partial
from typing import TypeVar

from ratelimitly_core import ClientClosed, Complete, Denied, Guard, Limit, RateLimitResult
from ratelimitly_core.waiting import Ask, Debts, GiveUp, Step, WaitingRoom

from .calls import is_refusal
from .runtime import Signal
from .settings import Settings

_Result = TypeVar("_Result")

_LONGEST_SLEEP_MS = 3_600_000  # platforms refuse timeouts that are too long
_LOCK_PATIENCE_SECONDS = 1.0
_MOST_UNNOTED_GRANTS = 64


class Hall:
    """One room, with all that is thrown away along with it."""

    def __init__(self, settings: Settings) -> None:
        self.room = WaitingRoom(random_bytes=settings.random_bytes)
        self.debts = Debts(self.room)
        # Reentrant only because such a lock knows its owner, and so is safe to try to release.
        self.lock = threading.RLock()
        self.is_in_use = False
        self.sleepers: dict[int, Signal] = {}
        self.unnoted_grants: deque[tuple[list[Limit], float]] = deque()

    def wake_all(self) -> None:
        for _, signal in sorted(self.sleepers.copy().items()):
            signal.set()


class Lobby:
    def __init__(
        self, settings: Settings, now_ms: Callable[[], float], new_signal: Callable[[], Signal]
    ) -> None:
        self.departed: deque[Visit] = deque()
        """Visits that an exception has ended. Append to it first, and then call `tidy`."""

        self.new_debts: deque[tuple[Limit, int]] = deque()
        """What `spend` could not pay. Append to it first, and then call `collect`."""

        self.outside: dict[Visit, bool] = {}
        """Visits that are asking and have not entered. Whoever pops one is to see to it."""

        self.collect: Callable[[], object] = bool
        """Has a `Collector` run soon. The link sets it."""

        self.hall = Hall(settings)
        self.closed = False
        self.settings = settings
        self.now_ms = now_ms
        self.new_signal = new_signal
        self.callers: dict[Hashable, Visit] = {}

    def visit(
        self,
        caller: Hashable | None,
        limits: list[Limit],
        guards: list[Guard],
        timeout_ms: float,
    ) -> "Visit":
        outer = self.callers.get(caller)
        if outer is not None and outer not in self.departed:
            # A signal handler or a finalizer must not wait behind the call that it interrupts.
            return self.apart().visit(None, limits, guards, timeout_ms)
        return Visit(self, caller, limits, guards, timeout_ms)

    def apart(self) -> "Lobby":
        """A lobby for one call alone."""
        return Lobby(self.settings, self.now_ms, self.new_signal)

    def close(self) -> None:
        """Send every waiter to ask, and so to learn that the client is closed."""
        self.closed = True
        self.hall.wake_all()

    def forget(
        self, call_soon: Callable[[Callable[[], None]], object], *, drop_debts: bool
    ) -> None:
        """From any thread: tokens may be back early, so drop what is known and wake the waiters."""
        hall, self.hall = self.hall, Hall(self.settings)
        self.new_debts.extend(hall.debts.take_all())
        if drop_debts:
            self.new_debts.clear()
        elif self.new_debts:
            self.collect()
        if hall.sleepers:
            call_soon(hall.wake_all)

    def tidy(self) -> None:
        self.in_room(lambda hall: None)

    def start_over(self) -> None:
        """Replace the room. What was owed in it is in `new_debts` again."""
        self._replace(self.hall)

    def in_room(self, action: Callable[[Hall], _Result]) -> _Result:
        while True:
            hall = self.hall
            try:
                # Greenlets share the lock, and one can switch inside the room, in a finalizer.
                if not hall.lock.acquire(True, _LOCK_PATIENCE_SECONDS) or hall.is_in_use:
                    self._replace(hall)
                    continue
                if hall is not self.hall:
                    hall.lock.release()
                    continue
                hall.is_in_use = True
                has_new_debts = self._catch_up(hall)
                result = action(hall)
                self._unlock(hall)
                if has_new_debts:
                    self.collect()  # whoever added them may have been interrupted before doing so
                return result
            except BaseException as error:
                if is_refusal(error):
                    self._unlock(hall)
                else:
                    self._replace(hall)
                raise

    def _catch_up(self, hall: Hall) -> bool:
        """Tell the room what has happened outside it. Returns whether there were new debts."""
        while hall.unnoted_grants:
            limits, granted_ms = hall.unnoted_grants.popleft()
            hall.room.note_grant(limits, now_ms=granted_ms)
        for visit in list(self.outside):
            if self.outside.pop(visit, False):
                visit.enter_as_asking(hall)
        while self.departed:
            self.departed[0].leave(hall)
            self.departed.popleft()
        has_new_debts = bool(self.new_debts)
        while self.new_debts:
            hall.debts.add(*self.new_debts.popleft(), now_ms=self.now_ms())
        return has_new_debts

    def _unlock(self, hall: Hall) -> None:
        signals = [hall.sleepers.get(ticket) for ticket in hall.room.take_woken()]
        hall.is_in_use = False
        hall.lock.release()
        for signal in signals:
            if signal is not None:
                signal.set()

    def _replace(self, hall: Hall) -> None:
        if hall is self.hall:
            self.hall = Hall(self.settings)
        try:  # noqa: SIM105 - `suppress` is Python code, where another signal could land
            hall.lock.release()
        except RuntimeError:
            pass  # it is not this thread's
        self.new_debts.extend(hall.debts.take_all())
        hall.wake_all()


class Visit:
    """One `acquire` call."""

    def __init__(
        self,
        lobby: Lobby,
        caller: Hashable | None,
        limits: list[Limit],
        guards: list[Guard],
        timeout_ms: float,
    ) -> None:
        self.lobby = lobby
        self.request_timeout_ms: float | None = None
        self._caller = caller
        self.limits = limits
        self.guards = guards
        self.timeout_ms = timeout_ms
        self._started_ms = lobby.now_ms()
        self._horizon_ms = lobby.settings.horizon_ms()
        self._hall: Hall | None = None
        self._ticket = 0
        self._is_asking = False
        self._got_no_decision = False

    def pause(self) -> tuple[Signal, float] | None:
        """What to sleep on and for how many seconds, or `None` to ask now. May raise `Denied`."""
        lobby = self.lobby
        if self._caller is not None:
            lobby.callers[self._caller] = self
        is_alone = self._hall is None and not (lobby.outside or lobby.new_debts)
        if is_alone and (ask := lobby.hall.room.ask_at_once(self.limits, self.timeout_ms)):
            self.request_timeout_ms = ask.timeout_ms
            lobby.outside[self] = True
            return None
        hall, step = lobby.in_room(self._next_step)
        if isinstance(step, GiveUp):
            raise Denied(step.denial)
        if isinstance(step, Ask):
            self.request_timeout_ms = step.timeout_ms
            return None
        if lobby.closed:
            return None
        # A microsecond more, so that rounding can't leave a virtual clock just short of it.
        pause_ms = min(max(0, step.until_ms - lobby.now_ms()) + 0.001, _LONGEST_SLEEP_MS)
        return hall.sleepers[self._ticket], pause_ms / 1000 if hall is lobby.hall else 0

    def is_granted(self, outcome: Complete) -> bool:
        """Take note of the request's outcome. Raises `NoDecision` if it has none."""
        result = outcome.result
        if result is None:
            self._got_no_decision = True
            raise outcome.error()

        lobby = self.lobby
        if result.success and lobby.outside.pop(self, False):
            grants = lobby.hall.unnoted_grants
            grants.append((self.limits, lobby.now_ms()))
            if len(grants) >= _MOST_UNNOTED_GRANTS:
                lobby.tidy()
            if self._caller is not None:
                lobby.callers.pop(self._caller, None)
            return True
        lobby.in_room(partial(self._note, result))
        if lobby.closed and not result.success:
            raise ClientClosed  # a closed lobby paces nobody
        return result.success

    def enter_as_asking(self, hall: Hall) -> None:
        self._enter(hall)
        self._is_asking = isinstance(
            hall.room.next_step(self._ticket, now_ms=self._started_ms), Ask
        )
        if not self._is_asking:  # another thread came in just as this visit found the room empty
            hall.room.leave(self._ticket)
            self._hall = None

    def leave(self, hall: Hall) -> None:
        if hall is self._hall:
            hall.room.leave(self._ticket, no_decision=self._got_no_decision)
            hall.sleepers.pop(self._ticket, None)
        if self.lobby.callers.get(self._caller) is self:
            del self.lobby.callers[self._caller]

    def _enter(self, hall: Hall) -> None:
        self._ticket = hall.room.enter(
            self.limits,
            self.guards,
            now_ms=self._started_ms,
            horizon_ms=self._horizon_ms,
            timeout_ms=self.timeout_ms,
        )
        self._hall = hall

    def _next_step(self, hall: Hall) -> tuple[Hall, Step]:
        if hall is not self._hall:
            self._enter(hall)
        step = hall.room.next_step(self._ticket, now_ms=self.lobby.now_ms())
        self._is_asking = isinstance(step, Ask)
        if not self._is_asking:
            hall.sleepers[self._ticket] = self.lobby.new_signal()
        return hall, step

    def _note(self, result: RateLimitResult, hall: Hall) -> None:
        if hall is self._hall and self._is_asking:
            self._is_asking = False
            hall.room.decided(self._ticket, result, now_ms=self.lobby.now_ms())
        if result.success:
            self.leave(hall)
