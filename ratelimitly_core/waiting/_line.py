"""The waiters for one bucket or guard, and what is known of when it will let one through."""

from abc import ABC, abstractmethod
from bisect import bisect_left, insort
from math import inf
from typing import Protocol

from .._values import RateLimitResult
from ..limits import Guard, Limit

_MIN_PAUSE_MS = 2
_BACKOFF = 1.5
_MAX_BACKOFF = 1e9
# Tokens can return at any moment of a window, so backing off further would waste much of the rate.
_MIN_TRIES_PER_WINDOW = 10
# Clients that were granted together should not all return in the same instant.
_JITTERED_MS = 100


class KnownGrants(Protocol):
    """What a store knows without asking: one client's own grants, or in a process all of them."""

    def used(self, limit: Limit, /, *, now_ms: float) -> int: ...

    def returned_by_ms(self, limit: Limit, tokens: float, /, *, now_ms: float) -> float: ...

    def wait_ms(self, limit: Limit, tokens: float, /, *, now_ms: float) -> float: ...


class Line(ABC):
    """It exists while any waiter needs its bucket or guard, even one that queues elsewhere."""

    def __init__(self, window_ms: float) -> None:
        self.window_ms = window_ms
        self.users = 0
        self.queue: list[int] = []
        self.denial: RateLimitResult | None = None
        # Set while a waiter that got no decision is waiting to ask again.
        self.outage_retry_ms: float | None = None
        self._asking = 0
        self._tokens_asked = 0
        # How many may ask at once. After a denial it is one, and doubles each round trip: one at
        # a time would never catch up with calls that come faster, or tell them of an outage.
        self._width = inf
        self._poll_ms = -inf

    def join(self, ticket: int) -> None:
        insort(self.queue, ticket)

    def quit(self, ticket: int) -> None:
        del self.queue[bisect_left(self.queue, ticket)]

    def has_earlier(self, ticket: int) -> bool:
        return bool(self.queue) and self.queue[0] < ticket

    def is_crowded(self, tokens: int, now_ms: float) -> bool:
        """Tries that overlap must all fit, or a cheap one could overtake a dear one."""
        return self._asking > 0 and (
            self._asking >= self._width or self._shortfall(self._tokens_asked + tokens, now_ms) > 0
        )

    def begin_try(self, tokens: int) -> None:
        self._asking += 1
        self._tokens_asked += tokens

    def end_try(self, tokens: int) -> None:
        self._asking -= 1
        self._tokens_asked -= tokens

    def forget_denial(self) -> None:
        """Let the waiters ask: tokens may be back early, or an old denial could hide an outage."""
        self._width += 1
        self._poll_ms = -inf

    def on_outage(self, retry_ms: float) -> None:
        self.forget_denial()
        self.outage_retry_ms = retry_ms
        self._width = 1

    def _passed(self) -> None:
        self._width += 1
        if not self.queue:
            self.denial = None

    def _denied(self, result: RateLimitResult, pause_ms: float, now_ms: float) -> None:
        self.denial = result
        self._width = 1
        self._poll_ms = now_ms + pause_ms

    @abstractmethod
    def _shortfall(self, tokens: int, now_ms: float) -> float:
        """How many of these tokens the bucket seems to lack."""

    @abstractmethod
    def next_try_ms(self, tokens: int, now_ms: float) -> float:
        """When a request for `tokens` is next worth sending."""

    @abstractmethod
    def on_reply(self, result: RateLimitResult, tokens: int, stretch: float, now_ms: float) -> bool:
        """Learn from a reply, and return whether this line denied it. `stretch` is the jitter."""


class GuardLine(Line):
    def __init__(self, guard: Guard) -> None:
        super().__init__(guard.ttl_ms)
        self._guard = guard

    def _shortfall(self, tokens: int, now_ms: float) -> float:
        return 0

    def next_try_ms(self, tokens: int, now_ms: float) -> float:
        return self._poll_ms

    def on_reply(self, result: RateLimitResult, tokens: int, stretch: float, now_ms: float) -> bool:
        guard = self._guard
        latencies_ms = [
            entry.current_latency_ms
            for entry in result.guards
            if entry.latency_tracker_id == guard.latency_tracker_id
        ]
        if not latencies_ms:
            return False
        if latencies_ms[0] < guard.threshold_ms:
            self._passed()
            self._poll_ms = -inf
            return False
        pause_ms = max(_MIN_PAUSE_MS, self.window_ms / _MIN_TRIES_PER_WINDOW)
        self._denied(result, pause_ms * stretch, now_ms)
        return True


class BucketLine(Line):
    """The store knows when some of the tokens return.

    What a reply shows in use beyond those is taken by others. That can return at any moment, so
    only then does the line poll.
    """

    def __init__(self, limit: Limit, grants: KnownGrants) -> None:
        super().__init__(limit.window_size_ms)
        self._limit = limit
        self._grants = grants
        self._taken_by_others: float | None = None
        self._backoff = 1.0
        self._slack_ms = 0.0

    def forget_denial(self) -> None:
        super().forget_denial()
        self._taken_by_others = -inf

    def _shortfall(self, tokens: int, now_ms: float) -> float:
        if self._taken_by_others is None:
            return tokens - self._limit.rate_limit
        own = self._grants.used(self._limit, now_ms=now_ms)
        return tokens + own + self._taken_by_others - self._limit.rate_limit

    def next_try_ms(self, tokens: int, now_ms: float) -> float:
        shortfall = self._shortfall(tokens, now_ms)
        # Without a denial, this line has nothing to show a waiter whose time runs out.
        if shortfall <= 0 or self.denial is None:
            return -inf
        returned_ms = self._grants.returned_by_ms(self._limit, shortfall, now_ms=now_ms)
        returned_ms += self._slack_ms
        if self._taken_by_others and self._taken_by_others > 0:
            return min(returned_ms, self._poll_ms)
        return returned_ms

    def on_reply(self, result: RateLimitResult, tokens: int, stretch: float, now_ms: float) -> bool:
        limit = self._limit
        entries = [each for each in result.resources if each.bucket_id == limit.bucket_id]
        if not entries:
            return False
        taken = entries[0].actual_rate
        deficit = sum(each.tokens_deficit for each in entries)
        token_ms = self.window_ms / limit.rate_limit
        if deficit:
            # A server may also deny a bucket that has room, as when the key's quota is used up.
            taken = max(taken, limit.rate_limit - tokens + deficit)
            estimate_ms = deficit * token_ms
            longest_ms = max(estimate_ms, self.window_ms / _MIN_TRIES_PER_WINDOW)
            pause_ms = min(max(estimate_ms, _MIN_PAUSE_MS) * self._backoff, longest_ms)
            self._denied(result, max(_MIN_PAUSE_MS, pause_ms) * stretch, now_ms)
            self._slack_ms = (stretch - 1) * min(token_ms, _JITTERED_MS)
            if not self._asking:  # tries that overlapped count as one
                self._backoff = min(self._backoff * _BACKOFF, _MAX_BACKOFF)
        else:
            self._passed()
            self._backoff = 1.0
            self._poll_ms = now_ms + token_ms
        self._taken_by_others = taken - self._grants.used(limit, now_ms=now_ms)
        return deficit > 0
