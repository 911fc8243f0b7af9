"""When each request next needs a tick."""

from collections.abc import Iterator, Mapping
from heapq import heappop, heappush
from math import inf

from ._request import EngineRequest


class Timers:
    """One timer for each request, in a heap.

    Most requests are decided long before their first round ends. So that timer enters the heap
    only when an exact time is next needed, by when they are gone.
    """

    def __init__(self, requests: Mapping[int, EngineRequest]) -> None:
        self.soonest_ms = inf
        """No timer is due before this."""

        self._requests = requests
        # An entry is stale when its request is gone or has another `wake_ms`.
        self._heap: list[tuple[float, int]] = []
        # Requests are first sent in the order of their handles.
        self._last_sent_handle = self._last_timed_handle = 0

    def set(self, request: EngineRequest, wake_ms: float) -> None:
        request.wake_ms = wake_ms
        heappush(self._heap, (wake_ms, request.handle))
        self.soonest_ms = min(self.soonest_ms, wake_ms)

    def start_over(self) -> None:
        """Forget every timer."""
        self.soonest_ms = inf
        self._heap = []
        self._last_timed_handle = self._last_sent_handle

    def on_sent(self, request: EngineRequest) -> None:
        self._last_sent_handle = request.handle
        now_ms = request.started_ms
        if not now_ms < self.soonest_ms <= now_ms + request.plan.first_round_ms:
            self.refresh()

    def refresh(self) -> None:
        """Make `soonest_ms` exact."""
        just_sent = range(self._last_timed_handle + 1, self._last_sent_handle + 1)
        self._last_timed_handle = self._last_sent_handle
        for request in filter(None, map(self._requests.get, just_sent)):
            round_end_ms = request.started_ms + request.plan.first_round_ms
            if round_end_ms < request.wake_ms:
                self.set(request, round_end_ms)
        heap = self._heap
        while heap:
            wake_ms, handle = heap[0]
            if handle in self._requests and self._requests[handle].wake_ms == wake_ms:
                break
            heappop(heap)
        self.soonest_ms = heap[0][0] if heap else inf

    def take_due(self, now_ms: float) -> Iterator[EngineRequest]:
        self.refresh()
        while self.soonest_ms <= now_ms:
            yield self._requests[heappop(self._heap)[1]]
            self.refresh()
