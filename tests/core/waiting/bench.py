"""A waiting room on a bench: by hand in `Desk`, and with a server and a clock in `Crowd`."""

from heapq import heappop, heappush
from itertools import count
from math import inf

from ratelimitly_core import Guard, GuardResult, Limit, RateLimitResult, ResourceResult
from ratelimitly_core.ledger import Ledger
from ratelimitly_core.waiting import Ask, GiveUp, WaitingRoom

# Not zero, so that adding a time and subtracting it give different results.
START = 1_000_000
HORIZON_MS = 60


def split(items):
    return [[each for each in items if isinstance(each, kind)] for kind in (Limit, Guard)]


def reply(*entries):
    """From `(limit, used, deficit)` and `(guard, latency)` entries."""
    guards = tuple(
        GuardResult(guard.latency_tracker_id, guard.threshold_ms, ms, ms < guard.threshold_ms)
        for guard, ms in (each for each in entries if len(each) == 2)
    )
    resources = tuple(
        ResourceResult(limit.bucket_id, deficit, used)
        for limit, used, deficit in (each for each in entries if len(each) == 3)
    )
    granted = all(each.passed for each in guards) and not any(e.tokens_deficit for e in resources)
    return RateLimitResult(granted and bool(entries), 1, True, guards, resources)


class Desk:
    """Times count from its making. `luck`, from 0 to 255, is every random byte."""

    def __init__(self, luck=0):
        self.time = 0
        self.room = WaitingRoom(random_bytes=lambda size: bytes([luck] * size))

    def at(self, time):
        assert time >= self.time
        self.time = time
        return self

    def enter(self, *items, **options):
        now_ms = START + self.time
        return self.room.enter(*split(items), now_ms=now_ms, horizon_ms=HORIZON_MS, **options)

    def step(self, ticket):
        return self.room.next_step(ticket, now_ms=START + self.time)

    def asks(self, ticket):
        return isinstance(self.step(ticket), Ask)

    def sleeps_until(self, ticket):
        return round(self.step(ticket).until_ms - START, 6)

    def answer(self, ticket, *entries):
        self.room.decided(ticket, reply(*entries), now_ms=START + self.time)

    def try_once(self, *entries, **options):
        """Enter for the limits and guards of `entries`, ask, and get those as the reply."""
        ticket = self.enter(*[each[0] for each in entries], **options)
        assert self.asks(ticket)
        self.answer(ticket, *entries)
        return ticket

    def woken(self):
        return sorted(set(self.room.take_woken()))


class Crowd:
    """Callers that follow their rooms' steps exactly, against one ledger."""

    def __init__(self, rtt_ms=2, clients=1):
        self.rooms = [WaitingRoom(random_bytes=lambda size: b"\x80") for _ in range(clients)]
        self.server = Ledger(100_000, 100)
        self.now_ms = 0
        self.requests = 0
        self.ends = []  # (time, name, "granted" or "denied" or "cancelled")
        self._rtt_ms = rtt_ms
        self._actions = []
        self._order = count()
        self._sleepers = {}

    def at(self, at_ms, action):
        if at_ms < inf:
            heappush(self._actions, (at_ms, next(self._order), action))

    def run(self, until_ms=inf):
        for _ in range(1_000_000):
            if not self._actions or self._actions[0][0] > until_ms:
                return
            self.now_ms, _, action = heappop(self._actions)
            action()
        raise AssertionError("it never ends")

    def granted(self):
        return [name for _, name, how in self.ends if how == "granted"]

    def acquire(self, name, *items, at=None, timeout=inf, cancel_after=inf, client=0, then=None):
        room, (limits, guards) = self.rooms[client], split(items)
        ticket = ended = None

        def begin():
            nonlocal ticket
            options = {"horizon_ms": HORIZON_MS, "timeout_ms": timeout}
            ticket = room.enter(limits, guards, now_ms=self.now_ms, **options)
            self.at(self.now_ms + cancel_after, cancel)
            step()

        def step():
            told = room.next_step(ticket, now_ms=self.now_ms)
            if isinstance(told, Ask):
                self.requests += 1
                self.at(self.now_ms + self._rtt_ms / 2, decide)
            elif isinstance(told, GiveUp):
                assert not told.denial and told.denial.denied_by
                end("denied")
            else:
                assert told.until_ms > self.now_ms
                nap = self._sleepers[client, ticket] = lambda: wake(nap)
                self.at(told.until_ms, nap)
            wake_others()

        def wake(nap):
            if self._sleepers.get((client, ticket)) is nap and not ended:
                del self._sleepers[client, ticket]
                step()

        def decide():
            result = self.server.decide(limits, guards, now_ms=self.now_ms)
            self.at(self.now_ms + self._rtt_ms / 2, lambda: ended or decided(result))

        def decided(result):
            room.decided(ticket, result, now_ms=self.now_ms)
            end("granted") if result.success else step()
            wake_others()

        def cancel():
            if not ended:
                room.leave(ticket)
                end("cancelled")
                wake_others()

        def end(how):
            nonlocal ended
            ended = how
            self.ends.append((self.now_ms, name, how))
            if then:
                then()

        def wake_others():
            for other in room.take_woken():
                if nap := self._sleepers.get((client, other)):
                    self.at(self.now_ms, nap)

        self.at(self.now_ms if at is None else at, begin)

    def keep_acquiring(self, name, *items, work_ms=0, at=None, **options):
        def again():
            self.keep_acquiring(name, *items, work_ms=work_ms, at=self.now_ms + work_ms, **options)

        self.acquire(name, *items, at=at, then=again, **options)
