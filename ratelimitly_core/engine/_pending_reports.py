"""Calls that need servers but no reply: latency reports and warm-ups."""

from collections import OrderedDict
from dataclasses import dataclass
from math import inf

from .._values import (
    RCLIENT_ERR_AUTH,
    RCLIENT_ERR_DNS,
    RCLIENT_ERR_IO,
    RCLIENT_OK,
)
from ..wire._client import encode_report, samples_per_report
from ._directory import Directory
from ._outbox import Outbox
from ._sealer import Sealer


@dataclass(slots=True)
class _PendingReport:
    handle: int  # negative for a batch of samples, which no caller waits for
    pdu: bytes | None  # None for a warm-up
    expires_ms: float
    reachable: int = 0


class PendingReports:
    """Those that wait for servers or for word of failed sends, and the batch being filled."""

    def __init__(
        self,
        directory: Directory,
        sealer: Sealer,
        outbox: Outbox,
        report_delay_ms: float,
        lookup_wait_ms: float,
    ) -> None:
        self.waiting: OrderedDict[int, _PendingReport] = OrderedDict()
        self.sent: dict[int, _PendingReport] = {}
        self.due_ms = inf
        """When `tick` has something to do."""

        self._directory = directory
        self._sealer = sealer
        self._outbox = outbox
        self._report_delay_ms = report_delay_ms
        self._lookup_wait_ms = lookup_wait_ms
        self._batch: list[bytes] = []
        self._batch_due_ms = inf
        self._batch_size = samples_per_report(sealer.room)
        self._batches_made = 0

    def warm_up(self, handle: int, now_ms: float) -> None:
        self._add(handle, None, now_ms)

    def report(self, handle: int, samples: list[bytes], now_ms: float) -> None:
        if not self._report_delay_ms:
            self._add(handle, encode_report(samples), now_ms)
            return
        for sample in samples:
            if not self._batch:
                self._batch_due_ms = now_ms + self._report_delay_ms
            self._batch.append(sample)
            if len(self._batch) >= self._batch_size:
                self.flush_batch(now_ms)
        self._outbox.done(handle, RCLIENT_OK)

    def flush_batch(self, now_ms: float) -> None:
        if self._batch:
            self._batches_made += 1
            self._add(-self._batches_made, encode_report(self._batch), now_ms)
            self._batch = []
        self._batch_due_ms = inf

    def cancel(self, handle: int) -> None:
        self.waiting.pop(handle, None)
        self.sent.pop(handle, None)

    def send_failed(self, handle: int) -> None:
        if pending := self.sent.get(handle):
            pending.reachable -= 1

    def tick(self, now_ms: float) -> None:
        if self._batch_due_ms <= now_ms:
            self.flush_batch(now_ms)
        if not self._directory.has_servers:
            self.fail(RCLIENT_ERR_DNS, now_ms)
        self.refresh()

    def run(self) -> None:
        """End the reports that were sent last time, and send those that can go now."""
        for pending in self.sent.values():
            status = RCLIENT_OK if pending.reachable > 0 else RCLIENT_ERR_IO
            self._outbox.report_ended(pending.handle, status)
        self.sent.clear()
        # Read first, as a lookup on another thread sets the servers and then ends.
        is_looking_up = self._directory.is_looking_up
        if self._directory.has_servers:
            for pending in self.waiting.values():
                self._send(pending)
            self.waiting.clear()
        elif not is_looking_up:
            self.fail(RCLIENT_ERR_DNS)
        self.refresh()

    def fail(self, status: int, expired_by_ms: float = inf) -> None:
        while self.waiting and (pending := self._first()).expires_ms <= expired_by_ms:
            if pending.pdu is None:
                self._outbox.done(pending.handle, status)
            else:
                self._outbox.report_ended(pending.handle, status)
            del self.waiting[pending.handle]

    def refresh(self) -> None:
        """Make `due_ms` exact."""
        self.due_ms = min(self._batch_due_ms, self._first().expires_ms if self.waiting else inf)

    def _add(self, handle: int, pdu: bytes | None, now_ms: float) -> None:
        self.waiting[handle] = _PendingReport(handle, pdu, now_ms + self._lookup_wait_ms)

    def _first(self) -> _PendingReport:
        return next(iter(self.waiting.values()))

    def _send(self, pending: _PendingReport) -> None:
        if pending.pdu is None:
            self._outbox.done(pending.handle, RCLIENT_OK)
        elif sealed := self._sealer.seal_new(pending.pdu, ()):
            endpoints = self._directory.membership.endpoints
            pending.reachable = len(endpoints)
            self._outbox.send(sealed[1], endpoints, inf, pending.handle, "report")
            self.sent[pending.handle] = pending
        else:
            self._outbox.report_ended(pending.handle, RCLIENT_ERR_AUTH)
