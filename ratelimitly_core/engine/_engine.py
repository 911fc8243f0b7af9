"""Every transition of the client's state machine."""

from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Callable, Iterable
from heapq import heappop, heappush
from math import inf

from .._checks import require_int, require_number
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
from ..credential import AuthKeyInfo
from ..policy import RequestPolicy, default_request_policy
from ..wire._client import (
    Guards,
    Label,
    Resources,
    decode_reply,
    encode_report,
    encode_request,
    encode_samples,
)
from ..wire._envelope import envelope_for, read_header
from ..wire._layout import MAX_DATAGRAM_SIZE, BadDatagram, DropReason
from ._errands import Errand, Errands
from ._events import ChangePort, CloseOldPort, Complete, Event, Resolve, Send, SendKind
from ._membership import LookupPacer, Membership, Server
from ._request import DELIVERING, ENDED, IN_FLIGHT, QUEUED, Plan, Request
from ._statistics import Counters, FrozenCounts, Statistics
from ._steering import Steering
from ._window import IDLE_RESTART_MS, LARGE_REPLY_COST, SMALL_REPLY_COST, SMALL_REPLY_SIZE, Window

_LATE = DropReason.LATE.value
_ID_SIZE = 16
_UUID_KEPT_BITS = ~(0xF0 << 8 * 6 | 0xC0 << 8 * 8)
_UUID_4_BITS = 0x40 << 8 * 6 | 0x80 << 8 * 8
_int_from_bytes = int.from_bytes
_LOCAL_GRANT = RateLimitResult(True, 0, False, (), ())


class Engine:
    """The RateLimitly client as a pure state machine. It is not thread-safe.

    Drive it in this order, with `now_ms` from one monotonic clock:

    1. Feed it inputs: `submit`, `receive_datagram`, `cancel` and the others.
    2. When `deadline_ms` has come, read the socket empty and then call `tick`.
    3. Handle `events`. Inputs are legal meanwhile.
    4. Sleep until `deadline_ms` or the next input.

    Each call that returns a handle gets exactly one `Complete`, unless it is cancelled.
    """

    has_events: bool
    """Whether `events` may have something to return."""

    tick_by_ms: float
    """A cheaper `deadline_ms` for when `has_events` is false: never later, but perhaps earlier."""

    # Python 3.11 reads attributes more slowly once an ordinary instance has over 30.
    __slots__ = (
        "_auth_info",
        "_close_handles",
        "_closed",
        "_counters",
        "_dns_srv",
        "_dns_wait_ms",
        "_draw_size",
        "_envelope",
        "_errands",
        "_has_chores",
        "_key_id",
        "_last_answer_ms",
        "_last_handle",
        "_last_scheduled_handle",
        "_last_sent_handle",
        "_last_waiting_handle",
        "_max_queue_ms",
        "_max_queued",
        "_membership",
        "_now_ms",
        "_on_wire",
        "_outbox",
        "_pacer",
        "_plan",
        "_policy",
        "_queue",
        "_random_bytes",
        "_requests",
        "_resends",
        "_room",
        "_servers_known_ms",
        "_small_pdu_size",
        "_steering",
        "_unix_ms",
        "_wakes",
        "_window",
        "_window_size_ms_max",
        "has_events",
        "tick_by_ms",
    )

    def __init__(
        self,
        auth_info: AuthKeyInfo,
        policy: RequestPolicy | None = None,
        *,
        random_bytes: Callable[[int], bytes],
        unix_ms: Callable[[], int],
        dns_srv: str | None = None,
        dns_refresh_interval_ms: float = 300_000,
        dns_wait_ms: float = 2000,
        max_in_flight: int = 1024,
        initial_in_flight: int = 32,
        max_queued: int = 65_536,
        max_queue_ms: float = 5000,
        report_delay_ms: float = 0,
        steering: bool = False,
    ) -> None:
        self._envelope = envelope_for(auth_info)
        self._auth_info = auth_info
        self._key_id = auth_info.key_id
        self._window_size_ms_max = auth_info.rate_window_size_ms_max
        self._small_pdu_size = SMALL_REPLY_SIZE - self._envelope.overhead
        self._draw_size = _ID_SIZE + self._envelope.nonce_size
        self._room = MAX_DATAGRAM_SIZE - self._envelope.overhead
        self._policy = default_request_policy() if policy is None else policy
        self._plan: Plan | None = Plan(self._policy, auth_info.dedup_ttl_ms_max)
        for name, source in (("random_bytes", random_bytes), ("unix_ms", unix_ms)):
            if not callable(source):
                raise TypeError(f"{name} must be a function, not {type(source).__name__}")
        self._random_bytes = random_bytes
        self._unix_ms = unix_ms

        self._dns_srv = dns_srv or auth_info.default_dns_srv
        self._dns_wait_ms = require_number("dns_wait_ms", dns_wait_ms)
        self._pacer = LookupPacer(
            require_number("dns_refresh_interval_ms", dns_refresh_interval_ms)
        )
        self._membership: Membership | None = None
        self._servers_known_ms = inf
        self._last_answer_ms = -inf

        self._window = Window(
            require_int("initial_in_flight", initial_in_flight, 1),
            require_int("max_in_flight", max_in_flight, 1),
        )
        self._max_queued = require_int("max_queued", max_queued, 0)
        self._max_queue_ms = require_number("max_queue_ms", max_queue_ms)
        self._errands = Errands(
            require_number("report_delay_ms", report_delay_ms, zero_allowed=True),
            self._dns_wait_ms,
            self._room,
        )
        self._steering = Steering(steering)
        self._counters = Counters()

        self._last_handle = 0
        self._last_sent_handle = 0
        self._last_waiting_handle = 0
        self._last_scheduled_handle = 0
        self._requests: dict[int, Request] = {}
        self._queue: OrderedDict[int, Request] = OrderedDict()
        self._on_wire: dict[bytes, Request] = {}
        # A heap of (time, handle). An entry is stale when its request is gone or has moved on.
        self._wakes: list[tuple[float, int]] = []
        self._resends: dict[int, Request] = {}
        self._outbox: list[Event] = []
        self._closed = False
        self._close_handles: list[int] = []
        self._has_chores = False
        self._now_ms = 0.0
        self.tick_by_ms = inf
        self.has_events = False

    # Properties

    @property
    def policy(self) -> RequestPolicy:
        """The policy for new requests. `submit` checks one that is assigned here."""
        return self._policy

    @policy.setter
    def policy(self, policy: RequestPolicy) -> None:
        self._policy = policy
        self._plan = None

    @property
    def deadline_ms(self) -> float | None:
        """The one time at which to `tick` and take `events`, or `None` when idle."""
        if self.has_events:
            return self._now_ms
        self._update_tick_by()
        return None if self.tick_by_ms == inf else self.tick_by_ms

    def statistics(self) -> Statistics:
        """An immutable snapshot of the counters."""
        return Statistics(
            **{**vars(self._counters), "dropped": FrozenCounts(self._counters.dropped)},
            in_flight=self._window.in_flight,
            queued=len(self._queue),
            window=self._window.size,
            endpoints=len(self._membership.endpoints) if self._membership else 0,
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
            plan = self._plan = Plan(self._policy, self._auth_info.dedup_ttl_ms_max)
        request = Request()
        request.plan = plan
        request.pdu = pdu = encode_request(
            resources, guards, label, plan.horizon_ms, self._window_size_ms_max, self._room
        )
        if timeout_ms is not None:
            request.give_up_ms = now_ms + require_number("timeout", timeout_ms)
        request.handle = self._last_handle = handle = self._last_handle + 1
        request.submitted_ms = self._now_ms = now_ms
        request.state = QUEUED
        self.has_events = True
        self._counters.requests += 1
        if self._closed:
            self._emit_no_decision(handle, RCLIENT_ERR_CONFIG, False)
        elif pdu:
            self._requests[handle] = self._queue[handle] = request
            if now_ms >= self._pacer.due_ms:
                self._start_lookup(now_ms)
            if timeout_ms is not None and (
                timeout_ms < self._dns_wait_ms + self._max_queue_ms + plan.horizon_ms
            ):
                self._wake_at(request, request.give_up_ms)
        else:
            self._counters.granted += 1
            self._outbox.append(Complete(handle, RCLIENT_OK, _LOCAL_GRANT))
        return handle

    def report(self, reports: Iterable[ServiceLatencyReport] | None, *, now_ms: float) -> int:
        """Send latency samples. The handle completes once they are sent, or batched.

        Samples that can't be encoded raise `ValueError` or `TypeError` and change nothing.
        """
        samples = encode_samples(reports or (), self._room)
        handle = self._new_handle(now_ms)
        if self._closed or not samples:
            self._end_report(handle, RCLIENT_ERR_CONFIG)
        elif not self._membership and len(self._errands.waiting) > self._max_queued:
            self._end_report(handle, RCLIENT_ERR_NOMEM)
        else:
            self._start_lookup(now_ms)
            if self._errands.report_delay_ms:
                self._errands.add_samples(samples, now_ms)
                self._outbox.append(Complete(handle, RCLIENT_OK, None))
            else:
                self._errands.add(handle, encode_report(samples), now_ms)
        return handle

    def warm_up(self, *, now_ms: float) -> int:
        """Look the servers up ahead of need. The handle completes once some are known."""
        handle = self._new_handle(now_ms)
        if self._closed:
            self._outbox.append(Complete(handle, RCLIENT_ERR_CONFIG, None))
        else:
            self._start_lookup(now_ms)
            self._errands.add(handle, None, now_ms)
        return handle

    def cancel(self, handle: int) -> None:
        """Give a call up: it sends no more and gets no `Complete`, unless it has ended already."""
        request = self._requests.get(handle)
        if request is None:
            self._errands.waiting.pop(handle, None)
            self._errands.sent.pop(handle, None)
            if handle in self._close_handles:
                self._close_handles.remove(handle)
        elif request.state <= IN_FLIGHT:
            self._counters.cancelled += 1
            self._end(request)
        if self._queue or self._closed:
            self.has_events = True

    def close(self, *, now_ms: float) -> int:
        """Refuse new calls and flush batched reports. The handle completes after all the others."""
        self._closed = True
        self._errands.flush_batch(now_ms)
        handle = self._new_handle(now_ms)
        self._close_handles.append(handle)
        return handle

    def abort(self, *, now_ms: float) -> int:
        """As `close`, but every waiting call ends at once, in `RCLIENT_ERR_CONFIG`."""
        handle = self.close(now_ms=now_ms)
        for request in list(self._requests.values()):
            if request.state <= IN_FLIGHT:
                self._fail(request, RCLIENT_ERR_CONFIG)
        if self._membership is None:
            self._fail_errands(self._errands.take_all(), RCLIENT_ERR_CONFIG)
        return handle

    # Inputs from the world

    def receive_datagram(self, data: bytes, *, now_ms: float) -> bool:
        """Take a datagram from any source. Returns whether more replies are still due."""
        self._now_ms = now_ms
        self._counters.datagrams_received += 1
        try:
            _, header_size, server_id, request_id, _, keep_port = read_header(data)
            request = self._on_wire.get(request_id)
            if request is None or request.state == ENDED or server_id in request.replied:
                self._ignore(request, server_id, now_ms)
                return self._window.reserved_bytes > 0
            membership = request.membership
            server = membership.servers.get(server_id, membership.unnamed)
            if server is None:
                raise BadDatagram(DropReason.UNKNOWN_SERVER)
            pdu = self._envelope.open(data, header_size)
            result = decode_reply(pdu, request.pdu, server_id, keep_port)
        except BadDatagram as bad:
            self._counters.dropped[bad.reason] += 1
            return self._window.reserved_bytes > 0

        window = self._window
        server.heard_ms = self._last_answer_ms = now_ms
        request.replied += (server_id,)
        if server.silent:
            membership.set_silent(server, False)
        elif request.replies_due:
            request.replies_due -= 1
            window.reserved_bytes -= request.reply_cost
        if not keep_port and now_ms >= self._steering.heed_advice_at_ms:
            self._steering.begin()
            self._outbox.append(ChangePort())
        self.has_events = True
        if request.state == IN_FLIGHT:
            rtt_ms = now_ms - request.started_ms
            if rtt_ms < server.lowest_rtt_ms:
                server.lowest_rtt_ms = rtt_ms
            if server_id == membership.oldest_id or request.round or membership.unnamed:
                self._decide(request, result, server, rtt_ms)
            elif request.held is None or server_id < request.held[0].server_id:
                request.held = result, server, rtt_ms
        return window.reserved_bytes > 0

    def tick(self, *, now_ms: float) -> None:
        """End the rounds and waits that are over. Early or repeated ticks do nothing."""
        self._now_ms = now_ms
        self._schedule_new_requests()
        wakes = self._wakes
        while wakes and wakes[0][0] <= now_ms:
            wake_ms, handle = heappop(wakes)
            request = self._requests.get(handle)
            if request is not None and request.wake_ms == wake_ms:
                self._wake(request, now_ms)
                self.has_events = True
        while self._queue and self._queue_expiry_ms() <= now_ms:
            status = RCLIENT_ERR_NOMEM if self._membership else RCLIENT_ERR_DNS
            self._fail(next(iter(self._queue.values())), status)
        if self._errands.batch_due_ms <= now_ms:
            self._errands.flush_batch(now_ms)
            self.has_events = self._has_chores = True
        if self._membership is None:
            self._fail_errands(self._errands.take_expired(now_ms), RCLIENT_ERR_DNS)
        self._update_tick_by()

    def set_endpoints(self, endpoints: Iterable[ServerEndpoint], *, now_ms: float) -> None:
        """Answer a `Resolve`. Endpoints given before any `Resolve` are static: none follows.

        An empty list counts as a failed lookup, and keeps the endpoints known so far.
        """
        membership = Membership(endpoints)
        if not membership.endpoints:
            self.resolve_failed(now_ms=now_ms)
            return
        self._now_ms = now_ms
        self.has_events = True
        self._membership = membership
        self._servers_known_ms = min(self._servers_known_ms, now_ms)
        self._pacer.succeeded(membership, now_ms)

    def resolve_failed(self, *, now_ms: float) -> None:
        """Say that the lookup for a `Resolve` failed."""
        if not self._pacer.running:
            return
        self._now_ms = now_ms
        self.has_events = True
        self._counters.lookup_failures += 1
        try:
            jitter = self._random_bytes(1)[0] / 255
        except Exception:
            jitter = 0
        self._pacer.failed(jitter, now_ms)

    def send_failed(self, send: Send, endpoint: ServerEndpoint, *, now_ms: float) -> None:
        """Say that `send` could not leave for `endpoint`. A full buffer is only loss: omit it."""
        self._now_ms = now_ms
        self._counters.send_failures += 1
        if errand := self._errands.sent.get(send.handle):
            errand.reachable -= 1
        elif (request := self._requests.get(send.handle)) and request.state != QUEUED:
            if not request.membership.servers[endpoint.server_id].silent:
                self._expect_one_reply_less(request)
            if send.kind == "request" and request.state == IN_FLIGHT and not request.round:
                request.unreachable += 1
                if request.unreachable == len(send.endpoints):
                    self._end(request)
                    self._emit_no_decision(request.handle, RCLIENT_ERR_IO, False)

    def _send_delayed(self, send: Send, now_ms: float) -> None:
        """No copy of `send` has left yet, as after a long garbage collection.

        If it is a request's first, no server has seen the id, so its deadlines can start now.
        """
        request = self._requests.get(send.handle)
        if send.kind == "request" and request is not None and request.state == IN_FLIGHT:
            if now_ms >= request.give_up_ms:
                send.not_after_ms = now_ms
                return
            request.send_delay_ms = now_ms - request.started_ms
            request.started_ms = now_ms
            send.not_after_ms = request.horizon_at_ms
            self._wake_at(request, min(now_ms + request.plan.first_round_ms, request.give_up_ms))

    def port_changed(self, succeeded: bool, *, now_ms: float) -> None:
        """Answer a `ChangePort`. After a failure the old sockets stay in use."""
        if not self._steering.binding:
            return
        self._now_ms = now_ms
        self._counters.port_changes += succeeded
        old_handles = [request.handle for request in self._on_wire.values()] if succeeded else []
        self._steering.bound(old_handles, now_ms)
        if succeeded and not old_handles:
            self._outbox.append(CloseOldPort())
            self.has_events = True

    def set_receive_buffer(self, size_bytes: int) -> None:
        """Tell the socket's real `SO_RCVBUF`, which bounds the replies that may be due at once."""
        self._window.set_receive_buffer(require_int("size_bytes", size_bytes, 1))
        if self._queue:
            self.has_events = True

    # Output

    def events(self, *, now_ms: float) -> list[Event]:
        """Take what is to be done now. A request's horizon starts when its first send is taken."""
        self._now_ms = now_ms
        if self._resends:
            self._resend(now_ms)
        if self._queue:
            self._admit(now_ms)
        if self._has_chores:
            self._do_chores()
        else:
            self.has_events = False
        events = self._outbox
        self._outbox = []
        return events

    # Sending

    def _admit(self, now_ms: float) -> None:
        queue = self._queue
        window = self._window
        membership = self._membership
        if membership is None:
            if not self._pacer.running:
                self._fail_queue(RCLIENT_ERR_DNS, self._last_handle)
            self._keep_waiting(self._max_queued + window.initial_size)
            return
        if window.steered:
            if window.samples:
                window.adjust(membership)
            elif not window.in_flight and now_ms - self._last_answer_ms > IDLE_RESTART_MS:
                window.restart()

        while window.in_flight < window.size:
            handle, request = queue.popitem(False)
            pdu = request.pdu
            cost = SMALL_REPLY_COST if len(pdu) <= self._small_pdu_size else LARGE_REPLY_COST
            reserved_bytes = window.reserved_bytes + membership.replies_per_send * cost
            if reserved_bytes > window.budget_bytes and window.reserved_bytes:
                queue[handle] = request
                queue.move_to_end(handle, last=False)
                break
            if now_ms == request.submitted_ms or not self._waited_too_long(request, now_ms):
                try:
                    request_id, data = self._seal_new(pdu)
                except Exception:
                    self._fail(request, RCLIENT_ERR_AUTH)
                else:
                    request.state = IN_FLIGHT
                    request.request_id = request_id
                    request.membership = membership
                    request.started_ms = now_ms
                    request.replied = ()
                    request.replies_due = membership.replies_per_send
                    request.reply_cost = cost
                    self._on_wire[request_id] = request
                    self._last_sent_handle = handle
                    window.in_flight += 1
                    window.reserved_bytes = reserved_bytes
                    plan = request.plan
                    if not now_ms < self.tick_by_ms <= now_ms + plan.first_round_ms:
                        self._update_tick_by()
                    endpoints = membership.endpoints
                    self._counters.datagrams_sent += len(endpoints)
                    self._outbox.append(
                        Send(data, endpoints, now_ms + plan.horizon_ms, handle, "request")
                    )
            if not queue:
                return
        self._keep_waiting(self._max_queued)

    def _keep_waiting(self, max_length: int) -> None:
        self._last_waiting_handle = self._last_handle
        while len(self._queue) > max_length:
            self._fail(self._queue.popitem()[1], RCLIENT_ERR_NOMEM)
        if self._queue:
            self.tick_by_ms = min(self.tick_by_ms, self._queue_expiry_ms())

    def _seal_new(self, pdu: bytes) -> tuple[bytes, bytes]:
        """Draw a request id and return it with the first datagram. Raises if a source fails."""
        random = self._random_bytes(self._draw_size)
        id_bits = _int_from_bytes(random[:_ID_SIZE], "little") & _UUID_KEPT_BITS | _UUID_4_BITS
        request_id = id_bits.to_bytes(_ID_SIZE, "little")
        if len(random) != self._draw_size or request_id in self._on_wire:
            raise ValueError("random_bytes is broken")
        nonce = random[_ID_SIZE:]
        return request_id, self._envelope.seal(
            self._key_id, request_id, self._unix_ms(), nonce, pdu
        )

    def _resend(self, now_ms: float) -> None:
        """Emit the replays and completion deliveries that are still called for."""
        resends, self._resends = self._resends, {}
        for request in resends.values():
            state = request.state
            if state == IN_FLIGHT:
                if request.round <= request.plan.replay_count and now_ms < request.give_up_ms:
                    self._counters.replays += self._send_again(request, "replay", now_ms)
            elif state == DELIVERING:
                self._counters.completion_deliveries += self._send_again(
                    request, "delivery", now_ms
                )
                request.state = ENDED
                if not request.replies_due:
                    self._forget(request)

    def _send_again(self, request: Request, kind: SendKind, now_ms: float) -> bool:
        membership = request.membership
        endpoints = membership.missing(request.replied)
        if not endpoints:
            return False
        horizon_at_ms = request.horizon_at_ms
        if now_ms >= horizon_at_ms:
            return False
        envelope = self._envelope
        try:
            nonce = self._random_bytes(envelope.nonce_size) if envelope.nonce_size else b""
            if len(nonce) != envelope.nonce_size:
                raise ValueError("random_bytes is broken")
            data = envelope.seal(
                self._key_id, request.request_id, self._unix_ms(), nonce, request.pdu
            )
        except Exception:
            self._counters.send_failures += 1
            return False
        replies = len(endpoints)
        if membership.replies_per_send < len(membership.endpoints):
            replies -= sum(membership.servers[each.server_id].silent for each in endpoints)
        request.replies_due += replies
        self._window.reserved_bytes += replies * request.reply_cost
        self._counters.datagrams_sent += len(endpoints)
        self._outbox.append(Send(data, endpoints, horizon_at_ms, request.handle, kind))
        return True

    def _do_chores(self) -> None:
        errands = self._errands
        self._run_errands()
        if self._closed:
            self._finish_closing()
        self._has_chores = self._closed or bool(errands.waiting or errands.sent)
        # A report completes in the next batch, after the driver has told of failed sends.
        self.has_events = bool(errands.sent)
        self._update_tick_by()

    def _run_errands(self) -> None:
        errands = self._errands
        for errand in errands.sent.values():
            self._end_report(errand.handle, RCLIENT_OK if errand.reachable > 0 else RCLIENT_ERR_IO)
        errands.sent.clear()
        if self._membership is None:
            if not self._pacer.running:
                self._fail_errands(errands.take_all(), RCLIENT_ERR_DNS)
            return
        endpoints = self._membership.endpoints
        for errand in errands.take_all():
            if errand.pdu is None:
                self._outbox.append(Complete(errand.handle, RCLIENT_OK, None))
                continue
            try:
                _, data = self._seal_new(errand.pdu)
            except Exception:
                self._end_report(errand.handle, RCLIENT_ERR_AUTH)
                continue
            errand.reachable = len(endpoints)
            errands.sent[errand.handle] = errand
            self._counters.datagrams_sent += len(endpoints)
            self._outbox.append(Send(data, endpoints, inf, errand.handle, "report"))

    def _start_lookup(self, now_ms: float) -> None:
        if now_ms >= self._pacer.due_ms:
            self._pacer.start(now_ms)
            self._counters.lookups += 1
            self._outbox.append(Resolve(self._dns_srv))

    # Time

    def _wake_at(self, request: Request, wake_ms: float) -> None:
        request.wake_ms = wake_ms
        heappush(self._wakes, (wake_ms, request.handle))
        if wake_ms < self.tick_by_ms:
            self.tick_by_ms = wake_ms

    def _schedule_new_requests(self) -> None:
        """Put off until a time is needed: by then most requests have been decided and are gone."""
        new_handles = range(self._last_scheduled_handle + 1, self._last_sent_handle + 1)
        self._last_scheduled_handle = self._last_sent_handle
        for request in filter(None, map(self._requests.get, new_handles)):
            round_end_ms = request.started_ms + request.plan.first_round_ms
            if round_end_ms < request.wake_ms:
                self._wake_at(request, round_end_ms)

    def _update_tick_by(self) -> None:
        self._schedule_new_requests()
        tick_by_ms = self._errands.batch_due_ms
        wakes = self._wakes
        while wakes:
            wake_ms, handle = wakes[0]
            request = self._requests.get(handle)
            if request is not None and request.wake_ms == wake_ms:
                tick_by_ms = min(tick_by_ms, wake_ms)
                break
            heappop(wakes)
        if self._queue:
            tick_by_ms = min(tick_by_ms, self._queue_expiry_ms())
        if self._errands.waiting:
            tick_by_ms = min(tick_by_ms, self._errands.first_expiry_ms())
        self.tick_by_ms = tick_by_ms

    def _wake(self, request: Request, now_ms: float) -> None:
        if request.state == QUEUED:
            self._fail(request, RCLIENT_ERR_TIMEOUT)
            return
        if request.state == IN_FLIGHT:
            self._end_round(request, now_ms)
        if request.handle not in self._requests:
            return
        if request.state == IN_FLIGHT:
            round_end_ms = request.started_ms + request.plan.ends_ms[request.round]
            self._wake_at(request, min(round_end_ms, request.give_up_ms))
        elif now_ms < request.horizon_at_ms:
            self._wake_at(request, request.horizon_at_ms)
        else:
            self._stop_expecting(request)

    def _end_round(self, request: Request, now_ms: float) -> None:
        if request.held is not None:
            self._decide(request, *request.held)
        elif now_ms >= request.horizon_at_ms:
            self._fail(request, RCLIENT_ERR_TIMEOUT)
            self._pacer.bring_forward()
            if self._last_answer_ms <= request.started_ms:
                # An outage. Trying the queue a window at a time would cost a horizon each.
                # Requests made since the last `events` have not been held back, and get their try.
                self._fail_queue(RCLIENT_ERR_TIMEOUT, self._last_waiting_handle)
        elif now_ms >= request.give_up_ms:
            self._fail(request, RCLIENT_ERR_TIMEOUT)
        else:
            ends_ms = request.plan.ends_ms
            if self._queue and not request.round:
                self._window.note_loss(request.membership, ends_ms[0])
            request.round = bisect_right(ends_ms, now_ms, key=lambda end: request.started_ms + end)
            self._resends[request.handle] = request

    def _queue_expiry_ms(self) -> float:
        submitted_ms = next(iter(self._queue.values())).submitted_ms
        if self._membership is None:
            return submitted_ms + self._dns_wait_ms
        return max(submitted_ms, self._servers_known_ms) + self._max_queue_ms

    def _waited_too_long(self, request: Request, now_ms: float) -> bool:
        """End a request whose turn has come after its time, but before the tick that says so."""
        if now_ms >= request.give_up_ms:
            self._fail(request, RCLIENT_ERR_TIMEOUT)
        elif now_ms >= max(request.submitted_ms, self._servers_known_ms) + self._max_queue_ms:
            self._fail(request, RCLIENT_ERR_NOMEM)
        return request.state == ENDED

    # Ending

    def _decide(
        self, request: Request, result: RateLimitResult, server: Server, rtt_ms: float
    ) -> None:
        if result.success:
            self._counters.granted += 1
        else:
            self._counters.denied += 1
        self._outbox.append(Complete(request.handle, RCLIENT_OK, result, True))
        self._window.in_flight -= 1
        if self._queue:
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

    def _fail(self, request: Request, status: int) -> None:
        self._emit_no_decision(request.handle, status, request.state == IN_FLIGHT)
        self._end(request)

    def _fail_queue(self, status: int, last_handle: int) -> None:
        while self._queue and (handle := next(iter(self._queue))) <= last_handle:
            self._fail(self._queue[handle], status)

    def _emit_no_decision(self, handle: int, status: int, may_have_charged: bool) -> None:
        if status == RCLIENT_ERR_TIMEOUT:
            self._counters.timeouts += 1
        elif status == RCLIENT_ERR_NOMEM:
            self._counters.shed += 1
        else:
            self._counters.failed += 1
        self._outbox.append(Complete(handle, status, None, may_have_charged))
        self.has_events = True

    def _end(self, request: Request) -> None:
        """End a queued or in-flight request that has no decision."""
        was_queued = request.state == QUEUED
        request.state = ENDED
        if was_queued:
            self._queue.pop(request.handle, None)
            del self._requests[request.handle]
        else:
            self._window.in_flight -= 1
            if not request.replies_due:
                self._forget(request)

    def _ignore(self, request: Request | None, server_id: int, now_ms: float) -> None:
        """Drop, undecrypted, a reply that nobody needs. It still shows that its server lives."""
        membership = self._membership if request is None else request.membership
        server = membership.servers.get(server_id, membership.unnamed) if membership else None
        if membership and server:
            server.heard_ms = now_ms
            if server.silent:
                membership.set_silent(server, False)
        if request is None:
            self._counters.dropped[DropReason.UNKNOWN_REQUEST] += 1
        elif server is None:
            self._counters.dropped[DropReason.UNKNOWN_SERVER] += 1
        else:
            self._counters.dropped[_LATE if request.state == ENDED else DropReason.DUPLICATE] += 1
            self._expect_one_reply_less(request)

    def _expect_one_reply_less(self, request: Request) -> None:
        if request.replies_due:
            request.replies_due -= 1
            self._window.reserved_bytes -= request.reply_cost
            if self._queue:
                self.has_events = True
            if request.state == ENDED and not request.replies_due:
                self._forget(request)

    def _stop_expecting(self, request: Request) -> None:
        for server in request.membership.servers.values():
            if server.heard_ms < request.started_ms and not server.silent:
                request.membership.set_silent(server, True)
        self._forget(request)

    def _forget(self, request: Request) -> None:
        request.state = ENDED
        del self._requests[request.handle], self._on_wire[request.request_id]
        if request.replies_due:
            self._window.reserved_bytes -= request.replies_due * request.reply_cost
        if self._steering.draining and self._steering.request_ended(request.handle):
            self._outbox.append(CloseOldPort())
            self.has_events = True

    def _end_report(self, handle: int, status: int) -> None:
        if status == RCLIENT_OK:
            self._counters.reports_sent += 1
        else:
            self._counters.reports_failed += 1
        if handle > 0:
            self._outbox.append(Complete(handle, status, None))

    def _fail_errands(self, errands: list[Errand], status: int) -> None:
        for errand in errands:
            self.has_events = True
            if errand.pdu is None:
                self._outbox.append(Complete(errand.handle, status, None))
            else:
                self._end_report(errand.handle, status)

    def _finish_closing(self) -> None:
        if self._queue or self._window.in_flight or self._errands.waiting or self._errands.sent:
            return
        for request in list(self._on_wire.values()):
            self._forget(request)
        self._outbox += [Complete(handle, RCLIENT_OK, None) for handle in self._close_handles]
        self._close_handles.clear()

    def _new_handle(self, now_ms: float) -> int:
        self._now_ms = now_ms
        self.has_events = self._has_chores = True
        self._last_handle += 1
        return self._last_handle
