"""Virtual time: actions in order of their times, under a bound on their number."""

from collections.abc import Callable
from heapq import heappop, heappush
from itertools import count
from math import inf

from ._timeline import StepLimitExceeded, Timeline

# The order within one instant. A reply that arrives on a deadline is so read before the tick.
FAULT, DATAGRAM, CLIENT = range(3)


class Action:
    __slots__ = ("run",)

    def __init__(self, run: Callable[[], object]) -> None:
        self.run: Callable[[], object] | None = run

    def cancel(self) -> None:
        self.run = None


class Scheduler:
    def __init__(self, max_steps: int, timeline: Timeline) -> None:
        self.now_ms = 0.0
        # For a run that follows an event loop: its clock, and who must hear of new actions.
        self.clock: Callable[[], float] | None = None
        self.origin_ms = 0.0
        self.listeners: list[Callable[[float], None]] = []
        self._actions: list[tuple[float, int, int, Action]] = []
        self._tickets = count()
        self._running = False
        self._steps = 0
        self._max_steps = max_steps
        self.timeline = timeline

    @property
    def next_ms(self) -> float:
        actions = self._actions
        while actions and actions[0][3].run is None:
            heappop(actions)
        return actions[0][0] if actions else inf

    def at(self, at_ms: float, rank: int, run: Callable[[], object]) -> Action:
        action = Action(run)
        if at_ms < inf:
            heappush(self._actions, (max(at_ms, self.now_ms), rank, next(self._tickets), action))
            for listener in self.listeners:
                listener(at_ms)
        return action

    def run(self, until_ms: float = inf, done: Callable[[], object] | None = None) -> None:
        """Act until `done()` is true, or else up to `until_ms`, or until nothing is left."""
        if self._running:
            raise RuntimeError("the simulation is running already: it can't wait inside itself")
        self._running = True
        try:
            self._count_step()
            actions = self._actions
            while not (done and done()):
                if not actions or actions[0][0] > until_ms:
                    if self.now_ms < until_ms < inf:
                        self.now_ms = until_ms
                    return
                at_ms, _, _, action = heappop(actions)
                if action.run is not None:
                    self.now_ms = at_ms
                    self._count_step()
                    action.run()
        finally:
            self._running = False

    def run_inside(self, until_ms: float) -> None:
        """As `run`, but also from within an action, which so takes time."""
        was_running, self._running = self._running, False
        try:
            self.run(until_ms)
        finally:
            self._running = was_running

    def catch_up(self) -> None:
        if self.clock and not self._running and (clock_ms := self.clock()) > self.now_ms:
            self.run(clock_ms)

    def _count_step(self) -> None:
        self._steps += 1
        if self._steps > self._max_steps:
            raise self.timeline.attach(
                StepLimitExceeded(
                    f"the simulation is still going after {self._max_steps:,} steps, at "
                    f"{self.now_ms:,.0f} ms: look for an endless loop, or raise max_steps"
                )
            )


class Follower:
    """Keeps a simulation level with an event loop. Get one from `Simulation.follow`.

    `set_alarm(at_ms)` must have `on_alarm` called when `clock_ms()` reaches that time, in place of
    any earlier alarm. All the followers of one simulation must be on one loop.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        clock_ms: Callable[[], float],
        set_alarm: Callable[[float], None],
    ) -> None:
        if scheduler.clock is None:
            origin_ms = scheduler.origin_ms = clock_ms() - scheduler.now_ms
            scheduler.clock = lambda: round(clock_ms() - origin_ms, 6)
        self._scheduler = scheduler
        self._set_alarm = set_alarm
        self._alarm_ms = inf
        scheduler.listeners.append(self._wake_by)
        self._wake_by(scheduler.next_ms)

    def on_alarm(self) -> None:
        scheduler = self._scheduler
        # Rounding can leave the clock just short of the time that it woke us for.
        scheduler.run(self._alarm_ms)
        scheduler.catch_up()
        self._alarm_ms = inf
        self._wake_by(scheduler.next_ms)

    def close(self) -> None:
        self._scheduler.listeners.remove(self._wake_by)
        if not self._scheduler.listeners:
            self._scheduler.clock = None

    def _wake_by(self, at_ms: float) -> None:
        if at_ms < self._alarm_ms:
            self._alarm_ms = at_ms
            self._set_alarm(self._scheduler.origin_ms + at_ms)
