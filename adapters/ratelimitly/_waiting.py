"""The order and pace of `acquire` calls, for every runtime.

A call asks at once, unless others wait for the same buckets. A denial puts it in their line, where
only the first in line asks.
"""

import itertools
import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence
from math import inf
from typing import Protocol

from ratelimitly_core import Decision, Denied, Guard, Limit

_MIN_PAUSE_MS = 2
_UNEXPLAINED_DENIAL_PAUSE_MS = 250
_BACKOFF = 1.5
_JITTER = 0.1
# Tokens can return at any moment of a window, so backing off further would waste much of the rate.
_MIN_TRIES_PER_WINDOW = 10
_LONGEST_SLEEP_MS = 3_600_000  # platforms refuse timeouts that are too long


class Signal(Protocol):
    def set(self) -> object: ...


class _Line:
    def __init__(self, denial: Decision) -> None:
        self.waits: OrderedDict[int, Wait] = OrderedDict()
        self.last_denial = denial
        self.next_try_ms = -inf
        self.backoff = 1.0

    def first(self) -> "Wait":
        return next(iter(self.waits.values()))

    def join(self, wait: "Wait") -> None:
        """Denials can come out of order, so later arrivals may have to go behind this one."""
        later = list(itertools.takewhile(lambda ticket: ticket > wait.ticket, reversed(self.waits)))
        self.waits[wait.ticket] = wait
        for ticket in reversed(later):
            self.waits.move_to_end(ticket)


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
                for wait in line.waits.values():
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
        _refuse_impossible(limits)
        self._room = room
        self._key = frozenset([*(limit.bucket_id for limit in limits), *guards])
        self.ticket = next(room.tickets)
        self._timeout_ms = timeout_ms
        self._deadline_ms = room.now_ms() + timeout_ms
        # The last try comes early enough to be answered: one cut short may be charged for nothing.
        margin_ms = min(horizon_ms, timeout_ms / 4)
        self._last_try_ms = self._deadline_ms - margin_ms
        self._too_late_ms = self._deadline_ms - margin_ms / 2
        self._line: _Line | None = None
        self._denial: Decision | None = None
        self._signal: Signal | None = None

    def __enter__(self) -> "Wait":
        return self

    def __exit__(self, *exc_info: object) -> None:
        with self._room.lock:
            line = self._line
            if line is not None:
                line.waits.pop(self.ticket, None)
                if line.waits:
                    line.first().wake()
                else:
                    del self._room.lines[self._key]

    def wake(self) -> None:
        if self._signal is not None:
            self._signal.set()

    def pause(self) -> tuple[Signal, float] | None:
        """What to sleep on and for how many seconds, or `None` to ask now. May raise `Denied`."""
        room = self._room
        with room.lock:
            if self._line is None and self._key in room.lines:
                self._join(room.lines[self._key])
            line = self._line
            if line is None or room.closed:
                return None
            now_ms = room.now_ms()
            if now_ms >= self._deadline_ms:
                raise Denied(line.last_denial if self._denial is None else self._denial)
            until_ms = self._deadline_ms
            if line.first() is self and now_ms < self._too_late_ms:
                try_ms = min(line.next_try_ms, self._last_try_ms)
                if now_ms >= try_ms:
                    if now_ms >= self._last_try_ms:
                        self._last_try_ms = inf
                    return None
                until_ms = min(until_ms, try_ms)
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
            if decision:
                if line is not None:
                    line.backoff = 1.0
                    line.next_try_ms = room.now_ms() + _time_until_more_ms(decision)
                return True
            if line is None:
                line = room.lines.setdefault(self._key, _Line(decision))
                self._join(line)
            self._denial = line.last_denial = decision
            if line.first() is self:
                jitter = 1 + _JITTER * room.random_bytes(1)[0] / 255
                line.next_try_ms = room.now_ms() + _pause_ms(decision, line.backoff) * jitter
                line.backoff = min(line.backoff * _BACKOFF, 1e9)
            return False

    def _join(self, line: _Line) -> None:
        self._line = line
        line.join(self)


def _refuse_impossible(limits: Sequence[Limit]) -> None:
    costs: Counter[bytes] = Counter()
    for limit in limits:
        costs[limit.bucket_id] += limit.tokens_requested
        if costs[limit.bucket_id] > limit.rate_limit:
            raise ValueError(
                f"a cost of {costs[limit.bucket_id]} is above the limit of {limit!r}, so no wait "
                "can end in a grant: lower the cost or raise the rate"
            )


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
