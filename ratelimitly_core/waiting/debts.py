"""Costs that are known only after the work, and so can't be refused.

The protocol has no way to overdraw a bucket. So `pay_what_fits` charges what it can now, and
`Debts` charges the rest as tokens return, ahead of every waiter for that bucket.

A payment that gets no answer is still owed. It may then be charged twice, which is the safe error.
"""

from collections.abc import Callable, Collection, Iterable
from functools import partial
from heapq import heappop, heappush
from math import inf
from typing import Any

from .._values import RateLimitResult
from ..arguments import Amount, Query
from ..checks import U16_MAX
from ..errors import NoDecision
from ..limits import Limit
from ..no_decision import RETRY_PAUSE_MS
from ..settling import MOST_WINDOWS_OWED, Spent
from ..steps import Steps
from ._room import WaitingRoom

_MAX_BUCKETS = 4096
_WINDOWS_UNTIL_LAPSE = 10
_SHORTEST_LIFE_MS = 60_000
# One for the whole cost, one for what fits, and one in case another process was quicker.
_TRIES_AT_ONCE = 3
# If only the replies are being lost, each try is charged. So tries without an answer get rarer.
_LONGEST_RETRY_PAUSE_MS = 4000
_MIN_PAUSE_MS = 5
_MIN_TRIES_PER_WINDOW = 10


class _Debt:
    def __init__(self, limit: Limit, owed: int = 0) -> None:
        self.limit = limit
        self.owed = owed
        self.asked = 0
        self.most_at_once = min(limit.rate_limit, U16_MAX)
        self.fits = self.most_at_once
        self.lapses_ms = inf
        self.retry_pause_ms = RETRY_PAUSE_MS

    def take_payment(self) -> Limit:
        self.asked = min(self.owed, self.fits)
        self.owed -= self.asked
        return self.limit.cost(self.asked * self.limit.unit)

    def settle(self, result: RateLimitResult | None) -> bool:
        """Returns whether this bucket denied the payment. `fits` is then what it had room for."""
        asked, self.asked = self.asked, 0
        if result is not None and result.success:
            return False
        self.owed += asked
        if result is None:
            return False
        bucket_id = self.limit.bucket_id
        deficit = sum(e.tokens_deficit for e in result.resources if e.bucket_id == bucket_id)
        if deficit:
            self.fits = max(0, asked - deficit)
        return deficit > 0


def pay_what_fits(
    amounts: Iterable[Amount], take: Callable[[Query], Any], owe: Callable[[list[Amount]], None]
) -> Steps[Spent]:
    """One `spend`. However it ends, `owe` is given the rest. It may raise `NoDecision`."""
    debts = [_Debt(*amount) for amount in amounts]
    try:
        yield from _pay(debts, take)
    finally:
        # A payment that was cancelled on its way has most likely arrived.
        if unpaid := [(debt.limit, debt.owed) for debt in debts if debt.owed]:
            owe(unpaid)
    return "unpaid" if unpaid else "charged"


def _pay(debts: list[_Debt], take: Callable[[Query], Any]) -> Steps[None]:
    for _ in range(_TRIES_AT_ONCE):
        paying = [debt for debt in debts if debt.owed and debt.fits]
        if not paying:
            return
        try:
            decision = yield partial(take, ([it.take_payment() for it in paying], (), None, None))
        except NoDecision:
            for debt in paying:
                debt.settle(None)
            raise
        denials = [debt.settle(decision._result) for debt in paying]
        if not any(denials):
            return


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
        self._is_closing = False

    def __len__(self) -> int:
        return len(self._debts)

    @property
    def due_ms(self) -> float:
        """When to call `take_payments`. It is infinite while there is nothing to send."""
        return self._due[0][0] if self._due else inf

    def add(self, limit: Limit, tokens: int, *, now_ms: float) -> None:
        """Owe a bucket `tokens` more, counted in its units. What passes a bound is forgiven."""
        debt = self._debts.get(limit.bucket_id)
        if debt is None:
            if len(self._debts) >= _MAX_BUCKETS or not limit.rate_limit:
                self._forgiven[limit.name] = None
                return
            debt = self._debts[limit.bucket_id] = _Debt(limit)
            heappush(self._due, (now_ms, limit.bucket_id))
            self._room._reserve(limit)
        allowed = MOST_WINDOWS_OWED * limit.rate_limit - debt.owed - debt.asked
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

    def settle(self, payment: Limit, result: RateLimitResult | None, *, now_ms: float) -> None:
        """Give the reply to a payment's request, if it had one. Repeating that does no harm."""
        debt = self._debts.get(payment.bucket_id)
        if debt is None or not debt.asked:
            return
        was_denied = debt.settle(result)
        was_paid = result is not None and result.success
        pause_ms: float = debt.retry_pause_ms
        if result is None:
            self._room._release(payment)  # or the waiters would never learn of the outage
            debt.retry_pause_ms = min(2 * debt.retry_pause_ms, _LONGEST_RETRY_PAUSE_MS)
        elif was_paid or was_denied:
            debt.retry_pause_ms = RETRY_PAUSE_MS
            expected_ms = self._room._note_payment(payment, result, now_ms=now_ms)
            # Other clients' tokens return at times that this one can't know.
            longest_ms = payment.window_size_ms / _MIN_TRIES_PER_WINDOW
            pause_ms = max(_MIN_PAUSE_MS, min(expected_ms - now_ms, longest_ms))
        if was_denied and debt.fits:
            pause_ms = 0
        else:
            debt.fits = debt.most_at_once
            if self._is_closing:
                pause_ms = 0 if was_paid else inf
        if debt.owed:
            heappush(self._due, (now_ms + pause_ms, payment.bucket_id))
        else:
            self._close(debt)

    def pay_now(self, *, now_ms: float) -> None:
        """For a client that is closing: pay what fits now, and then nothing more."""
        self._is_closing = True
        self._due = sorted((now_ms, bucket_id) for _, bucket_id in self._due)

    def recover(self, room: WaitingRoom, paying: Collection[bytes], *, now_ms: float) -> None:
        """Go on in a new room, perhaps after an exception. `paying` has the payments under way."""
        self._room, self._due = room, []
        for bucket_id, debt in list(self._debts.items()):
            room._reserve(debt.limit)
            if not (debt.asked and bucket_id in paying):
                debt.settle(None)
                heappush(self._due, (now_ms, bucket_id))

    def take_forgiven(self) -> list[str]:
        """The names of the limits that have had tokens forgiven since the last call."""
        forgiven, self._forgiven = self._forgiven, {}
        return list(forgiven)

    def take_all(self) -> list[Amount]:
        """Give up all that is owed, payments under way included."""
        debts = list(self._debts.values())
        self._due = []
        for debt in debts:
            self._close(debt)
        return [(debt.limit, debt.owed + debt.asked) for debt in debts]

    def _close(self, debt: _Debt) -> None:
        del self._debts[debt.limit.bucket_id]
        self._room._release(debt.limit)
