"""What a sink writer needs of threads, greenlets or an event loop."""

from collections.abc import Callable, Generator
from typing import Any, Protocol

MAX_SLEEP = 86_400  # locks and timers overflow on huge timeouts


class Event(Protocol):
    def set(self) -> None: ...


# Whoever iterates waits for each event, for at most that many seconds.
Waits = Generator[tuple[Event, float | None], None, None]
# Is given a call's result and its exception.
Done = Callable[[Any, BaseException | None], None]
# Runs a call, awaiting it if need be.
Runner = Callable[[Callable[[], Any], Done], Any]


class Runtime(Protocol):
    """In the async runtimes, jobs, `wait` and `close` are awaited."""

    is_async: bool
    uses_threads: bool

    def now_ms(self) -> float: ...

    def new_event(self) -> Event: ...

    def wait(self, event: Any, timeout: float | None) -> Any:
        """Return when the event is set or the seconds have passed."""

    def spawn(self, job: Callable[[], Any]) -> Callable[[], object]:
        """Start a job in the background, and return a function that cancels it."""

    def close(self) -> Any:
        """Cancel every job."""


class SyncRuntime(Runtime, Protocol):
    def coordinate(self, job: Callable[[], None], give_up: Callable[[BaseException], None]) -> None:
        """Run the coordinator in the background, and again whenever it raises.

        `give_up` is told of a signal's exception that ends any job.
        """


class AsyncRuntime(Runtime, Protocol):
    @property
    def cancellation(self) -> BaseException | None:
        """One that `wait_shielded` held back."""

    async def wait_shielded(self, event: Any, timeout: float | None) -> None: ...
