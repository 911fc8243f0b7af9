"""How callers wait for the servers' threads, and how those threads start and wake them."""

import queue
import sys
import threading
from collections import deque
from math import inf
from typing import Any

from ..._runtimes.base import Callback, do_nothing, start_thread
from ..._runtimes.hub_threads import start_hub_thread
from ..._runtimes.threads import Latch, ThreadRuntime
from ..._unpatched import unpatched
from .loop_connection import LoopConnection
from .server import Exchange

_SHORTEST_TIMER_MS = 1


class Waiters:
    """Calls share one timer and one wake-up, each of which costs a loop more than a call does."""

    def __init__(self, runtime: Any) -> None:
        self.exchanges: set[Exchange] = set()
        self.before_deadlines: Callback = do_nothing
        self._runtime = runtime
        self._has_loop = type(runtime) is not ThreadRuntime
        # A patched blocking client shares connections with its threads, which are greenlets too.
        self._needs_own_hub = self._has_loop and "gevent.monkey" in sys.modules
        self._marks = threading.local()
        self._ended: deque[Exchange] = deque()
        self._on_end = self._ended.append
        self._timer_ms = inf

    # For callers

    def post(self, exchange: Exchange) -> None:
        exchange.on_end = self.exchanges.discard
        self._send(exchange)

    def hand_over(self, exchange: Exchange, short_cut: LoopConnection | None = None) -> Any:
        """On a loop: returns a signal that is set at the exchange's end, or at its deadline."""
        signal = exchange.signal = self._runtime.new_signal()
        exchange.on_end = self._on_end
        if exchange.deadline_ms < self._timer_ms:
            self._set_timer(exchange.deadline_ms)
        self._send(exchange, short_cut)
        if exchange.server is None:  # it was refused at once
            self.after_batch()
        return signal

    def block(self, exchange: Exchange) -> None:
        """For a sync caller: hand the exchange over, and wait."""
        if self._has_loop and self._runtime.can_wait():
            self._runtime.wait(self.hand_over(exchange), None)
            return
        latch = Latch(unpatched("_thread", "allocate_lock") if self._has_loop else None)
        exchange.signal, exchange.on_end = latch, self._wake
        self._send(exchange)
        if not hasattr(self._marks, "is_ours"):  # a finalizer must not wait for its own thread
            latch.wait(max(0, exchange.deadline_ms - self._runtime.now_ms()) / 1000)

    def _send(self, exchange: Exchange, short_cut: LoopConnection | None = None) -> None:
        try:
            self.exchanges.add(exchange)
            if not (short_cut and exchange.server and short_cut.submit(exchange)):
                exchange.hand_over()
        except BaseException:  # or closing would wait for one that no thread has
            self.exchanges.discard(exchange)
            raise

    def close(self) -> None:
        for exchange in self.exchanges.copy():
            self._wake(exchange)
        if self._timer_ms < inf:
            self._set_timer(inf)

    # For the servers' threads

    def start(self, work: Callback) -> None:
        def marked_work() -> None:
            self._marks.is_ours = True
            work()

        if self._needs_own_hub:
            start_hub_thread(marked_work)
        else:
            start_thread(marked_work, "ratelimitly-redis")

    def new_queue(self) -> "queue.SimpleQueue[Any]":
        kind = unpatched("queue", "SimpleQueue") if self._needs_own_hub else queue.SimpleQueue
        made: queue.SimpleQueue[Any] = kind()
        return made

    def after_batch(self) -> None:
        if self._ended:
            self._runtime.call_soon(self._wake_ended)

    # On the loop

    def resume(self, exchange: Exchange, reply: object) -> None:
        """The loop has read a reply itself. The threads do whatever is left."""
        exchange.receive(reply)
        if exchange.server is None:
            self._wake(exchange)
        else:
            exchange.hand_over()
            self.after_batch()

    def _wake_ended(self) -> None:
        while self._ended:
            self._wake(self._ended[0])
            self._ended.popleft()

    def _wake(self, exchange: Exchange) -> None:
        if exchange.signal is not None:
            exchange.signal.set()
        self.exchanges.discard(exchange)

    def _set_timer(self, at_ms: float) -> None:
        self._runtime.set_timer(at_ms, self._wake_overdue)
        self._timer_ms = at_ms

    def _wake_overdue(self) -> None:
        self.before_deadlines()
        now_ms, next_ms = self._runtime.now_ms(), inf
        for exchange in self.exchanges.copy():
            if exchange.deadline_ms > now_ms:
                next_ms = min(next_ms, exchange.deadline_ms)
            elif exchange.signal is not None:
                exchange.signal.set()
        self._set_timer(max(next_ms, now_ms + _SHORTEST_TIMER_MS))
