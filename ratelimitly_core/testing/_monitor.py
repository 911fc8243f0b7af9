"""Follows one engine's inputs with the reference model, and judges its events."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from heapq import heappop, heappush
from math import inf

from .._values import (
    RCLIENT_ERR_AUTH,
    RCLIENT_ERR_CONFIG,
    RCLIENT_ERR_DNS,
    RCLIENT_ERR_NOMEM,
    RCLIENT_ERR_TIMEOUT,
    RCLIENT_OK,
    LatencyGuard,
    RateLimitResult,
    ResourceRequest,
    ServerEndpoint,
)
from ..checks import require_number
from ..credential import AuthKeyInfo
from ..engine import Complete, Event, Send
from ..errors import ERROR_FOR_STATUS
from ..limits import Guard, Limit
from ..policy import RequestPolicy
from ._conduct import Conduct
from ._reference import Datagram, KnownPlaces, Outcome, Place, Reader, Rounds, place, read_reply
from ._timeline import Timeline

_LOCAL_GRANT = Outcome(RCLIENT_OK, RateLimitResult(True, 0, False, (), ()))


@dataclass(slots=True, eq=False)
class _MonitoredCall:
    handle: int
    kind: str
    policy: RequestPolicy | None = None  # only for a resource request
    buckets: list[bytes] = field(default_factory=list)
    trackers: list[bytes] = field(default_factory=list)
    give_up_ms: float = inf
    knew_servers: bool = False
    first_send: Datagram | None = None
    rounds: Rounds | None = None
    must_complete: bool = False
    cancelled: bool = False

    @property
    def tick_due_ms(self) -> float:
        if self.must_complete or self.cancelled:
            return inf
        return self.rounds.tick_due_ms if self.rounds else self.give_up_ms


class Monitor:
    def __init__(self, auth_info: AuthKeyInfo, max_tick_delay_ms: float) -> None:
        self.timeline = Timeline()
        self.actor = "client"
        self.server_names: dict[int, str] = {}
        self.known = KnownPlaces()
        self.source_failed = False
        self.conduct: Conduct | None = None  # on a simulated host
        self.request_traces: set[bytes] = set()
        self._max_tick_delay_ms = require_number(
            "max_tick_delay_ms", max_tick_delay_ms, zero_allowed=True
        )
        self._reader = Reader(auth_info)
        self._now_ms = -inf
        self._last_input_ms = inf  # by the host's clock
        self._closed = False
        self._nonces: set[bytes] = set()
        self._open: dict[int, _MonitoredCall] = {}
        self._on_wire: dict[bytes, _MonitoredCall] = {}
        self._ticks_due: list[tuple[float, int]] = []
        # The calls that the next batch of events has to answer for.
        self._touched: dict[int, _MonitoredCall] = {}

    def violation(self, invariant: str, detail: str) -> BaseException:
        return self.timeline._violation(invariant, detail)

    @property
    def has_calls(self) -> bool:
        return not all(each.cancelled for each in self._open.values())

    def require_no_open_calls(self) -> None:
        if self.conduct:
            self.conduct.require_nothing_left()
        if handles := [f"#{each.handle}" for each in self._open.values() if not each.cancelled]:
            raise self.violation("completes-once", f"{', '.join(handles)} never completed")

    # Inputs

    def observe_clock(self, now_ms: float, has_events: bool) -> None:
        if now_ms < self._now_ms:
            raise self.violation(
                "monotonic-clock", f"now_ms went back from {self._now_ms} to {now_ms}"
            )
        self._now_ms = now_ms
        if conduct := self.conduct:
            conduct.input_at(now_ms)
            conduct.require_on_time("a tick was", self._next_tick_ms())
            if has_events and self.has_calls:
                conduct.require_on_time("events were", self._last_input_ms)
            self._last_input_ms = conduct.now_ms
        elif (
            self._max_tick_delay_ms < inf
            and now_ms > self._next_tick_ms() + self._max_tick_delay_ms
        ):
            raise self.violation(
                "ticks-on-time",
                f"a tick was due at {self._next_tick_ms():g} ms, and it is now {now_ms:g} ms",
            )

    def began(self, handle: int, kind: str) -> int:
        self._closed |= kind == "close"
        self._open[handle] = _MonitoredCall(handle, kind)
        return handle

    def submitted(
        self,
        handle: int,
        resources: Sequence[ResourceRequest | Limit],
        guards: Sequence[LatencyGuard | Guard],
        policy: RequestPolicy,
        timeout_ms: float | None,
    ) -> None:
        call = self._open[handle] = _MonitoredCall(handle, "request", policy)
        call.buckets = [bytes(each.bucket_id) for each in resources]
        call.trackers = [bytes(each.latency_tracker_id) for each in guards]
        call.knew_servers = bool(self.known.places)
        self.request_traces.update(call.buckets, call.trackers)
        self._note(f"asks #{handle}: {', '.join(map(_name, (*resources, *guards))) or 'nothing'}")
        if self._closed or not (resources or guards):
            self._touch(call, must_complete=True)
        elif timeout_ms is not None:
            call.give_up_ms = self._now_ms + timeout_ms
            heappush(self._ticks_due, (call.give_up_ms, handle))

    def aborted(self, handle: int) -> int:
        if self.conduct:
            self.conduct.excuse(None)
        for call in self._open.values():
            if call.kind == "request" and not call.cancelled:
                if call.rounds:
                    call.rounds.fail(RCLIENT_ERR_CONFIG)
                self._touch(call, must_complete=True)
        return self.began(handle, "close")

    def cancelled(self, handle: int) -> None:
        if self.conduct:
            self.conduct.excuse([handle])
            self._last_input_ms = self.conduct.now_ms
        call = self._open.get(handle)
        if call is None:
            return
        self._note(f"cancels #{handle}")
        if call.must_complete:
            return  # it has ended already
        if call.rounds and call.first_send:
            del self._open[handle], self._on_wire[call.first_send.request_id]
            self._touched.pop(handle, None)
        else:
            # It may have been shed a moment ago, and then the next batch still tells of that.
            call.cancelled = True
            self._touch(call)

    def recovered(self, handles: Collection[int]) -> None:
        self._note("recovers from an interrupt")
        if self.conduct:
            self.conduct.excuse(None)
        for call in list(self._open.values()):
            if call.handle not in handles:
                del self._open[call.handle]
                self._touched.pop(call.handle, None)
                if call.first_send:
                    del self._on_wire[call.first_send.request_id]
            elif call.rounds:
                call.rounds.recover()
                self._touch(call)

    def received(self, data: bytes) -> None:
        if self.conduct:
            self.conduct.passed_on(bytes(data))
        call = self._on_wire.get(bytes(data[12:28]))
        if not (call and call.rounds):
            return
        datagram = self._reader.open(data)
        reply = datagram and read_reply(datagram)
        flaw = call.rounds.flaw(reply) if reply else "it is damaged or not authentic"
        if reply and not flaw:
            call.rounds.receive(reply)
            self._touch(call)
        else:
            self._note(f"drops a reply to #{call.handle}: {flaw}")

    def ticked(self) -> None:
        if self.conduct:
            self.conduct.ticked(self._now_ms, has_calls=self.has_calls)
        while self._next_tick_ms() <= self._now_ms:
            call = self._open[heappop(self._ticks_due)[1]]
            if call.rounds:
                call.rounds.tick(self._now_ms)
                heappush(self._ticks_due, (call.rounds.tick_due_ms, call.handle))
            self._touch(call, must_complete=not call.rounds)

    def send_failed(self, send: Send, endpoint: ServerEndpoint) -> None:
        if self.conduct:
            self.conduct.send_failed(send, endpoint)
        call = self._open.get(send.handle)
        if call and call.rounds and send.kind == "request":
            call.rounds.first_send_failed(endpoint)
            self._touch(call)

    def send_delayed(self, send: Send, replacement: Send) -> None:
        call = self._open.get(send.handle)
        not_after_ms = send.not_after_ms
        if call and call.rounds and send.kind == "request":
            call.rounds.first_send_delayed(self._now_ms)
            heappush(self._ticks_due, (call.rounds.tick_due_ms, call.handle))
            not_after_ms = call.rounds.horizon_ms
        if replacement.not_after_ms > max(not_after_ms, self._now_ms):
            raise self.violation("horizon", f"the delayed #{send.handle} may leave too late")
        if replace(replacement, not_after_ms=send.not_after_ms) != send:
            raise self.violation("one-request", f"the delayed #{send.handle} is another datagram")
        if self.conduct:
            self.conduct.asked(replacement)

    def _touch(self, call: _MonitoredCall, must_complete: bool = False) -> None:
        call.must_complete |= must_complete or bool(call.rounds and call.rounds.outcome)
        self._touched[call.handle] = call

    def _next_tick_ms(self) -> float:
        while self._ticks_due:
            due_ms, handle = self._ticks_due[0]
            if handle in self._open and self._open[handle].tick_due_ms == due_ms:
                return due_ms
            heappop(self._ticks_due)
        return inf

    # Outputs

    def judge(self, events: list[Event]) -> None:
        if events and self.conduct:
            self.conduct.spins = 0
        touched, self._touched = self._touched, {}
        sends_owed = {
            handle: call.rounds.take_send(self._now_ms)
            for handle, call in touched.items()
            if call.rounds
        }
        outage = any(
            call.rounds and call.rounds.outcome == Outcome(RCLIENT_ERR_TIMEOUT)
            for call in touched.values()
        )
        for event in events:
            if isinstance(event, Send):
                self._judge_send(event, touched.get(event.handle), sends_owed)
                if self.conduct:
                    self.conduct.asked(event)
            elif isinstance(event, Complete):
                self._judge_completion(event, outage)

        for handle, call in touched.items():
            if call.cancelled:
                self._open.pop(handle, None)
            elif call.must_complete and handle in self._open:
                raise self.violation("completes-once", f"#{handle} should have completed by now")
            elif sends_owed.get(handle) and not self._may_skip_send(call):
                raise self.violation("resends", f"#{handle} should have been sent again")
        self.source_failed = False

    def judge_deadline(self, name: str, deadline_ms: float) -> None:
        if deadline_ms > max(self._now_ms, self._next_tick_ms()) or (
            deadline_ms == inf and self.has_calls
        ):
            raise self.violation(
                "deadline", f"{name} is {deadline_ms}, too late for a call that is still waiting"
            )

    def _may_skip_send(self, call: _MonitoredCall) -> bool:
        # Without ids, there is no telling which endpoints a completion delivery is owed to.
        return self.source_failed or bool(
            call.rounds and call.rounds.outcome and call.rounds.anonymous
        )

    def _judge_send(
        self, send: Send, call: _MonitoredCall | None, sends_owed: dict[int, set[Place]]
    ) -> None:
        datagram = self._reader.open(send.data)
        if datagram is None:
            raise self.violation("one-request", f"#{send.handle} is not sealed with the key")
        if datagram.nonce and datagram.nonce in self._nonces:
            raise self.violation("fresh-nonce", f"#{send.handle} uses a nonce a second time")
        self._nonces.add(datagram.nonce)
        if send.kind == "report":
            self.timeline._request_names[datagram.request_id] = "a report"
            return
        places = set(map(place, send.endpoints))
        if send.kind == "request":
            rounds = self._judge_first_send(send.handle, datagram)
            owed = rounds.missing
        elif call and call.rounds and call.first_send:
            rounds, first = call.rounds, call.first_send
            if (datagram.request_id, datagram.pdu) != (first.request_id, first.pdu):
                raise self.violation("one-request", f"#{send.handle} changed its id or its PDU")
            owed, sends_owed[send.handle] = sends_owed[send.handle], set()
        else:
            raise self.violation("resends", f"#{send.handle} is sent again without cause")

        if not self._now_ms < send.not_after_ms <= rounds.horizon_ms:
            raise self.violation(
                "horizon",
                f"#{send.handle} is sent at {self._now_ms:g} ms with a not_after_ms of "
                f"{send.not_after_ms:g}; its horizon is at {rounds.horizon_ms:g} ms",
            )
        if places != owed or len(places) != len(send.endpoints):
            raise self.violation(
                "resends",
                f"the {send.kind} of #{send.handle} goes to {len(send.endpoints)} endpoints, "
                f"which are not the {len(owed)} that it is owed to",
            )

    def _judge_first_send(self, handle: int, datagram: Datagram) -> Rounds:
        call = self._open.get(handle)
        if not (call and call.policy) or call.rounds or call.cancelled or call.must_complete:
            raise self.violation("one-request", f"#{handle} is not waiting for its first send")
        if datagram.request_id in self.request_traces:
            raise self.violation("one-request", f"#{handle} has the id of an earlier request")
        rounds = Rounds(
            call.policy,
            self.known.places,
            call.buckets,
            call.trackers,
            self._now_ms,
            call.give_up_ms,
        )
        if datagram.ttl_ms != rounds.ttl_ms:
            raise self.violation(
                "horizon", f"#{handle} has a TTL of {datagram.ttl_ms} ms, not {rounds.ttl_ms} ms"
            )
        call.rounds, call.first_send = rounds, datagram
        self._on_wire[datagram.request_id] = call
        self.request_traces.add(datagram.request_id)
        self.timeline._request_names[datagram.request_id] = f"#{handle}"
        heappush(self._ticks_due, (rounds.tick_due_ms, handle))
        return rounds

    def _judge_completion(self, event: Complete, outage: bool) -> None:
        handle = event.handle
        call = self._open.pop(handle, None)
        if call is None:
            raise self.violation("completes-once", f"#{handle} completes, but it was not open")
        if call.kind == "close":
            if any(each.kind != "close" and not each.cancelled for each in self._open.values()):
                raise self.violation("completes-once", "close completes before the other calls")
            return
        if call.kind != "request":
            return

        actual = Outcome(event.status, event.result)
        self._note(f"ends #{handle}: {self._describe(actual)}")
        if call.rounds and call.first_send:
            del self._on_wire[call.first_send.request_id]
            allowed = [call.rounds.outcome] if call.rounds.outcome else []
        else:
            allowed = self._outcomes_without_a_send(call, outage)
        if actual not in allowed:
            granted = event.result is not None and event.result.success
            earned = any(each.result and each.result.success for each in allowed)
            raise self.violation(
                "valid-grant" if granted and not earned else "selection",
                f"#{handle} ends {self._describe(actual)}, but should "
                + (f"end {' or '.join(map(self._describe, allowed))}" if allowed else "go on"),
            )
        sent = call.rounds is not None and event.status in (
            RCLIENT_OK,
            RCLIENT_ERR_TIMEOUT,
            RCLIENT_ERR_CONFIG,
        )
        if event.may_have_charged != sent:
            raise self.violation("selection", f"may_have_charged of #{handle} should be {sent}")

    def _outcomes_without_a_send(self, call: _MonitoredCall, outage: bool) -> list[Outcome]:
        if not (call.buckets or call.trackers):
            return [_LOCAL_GRANT, Outcome(RCLIENT_ERR_CONFIG)] if self._closed else [_LOCAL_GRANT]
        has_cause = {
            RCLIENT_ERR_NOMEM: True,
            RCLIENT_ERR_DNS: not call.knew_servers,
            RCLIENT_ERR_CONFIG: self._closed,
            RCLIENT_ERR_AUTH: self.source_failed,
            RCLIENT_ERR_TIMEOUT: outage or self._now_ms >= call.give_up_ms,
        }
        return [Outcome(status) for status in has_cause if has_cause[status]]

    def _describe(self, outcome: Outcome) -> str:
        result = outcome.result
        if result is None:
            error = ERROR_FOR_STATUS.get(outcome.status)
            return f"in {error.__name__}" if error else f"with status {outcome.status}"
        server = self.server_names.get(result.server_id, f"server {result.server_id}")
        return f"{'granted' if result.success else 'denied'} by {server}"

    def _note(self, text: str) -> None:
        self.timeline.add(self._now_ms, self.actor, text)


def _name(item: ResourceRequest | Limit | LatencyGuard | Guard) -> str:
    if isinstance(item, Limit | Guard):
        # A repr hides the users' text that tells two buckets of one limit apart.
        text = repr(item)
        if isinstance(item, Limit) and "(...)" in text:
            return f"{text} in bucket {item.bucket_id[:4].hex()}"
        return text
    if hasattr(item, "bucket_id"):
        return f"bucket {item.bucket_id[:4].hex()}"
    return f"tracker {item.latency_tracker_id[:4].hex()}"
