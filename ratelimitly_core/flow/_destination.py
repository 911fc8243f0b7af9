"""The tester's models of a destination."""

import heapq
import itertools
import math
from abc import ABC, abstractmethod
from bisect import bisect_right
from dataclasses import dataclass
from random import Random

from ._scenarios import Phase, Scenario

# A server with slots refuses a batch in this share of its base latency.
_REFUSAL_SHARE = 0.1


@dataclass(frozen=True, slots=True)
class ModelResponse:
    at_ms: float
    delivered: int
    queue_delay_ms: float = 0.0


class Destination(ABC):
    def __init__(self, scenario: Scenario, random: Random) -> None:
        self._scenario = scenario
        self._random = random
        self._phases = scenario.phases
        *self.phase_starts_ms, self.end_ms = itertools.accumulate(
            (phase.duration_ms for phase in self._phases), initial=0.0
        )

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

    def request(self, size: int, now_ms: float) -> ModelResponse:
        phase, random = self.phase_at(now_ms), self._random
        timeout = ModelResponse(now_ms + self._scenario.request_timeout_ms, 0)
        if random.random() < phase.hang:
            return timeout
        if phase.loss:
            size -= sum(random.random() < phase.loss for _ in range(size))
        if not phase.capacity or (phase.errors and random.random() < phase.errors):
            size = 0
        latency_ms = phase.latency_ms * random.uniform(1 - phase.jitter, 1 + phase.jitter)
        if phase.tail:
            latency_ms *= random.lognormvariate(-(phase.tail**2) / 2, phase.tail)  # of mean 1
        answer = self._serve(size, latency_ms, now_ms)
        # The destination spends its capacity on a request even if the writer has given up.
        return answer if answer.at_ms < timeout.at_ms else timeout

    @abstractmethod
    def _serve(self, size: int, latency_ms: float, now_ms: float) -> ModelResponse: ...


class _Pipeline(Destination):
    """One queue, served in order at the phase's capacity."""

    def __init__(self, scenario: Scenario, random: Random) -> None:
        super().__init__(scenario, random)
        # Work is measured in messages that could have been served since time 0, which keeps
        # the queue exact when the capacity changes under it.
        *self._work_at_start, _ = itertools.accumulate(
            (phase.capacity * phase.duration_ms / 1000 for phase in self._phases), initial=0.0
        )
        self._queue_ends_at_work = 0.0

    def _serve(self, size: int, latency_ms: float, now_ms: float) -> ModelResponse:
        work = self._work_by(now_ms)
        starts_at_work = max(work, self._queue_ends_at_work)
        accepted = min(size, self._scenario.queue_size - math.ceil(starts_at_work - work))
        if accepted <= 0:
            return ModelResponse(now_ms + latency_ms, 0)
        self._queue_ends_at_work = starts_at_work + accepted
        return ModelResponse(
            self._time_of(self._queue_ends_at_work) + latency_ms,
            accepted,
            max(0.0, self._time_of(starts_at_work) - now_ms),
        )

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


class _Slots(Destination):
    """Messages take free slots in order, and a batch is answered when its last one is done.

    Work keeps the times that it was given on arrival, even if the phase changes meanwhile.
    """

    def __init__(self, scenario: Scenario, random: Random) -> None:
        super().__init__(scenario, random)
        # Heaps of (until when, how many): the messages held, and the slots that are booked.
        self._held: list[tuple[float, int]] = []
        self._booked: list[tuple[float, int]] = []

    def _serve(self, size: int, latency_ms: float, now_ms: float) -> ModelResponse:
        scenario, phase = self._scenario, self.phase_at(now_ms)
        exact_slots = phase.capacity * phase.latency_ms / 1000
        slots = math.ceil(exact_slots)
        needed = scenario.max_batch_size if scenario.server == "request-slots" else size
        if not size or _count(self._held, now_ms) + needed > slots + scenario.queue_size:
            return ModelResponse(now_ms + _REFUSAL_SHARE * phase.latency_ms, 0)

        service_ms = latency_ms * slots / exact_slots  # rounding up must add no capacity
        free, starts_ms = slots - _count(self._booked, now_ms), now_ms
        while needed:
            while free <= 0:
                starts_ms, freed = heapq.heappop(self._booked)
                free += freed
            taken = min(free, needed)
            for heap in (self._booked, self._held):
                heapq.heappush(heap, (starts_ms + service_ms, taken))
            free, needed = free - taken, needed - taken
        if free and starts_ms > now_ms:
            heapq.heappush(self._booked, (starts_ms, free))
        return ModelResponse(starts_ms + service_ms, size, starts_ms - now_ms)


def _count(heap: list[tuple[float, int]], now_ms: float) -> int:
    """Drop what has ended, and count the rest."""
    while heap and heap[0][0] <= now_ms:
        heapq.heappop(heap)
    return sum(count for _, count in heap)


def destination_for(scenario: Scenario, random: Random) -> Destination:
    return (_Pipeline if scenario.server == "pipeline" else _Slots)(scenario, random)
