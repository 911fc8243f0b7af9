"""What an HTTP request waits for before it leaves. No HTTP library is here.

The order is the origin's hold, a slot, and last the grant, because a grant counts from the moment
it is made: a request that waited afterwards would arrive in a later window than it was counted in.
For that reason a request that meets a new hold on its way starts again, and asks for a new grant.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from math import inf
from typing import Any

from .errors import Denied, HeldBack, NoDecision
from .limits import Guard, Limit
from .no_decision import OnNoDecision, what_follows
from .steps import Steps

_MAX_HELD_ORIGINS = 4096


class NotSent(Exception):
    """For a transport to turn into its library's own error."""

    def __init__(self, cause: Denied | NoDecision, *, is_timeout: bool) -> None:
        super().__init__(f"the request was not sent: {cause}")
        self.cause = cause
        self.is_timeout = is_timeout


class Holds:
    """Until when each origin has asked to be left alone. Only `seconds_left` is thread-safe."""

    def __init__(self) -> None:
        self._until_ms: dict[Hashable, float] = {}

    def hold(self, origin: Hashable, until_ms: float) -> None:
        """It never shortens an earlier hold."""
        until_ms = max(until_ms, self._until_ms.get(origin, -inf))
        if origin not in self._until_ms and len(self._until_ms) >= _MAX_HELD_ORIGINS:
            del self._until_ms[min(self._until_ms, key=self._until_ms.__getitem__)]
        self._until_ms[origin] = until_ms

    def seconds_left(self, origin: Hashable, now_ms: float) -> float:
        return max(0, self._until_ms.get(origin, -inf) - now_ms) / 1000


@dataclass(frozen=True)
class SendRules:
    """One transport's settings, and what its requests wait on."""

    on_no_decision: OnNoDecision
    holds: Holds
    now_ms: Callable[[], float]
    sleep: Callable[[float], Any]
    enter_slot: Callable[[float | None], Any]
    acquire: Callable[..., Any]
    warn: Callable[[str], None]

    def wait_to_send(
        self, origin: Hashable, limits: Sequence[Limit | Guard], timeout: float | None
    ) -> Steps[Any]:
        """Returns a slot that is held, for a request that must leave now. Raises `NotSent`."""
        deadline_ms = inf if timeout is None else self.now_ms() + timeout * 1000
        try:
            while True:
                yield from self._wait_for_origin(origin, deadline_ms)
                slot = yield partial(self.enter_slot, self._seconds_left(deadline_ms))
                if (yield from self._acquire_in(slot, origin, limits, deadline_ms)):
                    return slot
        except (Denied, HeldBack) as error:
            raise NotSent(error, is_timeout=True) from None

    def _wait_for_origin(self, origin: Hashable, deadline_ms: float) -> Steps[None]:
        while held := self.holds.seconds_left(origin, self.now_ms()):
            left = self._seconds_left(deadline_ms)
            if left == 0:
                raise HeldBack(f"a Retry-After holds requests to this origin for {held:.3g} s more")
            yield partial(self.sleep, min(held, left or inf))

    def _acquire_in(
        self, slot: Any, origin: Hashable, limits: Sequence[Limit | Guard], deadline_ms: float
    ) -> Steps[bool]:
        """Returns whether the request may leave. If not, its slot is given up."""
        may_leave = False
        try:
            if limits and not self.holds.seconds_left(origin, self.now_ms()):
                yield from self._acquire(limits, deadline_ms)
            elif limits:
                return False
            if not self.holds.seconds_left(origin, self.now_ms()):
                slot.restart()
                may_leave = True
        finally:
            if not may_leave:
                slot._leave("abandoned")
        return may_leave

    def _acquire(self, limits: Sequence[Limit | Guard], deadline_ms: float) -> Steps[None]:
        choice = "wait" if self.on_no_decision == "wait" else "fail"
        timeout = self._seconds_left(deadline_ms)
        try:
            yield partial(self.acquire, *limits, timeout=timeout, on_no_decision=choice)
        except NoDecision as error:
            follows = what_follows(error, self.on_no_decision)
            # The request's own timeout can cut the last question short. That is no outage.
            is_timeout = follows == "wait" or self._seconds_left(deadline_ms) == 0
            if is_timeout or follows == "fail":
                raise NotSent(error, is_timeout=is_timeout) from None
            self.warn(f"no decision on a request (on_no_decision='send'): {error}")

    def _seconds_left(self, deadline_ms: float) -> float | None:
        return None if deadline_ms == inf else max(0, deadline_ms - self.now_ms()) / 1000
