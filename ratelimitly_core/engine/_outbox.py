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

# Every request makes a `Send` and a `Complete`, and calling the class would double their cost.
_new = object.__new__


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
        send = _new(Send)
        send.data, send.endpoints, send.not_after_ms = data, endpoints, not_after_ms
        send.handle, send.kind = handle, kind
        self.events.append(send)

    def decision(self, handle: int, result: RateLimitResult, was_sent: bool) -> None:
        if result.success:
            self._counters.granted += 1
        else:
            self._counters.denied += 1
        complete = _new(Complete)
        complete.handle, complete.status = handle, RCLIENT_OK
        complete.result, complete.may_have_charged = result, was_sent
        self.events.append(complete)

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
