"""An `Engine` that checks itself, and its driver, against the reference model."""

import gc
from collections.abc import Callable, Collection, Iterable
from math import inf
from typing import Any, ParamSpec, TypeVar

from .._values import ServerEndpoint, ServiceLatencyReport
from ..credential import AuthKeyInfo
from ..engine import Engine, Event, Send
from ..policy import RequestPolicy
from ..wire._client import Guards, Label, Resources
from ._monitor import Monitor
from ._timeline import Timeline

_P = ParamSpec("_P")
_T = TypeVar("_T")


class CheckedEngine(Engine):
    """A drop-in `Engine` for tests, which raises `InvariantViolation` when a rule is broken.

    With `max_tick_delay_ms`, it also fails a driver that ticks later than that after a request's
    round has ended. Call `assert_idle` at the end. One from `Host.make_engine` also holds its
    driver to what it sends and reads there.

    The reference model shares no logic with the engine. The rules for the engine:

    - `completes-once`: Each call completes once unless cancelled, and at the tick that ends it.
    - `deadline`: The engine asks for a tick by the end of each round, and so by the horizon.
    - `selection`: The outcome is the one that the policy selects from the replies received.
    - `valid-grant`: A grant comes only from an authentic, complete reply to that request.
    - `horizon`: The engine asks for no send at or after the horizon.
    - `resends`: Replays and completion deliveries go out when due, and only to servers that have
      not replied.
    - `one-request`: A request keeps one id and one PDU, and no other has its id.
    - `fresh-nonce`: No nonce repeats.
    - `idle`: At `assert_idle()`, the engine wants no tick and holds nothing of any request.
    """

    def __init__(
        self,
        auth_info: AuthKeyInfo,
        policy: RequestPolicy | None = None,
        *,
        random_bytes: Callable[[int], bytes],
        unix_ms: Callable[[], float],
        max_tick_delay_ms: float = inf,
        **options: Any,
    ) -> None:
        super().__init__(
            auth_info,
            policy,
            random_bytes=self._watched(random_bytes),
            unix_ms=self._watched(unix_ms),
            **options,
        )
        self._monitor: Monitor = Monitor(auth_info, max_tick_delay_ms)
        if (other := options.get("shares_with")) is not None:
            if not isinstance(other, CheckedEngine):
                raise TypeError("a CheckedEngine can share only with another CheckedEngine")
            self._monitor.known = other._monitor.known

    @property
    def timeline(self) -> Timeline:
        return self._monitor.timeline

    @property
    def deadline_ms(self) -> float | None:
        deadline_ms = super().deadline_ms
        self._monitor.judge_deadline("deadline_ms", inf if deadline_ms is None else deadline_ms)
        return deadline_ms

    def assert_idle(self) -> None:
        """Check that every call has ended and that nothing of any request is left behind."""
        monitor = self._monitor
        monitor.require_no_open_calls()
        if self.deadline_ms is not None:
            raise monitor.violation(
                "idle", f"the engine still wants a tick at {self.deadline_ms:g} ms"
            )
        held = b"".join(self._bytes_held())
        if any(trace in held for trace in monitor.request_traces):
            raise monitor.violation("idle", "the engine still holds a part of an ended request")

    def submit(
        self,
        resources: Resources | None = None,
        guards: Guards | None = None,
        label: Label = None,
        *,
        now_ms: float,
        timeout_ms: float | None = None,
    ) -> int:
        self._monitor.observe_clock(now_ms, self.has_events)
        resources, guards = tuple(resources or ()), tuple(guards or ())
        handle = super().submit(resources, guards, label, now_ms=now_ms, timeout_ms=timeout_ms)
        self._monitor.submitted(handle, resources, guards, self.policy, timeout_ms)
        return handle

    def report(self, reports: Iterable[ServiceLatencyReport] | None, *, now_ms: float) -> int:
        self._monitor.observe_clock(now_ms, self.has_events)
        return self._monitor.began(super().report(reports, now_ms=now_ms), "report")

    def warm_up(self, *, now_ms: float) -> int:
        self._monitor.observe_clock(now_ms, self.has_events)
        return self._monitor.began(super().warm_up(now_ms=now_ms), "warm-up")

    def close(self, *, now_ms: float) -> int:
        self._monitor.observe_clock(now_ms, self.has_events)
        return self._monitor.began(super().close(now_ms=now_ms), "close")

    def abort(self, *, now_ms: float) -> int:
        self._monitor.observe_clock(now_ms, self.has_events)
        return self._monitor.aborted(super().abort(now_ms=now_ms))

    def cancel(self, handle: int) -> None:
        super().cancel(handle)
        self._monitor.cancelled(handle)

    def receive_datagram(self, data: bytes, *, now_ms: float) -> bool:
        self._monitor.observe_clock(now_ms, self.has_events)
        self._monitor.received(data)
        return super().receive_datagram(data, now_ms=now_ms)

    def tick(self, *, now_ms: float) -> None:
        self._monitor.observe_clock(now_ms, self.has_events)
        self._monitor.ticked()
        super().tick(now_ms=now_ms)

    def set_endpoints(
        self,
        endpoints: Iterable[ServerEndpoint],
        *,
        now_ms: float,
        unresolved: Collection[int] = (),
    ) -> None:
        self._monitor.observe_clock(now_ms, self.has_events)
        endpoints = tuple(endpoints)
        super().set_endpoints(endpoints, now_ms=now_ms, unresolved=unresolved)
        self._monitor.known.update(endpoints, unresolved)

    def send_delayed(self, send: Send, *, now_ms: float) -> Send:
        self._monitor.observe_clock(now_ms, self.has_events)
        replacement = super().send_delayed(send, now_ms=now_ms)
        self._monitor.send_delayed(send, replacement)
        return replacement

    def recover(self, handles: Collection[int], *, now_ms: float) -> None:
        self._monitor.observe_clock(now_ms, self.has_events)
        super().recover(handles, now_ms=now_ms)
        self._monitor.recovered(handles)

    def send_failed(self, send: Send, endpoint: ServerEndpoint, *, now_ms: float) -> None:
        self._monitor.observe_clock(now_ms, self.has_events)
        super().send_failed(send, endpoint, now_ms=now_ms)
        self._monitor.send_failed(send, endpoint)

    def events(self, *, now_ms: float) -> list[Event]:
        self._monitor.observe_clock(now_ms, self.has_events)
        announced = self.has_events
        events = super().events(now_ms=now_ms)
        if events and not announced:
            raise self._monitor.violation("deadline", "there were events, but has_events was false")
        self._monitor.judge(events)
        # Not `deadline_ms`: reading that makes the engine tidy up, which could hide a fault.
        if not self.has_events:
            self._monitor.judge_deadline("tick_by_ms", self.tick_by_ms)
        return events

    def _watched(self, source: Callable[_P, _T]) -> Callable[_P, _T]:
        """A source that fails excuses the engine from sending."""

        def watched(*args: _P.args, **kwargs: _P.kwargs) -> _T:
            try:
                return source(*args, **kwargs)
            except Exception:
                self._monitor.source_failed = True
                raise

        return watched if callable(source) else source

    def _bytes_held(self) -> set[bytes]:
        """Walks the object graph, so it needs no knowledge of the engine's insides."""
        found = set()
        seen = {id(self), id(self._monitor)}
        unvisited = gc.get_referents(self)
        while unvisited:
            item = unvisited.pop()
            if isinstance(item, bytes):
                found.add(item)
            elif id(item) not in seen and not callable(item):
                seen.add(id(item))
                unvisited += gc.get_referents(item)
        return found
