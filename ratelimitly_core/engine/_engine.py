"""Every transition of the client's state machine.

The table of a request's legal moves is in `_request.py`. The parts that the transitions consult
each keep their own state: the queue, the window, the timers, the directory of servers, steering,
and the reports, which need no reply.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from math import inf

from .._values import (
    RCLIENT_ERR_AUTH,
    RCLIENT_ERR_CONFIG,
    RCLIENT_ERR_DNS,
    RCLIENT_ERR_IO,
    RCLIENT_ERR_NOMEM,
    RCLIENT_ERR_TIMEOUT,
    RCLIENT_OK,
    RateLimitResult,
    ServerEndpoint,
    ServiceLatencyReport,
)
from ..checks import require_int, require_number
from ..credential import AuthKeyInfo
from ..policy import RequestPolicy, default_request_policy
from ..wire._client import Guards, Label, Resources, decode_reply, encode_request, encode_samples
from ..wire._envelope import read_header
from ..wire._layout import BadDatagram, DropReason
from ._directory import Directory
from ._events import ChangePort, CloseOldPort, Complete, Event, Resolve, Send, SendKind
from ._membership import NO_SERVERS, Server, keep_oldest
from ._outbox import Outbox
from ._pending_reports import PendingReports
from ._queue import Queue
from ._request import DELIVERING, ENDED, GONE, IN_FLIGHT, QUEUED, EngineRequest, PolicyPlan
from ._sealer import Sealer
from ._statistics import Counters, FrozenCounts, Statistics
from ._steering import Steering, SteeringPace
from ._timers import Timers
from ._window import Window

_LATE = DropReason.LATE.value
_LOCAL_GRANT = RateLimitResult(True, 0, False, (), ())


class Engine:
    """The RateLimitly protocol as a pure state machine. It is not thread-safe.

    Drive it in this order, with `now_ms` from one monotonic clock:

    1. Feed it inputs: `submit`, `receive_datagram`, `cancel` and the others.
    2. When `deadline_ms` has come, read the socket empty and then call `tick`.
    3. Handle `events`. Inputs are legal meanwhile.
    4. Sleep until `deadline_ms` or the next input.

    Each call that returns a handle gets exactly one `Complete`, unless it is cancelled. Arguments
    that are not listed here are those of `ratelimitly.blocking.Client`.

    Args:
        random_bytes: The source of ids and nonces. Outside tests it must be `os.urandom`.
        unix_ms: The wall clock, for the wire's timestamp only.
        initial_in_flight: Where the window starts.
        steering: Whether to emit `ChangePort`.
        shares_with: Another engine, perhaps on another thread, whose servers, lookups and pace of
            steering this one uses. After answering a `Resolve` of either, tick the other.
    """

    has_events: bool
    """Whether `events` may have something to return."""

    tick_by_ms: float
    """A cheaper `deadline_ms` for when `has_events` is false: never later, but perhaps earlier."""

    def __init__(
        self,
        auth_info: AuthKeyInfo,
        policy: RequestPolicy | None = None,
        *,
        random_bytes: Callable[[int], bytes],
        unix_ms: Callable[[], float],
        dns_srv: str | None = None,
        dns_refresh_interval_ms: float = 300_000,
        dns_wait_ms: float = 2000,
        max_in_flight: int = 1024,
        initial_in_flight: int = 32,
        max_queued: int = 65_536,
        max_queue_ms: float = 5000,
        report_delay_ms: float = 0,
        steering: bool = False,
        shares_with: Engine | None = None,
    ) -> None:
        self._sealer = Sealer(auth_info, random_bytes, unix_ms)
        self._auth_info = auth_info
        self._window_size_ms_max = auth_info.rate_window_size_ms_max
        self._policy = default_request_policy() if policy is None else policy
        self._plan: PolicyPlan | None = PolicyPlan(self._policy, auth_info.dedup_ttl_ms_max)
        self._dns_srv = dns_srv or auth_info.default_dns_srv
        self._max_queued = require_int("max_queued", max_queued, 0)
        require_number("dns_wait_ms", dns_wait_ms)
        require_number("dns_refresh_interval_ms", dns_refresh_interval_ms)
        require_number("max_queue_ms", max_queue_ms)
        require_number("report_delay_ms", report_delay_ms, zero_allowed=True)

        if shares_with is None:
            directory, pace = Directory(dns_refresh_interval_ms), SteeringPace()
        elif isinstance(shares_with, Engine):
            directory, pace = shares_with._directory, shares_with._steering.pace
        else:
            raise TypeError(f"shares_with must be an Engine, not {type(shares_with).__name__}")
        self._directory: Directory = directory
        self._steering: Steering = Steering(steering, pace)
        self._counters = Counters()
        self._outbox = Outbox(self._counters)
        self._queue = Queue(directory, max_queued, max_queue_ms, dns_wait_ms)
        self._window = Window(
            require_int("initial_in_flight", initial_in_flight, 1),
            require_int("max_in_flight", max_in_flight, 1),
            self._sealer.envelope.overhead,
        )
        self._reports = PendingReports(
            directory, self._sealer, self._outbox, report_delay_ms, dns_wait_ms
        )

        self._last_handle = 0
        self._requests: dict[int, EngineRequest] = {}
        self._on_wire: dict[bytes, EngineRequest] = {}
        self._resends: dict[int, EngineRequest] = {}
        self._timers = Timers(self._requests)
        self._closed = False
        self._close_handles: list[int] = []
        self._has_chores = False
        self._now_ms = 0.0
        self.has_events = False
        self.tick_by_ms = inf

    # Properties

    @property
    def policy(self) -> RequestPolicy:
        """The policy for new requests. `submit` checks one that is assigned here."""
        return self._policy

    @policy.setter
    def policy(self, policy: RequestPolicy) -> None:
        self._plan, self._policy = None, policy

    @property
    def endpoints(self) -> tuple[ServerEndpoint, ...]:
        """Where new requests go, oldest server first."""
        return self._directory.membership.endpoints

    @property
    def deadline_ms(self) -> float | None:
        """The one time at which to `tick` and take `events`, or `None` when idle."""
        if self.has_events:
            return self._now_ms
        self._timers.refresh()
        self._reports.refresh()
        self._set_tick_by()
        return None if self.tick_by_ms == inf else self.tick_by_ms

    def statistics(self) -> Statistics:
        """An immutable snapshot of the counters."""
        return Statistics(
            **{**vars(self._counters), "dropped": FrozenCounts(self._counters.dropped)},
            in_flight=self._window.in_flight,
            queued=len(self._queue.requests),
            window=self._window.size,
            endpoints=len(self.endpoints),
        )

    # Inputs from the application

    def submit(
        self,
        resources: Resources | None = None,
        guards: Guards | None = None,
        label: Label = None,
        *,
        now_ms: float,
        timeout_ms: float | None = None,
    ) -> int:
        """Start a request and return its handle. `timeout_ms` bounds it, queue and lookup included.

        A request that can't be encoded raises `ValueError` or `TypeError` and changes nothing.
        """
        plan = self._plan
        if plan is None:
            plan = self._plan = PolicyPlan(self._policy, self._auth_info.dedup_ttl_ms_max)
        pdu = encode_request(
            resources, guards, label, plan.horizon_ms, self._window_size_ms_max, self._sealer.room
        )
        give_up_ms = inf if timeout_ms is None else now_ms + require_number("timeout", timeout_ms)
        self._now_ms, self.has_events = now_ms, True
        self._last_handle = handle = self._last_handle + 1
        self._counters.requests += 1
        if self._closed:
            self._outbox.no_decision(handle, RCLIENT_ERR_CONFIG, False)
        elif not pdu:
            self._outbox.decision(handle, _LOCAL_GRANT, False)
        else:
            request = EngineRequest(handle, pdu, plan, now_ms, give_up_ms)
            self._requests[handle] = self._queue.requests[handle] = request
            if now_ms >= self._directory.lookup_due_ms:
                self._start_lookup(now_ms)
            # A longer timeout can't pass before the request ends, and needs no timer.
            if timeout_ms and timeout_ms < self._queue.longest_wait_ms + plan.horizon_ms:
                self._timers.set(request, give_up_ms)
        return handle

    def report(self, reports: Iterable[ServiceLatencyReport] | None, *, now_ms: float) -> int:
        """Send latency samples. The handle completes once they are sent, or batched.

        Samples that can't be encoded raise `ValueError` or `TypeError` and change nothing.
        """
        samples = encode_samples(reports or (), self._sealer.room)
        handle = self._new_chore(now_ms)
        if self._closed or not samples:
            self._outbox.report_ended(handle, RCLIENT_ERR_CONFIG)
        elif not self._directory.has_servers and len(self._reports.waiting) > self._max_queued:
            self._outbox.report_ended(handle, RCLIENT_ERR_NOMEM)
        else:
            self._start_lookup(now_ms)
            self._reports.report(handle, samples, now_ms)
        return handle

    def warm_up(self, *, now_ms: float) -> int:
        """Look the servers up ahead of need. The handle completes once some are known."""
        handle = self._new_chore(now_ms)
        if self._closed:
            self._outbox.done(handle, RCLIENT_ERR_CONFIG)
        else:
            self._start_lookup(now_ms)
            self._reports.warm_up(handle, now_ms)
        return handle

    def cancel(self, handle: int) -> None:
        """Give a call up: it sends no more and gets no `Complete`, unless it has ended already."""
        request = self._requests.get(handle)
        if request is None:
            self._reports.cancel(handle)
            if handle in self._close_handles:
                self._close_handles.remove(handle)
        elif request.is_open:
            self._counters.cancelled += 1
            self._end(request)
        self._announce()

    def close(self, *, now_ms: float) -> int:
        """Refuse new calls and flush batched reports. The handle completes after all the others."""
        self._closed = True
        self._reports.flush_batch(now_ms)
        handle = self._new_chore(now_ms)
        self._close_handles.append(handle)
        return handle

    def abort(self, *, now_ms: float) -> int:
        """As `close`, but every waiting call ends at once, in `RCLIENT_ERR_CONFIG`."""
        handle = self.close(now_ms=now_ms)
        self._fail_all(
            [request for request in self._requests.values() if request.is_open], RCLIENT_ERR_CONFIG
        )
        if not self._directory.has_servers:
            self._reports.fail(RCLIENT_ERR_CONFIG)
        return handle

    # Inputs from the world

    def receive_datagram(self, data: bytes, *, now_ms: float) -> bool:
        """Take a datagram from any source. Returns whether more replies are still due."""
        self._now_ms = now_ms
        self._counters.datagrams_received += 1
        try:
            _, header_size, server_id, request_id, _, keep_port = read_header(data)
            request = self._on_wire.get(request_id)
            if request is None or request.state is ENDED or server_id in request.replied:
                self._ignore(request, server_id, now_ms)
                return self._window.reserved_bytes > 0
            membership = request.membership
            server = membership.servers.get(server_id, membership.unnamed)
            if server is None:
                self._directory.suspect_restart()
                raise BadDatagram(DropReason.UNKNOWN_SERVER)
            pdu = self._sealer.envelope.open(data, header_size)
            result = decode_reply(pdu, request.pdu, server_id, keep_port)
        except BadDatagram as bad:
            self._counters.dropped[bad.reason] += 1
            return self._window.reserved_bytes > 0

        self.has_events = True
        self._window.on_reply(request, not server.silent, now_ms)
        server.heard_ms = now_ms
        if server.silent:
            self._directory.set_silent(server, False)
        if not keep_port and self._steering.heeds_advice(now_ms):
            self._outbox.put(ChangePort())
        request.replied += (server_id,)
        if request.state is IN_FLIGHT:
            rtt_ms = now_ms - request.started_ms
            if rtt_ms < server.lowest_rtt_ms:
                server.lowest_rtt_ms = rtt_ms
            if server_id == membership.oldest_id or request.round or membership.unnamed:
                self._decide(request, result, server, rtt_ms)
            elif request.held is None or server_id < request.held[0].server_id:
                request.held = result, server, rtt_ms
        return self._window.reserved_bytes > 0

    def tick(self, *, now_ms: float) -> None:
        """End the rounds and waits that are over. Early or repeated ticks do nothing."""
        self._now_ms = now_ms
        for request in self._timers.take_due(now_ms):
            self._wake(request, now_ms)
            # Its fate may suggest a restart. Left to the next call, the lookup would cost that one.
            if not (request.is_open or self._closed):
                self._start_lookup(now_ms)
        while self._queue.expiry_ms() <= now_ms:
            status = RCLIENT_ERR_NOMEM if self._directory.has_servers else RCLIENT_ERR_DNS
            self._fail(self._queue.first(), status)
        self._reports.tick(now_ms)
        self._announce()

    def set_endpoints(
        self,
        endpoints: Iterable[ServerEndpoint],
        *,
        now_ms: float,
        unresolved: Collection[int] = (),
    ) -> None:
        """Answer a `Resolve`. Endpoints given before any `Resolve` are static: none follows.

        An empty list counts as a failed lookup, and keeps the endpoints known so far.
        `unresolved` has the ids of servers that are listed, but whose address lookup failed.
        They keep their last addresses, and the lookup counts as failed and is soon repeated.
        """
        found = keep_oldest(endpoints)
        kept = self._directory.unconfirmed(unresolved, found)
        if found or kept:
            self._note_input(now_ms)
            self._directory.replace(keep_oldest([*found, *kept]), now_ms)
        # Some resolvers never answer for IPv6. That is no failure while nothing is lost by it.
        fell_short = kept or not {each.server_id for each in found}.issuperset(unresolved)
        if not found or (fell_short and self._directory.is_looking_up):
            self.resolve_failed(now_ms=now_ms)
        else:
            self._directory.lookup_succeeded(now_ms)

    def resolve_failed(self, *, now_ms: float) -> None:
        """Say that the lookup for a `Resolve` failed."""
        if self._directory.is_looking_up:
            self._note_input(now_ms)
            self._counters.lookup_failures += 1
            self._directory.lookup_failed(self._sealer.jitter(), now_ms)

    def send_failed(self, send: Send, endpoint: ServerEndpoint, *, now_ms: float) -> None:
        """Say that `send` could not leave for `endpoint`. A full buffer is only loss: omit it."""
        self._now_ms = now_ms
        self._counters.send_failures += 1
        request = self._requests.get(send.handle)
        if request is None:
            self._reports.send_failed(send.handle)
        elif request.state is not QUEUED:
            if request.membership.replies_from([endpoint]):
                self._expect_one_reply_less(request)
            if self._is_first_send(send, request):
                request.unreachable += 1
                if request.unreachable == len(send.endpoints):
                    self._outbox.no_decision(request.handle, RCLIENT_ERR_IO, False)
                    self._end(request)
            self._announce()

    def send_delayed(self, send: Send, *, now_ms: float) -> Send:
        """Say that no copy of `send` has left yet. Returns the `Send` to make in its place.

        If it is a request's first, no server has seen the id, so its deadlines can start now.
        """
        self._now_ms = now_ms
        request = self._requests.get(send.handle)
        if request is None or not self._is_first_send(send, request):
            return send
        if now_ms >= request.give_up_ms:
            return replace(send, not_after_ms=now_ms)
        request.send_delay_ms = now_ms - request.started_ms
        request.started_ms = now_ms
        self._timers.set(request, request.next_turn_ms)
        self._set_tick_by()
        return replace(send, not_after_ms=request.horizon_at_ms)

    def port_changed(self, succeeded: bool, *, now_ms: float) -> None:
        """Answer a `ChangePort`. After a failure the old sockets stay in use."""
        if not self._steering.binding:
            return
        self._now_ms = now_ms
        self._counters.port_changes += succeeded
        old_handles = [request.handle for request in self._on_wire.values()] if succeeded else []
        self._steering.bound(old_handles, now_ms)
        if succeeded and not old_handles:
            self._outbox.put(CloseOldPort())
        self._announce()

    def set_receive_buffer(self, size_bytes: int) -> None:
        """Tell the socket's real `SO_RCVBUF`, which bounds the replies that may be due at once.

        Until then it assumes 212,992 bytes, which is Linux's default.
        """
        self._window.set_receive_buffer(require_int("size_bytes", size_bytes, 1))
        self._announce()

    def recover(self, handles: Collection[int], *, now_ms: float) -> None:
        """Mend the engine after an exception, as from a signal handler, has cut a step short.

        The calls in `handles` go on, and all others are cancelled. Events that were taken may not
        have been handled, so each request in flight is sent again under its id, and a lookup
        that is under way is asked for again. It is safe to repeat, and to cut short in its turn.
        Deliver any `Complete` that you still hold first.
        """
        self._note_input(now_ms)
        self._has_chores = True
        ended = {
            event.handle: event
            for event in self._outbox.events
            if isinstance(event, Complete) and event.handle in handles
        }
        self._outbox.events = [*ended.values(), CloseOldPort()]
        self._steering.reset()
        for part in (self._queue.requests, self._on_wire, self._resends):
            part.clear()
        self._timers.start_over()
        for request in list(self._requests.values()):
            is_open = request.is_open and request.handle not in ended
            if is_open and request.handle in handles:
                self._resume(request)
            else:
                del self._requests[request.handle]
                self._counters.cancelled += is_open
        self._window.start_over(list(self._on_wire.values()))

        reports = self._reports
        for handle in [*reports.waiting, *reports.sent]:
            if handle in ended or (handle > 0 and handle not in handles):
                reports.cancel(handle)
        self._close_handles = [each for each in self._close_handles if each in handles]
        known = {*ended, *self._requests, *reports.waiting, *reports.sent, *self._close_handles}
        for handle in handles:
            if handle not in known:  # its `Complete` was taken, and lost
                self._outbox.no_decision(handle, RCLIENT_ERR_TIMEOUT, True)
        if self._directory.is_looking_up:
            self._outbox.put(Resolve(self._dns_srv))

    # Output

    def events(self, *, now_ms: float) -> list[Event]:
        """Take what is to be done now. A request's horizon starts when its first send is taken."""
        self._now_ms = now_ms
        if self._resends:
            self._resend(now_ms)
        if self._queue.requests:
            self._admit(now_ms)
            self._set_tick_by()
        self.has_events = False
        if self._has_chores:
            self._do_chores()
        events = self._outbox.events
        try:
            self._outbox.events = []
            return events
        except BaseException:  # an interrupt: `recover` must still find them
            self._outbox.events = events
            raise

    def _note_input(self, now_ms: float) -> None:
        self._now_ms = now_ms
        self.has_events = True

    def _announce(self) -> None:
        """After an input that often changes nothing: raise `has_events` only if it may have."""
        self._has_chores |= bool(self._reports.waiting)
        if self._outbox.events or self._resends or self._queue.requests or self._has_chores:
            self.has_events = True
        self._set_tick_by()

    def _set_tick_by(self) -> None:
        self.tick_by_ms = self._timers.soonest_ms
        if self._queue.requests or self._reports.due_ms < self.tick_by_ms:
            self.tick_by_ms = min(self.tick_by_ms, self._queue.expiry_ms(), self._reports.due_ms)

    # Sending

    def _admit(self, now_ms: float) -> None:
        queue, window, directory = self._queue, self._window, self._directory
        if directory.membership is NO_SERVERS:
            # In this order, as a lookup on another thread sets the servers and then ends.
            if directory.is_looking_up:
                self._fail_all(queue.hold(window.initial_size), RCLIENT_ERR_NOMEM)
                return
            if not directory.has_servers:
                self._fail_all(queue.requests.values(), RCLIENT_ERR_DNS)
                return
        if window.is_steered:
            window.steer(directory.membership, now_ms)
        while queue.requests:
            _, request = queue.requests.popitem(False)
            if not window.take_in(request, directory.replies_per_send):
                queue.put_back(request)
                self._fail_all(queue.hold(0), RCLIENT_ERR_NOMEM)
                return
            if status := self._send_first(request, now_ms):
                window.take_back(request)
                self._fail(request, status)

    def _send_first(self, request: EngineRequest, now_ms: float) -> int:
        """Returns `RCLIENT_OK`, or why the request can't be sent."""
        # Its turn can come after its time, but before the tick that says so.
        if now_ms >= request.give_up_ms:
            return RCLIENT_ERR_TIMEOUT
        if now_ms > request.submitted_ms and now_ms >= self._queue.expiry_of(request):
            return RCLIENT_ERR_NOMEM
        sealed = self._sealer.seal_new(request.pdu, self._on_wire)
        if sealed is None:
            return RCLIENT_ERR_AUTH
        request.request_id, data = sealed
        request.membership = membership = self._directory.membership
        request.started_ms = now_ms
        request.state = IN_FLIGHT
        self._on_wire[request.request_id] = request
        self._timers.on_sent(request)
        horizon_at_ms = now_ms + request.plan.horizon_ms
        self._outbox.send(data, membership.endpoints, horizon_at_ms, request.handle, "request")
        return RCLIENT_OK

    def _is_first_send(self, send: Send, request: EngineRequest) -> bool:
        return send.kind == "request" and request.state is IN_FLIGHT and not request.round

    def _resend(self, now_ms: float) -> None:
        """Emit the replays and completion deliveries that are still called for."""
        resends, self._resends = self._resends, {}
        for request in resends.values():
            if request.state is IN_FLIGHT:
                if request.round <= request.plan.replay_count and now_ms < request.give_up_ms:
                    self._counters.replays += self._send_again(request, "replay", now_ms)
            elif request.state is DELIVERING:
                was_sent = self._send_again(request, "delivery", now_ms)
                self._counters.completion_deliveries += was_sent
                self._drain(request)

    def _send_again(self, request: EngineRequest, kind: SendKind, now_ms: float) -> bool:
        endpoints = request.membership.missing(request.replied)
        if not endpoints or now_ms >= request.horizon_at_ms:
            return False
        data = self._sealer.seal_again(request.request_id, request.pdu)
        if data is None:
            self._counters.send_failures += 1
            return False
        self._window.expect(request, request.membership.replies_from(endpoints))
        self._outbox.send(data, endpoints, request.horizon_at_ms, request.handle, kind)
        return True

    def _resume(self, request: EngineRequest) -> None:
        """Enter a request in every part again, from what it knows itself."""
        if request.state is QUEUED:
            self._queue.requests[request.handle] = request
            self._timers.set(request, request.give_up_ms)
            return
        # A reply may have been noted and not acted on. Servers repeat an answer without charge.
        request.replied = ()
        self._on_wire[request.request_id] = request
        self._timers.set(request, request.next_turn_ms)
        self._resends[request.handle] = request

    # Time

    def _wake(self, request: EngineRequest, now_ms: float) -> None:
        if request.state is QUEUED:
            self._fail(request, RCLIENT_ERR_TIMEOUT)
        elif request.state is IN_FLIGHT:
            self._end_round(request, now_ms)
        if request.state is IN_FLIGHT:
            self._timers.set(request, request.next_turn_ms)
        elif request.state is GONE:
            return
        elif now_ms < request.horizon_at_ms:
            self._timers.set(request, request.horizon_at_ms)
        else:
            self._stop_expecting(request)

    def _end_round(self, request: EngineRequest, now_ms: float) -> None:
        if request.held is not None:
            self._decide(request, *request.held)
        elif now_ms >= request.horizon_at_ms:
            self._fail(request, RCLIENT_ERR_TIMEOUT)
            self._directory.suspect_restart()
            if self._window.last_answer_ms <= request.started_ms:
                # An outage. Trying the queue a window at a time would cost a horizon each.
                self._fail_all(self._queue.held(), RCLIENT_ERR_TIMEOUT)
        elif now_ms >= request.give_up_ms:
            self._fail(request, RCLIENT_ERR_TIMEOUT)
        else:
            ends_ms = request.plan.ends_ms
            if self._queue.requests and not request.round:
                self._window.on_loss(request.membership, ends_ms[0])
            request.round = bisect_right(ends_ms, now_ms, key=lambda end: request.started_ms + end)
            self._resends[request.handle] = request

    # Ending. The `Complete` always comes first, so that `recover` finds a call or its outcome.

    def _decide(
        self, request: EngineRequest, result: RateLimitResult, server: Server, rtt_ms: float
    ) -> None:
        self._outbox.decision(request.handle, result, True)
        self._window.in_flight -= 1
        if self._queue.requests:
            # Slow sending counts as delay: it can be a server at work on our own processor.
            rtt_ms += request.send_delay_ms
            self._window.sample(server, rtt_ms, request.plan.first_round_ms)
        if len(request.replied) < request.membership.server_count and (
            request.plan.completion_delivery
        ):
            request.state = DELIVERING
            self._resends[request.handle] = request
        elif request.replies_due:
            request.state = ENDED
        else:
            self._forget(request)

    def _fail(self, request: EngineRequest, status: int) -> None:
        self._outbox.no_decision(request.handle, status, request.state is IN_FLIGHT)
        self._end(request)

    def _fail_all(self, requests: Iterable[EngineRequest], status: int) -> None:
        for request in list(requests):
            self._fail(request, status)

    def _end(self, request: EngineRequest) -> None:
        """End a queued or in-flight request that has no decision."""
        if request.state is QUEUED:
            request.state = GONE
            self._queue.requests.pop(request.handle, None)
            del self._requests[request.handle]
        else:
            first_round_ms = request.plan.first_round_ms
            self._directory.note_unanswered(request.started_ms, first_round_ms, self._now_ms)
            self._window.in_flight -= 1
            self._drain(request)

    def _drain(self, request: EngineRequest) -> None:
        if request.replies_due:
            request.state = ENDED
        else:
            self._forget(request)

    def _ignore(self, request: EngineRequest | None, server_id: int, now_ms: float) -> None:
        """Drop, undecrypted, a reply that nobody needs. It still shows that its server lives."""
        membership = self._directory.membership if request is None else request.membership
        server = membership.servers.get(server_id, membership.unnamed)
        if server is not None:
            server.heard_ms = now_ms
            if server.silent:
                self._directory.set_silent(server, False)
        if request is None:
            self._counters.dropped[DropReason.UNKNOWN_REQUEST] += 1
        elif server is None:
            self._counters.dropped[DropReason.UNKNOWN_SERVER] += 1
            self._directory.suspect_restart()
        else:
            self._counters.dropped[_LATE if request.state is ENDED else DropReason.DUPLICATE] += 1
            self._expect_one_reply_less(request)
            if self._queue.requests or self._outbox.events:
                self.has_events = True

    def _expect_one_reply_less(self, request: EngineRequest) -> None:
        if request.replies_due:
            self._window.expect(request, -1)
            if request.state is ENDED and not request.replies_due:
                self._forget(request)

    def _stop_expecting(self, request: EngineRequest) -> None:
        for server in request.membership.servers.values():
            if server.heard_ms < request.started_ms and not server.silent:
                self._directory.set_silent(server, True)
        self._forget(request)

    def _forget(self, request: EngineRequest) -> None:
        request.state = GONE
        del self._requests[request.handle], self._on_wire[request.request_id]
        if request.replies_due:
            self._window.expect(request, -request.replies_due)
        if self._steering.draining and self._steering.was_last_on_old_port(request.handle):
            self._outbox.put(CloseOldPort())

    # Chores: lookups, reports and closing

    def _new_chore(self, now_ms: float) -> int:
        self._note_input(now_ms)
        self._has_chores = True
        self._last_handle += 1
        return self._last_handle

    def _start_lookup(self, now_ms: float) -> None:
        if self._directory.start_lookup(now_ms):
            self._counters.lookups += 1
            self._outbox.put(Resolve(self._dns_srv))

    def _do_chores(self) -> None:
        reports = self._reports
        reports.run()
        has_reports = bool(reports.waiting or reports.sent)
        if self._closed and not (has_reports or self._queue.requests or self._window.in_flight):
            for request in list(self._on_wire.values()):
                self._forget(request)
            for handle in self._close_handles:
                self._outbox.done(handle, RCLIENT_OK)
            self._close_handles.clear()
        self._has_chores = has_reports or bool(self._close_handles)
        self._timers.refresh()
        self._set_tick_by()
        # A report completes in the next batch, after the driver has told of failed sends.
        self.has_events = bool(reports.sent)
