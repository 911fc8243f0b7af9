"""The one driver: it moves bytes and time between an engine and a runtime.

All its work is done in steps, one at a time: begin a call, read a socket, tick. If an exception
cuts one short, the driver has the engine `recover` the calls that still wait, and opens new
sockets. `_lock.py` explains the rule.
"""

import socket
from collections.abc import Callable
from functools import partial
from math import inf
from typing import Generic, TypeVar, cast

from ratelimitly_core import (
    RCLIENT_ERR_CONFIG,
    ChangePort,
    Complete,
    Engine,
    Event,
    Resolve,
    Send,
)
from ratelimitly_core.checks import BadArgument
from ratelimitly_core.errors import ERROR_FOR_STATUS

from ..._log import Throttle
from ..._runtimes.base import Runtime, do_nothing
from ..settings import Settings
from .batching import Batching
from .calls import DriverCall
from .lookups import Found, Lookups, tell_engine
from .sockets import READ_SIZE, Ports, Sockets, is_loss

_Runtime = TypeVar("_Runtime", bound=Runtime, covariant=True)
_Method = TypeVar("_Method", bound=Callable[..., None])

_NOTABLE_DELAY_MS = 2.0
_WARNINGS = {
    status: f"no decision: {error()}"
    for status, error in ERROR_FOR_STATUS.items()
    if status != RCLIENT_ERR_CONFIG
}


def _step(work: _Method) -> _Method:
    """Makes a step of a driver's method, which takes one argument or none."""

    def step(driver: "Driver[Runtime]", argument: object = None) -> None:
        try:
            driver.in_step = True
            if driver._was_cut_short:
                driver._start_afresh()
            # Not `*arguments`, which Python calls far more slowly.
            work(driver) if argument is None else work(driver, argument)
            driver.in_step = False
        except BadArgument:
            driver.in_step = False
            raise
        except BaseException:
            driver._was_cut_short, driver.in_step = True, False
            driver.runtime.call_soon(driver.tick)
            raise
        if driver._log_lines:
            driver._write_log()

    return cast(_Method, step)


class Driver(Generic[_Runtime]):
    """Drivers that serve one client together get the same `lookups`, `ports` and `throttle`."""

    def __init__(
        self,
        settings: Settings,
        engine: Engine,
        runtime: _Runtime,
        *,
        lookups: Lookups | None = None,
        ports: Ports | None = None,
        throttle: Throttle | None = None,
    ) -> None:
        self.engine = engine
        self.runtime = runtime
        self.calls: dict[int, DriverCall] = {}
        self.in_step = False
        self.released = False
        self._settings = settings
        self._policy: object = None
        self._lookups = lookups or Lookups(settings, runtime.run_in_worker, self._deliver_lookup)
        self._throttle = throttle or Throttle()
        self._sockets = Sockets(
            engine, runtime, settings.socket_factory, ports or Ports(), self._read
        )
        self._batching = Batching(runtime.batches_calls)
        self._timer_ms = inf
        self.alarm_ms = inf
        self._on_alarm: Callable[[], object] = do_nothing
        self._events: list[Event] = []
        self._log_lines: list[str] = []
        self._was_cut_short = False
        runtime.protect(self.begin)  # and so every step, as they all have one wrapper's code

    def cancel(self, call: DriverCall) -> None:
        was_waiting = self.calls.pop(call.handle, None) is not None
        if was_waiting or self._was_cut_short:
            self._cancel(call.handle)

    def set_alarm(self, at_ms: float, on_due: Callable[[], object]) -> None:
        """Call `on_due()` then, outside any step. It shares the runtime's one timer."""
        if not self.released:
            self._on_alarm = on_due
            self.alarm_ms = at_ms
            self._reset_timer()

    def let_go(self) -> None:
        """Leave the engine, without its calls, to a driver on another loop."""
        self._end_calls()
        self.engine.recover((), now_ms=self.runtime.now_ms())
        self._release()

    def let_go_after_fork(self) -> None:
        if self.runtime.after_fork():
            self._end_calls()
            self._release()
        else:
            self.released = True
            self._sockets.close_after_fork()

    def warn(self, topic: object, message: str) -> None:
        if line := self._throttle.admit(topic, message, self.runtime.now_ms()):
            self._log_lines.append(line)
        if not self.in_step:
            self._write_log()

    def _write_log(self) -> None:
        lines, self._log_lines = self._log_lines, []
        for line in lines:
            self.runtime.log(line)

    # Steps

    @_step
    def begin(self, call: DriverCall) -> None:
        """Start a call. It may have its outcome before this returns."""
        engine, start = self.engine, call.start
        if self._policy is not self._settings.policy:
            engine.policy = self._policy = self._settings.policy
        now_ms = self.runtime.now_ms()
        if isinstance(start, tuple):
            resources, guards, label, timeout_ms = start
            call.handle = engine.submit(
                resources, guards, label, now_ms=now_ms, timeout_ms=timeout_ms
            )
        else:
            call.handle = start(engine, now_ms)
        self.calls[call.handle] = call
        if not (self._batching.is_on and self._batching.holds_call()):
            self._pump(now_ms)

    @_step
    def _cancel(self, handle: int) -> None:
        self.engine.cancel(handle)
        # No pump here: it would send for queued callers that are being cancelled along with this.
        if self.engine.has_events and not self.released:
            self._set_timer(self.runtime.now_ms())

    @_step
    def _read(self, sock: socket.socket) -> None:
        now_ms = self.runtime.now_ms()
        try:
            data = sock.recv(READ_SIZE)
        except OSError as error:  # nothing there after all, or an ICMP error, which is only loss
            if error.errno is None:
                raise
            return
        if not self.engine.receive_datagram(data, now_ms=now_ms):
            self._pump(now_ms)
            return
        self._sockets.read(sock, now_ms, until_empty=False)
        waiting = len(self.calls)
        self._pump(self.runtime.now_ms())
        if self._batching.starts_for(waiting - len(self.calls)):
            self.runtime.call_soon(self._end_batching)

    @_step
    def _end_batching(self) -> None:
        self._batching.stop()
        if not self.released:
            self._pump(self.runtime.now_ms())

    @_step
    def tick(self) -> None:
        if self.released:
            return
        self._timer_ms = inf
        self._batching.stop()
        # Taken before reading, so that whatever had arrived by this time is read before the tick.
        now_ms = self.runtime.now_ms()
        self._sockets.read_all(now_ms)
        self.engine.tick(now_ms=now_ms)
        self._pump(self.runtime.now_ms())
        if self.alarm_ms <= now_ms:
            self.runtime.call_soon(self._on_alarm)
            self.alarm_ms = inf
            self._set_timer(self._timer_ms)
        elif self.alarm_ms < inf:
            self._set_timer(self._timer_ms)

    @_step
    def _reset_timer(self) -> None:
        self._set_timer(self._timer_ms)

    @_step
    def abort(self) -> None:
        """End every call and give everything back. It may be repeated."""
        now_ms = self.runtime.now_ms()
        self.engine.abort(now_ms=now_ms)
        self._pump(now_ms)
        self._release()

    @_step
    def close_sockets(self) -> None:
        """Have the calls go on from new sockets."""
        self._start_afresh()

    def _start_afresh(self) -> None:
        for event in self._events:
            if isinstance(event, Complete):
                self._complete(event)
        self._batching.stop()
        self._sockets.close_all()
        self._set_timer(inf)
        now_ms = self.runtime.now_ms()
        self.engine.recover(set(self.calls), now_ms=now_ms)
        self._was_cut_short = False
        self._pump(now_ms)

    def _release(self) -> None:
        self.released = True
        self.alarm_ms = inf
        self._batching.stop()
        self._set_timer(inf)
        self._sockets.close_all()
        self.runtime.close()

    def _end_calls(self) -> None:
        for handle in list(self.calls):
            self._complete(Complete(handle, RCLIENT_ERR_CONFIG, None, may_have_charged=True))

    def _deliver_lookup(self, found: Found) -> None:
        self.runtime.call_soon(partial(self._use_lookup, found))

    @_step
    def _use_lookup(self, found: Found) -> None:
        if not self.released:
            now_ms = self.runtime.now_ms()
            if warning := tell_engine(self.engine, found, self._settings.dns_srv, now_ms):
                self.warn("lookup", warning)
            self._pump(now_ms)

    # Events

    def _pump(self, now_ms: float) -> None:
        """Do what the engine asks, then see to the timer."""
        engine = self.engine
        while engine.has_events:
            self._events = engine.events(now_ms=now_ms)
            for event in self._events:
                if type(event) is Complete:
                    self._complete(event)
                elif type(event) is Send:
                    self._send(event, now_ms)
                elif isinstance(event, Resolve):
                    self._lookups.start()
                elif isinstance(event, ChangePort):
                    engine.port_changed(self._change_port(), now_ms=self.runtime.now_ms())
                else:
                    self._sockets.close_old()
            if engine.has_events:  # a failed or delayed send has given the engine a later time
                now_ms = self.runtime.now_ms()
        # A timer that is set too early costs less to fire than to move, unless it is due already.
        if engine.tick_by_ms < self._timer_ms or self._timer_ms < now_ms < engine.tick_by_ms:
            self._set_timer(engine.tick_by_ms)

    def _set_timer(self, at_ms: float) -> None:
        self._timer_ms = at_ms
        self.runtime.set_timer(min(at_ms, self.alarm_ms), self.tick)

    def _complete(self, outcome: Complete) -> None:
        call = self.calls.get(outcome.handle)
        if call is not None:
            call.outcome = outcome
            if call.signal is not None:
                call.signal.set()
            del self.calls[outcome.handle]  # last, or an interrupt could strand its caller
        if outcome.status and outcome.status in _WARNINGS:
            self.warn(outcome.status, _WARNINGS[outcome.status])

    def _send(self, send: Send, emitted_ms: float) -> None:
        is_first_copy = True
        for endpoint in send.endpoints:
            try:
                family = endpoint.family
                sock = self._sockets.by_family.get(family) or self._sockets.open(family)
                now_ms = self.runtime.now_ms()
                if is_first_copy and now_ms - emitted_ms > _NOTABLE_DELAY_MS:
                    send = self.engine.send_delayed(send, now_ms=now_ms)
                if now_ms >= send.not_after_ms:
                    break
                is_first_copy = False
                sock.sendto(send.data, endpoint.address)
            except OSError as error:
                if error.errno is None:
                    raise
                self._sockets.close_unopened()
                if not is_loss(error):
                    self.engine.send_failed(send, endpoint, now_ms=self.runtime.now_ms())
                    self.warn("send", f"can't send to {endpoint.address}: {error}")

    def _change_port(self) -> bool:
        try:
            self._sockets.change_port()
        except OSError as error:
            if error.errno is None:
                raise
            self._sockets.close_unopened()
            self.warn("steering", f"keeping the source port, as no other can be bound: {error}")
            return False
        return True
