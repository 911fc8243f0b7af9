"""Calls that need servers but no reply: latency reports and warm-ups."""

from collections import OrderedDict
from dataclasses import dataclass
from math import inf

from ..wire._client import encode_report, samples_per_report


@dataclass(slots=True)
class Errand:
    handle: int  # negative for a batch of samples, which no caller waits for
    pdu: bytes | None  # None for a warm-up
    expires_ms: float
    reachable: int = 0


class Errands:
    """Errands that wait for servers or for word of failed sends, and the batch being filled."""

    def __init__(self, report_delay_ms: float, lookup_wait_ms: float, room: int) -> None:
        self.waiting: OrderedDict[int, Errand] = OrderedDict()
        self.sent: dict[int, Errand] = {}
        self.report_delay_ms = report_delay_ms
        self.batch_due_ms = inf
        self._batch: list[bytes] = []
        self._batch_size = samples_per_report(room)
        self._batches_made = 0
        self._lookup_wait_ms = lookup_wait_ms

    def add(self, handle: int, pdu: bytes | None, now_ms: float) -> None:
        self.waiting[handle] = Errand(handle, pdu, now_ms + self._lookup_wait_ms)

    def add_samples(self, samples: list[bytes], now_ms: float) -> None:
        for sample in samples:
            if not self._batch:
                self.batch_due_ms = now_ms + self.report_delay_ms
            self._batch.append(sample)
            if len(self._batch) == self._batch_size:
                self.flush_batch(now_ms)

    def flush_batch(self, now_ms: float) -> None:
        if self._batch:
            self._batches_made += 1
            self.add(-self._batches_made, encode_report(self._batch), now_ms)
            self._batch = []
            self.batch_due_ms = inf

    def take_expired(self, now_ms: float) -> list[Errand]:
        expired = []
        while self.waiting and self.first_expiry_ms() <= now_ms:
            expired.append(self.waiting.popitem(last=False)[1])
        return expired

    def take_all(self) -> list[Errand]:
        return self.take_expired(inf)

    def first_expiry_ms(self) -> float:
        return next(iter(self.waiting.values())).expires_ms
