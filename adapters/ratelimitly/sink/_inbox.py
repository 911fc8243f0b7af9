"""Records on their way from any thread to the coordinator, without a lock."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

T = TypeVar("T")

# Whether an offer was taken. The writer and the coordinator both use `setdefault`, which is
# atomic: the first of them decides, and the other learns what was decided.
_Verdict = dict[None, bool]


class Inbox(Generic[T]):
    def __init__(self, on_offer: Callable[[], None]) -> None:
        self._on_offer = on_offer
        self._offers: deque[tuple[T, int, float, _Verdict]] = deque()
        self.is_open = True  # anyone may close it
        self._is_sealed = False  # the coordinator has taken its last record

    def __len__(self) -> int:
        return len(self._offers)

    def offer(self, measured: list[tuple[T, int]], now_ms: float) -> bool:
        """Put in all these records or none. Returns whether the coordinator will get them."""
        verdict: _Verdict = {}
        try:
            self._offers.extend([(record, size, now_ms, verdict) for record, size in measured])
        finally:
            self._on_offer()
        # If it is still open, the coordinator's last look is yet to come.
        return self.is_open or verdict.setdefault(None, False)

    def take(self) -> Iterator[tuple[T, int, float]]:
        """For the coordinator: each record with its size and the time of its writing."""
        is_last_look = not self.is_open
        for _ in range(len(self._offers)):
            record, size, written_ms, verdict = self._offers[0]
            if verdict.setdefault(None, not self._is_sealed):
                yield record, size, written_ms
            self._offers.popleft()  # afterwards, so that an interrupt loses nothing
        self._is_sealed = is_last_look

    def records(self) -> list[T]:
        offers = self._offers.copy()
        return [record for record, *_, verdict in offers if verdict.get(None, not self._is_sealed)]
