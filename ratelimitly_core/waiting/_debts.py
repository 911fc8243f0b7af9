"""Costs that are known only after the work, and so can't be refused.

The protocol has no way to overdraw a bucket. So a `Bill` charges what fits now, and `Debts`
charges the rest as tokens return, ahead of every waiter for that bucket.

Tokens are struck off when their request is made, and owed again only once it is certain that they
were not taken. Whatever goes wrong in between, nothing is charged twice.
"""

from collections.abc import Iterable
from heapq import heappop, heappush
from math import inf

from .._checks import U16_MAX
from ..engine import Complete
from ..limits import Limit
from ._room import WaitingRoom

Owed = tuple[Limit, int]
"""A bucket, and the tokens that it is owed, counted as on the wire."""

_MAX_BUCKETS = 4096
_MAX_WINDOWS_OWED = 2
_WINDOWS_UNTIL_LAPSE = 10
_SHORTEST_LIFE_MS = 60_000
# One for the whole cost, one for what fits, and one in case another process was quicker.
_TRIES_FOR_A_BILL = 3
_PAUSE_WITHOUT_A_CAUSE_MS = 250
_MIN_PAUSE_MS = 5
_MIN_TRIES_PER_WINDOW = 10


class _Debt:
    def __init__(self, limit: Limit) -> None:
        self.limit = limit
        self.owed = 0
        self.asked = 0
        self.most_at_once = min(limit.rate_limit, U16_MAX)
        self.fits = self.most_at_once
        self.lapses_ms = inf

    def take_payment(self) -> Limit:
        self.asked = min(self.owed, self.fits)
        self.owed -= self.asked
        return self.limit.cost(self.asked * self.limit.unit)

    def settle(self, outcome: Complete) -> bool:
        """Returns whether this bucket denied the payment. `fits` is then what it had room for."""
        asked, self.asked = self.asked, 0
        result = outcome.result
        if result is None:
            self.owed += 0 if outcome.may_have_charged else asked
            return False
        if result.success:
            return False
        self.owed += asked
        bucket_id = self.limit.bucket_id
        deficit = sum(e.tokens_deficit for e in result.resources if e.bucket_id == bucket_id)
        if deficit:
            self.fits = max(0, asked - deficit)
        return deficit > 0


class Bill:
    """One `spend` call. Send each `next_payment` and `settle` it, then hand on what is `unpaid`."""

    def __init__(self, limits: Iterable[Limit]) -> None:
        self._debts: dict[bytes, _Debt] = {}
        for limit in limits:
            if not isinstance(limit, Limit):
                raise TypeError(
                    f"spend() takes only limits, not {type(limit).__name__}: pass them one by "
                    "one, and give a guard's latency to report()"
                )
            self._debts.setdefault(limit.bucket_id, _Debt(limit)).owed += limit.tokens_requested
        self._tries_left = _TRIES_FOR_A_BILL
        self._is_in_doubt = False

    def next_payment(self) -> list[Limit]:
        """The limits for one request, or none when no more can be charged now."""
        if not self._tries_left:
            return []
        self._tries_left -= 1
        return [debt.take_payment() for debt in self._debts.values() if debt.owed and debt.fits]

    def settle(self, outcome: Complete) -> None:
        """Give the outcome of the request for the last payment."""
        self._is_in_doubt = outcome.result is None
        denials = [debt.settle(outcome) for debt in self._debts.values() if debt.asked]
        if not any(denials):
            self._tries_left = 0

    @property
    def unpaid(self) -> list[Owed]:
        """What is certain not to have been charged, for `Debts.add`."""
        return [(debt.limit, debt.owed) for debt in self._debts.values() if debt.owed]

    @property
    def is_paid(self) -> bool:
        """Whether a server has granted all of it."""
        return not (self._is_in_doubt or self.unpaid)


class Debts:
    """What one client owes, as a pure state machine. It is not thread-safe.

    At `due_ms`, send each of `take_payments` as a request of its own, and `settle` it. After each
    input, wake the sleepers that the room's `take_woken` names.
    """

    def __init__(self, room: WaitingRoom) -> None:
        self._room = room
        self._debts: dict[bytes, _Debt] = {}
        # Each debt is either here, once, or waiting for the outcome of a payment.
        self._due: list[tuple[float, bytes]] = []
        self._forgiven: dict[str, None] = {}

    @property
    def due_ms(self) -> float:
        """When to call `take_payments`. It is infinite while there is nothing to send."""
        return self._due[0][0] if self._due else inf

    def add(self, limit: Limit, tokens: int, *, now_ms: float) -> None:
        """Owe a bucket `tokens` more, counted as on the wire. What passes a bound is forgiven."""
        debt = self._debts.get(limit.bucket_id)
        if debt is None:
            if len(self._debts) >= _MAX_BUCKETS or not limit.rate_limit:
                self._forgiven[limit.name] = None
                return
            debt = self._debts[limit.bucket_id] = _Debt(limit)
            heappush(self._due, (now_ms, limit.bucket_id))
            self._room._reserve(limit)
        allowed = _MAX_WINDOWS_OWED * limit.rate_limit - debt.owed - debt.asked
        if tokens > allowed:
            self._forgiven[limit.name] = None
        debt.owed += min(tokens, allowed)
        life_ms = max(_WINDOWS_UNTIL_LAPSE * limit.window_size_ms, _SHORTEST_LIFE_MS)
        debt.lapses_ms = now_ms + life_ms

    def take_payments(self, *, now_ms: float) -> list[Limit]:
        """The payments to send now, one for each bucket."""
        payments = []
        while self.due_ms <= now_ms:
            debt = self._debts[heappop(self._due)[1]]
            if now_ms >= debt.lapses_ms:
                self._forgiven[debt.limit.name] = None
                self._close(debt)
            else:
                self._room._reserve(debt.limit)
                payments.append(debt.take_payment())
        return payments

    def settle(self, payment: Limit, outcome: Complete, *, now_ms: float) -> None:
        """Give the outcome of a payment's request. Repeating that does no harm."""
        debt = self._debts.get(payment.bucket_id)
        if debt is None or not debt.asked:
            return
        was_denied = debt.settle(outcome)
        result = outcome.result
        pause_ms: float = _PAUSE_WITHOUT_A_CAUSE_MS
        if result is None:
            self._room._release(payment)  # or the waiters would never learn of the outage
        elif result.success or was_denied:
            expected_ms = self._room._note_payment(payment, result, now_ms=now_ms)
            # Tokens that this process spent outside the room return at times that it can't know.
            longest_ms = payment.window_size_ms / _MIN_TRIES_PER_WINDOW
            pause_ms = max(_MIN_PAUSE_MS, min(expected_ms - now_ms, longest_ms))
        if was_denied and debt.fits:
            pause_ms = 0
        else:
            debt.fits = debt.most_at_once
        if debt.owed:
            heappush(self._due, (now_ms + pause_ms, payment.bucket_id))
        else:
            self._close(debt)

    def take_forgiven(self) -> list[str]:
        """The names of the limits that have had tokens forgiven since the last call."""
        forgiven, self._forgiven = self._forgiven, {}
        return list(forgiven)

    def take_all(self) -> list[Owed]:
        """Give up what is owed, for the debts of a room that replaces this one.

        It is safe even if another method has been cut short. Use this object no further.
        """
        taken = []
        for debt in list(self._debts.values()):
            owed, debt.owed = debt.owed, 0
            if owed:
                taken.append((debt.limit, owed))
        return taken

    def _close(self, debt: _Debt) -> None:
        del self._debts[debt.limit.bucket_id]
        self._room._release(debt.limit)
