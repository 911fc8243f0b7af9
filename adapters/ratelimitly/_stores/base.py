"""The one interface under a client's methods. Nothing above it asks which store it has.

A store is made for one process and one loop, by the first call there. It is given checked
arguments. `take` is the hot path, and so is a plain call. Every other operation is a generator of
steps, so that it is written once for sync and async callers.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar, Self

from ratelimitly_core import Decision, Limit, ServiceLatencyReport, Statistics
from ratelimitly_core.arguments import Amount, Query
from ratelimitly_core.settling import Spent
from ratelimitly_core.steps import Signal, Steps
from ratelimitly_core.waiting import KnownGrants, WaitingRoom
from ratelimitly_core.waiting.acquire import AcquireQueue

from .._lock import STATE_LOCK
from .._log import Throttle
from .._runtimes.base import SyncRuntime
from .settings import Settings

FORGIVEN = (
    "spend() has forgiven tokens of the limit {!r}: too much was owed, or for too long. Estimate "
    "the cost higher when you acquire it"
)


class Store(ABC):
    can_refund: ClassVar[bool] = True

    take_official: Callable[[Query], Any] | None = None
    """Optional: a shorter way for `check_rate_limit`, from unchecked values to a `Complete`."""

    grants: KnownGrants
    """Set this before calling `__init__`."""

    def __init__(self, settings: Settings, runtime: Any, previous: Self | None) -> None:
        """`previous` served this client in this process, on a loop that has stopped."""
        self.settings = settings
        self.runtime = runtime
        self.now_ms: Callable[[], float] = runtime.now_ms
        self.is_current: Callable[[], bool] = runtime.is_current
        self.queue = self.new_queue(runtime)
        self._throttle: Throttle = previous._throttle if previous else Throttle()

    @classmethod  # noqa: B027 - optional
    def prepare(cls, settings: Settings) -> None:
        """A client is being made. Load what its first call would, but open nothing."""

    # Operations. Those that can't be done raise `NoDecision`.

    @abstractmethod
    def take(self, query: Query) -> Decision:
        """Grant and charge all of a request, or none of it."""

    @abstractmethod
    async def take_async(self, query: Query) -> Decision: ...

    @abstractmethod
    def peek(self, query: Query) -> Steps[Decision]: ...

    @abstractmethod
    def spend(self, amounts: list[Amount]) -> Steps[Spent]:
        """Charge what fits, and owe the rest. It is owed even if this raises or is cancelled."""

    @abstractmethod
    def owe(self, amounts: list[Amount]) -> None:
        """`spend`, for a caller that doesn't wait."""

    @abstractmethod
    def refund(self, grant: Decision, amounts: list[Amount]) -> Steps[bool]: ...

    @abstractmethod
    def reset(self, limits: Sequence[Limit]) -> Steps[bool]: ...

    @abstractmethod
    def report(self, samples: list[ServiceLatencyReport]) -> Steps[None]: ...

    @abstractmethod
    def post_report(self, samples: list[ServiceLatencyReport]) -> None:
        """`report`, for a caller that doesn't wait. It raises no `NoDecision`."""

    @abstractmethod
    def warm_up(self) -> Steps[None]: ...

    @abstractmethod
    def statistics(self) -> Statistics: ...

    # The life cycle

    @abstractmethod
    def drain(self) -> Steps[None]:
        """Refuse new calls, and wait for the others to end. `close` follows."""

    def close(self, *, later: bool) -> None:
        """From any thread: end every call. `later` is for a finalizer, which may run anywhere."""
        is_safe_now = self.is_current() and not (later or self.is_nested())
        if is_safe_now or not self.runtime.is_running():
            self._close(later)
        else:
            self.runtime.call_soon(partial(self._close, later))

    @abstractmethod
    def _close(self, later: bool) -> None:
        """On the loop. It may be repeated."""

    def let_go(self) -> None:
        """Make way for a store on another loop, or raise `RuntimeError` if this one is in use."""
        if self.runtime.is_running() and not self.queue.closed:
            raise RuntimeError(self.runtime.busy_message)

    def let_go_after_fork(self) -> None:
        if isinstance(self.runtime, SyncRuntime) and self.is_current():
            self.queue.close()  # the parent's greenlets run on in the child

    # For the client's methods

    def is_nested(self) -> bool:
        """Whether the caller has interrupted the loop or this store, and can't wait for them."""
        return isinstance(self.runtime, SyncRuntime) and not self.runtime.can_wait()

    def new_queue(self, runtime: Any) -> AcquireQueue:
        def wake(signal: Signal) -> None:
            signal.set() if runtime.is_current() else runtime.call_soon(signal.set)

        random_bytes = self.settings.sources.random_bytes
        new_room = partial(WaitingRoom, random_bytes=random_bytes, grants=self.grants)
        return AcquireQueue(new_room, STATE_LOCK, runtime.now_ms, runtime.new_signal, wake)

    def tokens_returned(self, limits: Sequence[Limit] | None) -> None:
        """From any thread: have the calls that wait for these buckets, or for any, ask again."""
        queue = self.queue
        STATE_LOCK.now_or_after(partial(queue.step, lambda: queue.room.tokens_returned(limits)))

    def _sum_up(self, outcomes: Sequence[tuple[Limit, Spent]]) -> Spent:
        """The worst outcome of a `spend`'s buckets. It warns of tokens that were forgiven."""
        for limit, spent in outcomes:
            if spent == "unpaid":
                self.warn("debts", FORGIVEN.format(limit.name))
                return spent
        return "carried" if any(spent == "carried" for _, spent in outcomes) else "charged"

    def warn(self, topic: object, message: str) -> None:
        if line := self._throttle.admit(topic, message, self.now_ms()):
            self.runtime.log(line)
