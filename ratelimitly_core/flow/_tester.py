"""Runs strategies against scripts and against a model destination, in virtual time."""

import heapq
import itertools
import math
from bisect import bisect_left
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from random import Random

from . import _checks
from ._composition import parts_of
from ._destination import ModelResponse, destination_for
from ._in_flight import wake_time
from ._interfaces import (
    POLL_MS,
    BasicRateLimitingStrategy,
    RequestInfo,
    ResultInfo,
    checked_strategy,
)
from ._reports import ScenarioReport, ScriptReport, TimelinePoint
from ._scenarios import Scenario, ScriptedRequest, built_in_scenarios

_TIMELINE_POINTS = 240
_POINTS_TO_COUNT_AS_RECOVERED = 4
# A script has no end in time, so a polled strategy that never lets go must be given up on.
_POLLS_IN_AN_HOUR = 3_600_000 // POLL_MS


class RateLimitingStrategyTester:
    """Measures the strategies that `make_strategy()` returns: a new one for each writer and run.

    The same `seed` gives the same report. A strategy that would leave a writer waiting for ever
    raises `RuntimeError`.
    """

    def __init__(
        self, make_strategy: Callable[[], BasicRateLimitingStrategy], *, seed: int = 0
    ) -> None:
        self._make_strategy = _checks.function("make_strategy", make_strategy)
        self._seed = _checks.instance("seed", seed, int)

    def run(self, scenario: Scenario | str) -> ScenarioReport:
        """Run a scenario, or the built-in one of that name."""
        if isinstance(scenario, str):
            known = built_in_scenarios()
            if scenario not in known:
                raise ValueError(f"scenario must be one of {', '.join(known)}, not {scenario!r}")
            scenario = known[scenario]
        _checks.instance("scenario", scenario, Scenario)
        strategies = [self._new_strategy() for _ in range(scenario.writers)]
        return _ScenarioRun(scenario, strategies, self._seed).report()

    def run_script(self, requests: Iterable[ScriptedRequest]) -> ScriptReport:
        """Start each request, in order, as soon as the strategy allows. Nothing is retried.

        A request above the maximum batch is split, and its failures fall on the first parts.
        """
        script = [_checks.instance("each of requests", each, ScriptedRequest) for each in requests]
        strategy, clock = self._new_strategy(), _Clock()
        waits_ms: list[float] = []
        max_batch_sizes: list[int] = []
        started = idle_polls = 0

        def complete(result: ResultInfo) -> None:
            strategy.register_completed_request(result, clock.now_ms)
            max_batch_sizes.append(strategy.get_max_batch_size(clock.now_ms))

        for scripted in script:
            clock.run_until(max(clock.now_ms, scripted.at_ms))
            size, failures = scripted.size, scripted.failures
            while size:
                now_ms = clock.now_ms
                request = RequestInfo(min(size, max(1, strategy.get_max_batch_size(now_ms))))
                if strategy.should_block(request, now_ms):
                    in_flight = started - len(max_batch_sizes)
                    wake_ms = wake_time(strategy, request, in_flight, now_ms)
                    idle_polls = 0 if in_flight else idle_polls + 1
                    if idle_polls > _POLLS_IN_AN_HOUR:
                        raise RuntimeError(
                            f"the strategy still blocks a batch of {request.batch_size} after "
                            f"{_POLLS_IN_AN_HOUR:,} tries with nothing in flight: if that wait "
                            "does end, have ready_at_ms say when"
                        )
                    clock.run_until(min(wake_ms, clock.next_ms))
                    continue
                strategy.register_in_flight_request(request, now_ms)
                result = ResultInfo(min(failures, request.batch_size), request.batch_size, now_ms)
                clock.call_at(now_ms + scripted.latency_ms, partial(complete, result))
                started, idle_polls = started + 1, 0
                size -= result.batch_size
                failures -= result.failed_messages
            waits_ms.append(clock.now_ms - scripted.at_ms)
        while clock.next_ms < math.inf:
            clock.run_until(clock.next_ms)

        return ScriptReport(
            delivered=sum(each.size - each.failures for each in script),
            failed=sum(each.failures for each in script),
            duration_ms=clock.now_ms,
            waits_ms=tuple(waits_ms),
            max_batch_sizes=tuple(max_batch_sizes),
        )

    def _new_strategy(self) -> BasicRateLimitingStrategy:
        return checked_strategy("make_strategy()", self._make_strategy())


class _Clock:
    def __init__(self) -> None:
        self.now_ms = 0.0
        self._calls: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()

    @property
    def next_ms(self) -> float:
        return self._calls[0][0] if self._calls else math.inf

    def call_at(self, at_ms: float, call: Callable[[], None]) -> None:
        heapq.heappush(self._calls, (at_ms, next(self._order), call))

    def run_until(self, end_ms: float) -> None:
        while self.next_ms <= end_ms:
            self.now_ms, _, call = heapq.heappop(self._calls)
            call()
        self.now_ms = end_ms


@dataclass(slots=True)
class _ModelWriter:
    strategy: BasicRateLimitingStrategy
    backlog: float = 0.0
    in_flight: int = 0
    delivered: int = 0
    wakes_at_ms: float = math.inf


class _ScenarioRun:
    def __init__(
        self, scenario: Scenario, strategies: list[BasicRateLimitingStrategy], seed: int
    ) -> None:
        self._scenario = scenario
        self._seed = seed
        self._destination = destination_for(scenario, Random(seed))
        self._writers = [_ModelWriter(strategy) for strategy in strategies]
        self._clock = _Clock()
        self._attempts = 0
        self._delays: list[tuple[float, int]] = []

    def report(self) -> ScenarioReport:
        timeline = self._play()
        shares = [writer.delivered for writer in self._writers]
        delivered = sum(shares)
        p50, p95, p99 = self._delay_percentiles() if delivered else (None, None, None)
        squares = sum(share**2 for share in shares)
        best = self._destination.best_deliveries(0, self._destination.end_ms)
        return ScenarioReport(
            scenario=self._scenario.name,
            seed=self._seed,
            delivered=delivered,
            goodput_share=delivered / best,
            attempts_per_delivery=self._attempts / delivered if delivered else None,
            queue_delay_p50_ms=p50,
            queue_delay_p95_ms=p95,
            queue_delay_p99_ms=p99,
            recovery_ms=self._recovery_ms(timeline),
            fairness=delivered**2 / (len(shares) * squares) if delivered else None,
            timeline=tuple(timeline),
        )

    def _play(self) -> list[TimelinePoint]:
        destination, timeline, counted = self._destination, [], 0
        edges = [destination.end_ms * i / _TIMELINE_POINTS for i in range(_TIMELINE_POINTS + 1)]
        for start_ms in destination.phase_starts_ms:
            self._clock.call_at(start_ms, self._offer_load)
        for start_ms, end_ms in itertools.pairwise(edges):
            self._clock.run_until(end_ms)
            delivered = sum(writer.delivered for writer in self._writers)
            seconds = (end_ms - start_ms) / 1000
            timeline.append(
                TimelinePoint(
                    at_ms=end_ms,
                    limit=sum(self._limit_of(writer) for writer in self._writers),
                    goodput=(delivered - counted) / seconds,
                    best_goodput=destination.best_deliveries(start_ms, end_ms) / seconds,
                )
            )
            counted = delivered
        return timeline

    def _offer_load(self) -> None:
        now_ms = self._clock.now_ms
        phase = self._destination.phase_at(now_ms)
        if phase.demand is None:
            for writer in self._writers:
                self._send(writer)
            return
        # A finite demand arrives in steps of about one latency.
        steps = math.ceil(phase.duration_ms / phase.latency_ms)
        step_ms = phase.duration_ms / steps
        messages = phase.demand * step_ms / 1000 / len(self._writers)
        for step, writer in itertools.product(range(steps), self._writers):
            self._clock.call_at(now_ms + step * step_ms, partial(self._supply, writer, messages))

    def _supply(self, writer: _ModelWriter, messages: float) -> None:
        writer.backlog += messages
        self._send(writer)

    def _send(self, writer: _ModelWriter) -> None:
        scenario, strategy, now_ms = self._scenario, writer.strategy, self._clock.now_ms
        endless = self._destination.phase_at(now_ms).demand is None
        while writer.in_flight < scenario.max_in_flight_requests:
            size = min(scenario.max_batch_size, max(1, strategy.get_max_batch_size(now_ms)))
            if not endless:
                size = min(size, int(writer.backlog))
            if not size:
                return
            request = RequestInfo(size)
            if strategy.should_block(request, now_ms):
                wake_ms = wake_time(strategy, request, writer.in_flight, now_ms)
                if wake_ms < writer.wakes_at_ms:
                    writer.wakes_at_ms = wake_ms
                    self._clock.call_at(wake_ms, partial(self._wake, writer))
                return
            strategy.register_in_flight_request(request, now_ms)
            writer.in_flight += 1
            writer.backlog = max(0.0, writer.backlog - size)
            answer = self._destination.request(size, now_ms)
            result = ResultInfo(size - answer.delivered, size, now_ms)
            self._clock.call_at(answer.at_ms, partial(self._complete, writer, result, answer))

    def _wake(self, writer: _ModelWriter) -> None:
        writer.wakes_at_ms = math.inf
        self._send(writer)

    def _complete(self, writer: _ModelWriter, result: ResultInfo, answer: ModelResponse) -> None:
        writer.strategy.register_completed_request(result, answer.at_ms)
        writer.in_flight -= 1
        writer.backlog += result.failed_messages
        writer.delivered += answer.delivered
        self._attempts += result.batch_size
        if answer.delivered:
            self._delays.append((answer.queue_delay_ms, answer.delivered))
        self._send(writer)

    def _limit_of(self, writer: _ModelWriter) -> int:
        if not writer.strategy.get_max_batch_size(self._clock.now_ms):
            return 0
        cap = self._scenario.max_batch_size * self._scenario.max_in_flight_requests
        return min(cap, *(getattr(part, "limit", cap) for part in parts_of(writer.strategy)))

    def _delay_percentiles(self) -> list[float]:
        delays = sorted(self._delays)
        totals = list(itertools.accumulate(messages for _, messages in delays))
        return [delays[bisect_left(totals, totals[-1] * rank)][0] for rank in (0.5, 0.95, 0.99)]

    def _recovery_ms(self, timeline: list[TimelinePoint]) -> float | None:
        since_ms = self._destination.phase_starts_ms[-1]
        points = [point for point in timeline if point.at_ms > since_ms]
        for index in range(len(points) - _POINTS_TO_COUNT_AS_RECOVERED + 1):
            stretch = points[index : index + _POINTS_TO_COUNT_AS_RECOVERED]
            goodput = sum(point.goodput for point in stretch)
            if goodput >= 0.9 * sum(point.best_goodput for point in stretch) > 0:
                return stretch[0].at_ms - since_ms
        return None
