"""The order and pace of `acquire` calls, for every runtime.

A call asks at once, unless others wait for the same buckets. A denial puts it in their line, which
asks in order: one at a time while it is denied, and more at once while it is not.
"""

import itertools
import threading
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Callable, Sequence
from math import inf
from operator import attrgetter
from typing import Protocol

from ratelimitly_core import Decision, Denied, Guard, Limit, NoDecision

_MIN_PAUSE_MS = 2
_UNEXPLAINED_DENIAL_PAUSE_MS = 250
_BACKOFF = 1.5
_JITTER = 0.1
# Tokens can return at any moment of a window, so backing off further would waste much of the rate.
_MIN_TRIES_PER_WINDOW = 10
_LONGEST_SLEEP_MS = 3_600_000  # platforms refuse timeouts that are too long
_LAST_TRY_ROUND_TRIPS = 3

_ticket_of = attrgetter("ticket")


class Signal(Protocol):
    def set(self) -> object: ...


class _Line:
    def __init__(self, denial: Decision) -> None:
        self.members: dict[int, Wait] = {}
        # Those that await their turn, by ticket. The others are asking, or have no time left to.
        self.queue: list[Wait] = []
        self.asking = 0
        self.asked_for: Counter[bytes] = Counter()
        # How many may ask at once. It doubles each round trip until a denial: one at a time would
        # never catch up with calls that come faster than round trips, or tell them of an outage.
        self.width = 1
        self.remaining: dict[bytes, int] = {}
        self.round_trip_ms = 0.0
        self.last_denial = denial
        self.next_try_ms = -inf
        self.backoff = 1.0

    @property
    def holds_newcomers(self) -> bool:
        return bool(self.queue) or self.width == 1

    def is_first(self, wait: "Wait") -> bool:
        return bool(self.queue) and self.queue[0] is wait

    def has_room_for(self, costs: Counter[bytes]) -> bool:
        """Tries that overlap must all fit, or a cheap one could overtake a dear one."""
        return not self.asking or (
            self.asking < self.width
            and all(self.asked_for[key] + costs[key] <= n for key, n in self.remaining.items())
        )

    def dequeue(self, wait: "Wait") -> None:
        index = bisect_left(self.queue, wait.ticket, key=_ticket_of)
        if self.queue[index : index + 1] == [wait]:
            del self.queue[index]
            if index == 0:
                self.wake_first()

    def wake_first(self) -> None:
        if self.queue:
            self.queue[0].wake()


class WaitingRoom:
    """One line for each set of buckets and trackers that has waiters."""

    def __init__(
        self,
        now_ms: Callable[[], float],
        new_signal: Callable[[], Signal],
        random_bytes: Callable[[int], bytes],
    ) -> None:
        self.now_ms = now_ms
        self.new_signal = new_signal
        self.random_bytes = random_bytes
        self.lines: dict[frozenset[object], _Line] = {}
        self.tickets = itertools.count()
        # Reentrant, for a signal handler that closes the client.
        self.lock = threading.RLock()
        self.closed = False

    def close(self) -> None:
        """Send every waiter to ask, and so to learn that the client is closed."""
        with self.lock:
            self.closed = True
            for line in self.lines.values():
                for wait in line.members.values():
                    wait.wake()


class Wait:
    """One `acquire` call. Use it as a context manager, so that it always leaves its line."""

    def __init__(
        self,
        room: WaitingRoom,
        limits: Sequence[Limit],
        guards: Sequence[Guard],
        timeout_ms: float,
        horizon_ms: float,
    ) -> None:
        self._costs = _costs_by_bucket(limits)
        self._room = room
        self._key = frozenset([*self._costs, *guards])
        self.ticket = next(room.tickets)
        self._timeout_ms = timeout_ms
        self._horizon_ms = horizon_ms
        self._asked_ms = room.now_ms()
        self._deadline_ms = self._asked_ms + timeout_ms
        self._had_last_try = False
        self._has_turn = False
        self._line: _Line | None = None
        self._denial: Decision | None = None
        self._signal: Signal | None = None

    def __enter__(self) -> "Wait":
        return self

    def __exit__(self, error_type: object, error: object, traceback: object) -> None:
        with self._room.lock:
            line = self._line
            if line is None:
                return
            if isinstance(error, NoDecision):
                line.width += 1
                line.remaining = {}
                line.next_try_ms = -inf
            line.dequeue(self)
            self._end_turn(line)
            line.members.pop(self.ticket, None)
            if not line.members:
                del self._room.lines[self._key]

    def wake(self) -> None:
        if self._signal is not None:
            self._signal.set()

    def pause(self) -> tuple[Signal, float] | None:
        """What to sleep on and for how many seconds, or `None` to ask now. May raise `Denied`."""
        room = self._room
        with room.lock:
            line = self._line
            if line is None and (ahead := room.lines.get(self._key)) and ahead.holds_newcomers:
                self._join(line := ahead)
            if line is None or room.closed:
                return None
            now_ms = room.now_ms()
            if now_ms >= self._deadline_ms:
                raise Denied(line.last_denial if self._denial is None else self._denial)
            until_ms = self._deadline_ms
            if line.is_first(self):
                margin_ms = self._margin_ms(line)
                last_try_ms = inf if self._had_last_try else self._deadline_ms - margin_ms
                try_ms = min(line.next_try_ms, last_try_ms)
                too_late_ms = self._deadline_ms - margin_ms / 2
                if now_ms >= too_late_ms:
                    line.dequeue(self)  # or those behind it would run out of time in their turn
                elif now_ms < try_ms:
                    until_ms = min(try_ms, too_late_ms)
                elif line.has_room_for(self._costs):
                    self._had_last_try |= now_ms >= last_try_ms
                    self._take_turn(line, now_ms)
                    return None
            self._signal = room.new_signal()
            # A microsecond more, so that rounding can't leave a virtual clock just short of it.
            return self._signal, min(until_ms - now_ms + 0.001, _LONGEST_SLEEP_MS) / 1000

    def request_timeout_ms(self) -> float | None:
        if self._timeout_ms in (0, inf):
            return None
        return max(self._deadline_ms - self._room.now_ms(), 0.001)

    def is_granted(self, decision: Decision) -> bool:
        """Take note of a decision."""
        room = self._room
        with room.lock:
            line = self._line
            if line is None:
                if decision:
                    return True
                line = room.lines.setdefault(self._key, _Line(decision))
            now_ms = room.now_ms()
            line.round_trip_ms = min(now_ms - self._asked_ms, self._horizon_ms)
            if decision:
                line.width += 1
                line.remaining = {each.limit.bucket_id: each.remaining for each in decision.limits}
                line.backoff = 1.0
                line.next_try_ms = now_ms + _time_until_more_ms(decision)
                return True
            self._denial = line.last_denial = decision
            line.width = 1
            self._join(line)
            self._end_turn(line)
            if line.is_first(self):
                jitter = 1 + _JITTER * room.random_bytes(1)[0] / 255
                line.next_try_ms = now_ms + _pause_ms(decision, line.backoff) * jitter
                line.backoff = min(line.backoff * _BACKOFF, 1e9)
            return False

    def _margin_ms(self, line: _Line) -> float:
        """How long before the deadline the last try is: one cut short may be charged in vain."""
        return max(
            min(self._horizon_ms, self._timeout_ms / 4), _LAST_TRY_ROUND_TRIPS * line.round_trip_ms
        )

    def _join(self, line: _Line) -> None:
        self._line = line
        line.members[self.ticket] = self
        insort(line.queue, self, key=_ticket_of)

    def _take_turn(self, line: _Line, now_ms: float) -> None:
        self._asked_ms = now_ms
        self._has_turn = True
        line.asking += 1
        line.asked_for.update(self._costs)
        line.dequeue(self)

    def _end_turn(self, line: _Line) -> None:
        if self._has_turn:
            self._has_turn = False
            line.asking -= 1
            line.asked_for.subtract(self._costs)
            line.wake_first()


def _costs_by_bucket(limits: Sequence[Limit]) -> Counter[bytes]:
    costs: Counter[bytes] = Counter()
    for limit in limits:
        costs[limit.bucket_id] += limit.tokens_requested
        if costs[limit.bucket_id] > limit.rate_limit:
            raise ValueError(
                f"a cost of {costs[limit.bucket_id]} is above the limit of {limit!r}, so no wait "
                "can end in a grant: lower the cost or raise the rate"
            )
    return costs


def _pause_ms(denial: Decision, backoff: float) -> float:
    pauses_ms = []
    for outcome in denial.limits:
        if not outcome.passed:
            window_ms = outcome.limit.window_size_ms
            estimate_ms = window_ms * min(1, outcome.deficit / max(1, outcome.limit.rate_limit))
            longest_ms = max(estimate_ms, window_ms / _MIN_TRIES_PER_WINDOW)
            pauses_ms.append(min(max(estimate_ms, _MIN_PAUSE_MS) * backoff, longest_ms))
    pauses_ms += [
        outcome.guard.ttl_ms / _MIN_TRIES_PER_WINDOW
        for outcome in denial.guards
        if not outcome.passed
    ]
    return max(_MIN_PAUSE_MS, max(pauses_ms, default=_UNEXPLAINED_DENIAL_PAUSE_MS))


def _time_until_more_ms(grant: Decision) -> float:
    """A grant that emptied a bucket spares the next in line a certain denial."""
    return max(
        (
            outcome.limit.window_size_ms / max(1, outcome.limit.rate_limit)
            for outcome in grant.limits
            if not outcome.remaining
        ),
        default=0,
    )
