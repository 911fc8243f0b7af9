"""Requests that wait for servers or for room in the window, and the bounds on that wait."""

from collections import OrderedDict
from itertools import islice, takewhile
from math import inf

from ._directory import Directory
from ._request import EngineRequest


class Queue:
    def __init__(
        self, directory: Directory, max_length: int, max_wait_ms: float, lookup_wait_ms: float
    ) -> None:
        self.requests: OrderedDict[int, EngineRequest] = OrderedDict()
        self.longest_wait_ms = lookup_wait_ms + max_wait_ms
        self._directory = directory
        self._max_length = max_length
        self._max_wait_ms = max_wait_ms
        self._lookup_wait_ms = lookup_wait_ms
        self._last_held_handle = 0

    def first(self) -> EngineRequest:
        return next(iter(self.requests.values()))

    def put_back(self, request: EngineRequest) -> None:
        self.requests[request.handle] = request
        self.requests.move_to_end(request.handle, last=False)

    def expiry_ms(self) -> float:
        """When the first request has waited too long."""
        return self.expiry_of(self.first()) if self.requests else inf

    def expiry_of(self, request: EngineRequest) -> float:
        if not self._directory.has_servers:
            return request.submitted_ms + self._lookup_wait_ms
        return max(request.submitted_ms, self._directory.known_since_ms) + self._max_wait_ms

    def hold(self, spare_places: int) -> list[EngineRequest]:
        """No more can leave for now. Returns the newest requests, for which there is no place."""
        self._last_held_handle = next(reversed(self.requests), 0)
        excess = len(self.requests) - self._max_length - spare_places
        return list(islice(reversed(self.requests.values()), max(0, excess)))

    def held(self) -> list[EngineRequest]:
        """Those that have been held back, and not those that have yet to get their try."""
        requests = self.requests.values()
        return list(takewhile(lambda each: each.handle <= self._last_held_handle, requests))
