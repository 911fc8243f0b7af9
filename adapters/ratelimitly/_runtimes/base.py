"""What the library needs of an event loop. `ratelimitly.embedding` publishes these."""

import _thread
import socket
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Hashable
from contextlib import AbstractAsyncContextManager, nullcontext
from time import monotonic
from typing import Any

from ratelimitly_core.steps import Signal

from .._log import logger

Callback = Callable[[], object]

LONGEST_WAIT_SECONDS = 3600.0  # platforms refuse timeouts that are too long
ROUNDING_SECONDS = 1e-6  # added to a sleep, so that a virtual clock doesn't stop just short


def do_nothing(*arguments: object) -> None:
    pass


def start_thread(work: Callback, name: str) -> None:
    """A daemon, so that it can't hold up exit. Raises `RuntimeError` if no thread can start.

    `Thread.start` takes locks in Python code, where an interrupt could leave one held. So the
    caller makes a single call into C, and a thread that no signal reaches does the rest.
    """
    if sys.is_finalizing():
        raise RuntimeError("no thread can start while the interpreter exits")
    _thread.start_new_thread(_start_named, (work, name))


def _start_named(work: Callback, name: str) -> None:
    try:
        threading.Thread(target=work, name=name, daemon=True).start()
    except RuntimeError:
        work()


class Flag:
    """A signal for a runtime whose `wait` looks at it, so that setting it need wake nobody."""

    is_set = False

    def set(self) -> None:
        self.is_set = True


class LoopPrimitives(ABC):
    """What every kind of runtime has."""

    @abstractmethod
    def watch(self, sock: socket.socket, on_readable: Callback) -> None:
        """Call `on_readable()` on the loop whenever `sock` is readable. The client reads it."""

    @abstractmethod
    def unwatch(self, sock: socket.socket) -> None:
        """Stop watching `sock`, if it is watched. It is about to be closed."""

    @abstractmethod
    def set_timer(self, at_ms: float, on_due: Callback) -> None:
        """Call `on_due()` when `now_ms()` reaches `at_ms`, in place of any earlier timer.

        Infinity only clears the timer. The time may have passed already.
        """

    @abstractmethod
    def call_soon(self, callback: Callback) -> None:
        """From any thread: wake the loop to run `callback()`. Do nothing if the loop has ended."""

    def now_ms(self) -> float:
        """A monotonic clock. Override it if the loop has its own."""
        return monotonic() * 1000.0

    def is_current(self) -> bool:
        """Whether the caller is on this loop: by default, on the thread of the first call."""
        thread = threading.get_ident()
        first: int = vars(self).setdefault("_first_thread", thread)
        return thread == first

    def is_running(self) -> bool:
        """Whether this loop can still run callbacks. A client moves only from one that can't."""
        return True


class Runtime(LoopPrimitives):
    """One client's, gate's or writer's hold on one event loop. It is made on that loop.

    The abstract methods are all that most loops need. Subclass `SyncRuntime` or `AsyncRuntime`.
    """

    batches_calls = False
    """Whether `call_soon` runs its callback after the callers that have just been woken.

    The calls that such a crowd makes next are then sent in groups, which is cheaper.
    """

    busy_message = "this client is in use on another running event loop: make one for each loop"
    """The error for a call from elsewhere while this loop is running."""

    @abstractmethod
    def new_signal(self) -> Signal:
        """A new event for `wait`. Its `set` must not run the waiter before it returns."""

    def current_caller(self) -> Hashable | None:
        """The thread, greenlet or task that is running. It tells a nested call from another's."""
        return None

    def spawn(self, job: Callable[[], Any]) -> Callback:
        """Start `job()` in the background, and return a function that cancels it.

        Only writers need this. An async runtime's jobs are coroutine functions.
        """
        raise NotImplementedError(f"give {type(self).__name__} a spawn() to use it for a writer")

    def run_in_worker(self, work: Callback) -> None:
        """Run a blocking lookup off the loop, or raise `RuntimeError`."""
        start_thread(work, "ratelimitly-lookup")

    def make_socket(self, family: int, kind: int) -> socket.socket:
        """A socket, for a client without a `socket_factory`."""
        return socket.socket(family, kind)

    def log(self, line: str) -> None:
        """Write a warning."""
        logger.warning("%s", line)

    def protect(self, function: Callable[..., Any]) -> None:
        """Keep Ctrl-C out of `function`, if the loop has a way to."""

    def after_fork(self) -> bool:
        """In a forked child: whether the loop runs on there, with a poller of its own."""
        return False

    def close(self) -> None:
        """Its user has let go of the loop. No socket is watched, and the timer is clear."""


class SyncRuntime(Runtime):
    """A runtime whose callers block, as greenlets do."""

    @abstractmethod
    def wait(self, signal: Any, seconds: float | None) -> None:
        """Return when `signal` is set, or after `seconds` unless that is `None`."""

    def can_wait(self) -> bool:
        """False where `wait` is impossible, as in a signal handler that the loop itself runs."""
        return True

    def new_spare(self) -> "SyncRuntime":
        """A runtime that needs no loop, for a call that can't wait or that interrupts another."""
        raise RuntimeError("this client can't be called from inside its own work or its loop")

    def checkpoint(self) -> None:
        """Called by a call that ends at once, so that a loop of them starves no other caller."""
        if self.can_wait():
            self.wait(self.new_signal(), 0)


class AsyncRuntime(Runtime):
    """A runtime whose callers are coroutines."""

    @abstractmethod
    def wait(self, signal: Any, seconds: float | None) -> Awaitable[object]:
        """Ends when `signal` is set, or after `seconds` unless that is `None`."""

    def before_call(self) -> Awaitable[object] | None:
        """What to await before anything is sent, such as a check for cancellation."""
        return None

    def yield_to_others(self) -> Awaitable[object]:
        """Awaited by a call that ends at once, so that a loop of them starves no other task."""
        return self.wait(self.new_signal(), 0)

    async def checkpoint(self) -> None:
        """Raise a pending cancellation, and let other tasks run."""
        if (pending := self.before_call()) is not None:
            await pending
        await self.yield_to_others()

    def running_jobs(self) -> AbstractAsyncContextManager[object]:
        """A writer spawns jobs and sets the timer inside this block. Its end cancels the jobs."""
        return nullcontext()

    async def wait_shielded(self, signal: Any, seconds: float) -> BaseException | None:
        """As `wait`, in a task that may be cancelled. Returns a cancellation to raise later."""
        await self.wait(signal, seconds)
        return None
