"""What a driver needs of an event loop. `ratelimitly.embedding` publishes these."""

import socket
import threading
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Hashable
from time import monotonic
from typing import Any, Protocol, Self

from .._log import logger
from .threads import start_thread

Callback = Callable[[], object]


def new_socket(socket_class: type[socket.socket], family: int, kind: int) -> socket.socket:
    """`socket_class(family, kind)`, which is closed if a signal handler interrupts its making.

    Left to the garbage collector, it would run Python code there, and swallow the next exception.
    """
    c_class: Any = getattr(socket_class.__new__, "__self__", None)
    if not hasattr(c_class, "close"):  # somebody has replaced the class, as a test's fake does
        return socket_class(family, kind)
    sock = socket_class.__new__(socket_class)
    try:
        socket_class.__init__(sock, family, kind)
        return sock
    except BaseException:
        c_class.close(sock)
        raise


class Signal(Protocol):
    """An event that is set once, such as `asyncio.Event`. Setting it again must do no harm."""

    def set(self) -> object: ...


class Flag:
    """A signal for a runtime whose `wait` looks at it, so that setting it need wake nobody."""

    is_set = False

    def set(self) -> None:
        self.is_set = True


class Runtime(ABC):
    """One client's hold on one event loop. It is made on that loop, by the client's first call.

    The abstract methods are all that most loops need. Subclass `SyncRuntime` or `AsyncRuntime`.
    """

    batches_calls = False
    """Whether `call_soon` runs its callback after the callers that have just been woken.

    The calls that such a crowd makes next are then sent in groups, which is cheaper.
    """

    busy_message = "this client is in use on another running event loop: make one for each loop"
    """The error for a call from elsewhere while this loop is running."""

    __thread: int

    def __new__(cls, *arguments: Any, **options: Any) -> Self:
        # Not in `__init__`, which a subclass need not call.
        runtime = super().__new__(cls)
        runtime.__thread = threading.get_ident()
        return runtime

    @abstractmethod
    def watch(self, sock: socket.socket, on_readable: Callback) -> None:
        """Call `on_readable()` on the loop whenever `sock` is readable."""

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
        """From any thread: run `callback` on the loop. Do nothing if the loop has ended."""

    @abstractmethod
    def new_signal(self) -> Signal:
        """A new event for `wait`. Its `set` must not run the waiter before it returns."""

    def now_ms(self) -> float:
        """A monotonic clock."""
        return monotonic() * 1000.0

    def is_current(self) -> bool:
        """Whether the caller is on this loop. If it isn't, the client moves or refuses."""
        return threading.get_ident() == self.__thread

    def is_running(self) -> bool:
        """Whether this loop can still run callbacks. The client moves only from one that can't."""
        return True

    def run_in_worker(self, work: Callback) -> None:
        """Run a blocking lookup off the loop, or raise `RuntimeError`."""
        start_thread(work, "ratelimitly-lookup")

    def make_socket(self, family: int, kind: int) -> socket.socket:
        """A socket, for a client without a `socket_factory`."""
        return new_socket(socket.socket, family, kind)

    def log(self, line: str) -> None:
        """Write a warning."""
        logger.warning("%s", line)

    def protect(self, function: Callable[..., Any]) -> None:  # noqa: B027 - optional
        """Keep Ctrl-C out of `function`, if the loop has a way to."""

    def after_fork(self) -> bool:
        """In a forked child: whether the loop runs on there, with a poller of its own."""
        return False

    def close(self) -> None:  # noqa: B027 - optional
        """The client has let go of the loop. No socket is watched, and the timer is clear."""


class SyncRuntime(Runtime):
    """A runtime whose callers block, as greenlets do."""

    @abstractmethod
    def wait(self, signal: Any, seconds: float | None) -> None:
        """Return when `signal` is set, or after `seconds` unless that is `None`."""

    def current_caller(self) -> Hashable | None:
        """The thread or greenlet that is running. It tells a nested `acquire` from another's."""
        return None

    def can_wait(self) -> bool:
        """False where `wait` is impossible, as in a signal handler that the loop itself runs."""
        return True

    def new_spare(self) -> "SyncRuntime":
        """A runtime that needs no loop, for a call that can't wait or that interrupts another."""
        raise RuntimeError("this client can't be called from inside its own work or its loop")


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


async def checkpoint(runtime: AsyncRuntime) -> None:
    """Raise a pending cancellation, and let other tasks run."""
    if (pending := runtime.before_call()) is not None:
        await pending
    await runtime.yield_to_others()
