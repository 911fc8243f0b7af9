"""How threads share the blocking client, with no lock.

A call borrows a lane, which is a driver with an engine and a socket of its own, and runs in it
alone. So nothing that happens to one caller can touch another: not an exception from a signal
handler, not a nested call, and not a long wait for the GIL. The lanes' engines share their
servers and their one lookup.

There are few lanes. Callers that find none free go to the background thread, whose one engine has
the rest of `max_in_flight` and the queue. While it has a crowd and keeps up, other callers join
that crowd: threads that sleep while one does their I/O pass the GIL around less than those in
lanes.

A call that the background thread or the lookup would have to wait for, because it was made on their
own thread, gets an engine for itself alone.
"""

import socket
import sys
import threading
import time
from collections import deque
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, Generic, TypeVar

from ratelimitly_core import (
    RCLIENT_ERR_IO,
    Complete,
    Engine,
    Statistics,
    steering_ports,
)

from ..._log import Throttle, logger
from ..._runtimes.polling import PollingRuntime, Waker
from ..settings import Settings
from .background import BackgroundThread, NoThread
from .calls import DriverCall, Report, Start, close_gracefully, new_engine
from .driver import Driver
from .links import DriverJob, call_aside
from .lookups import Found, Lookups, tell_engine
from .sockets import Ports
from .totals import Totals

_Part = TypeVar("_Part")

_MAX_LANES = 32
_CROWD = 16
_DRAIN_POLL_SECONDS = 0.002


class _SteeredPorts(Ports):
    """Steering makes every lane reopen its socket, so all lanes bind in the steering range."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self._random_bytes = settings.sources.random_bytes

    def first_choices(self) -> Iterable[int]:
        return steering_ports(0xC000 | int.from_bytes(self._random_bytes(2)))


class _PooledRuntime(PollingRuntime):
    def __init__(self, log_lines: deque[str]) -> None:
        super().__init__()
        self._log_lines = log_lines

    def log(self, line: str) -> None:
        self._log_lines.append(line)


class _MadeOnce(Generic[_Part]):
    """A part that threads may race to make. The first offer stands."""

    def __init__(self) -> None:
        self.value: _Part | None = None
        self._offers: list[_Part] = []

    def offer(self, part: _Part) -> bool:
        self._offers.append(part)
        self.value = self._offers[0]
        return self.value is part


class _Lane:
    def __init__(self) -> None:
        # Whoever enters itself here has the lane. One `setdefault` settles that among threads.
        self.loan: dict[str, object] = {}
        self.thread = 0
        self.driver: Driver[PollingRuntime] | None = None
        self.port_changes = 0


def _wait_for(call: DriverCall, runtime: PollingRuntime, has_company: bool) -> Complete:
    # Beside other callers, the reply has often come while this thread waited for the GIL.
    # A poll would only give the GIL up once more.
    if has_company and call.outcome is None:
        runtime.read_without_polling()
    while call.outcome is None:
        runtime.run_once()
    return call.outcome


class Pool:
    def __init__(self, settings: Settings, engine: Engine, waiting: Collection[object]) -> None:
        options = settings.engine_options
        self._settings = settings
        self._engine = engine  # it makes no calls, and only hears of lookups
        self._batches_reports = options["report_delay_ms"] > 0
        self._socket_class = socket.socket
        self._lanes = [_Lane() for _ in range(min(_MAX_LANES, options["max_in_flight"] // 4))]
        self._background: _MadeOnce[BackgroundThread] = _MadeOnce()
        self._closing_waker: _MadeOnce[Waker] = _MadeOnce()
        self._closed = False
        self._needs_routing = True
        self._has_servers = bool(engine.endpoints)
        self._log_lines: deque[str] = deque()
        self._throttle = Throttle()
        self._ports = _SteeredPorts(settings) if options["steering"] else Ports()
        runtime = PollingRuntime()
        self._lookups = Lookups(settings, runtime.run_in_worker, self._use_lookup)
        self._waiting = waiting
        self._detours = Totals()
        self.now_ms = runtime.now_ms

    def is_current(self) -> bool:
        """Once gevent has patched, the lanes' polls and locks would block its hub."""
        if socket.socket is self._socket_class:
            return True
        return self._has_calls() or bool(self._waiting)

    # Calls

    def call(self, start: Start) -> Complete:
        if self._needs_routing and (outcome := self._route(start)):
            return outcome
        if self._background.value and self._has_crowd(self._background.value):
            return self._call_elsewhere(start)
        call, lane = DriverCall(start), None
        try:
            for lane in self._lanes:
                if lane.loan.setdefault("borrower", call) is call:
                    break
            else:
                return self._call_elsewhere(start)
            lane.thread = threading.get_ident()
            driver = lane.driver or self._equip(lane)
            if self._closed:
                driver.abort()
            driver.begin(call)
            outcome = _wait_for(call, driver.runtime, lane is not self._lanes[0])
            del lane.loan["borrower"]
        except BaseException:
            if lane is not None and lane.loan.get("borrower") is call:
                try:
                    if lane.driver is not None:
                        lane.driver.cancel(call)
                finally:
                    del lane.loan["borrower"]
            self._tidy()
            raise
        if self._closed or lane.port_changes != self._ports.changes:
            self._tidy()
        if self._log_lines:
            self._write_log()
        return outcome

    def _route(self, start: Start) -> Complete | None:
        """Make a call that doesn't suit a lane. Once servers are known, only batches don't."""
        if not (self._closing_waker.value or self._closed):
            try:
                waker = Waker()
            except OSError as error:
                if error.errno is None:
                    raise
                self.warn("send", f"can't open a socket: {error}")
                return Complete(0, RCLIENT_ERR_IO, None)
            if not self._closing_waker.offer(waker) or self._closed:
                waker.close()
        self._needs_routing = self._batches_reports or not self._has_servers
        is_batched = self._batches_reports and type(start) is Report
        if is_batched or (not self._has_servers and self._lookups.is_on_this_thread()):
            return self._call_elsewhere(start)
        return None

    def _has_crowd(self, background: BackgroundThread) -> bool:
        # Within `max_queued` it sheds no call, so idle lanes cost nobody a place.
        most = self._settings.engine_options["max_queued"] - len(self._lanes)
        return _CROWD <= len(background.callers) < most and background.is_prompt()

    def _call_elsewhere(self, start: Start) -> Complete:
        outcome = None
        background = None if self._lookups.is_on_this_thread() else self._background_thread()
        if background and not background.is_this_thread():
            with suppress(NoThread):
                outcome = background.call(start)
        if outcome is None:
            endpoints = None if self._closed else self._engine.endpoints
            spare = _PooledRuntime(self._log_lines)
            outcome = call_aside(start, self._settings, endpoints, spare, self._detours)
        self._write_log()
        return outcome

    def post(self, start: Start) -> None:
        """A report needs no reply, so without batching it is over as soon as it is sent."""
        if self._batches_reports and (background := self._background_thread()):
            with suppress(NoThread):
                background.post(start)
                return
        self.call(start)

    def in_background(self, job: DriverJob) -> bool:
        if background := self._background_thread():
            with suppress(NoThread):
                background.run(partial(job, background.driver))
                return True
        return False

    def is_nested(self) -> bool:
        background = self._background.value
        return background is not None and background.is_this_thread()

    # The parts, each made on first use

    def _new_driver(self, **options: Any) -> Driver[PollingRuntime]:
        return Driver(
            self._settings,
            new_engine(self._settings, shares_with=self._engine, **options),
            _PooledRuntime(self._log_lines),
            lookups=self._lookups,
            ports=self._ports,
            throttle=self._throttle,
        )

    def _equip(self, lane: _Lane) -> Driver[PollingRuntime]:
        driver = self._new_driver(report_delay_ms=0)
        if not self._closed and (waker := self._closing_waker.value):
            driver.runtime.listen(waker, driver.abort)
        lane.port_changes = self._ports.changes
        lane.driver = driver
        return driver

    def _background_thread(self) -> BackgroundThread | None:
        if self._closed or sys.is_finalizing():
            return None
        if not self._background.value:
            room = self._settings.engine_options["max_in_flight"] - len(self._lanes)
            name = "ratelimitly-reports" if self._batches_reports else "ratelimitly-queue"
            try:
                background = BackgroundThread(
                    self._new_driver(max_in_flight=room), name, self._write_log
                )
            except OSError as error:  # no descriptor is left for its waker
                if error.errno is None:
                    raise
                return None
            if not self._background.offer(background):
                background.close_waker()
            elif self._closed:
                background.abort(wait=False)
        return self._background.value

    def _lane_drivers(self) -> list[Driver[PollingRuntime]]:
        return [lane.driver for lane in self._lanes if lane.driver is not None]

    def _drivers(self) -> list[Driver[PollingRuntime]]:
        background = self._background.value
        return self._lane_drivers() + ([background.driver] if background else [])

    def _has_calls(self) -> bool:
        return any(driver.calls for driver in self._drivers())

    # Lookups, the log and statistics

    def _use_lookup(self, found: Found) -> None:
        warning = tell_engine(self._engine, found, self._settings.dns_srv, self.now_ms())
        # Before the callers are woken, so that one whose call fails finds the cause in the log.
        is_awaited = not self._has_servers and self._has_calls()
        if line := warning and self._throttle.admit("lookup", warning, self.now_ms()):
            self._log_lines.append(line)
        if not self._has_servers:
            self._has_servers = bool(self._engine.endpoints)
            for driver in self._lane_drivers():
                driver.runtime.call_soon(driver.tick)
            if background := self._background.value:
                background.wake()
        if not (is_awaited or self._closed):
            self._write_log()

    def warn(self, topic: object, message: str) -> None:
        if line := self._throttle.admit(topic, message, self.now_ms()):
            logger.warning("%s", line)

    def _write_log(self) -> None:
        """Never inside a driver's work: a log handler may be slow, or use this client."""
        while self._log_lines:
            try:
                line = self._log_lines.popleft()
            except IndexError:
                return
            logger.warning("%s", line)

    def statistics(self) -> Statistics:
        own = self._engine.statistics()
        total = self._detours.plus(own, *[each.engine.statistics() for each in self._drivers()])
        background = self._background.value
        queue_window = (background.driver.engine.statistics() if background else own).window
        most = self._settings.engine_options["max_in_flight"]
        return replace(total, window=min(most, len(self._lanes) + queue_window))

    # Closing

    def drain(self) -> None:
        self._closed = True
        if sys.is_finalizing():
            return  # no other thread will run again
        background = self._background.value
        if background and background.is_at_work() and not background.is_this_thread():
            with suppress(NoThread):  # then it has no calls either
                background.call(close_gracefully)
        me = threading.get_ident()  # a nested close can't wait for the call that it interrupted
        while [lane for lane in self._lanes if lane.loan and lane.thread != me]:
            time.sleep(_DRAIN_POLL_SECONDS)

    def abort(self, *, later: bool) -> None:
        self._closed = True
        if waker := self._closing_waker.value:
            waker.wake()
        for driver in self._lane_drivers():
            driver.runtime.call_soon(driver.abort)
        background = self._background.value
        if background and not (background.driver.released or sys.is_finalizing()):
            background.abort(wait=not later)
        self._tidy()

    def let_go(self) -> None:
        self.abort(later=True)

    def let_go_after_fork(self) -> None:
        for driver in self._drivers():
            driver.let_go_after_fork()
        if background := self._background.value:
            background.close_waker()
        if waker := self._closing_waker.value:
            waker.close()

    def _tidy(self) -> None:
        """Close what idle lanes no longer need. Busy ones do this when their calls end."""
        me, port_changes = object(), self._ports.changes
        for lane in self._lanes:
            driver = lane.driver
            if driver is None or driver.released:
                continue
            if not self._closed and lane.port_changes == port_changes:
                continue
            try:
                if lane.loan.setdefault("borrower", me) is me:
                    lane.thread = threading.get_ident()
                    if self._closed:
                        driver.abort()
                    else:
                        driver.close_sockets()
                    lane.port_changes = port_changes
            finally:
                if lane.loan.get("borrower") is me:
                    del lane.loan["borrower"]
        waker = self._closing_waker.value
        if self._closed and waker and all(each.released for each in self._lane_drivers()):
            waker.close()
