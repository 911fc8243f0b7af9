"""Loops that have only callbacks, and the `AsyncRuntime` that the stores see in their place."""

import socket
from bisect import bisect_left, insort
from collections.abc import Generator
from functools import cached_property
from itertools import count
from math import inf
from typing import Self

from .base import LONGEST_WAIT_SECONDS, AsyncRuntime, Callback, LoopPrimitives

# The time, a serial number that keeps equal times in order, and the callback.
_Timer = tuple[float, int, Callback]


class CallbackRuntime(LoopPrimitives):
    """An event loop without coroutines, as a `BaseCallbackClient` needs it.

    Write the four abstract methods. All but `call_soon` are called on the loop, and none may call
    its callback before it returns. Any number of clients may share one runtime.

    `unwatch` is called only for a socket that is watched. A timer is at most an hour away, and one
    that fires early is set again.
    """

    @cached_property
    def _shared_timers(self) -> "_SharedTimer":
        return _SharedTimer(self)


class _SharedTimer:
    """Any number of timers, on a loop's one."""

    def __init__(self, loop: CallbackRuntime) -> None:
        self._loop = loop
        self._in_order: list[_Timer] = []
        self._serials = count()

    def add(self, at_ms: float, on_due: Callback) -> _Timer:
        insort(self._in_order, timer := (at_ms, next(self._serials), on_due))
        if self._in_order[0] is timer:
            self._set_loop_timer()
        return timer

    def remove(self, timer: _Timer) -> None:
        """It may have fired already."""
        index = bisect_left(self._in_order, timer)
        if self._in_order[index : index + 1] == [timer]:
            del self._in_order[index]
            if index == 0:
                self._set_loop_timer()

    def _fire(self) -> None:
        # Those that are added meanwhile wait for the loop's next turn, even if they are due.
        now = self._loop.now_ms(), next(self._serials)
        try:
            for _ in range(bisect_left(self._in_order, now)):
                if self._in_order and self._in_order[0] < now:
                    self._in_order.pop(0)[2]()
        finally:
            self._set_loop_timer()

    def _set_loop_timer(self) -> None:
        at_ms = inf
        if self._in_order:
            at_ms = min(self._in_order[0][0], self._loop.now_ms() + LONGEST_WAIT_SECONDS * 1000)
        self._loop.set_timer(at_ms, self._fire)


class Wakeup:
    """A signal, and the only thing that a `CallbackTask` can await. Awaiting always suspends."""

    __slots__ = ("_is_set", "_waiter")

    def __init__(self) -> None:
        self._is_set = False
        self._waiter: Callback | None = None

    def set(self) -> None:
        self._is_set = True
        waiter, self._waiter = self._waiter, None
        if waiter is not None:
            waiter()

    def when_set(self, waiter: Callback) -> None:
        self._waiter = waiter
        if self._is_set:
            self.set()

    def __await__(self) -> Generator[Self, None, None]:
        yield self


class AwaitedCallbackRuntime(AsyncRuntime):
    """One client's hold on a `CallbackRuntime`. Its callers are `CallbackTask`s."""

    busy_message = (
        "this client belongs to the loop of its first call, on another thread: hand the call to "
        "that loop, or make a client for each loop"
    )

    def __init__(self, loop: CallbackRuntime) -> None:
        if not isinstance(loop, CallbackRuntime):
            raise TypeError(f"new_runtime must return a CallbackRuntime, not {type(loop).__name__}")
        loop.is_current()  # by default, this first question tells it the loop's thread
        self._loop = loop
        self._timers = loop._shared_timers
        self._timer: _Timer | None = None
        self._watched: set[socket.socket] = set()

    def watch(self, sock: socket.socket, on_readable: Callback) -> None:
        self._loop.watch(sock, on_readable)
        self._watched.add(sock)

    def unwatch(self, sock: socket.socket) -> None:
        if sock in self._watched:
            self._watched.remove(sock)
            self._loop.unwatch(sock)

    def set_timer(self, at_ms: float, on_due: Callback) -> None:
        if self._timer is not None:
            self._timers.remove(self._timer)
        self._timer = self._timers.add(at_ms, on_due) if at_ms < inf else None

    def call_soon(self, callback: Callback) -> None:
        self._loop.call_soon(callback)

    def new_signal(self) -> Wakeup:
        return Wakeup()

    async def wait(self, signal: Wakeup, seconds: float | None) -> None:
        if seconds is None:
            return await signal
        timer = self._timers.add(self.now_ms() + seconds * 1000, signal.set)
        try:
            return await signal
        finally:
            self._timers.remove(timer)

    def yield_to_others(self) -> Wakeup:
        (signal := Wakeup()).set()
        return signal

    def now_ms(self) -> float:
        return self._loop.now_ms()

    def is_current(self) -> bool:
        return self._loop.is_current()

    def is_running(self) -> bool:
        return self._loop.is_running()
