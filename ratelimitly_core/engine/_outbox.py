"""The events that wait for the driver. They are counted as they are put here."""

from .._values import (
    RCLIENT_ERR_NOMEM,
    RCLIENT_ERR_TIMEOUT,
    RCLIENT_OK,
    RateLimitResult,
    ServerEndpoint,
)
from ._events import Complete, Event, Send, SendKind
from ._statistics import Counters


class Outbox:
    def __init__(self, counters: Counters) -> None:
        self.events: list[Event] = []
        self._counters = counters

    def put(self, event: Event) -> None:
        self.events.append(event)

    def send(
        self,
        data: bytes,
        endpoints: tuple[ServerEndpoint, ...],
        not_after_ms: float,
        handle: int,
        kind: SendKind,
    ) -> None:
        self._counters.datagrams_sent += len(endpoints)
        self.events.append(Send(data, endpoints, not_after_ms, handle, kind))

    def decision(self, handle: int, result: RateLimitResult, was_sent: bool) -> None:
        if result.success:
            self._counters.granted += 1
        else:
            self._counters.denied += 1
        self.events.append(Complete(handle, RCLIENT_OK, result, was_sent))

    def no_decision(self, handle: int, status: int, may_have_charged: bool) -> None:
        if status == RCLIENT_ERR_TIMEOUT:
            self._counters.timeouts += 1
        elif status == RCLIENT_ERR_NOMEM:
            self._counters.shed += 1
        else:
            self._counters.failed += 1
        self.events.append(Complete(handle, status, None, may_have_charged))

    def report_ended(self, handle: int, status: int) -> None:
        if status == RCLIENT_OK:
            self._counters.reports_sent += 1
        else:
            self._counters.reports_failed += 1
        if handle > 0:  # nobody waits for a batch
            self.done(handle, status)

    def done(self, handle: int, status: int) -> None:
        """End a call that asks for no decision."""
        self.events.append(Complete(handle, status, None))
