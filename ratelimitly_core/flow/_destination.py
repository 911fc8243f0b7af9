"""The tester's model of a destination: one queue, served in order at the phase's capacity."""

import itertools
import math
from bisect import bisect_right
from dataclasses import dataclass
from random import Random

from ._scenarios import Phase, Scenario


@dataclass(frozen=True, slots=True)
class Answer:
    at_ms: float
    delivered: int
    queue_delay_ms: float = 0.0


class Destination:
    def __init__(self, scenario: Scenario, random: Random) -> None:
        self._scenario = scenario
        self._random = random
        self._phases = scenario.phases
        *self.phase_starts_ms, self.end_ms = itertools.accumulate(
            (phase.duration_ms for phase in self._phases), initial=0.0
        )
        # Work is measured in messages that could have been served since time 0, which keeps
        # the queue exact when the capacity changes under it.
        *self._work_at_start, _ = itertools.accumulate(
            (phase.capacity * phase.duration_ms / 1000 for phase in self._phases), initial=0.0
        )
        self._queue_ends_at_work = 0.0

    def phase_at(self, now_ms: float) -> Phase:
        return self._phases[bisect_right(self.phase_starts_ms, now_ms) - 1]

    def best_deliveries(self, start_ms: float, end_ms: float) -> float:
        return (
            sum(
                phase.best_goodput * max(0, min(end_ms, at + phase.duration_ms) - max(start_ms, at))
                for at, phase in zip(self.phase_starts_ms, self._phases, strict=True)
            )
            / 1000
        )

    def request(self, size: int, now_ms: float) -> Answer:
        phase, random = self.phase_at(now_ms), self._random
        timeout = Answer(now_ms + self._scenario.request_timeout_ms, 0)
        if random.random() < phase.hang:
            return timeout
        if phase.loss:
            size -= sum(random.random() < phase.loss for _ in range(size))

        work = self._work_by(now_ms)
        starts_at_work = max(work, self._queue_ends_at_work)
        room = self._scenario.queue_size - math.ceil(starts_at_work - work)
        accepted = min(size, room) if phase.capacity else 0
        latency_ms = phase.latency_ms * random.uniform(0.9, 1.1)
        answer = Answer(now_ms + latency_ms, 0)
        if accepted > 0:
            self._queue_ends_at_work = starts_at_work + accepted
            answer = Answer(
                self._time_of(self._queue_ends_at_work) + latency_ms,
                accepted,
                max(0.0, self._time_of(starts_at_work) - now_ms),
            )
        # The destination spends its capacity on a request even if the writer has given up.
        return answer if answer.at_ms < timeout.at_ms else timeout

    def _work_by(self, now_ms: float) -> float:
        index = bisect_right(self.phase_starts_ms, now_ms) - 1
        elapsed_ms = now_ms - self.phase_starts_ms[index]
        return self._work_at_start[index] + self._phases[index].capacity * elapsed_ms / 1000

    def _time_of(self, work: float) -> float:
        index = bisect_right(self._work_at_start, work) - 1
        capacity = self._phases[index].capacity
        if not capacity:  # the scenario ends in an outage
            return math.inf
        return self.phase_starts_ms[index] + (work - self._work_at_start[index]) * 1000 / capacity
