"""Who may ask next.

Each bucket and guard that some waiter needs has a line. A waiter asks when none of its lines
holds it. A line holds it behind an earlier ticket, while earlier tries have yet to be answered,
and until tokens can be expected.

A waiter that is held queues in the one line that will hold it longest, and keeps its ticket when
it moves to another. So an exhausted user waits in that user's line and holds up nobody, and a
crowd behind one shared bucket asks as one, whatever else each of them needs.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from math import inf

from .._values import RateLimitResult
from ..arguments import Amount, amounts_of
from ..checks import BadValue, require_number
from ..decision import Decision
from ..ledger import OwnGrants
from ..limits import Guard, Limit
from ..no_decision import RETRY_PAUSE_MS
from ._line import BucketLine, GuardLine, KnownGrants, Line
from ._steps import Ask, GiveUp, Sleep, Step

_UNEXPLAINED_DENIAL_PAUSE_MS = 250
_JITTER = 0.1
_LAST_TRY_ROUND_TRIPS = 3
# Two busy lines could pass a waiter back and forth for ever.
_MOVES_BEFORE_KEEPING_A_PLACE = 3
_ASK_WITHOUT_TIMEOUT = Ask(None)
_DEBTS_TICKET = 0  # before every waiter's

_Key = bytes | Guard


class _RoomWaiter:
    def __init__(
        self,
        ticket: int,
        limits: Sequence[Limit],
        guards: Sequence[Guard],
        timeout_ms: float,
        horizon_ms: float,
        outlasts_outages: bool,
        now_ms: float,
    ) -> None:
        self.ticket = ticket
        self.limits = limits
        self.guards = guards
        self.timeout_ms = timeout_ms
        self.deadline_ms = now_ms + timeout_ms
        self.horizon_ms = horizon_ms
        self.needs: list[tuple[_Key, Line, int]] = []  # with the tokens wanted of each
        self.queued_in: list[Line] = []
        self.moves = 0
        self.asked_ms: float | None = None  # while it is asking
        self.rests_until_ms = -inf
        self.had_last_try = False
        self.outlasts_outages = outlasts_outages
        self.own_denial: RateLimitResult | None = None
        self.lines_denial: RateLimitResult | None = None


class WaitingRoom:
    """The `acquire` calls of one client, as a pure state machine. It is not thread-safe.

    A call `enter`s, and then follows `next_step` until it is granted or told to give up. After
    each input, wake the sleepers that `take_woken` names.

    Args:
        random_bytes: Returns that many random bytes, as `os.urandom` does. They spread the tries.
        grants: A record that the room's owner keeps up, such as an `OwnGrants`. It tells when
            tokens return. Without one, the room records its own waiters' grants.
    """

    def __init__(
        self, *, random_bytes: Callable[[int], bytes], grants: KnownGrants | None = None
    ) -> None:
        self._random_bytes = random_bytes
        self._own_grants = OwnGrants()
        self._grants = grants or self._own_grants
        self._lines: dict[_Key, Line] = {}
        self._waiters: dict[int, _RoomWaiter] = {}
        self._woken: list[int] = []
        self._last_ticket = 0
        self._round_trip_ms = 0.0

    @property
    def is_empty(self) -> bool:
        """Whether every waiter has left, and no line remains."""
        return not (self._waiters or self._lines)

    def enter(
        self,
        limits: Sequence[Limit],
        guards: Sequence[Guard] = (),
        *,
        now_ms: float,
        horizon_ms: float,
        timeout_ms: float = inf,
        outlasts_outages: bool = False,
    ) -> int:
        """Begin a wait and return its ticket.

        Args:
            limits: The limits that the waiter needs at one moment.
            guards: The guards that must pass then.
            now_ms: When the wait began.
            horizon_ms: How long one request can take.
            timeout_ms: The longest wait. 0 allows one request.
            outlasts_outages: Whether the waiter calls `undecided`, and not `leave`, if its request
                gets no answer.

        Raises:
            ValueError: The timeout is negative, or a cost is above its limit. Nothing has changed.
        """
        require_number("timeout", timeout_ms, zero_allowed=True)
        costs = _costs_by_bucket(limits)
        self._last_ticket += 1
        waiter = _RoomWaiter(
            self._last_ticket, limits, guards, timeout_ms, horizon_ms, outlasts_outages, now_ms
        )
        self._waiters[waiter.ticket] = waiter
        for key, (limit, tokens) in costs.items():
            line = self._lines.get(key) or BucketLine(limit, self._grants)
            self._need(waiter, key, line, tokens)
        for guard in dict.fromkeys(guards):
            self._need(waiter, guard, self._lines.get(guard) or GuardLine(guard), 0)
        return waiter.ticket

    def next_step(self, ticket: int, *, now_ms: float) -> Step:
        """What a waiter that is not asking does now. Calling it early does no harm."""
        waiter = self._waiters[ticket]
        if waiter.asked_ms is not None:
            raise RuntimeError("this waiter is asking: call decided() or leave() first")
        holder, try_ms, is_blocked = self._longest_hold(waiter, now_ms)
        if holder is not None:
            waiter.lines_denial = holder.denial or waiter.lines_denial
        denial = waiter.own_denial or waiter.lines_denial
        if any(line.outage_retry_ms is not None for _, line, _ in waiter.needs):
            if not waiter.outlasts_outages:
                return self._ask(waiter, now_ms)  # it must not wait behind those that do
            denial = None  # which is older than the outage
        if denial is None and not is_blocked and now_ms >= try_ms:
            return self._ask(waiter, now_ms)

        margin_ms = self._margin_ms(waiter)
        last_try_ms = waiter.deadline_ms - margin_ms
        if denial is None:
            # Only a server's denial may end the wait, so in the end it asks out of turn.
            if now_ms >= last_try_ms:
                return self._ask(waiter, now_ms)
            latest_ms = last_try_ms
        elif now_ms >= waiter.deadline_ms:
            self.leave(ticket)
            decision = Decision(denial, waiter.limits, waiter.guards)
            decision._waits = partial(self._grants.wait_ms, now_ms=now_ms)
            decision._known_waits()
            return GiveUp(decision)
        elif now_ms >= (too_late_ms := waiter.deadline_ms - margin_ms / 2):
            self._quit_lines(waiter, [])  # or those behind it would run out of time in their turn
            return Sleep(waiter.deadline_ms)
        elif is_blocked:
            latest_ms = waiter.deadline_ms
        elif now_ms >= try_ms or (now_ms >= last_try_ms and not waiter.had_last_try):
            waiter.had_last_try |= now_ms >= last_try_ms
            return self._ask(waiter, now_ms)
        else:
            latest_ms = too_late_ms if waiter.had_last_try else last_try_ms

        self._queue(waiter, holder, inf if is_blocked else try_ms - now_ms)
        # Only the first in a line watches the clock. The others are woken when they are first.
        is_first = holder is None or not holder.has_earlier(ticket)
        return Sleep(min(try_ms, latest_ms) if is_first and try_ms > now_ms else latest_ms)

    def decided(self, ticket: int, result: RateLimitResult, *, now_ms: float) -> None:
        """Give the reply to a waiter's request. After a grant the waiter has left."""
        waiter = self._waiters[ticket]
        if waiter.asked_ms is None:
            raise RuntimeError("this waiter was not told to ask: call next_step() first")
        self._round_trip_ms = now_ms - waiter.asked_ms
        self._end_try(waiter)
        for _, line, _ in waiter.needs:
            line.outage_retry_ms = None
        if result.success:
            self._record(waiter.limits, now_ms)
            for _, line, tokens in waiter.needs:
                if line.users > 1:  # else the line ends here, and the reply need not be read
                    line.on_reply(result, tokens, 1, now_ms)
            self.leave(ticket)
            return
        waiter.own_denial = result
        stretch = 1 + _JITTER * self._random_bytes(1)[0] / 255
        denied = [
            line.on_reply(result, tokens, stretch, now_ms) for _, line, tokens in waiter.needs
        ]
        if any(denied):
            self._queue(waiter, self._longest_hold(waiter, now_ms)[0], inf)
        else:
            waiter.rests_until_ms = now_ms + _UNEXPLAINED_DENIAL_PAUSE_MS * stretch

    def undecided(self, ticket: int, *, now_ms: float) -> bool:
        """Say that a waiter's request got no answer.

        Returns:
            Whether it has time for another try, and so keeps its place. If not, it has left.
        """
        waiter = self._waiters[ticket]
        if now_ms >= waiter.deadline_ms - self._margin_ms(waiter):
            self.leave(ticket, no_decision=True)
            return False
        self._end_try(waiter)
        waiter.own_denial = waiter.lines_denial = None
        if not waiter.needs:
            waiter.rests_until_ms = now_ms + RETRY_PAUSE_MS
            return True
        # The line that most waiters share keeps the most of them in order.
        line = max((line for _, line, _ in waiter.needs), key=lambda line: line.users)
        if line.outage_retry_ms is None:
            self._woken += line.queue
        line.on_outage(now_ms + RETRY_PAUSE_MS)
        self._queue(waiter, line, inf)
        return True

    def leave(self, ticket: int, *, no_decision: bool = False) -> None:
        """End a wait, if it hasn't ended. `no_decision` says that its request got no answer."""
        waiter = self._waiters.pop(ticket, None)
        if waiter is None:
            return
        if waiter.asked_ms is not None:
            self._end_try(waiter)
        if waiter.queued_in:
            self._quit_lines(waiter, [])
        for key, line, _ in waiter.needs:
            line.users -= 1
            if not line.users:
                del self._lines[key]
            elif no_decision:
                line.forget_denial()

    def tokens_returned(self, limits: Iterable[Limit] | None = None) -> None:
        """Have the waiters for these buckets, or for anything, ask again, as after a refund."""
        for key in list(self._lines) if limits is None else [each.bucket_id for each in limits]:
            if line := self._lines.get(key):
                line.forget_denial()
                self._woken += line.queue[:1]

    def take_woken(self) -> list[int]:
        """The tickets of the waiters whose next step may have changed."""
        woken, self._woken = self._woken, []
        return woken

    # For `Debts`, which shares these lines

    def _reserve(self, limit: Limit) -> None:
        """Give a debt the first place in its bucket's line, if it hasn't got it."""
        line = self._lines.setdefault(limit.bucket_id, BucketLine(limit, self._grants))
        if _DEBTS_TICKET not in line.queue[:1]:
            line.users += 1
            line.join(_DEBTS_TICKET)

    def _release(self, limit: Limit) -> None:
        """Give up the place that `_reserve` took, if it did."""
        line = self._lines.get(limit.bucket_id)
        if line is not None and _DEBTS_TICKET in line.queue[:1]:
            line.quit(_DEBTS_TICKET)
            self._woken += line.queue[:1]
            line.users -= 1
            if not line.users:
                del self._lines[limit.bucket_id]

    def _note_payment(self, payment: Limit, result: RateLimitResult, *, now_ms: float) -> float:
        """Learn from the reply to a debt that has its place. Returns when to expect more tokens."""
        if result.success:
            self._record([payment], now_ms)
        line = self._lines[payment.bucket_id]
        line.on_reply(result, payment.tokens_requested, 1, now_ms)
        return line.next_try_ms(1, now_ms)

    # The lines

    def _record(self, limits: Sequence[Limit], now_ms: float) -> None:
        own = self._own_grants
        if self._grants is own and own.enter(limits, asked_ms=now_ms, now_ms=now_ms):
            own.catch_up(now_ms)

    def _need(self, waiter: _RoomWaiter, key: _Key, line: Line, tokens: int) -> None:
        self._lines[key] = line
        line.users += 1
        waiter.needs.append((key, line, tokens))

    def _longest_hold(self, waiter: _RoomWaiter, now_ms: float) -> tuple[Line | None, float, bool]:
        """The line that holds a waiter longest, when it may try, and whether others go first."""
        holder, try_ms, is_blocked = None, -inf, False
        for _, line, tokens in waiter.needs:
            line_ms = line.next_try_ms(tokens, now_ms)
            if line.outage_retry_ms is not None:
                line_ms = line.outage_retry_ms
            blocks = line.has_earlier(waiter.ticket) or line.is_crowded(tokens, now_ms)
            is_blocked |= blocks
            if (blocks or line_ms > now_ms) and (holder is None or line_ms > try_ms):
                holder, try_ms = line, line_ms
        return holder, max(try_ms, waiter.rests_until_ms), is_blocked

    def _margin_ms(self, waiter: _RoomWaiter) -> float:
        """How long before the deadline the last try is: one cut short may be charged in vain."""
        round_trip_ms = min(self._round_trip_ms, waiter.horizon_ms)
        return max(
            min(waiter.horizon_ms, waiter.timeout_ms / 4), _LAST_TRY_ROUND_TRIPS * round_trip_ms
        )

    def _ask(self, waiter: _RoomWaiter, now_ms: float) -> Ask:
        if waiter.queued_in:
            self._quit_lines(waiter, [])
        waiter.asked_ms = now_ms
        for _, line, tokens in waiter.needs:
            line.begin_try(tokens)
        if waiter.timeout_ms in (0, inf):
            return _ASK_WITHOUT_TIMEOUT
        return Ask(max(waiter.deadline_ms - now_ms, 0.001))

    def _end_try(self, waiter: _RoomWaiter) -> None:
        waiter.asked_ms = None
        for _, line, tokens in waiter.needs:
            line.end_try(tokens)
            self._woken += line.queue[:1]

    def _queue(self, waiter: _RoomWaiter, holder: Line | None, wait_ms: float) -> None:
        if holder is None:
            self._quit_lines(waiter, [])
            return
        if holder not in waiter.queued_in:
            waiter.moves += bool(waiter.queued_in)
            waiter.queued_in.append(holder)
            holder.join(waiter.ticket)
        keeps_places = waiter.moves >= _MOVES_BEFORE_KEEPING_A_PLACE
        kept = [line for line in waiter.queued_in if keeps_places and wait_ms <= line.window_ms]
        self._quit_lines(waiter, [holder, *kept])

    def _quit_lines(self, waiter: _RoomWaiter, but: list[Line]) -> None:
        for line in waiter.queued_in:
            if line not in but:
                was_first = not line.has_earlier(waiter.ticket)
                line.quit(waiter.ticket)
                if was_first:
                    self._woken += line.queue[:1]
        waiter.queued_in = [line for line in waiter.queued_in if line in but]


def _costs_by_bucket(limits: Sequence[Limit]) -> dict[bytes, Amount]:
    """A cost of 0 only reads, and needs no line."""
    costs = {key: amount for key, amount in amounts_of(limits, "acquire").items() if amount[1]}
    for limit, tokens in costs.values():
        if tokens > limit.rate_limit:
            raise BadValue(
                f"a cost of {tokens * limit.unit} is above the limit of {limit!r}, so no wait can "
                "end in a grant: lower the cost or raise the rate"
            )
    return costs
