"""What an HTTP request waits for before it leaves. No HTTP library is here.

A request needs a grant, a gate's slot, and no hold on its destination, all at one moment. It must
not wait for tokens in a slot, which a request with other limits could use. Nor may it wait with a
grant, or it would arrive in a later window than it was counted in. So it waits in the line of
`acquire` with nothing, and takes a slot each time that it is its turn to ask the store. If it meets
a hold or a busy gate then, it waits for them outside that line, so as to hold up nobody.
"""

import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from hashlib import sha256
from math import inf
from typing import Any

from .decision import Decision
from .errors import Denied, HeldBack, NoDecision
from .limits import Guard, Limit
from .no_decision import OnNoDecision, what_follows
from .steps import Steps

_MAX_HOLDS = 4096
# Without this wait, a gate that is busy for a moment would send the whole line out and back.
_SLOT_WAIT_IN_LINE_SECONDS = 0.1
_FULL_POOL_PAUSE_SECONDS = 0.25
# A request is late for a limit if it leaves this long after its grant.
_LATE_SHARE_OF_WINDOW, _LATE_AT_LEAST_MS = 0.1, 50

_SERVER_IS_OVERLOADED = (503, 529)
_CREDENTIAL_NAME = re.compile(
    r"authorization|(?:api|subscription)[-_]?key|(?:access|auth|private)[-_]?token", re.IGNORECASE
)
# Who signed a request, in the schemes whose header changes each time: AWS, Digest and OAuth 1.
_SIGNER = re.compile(r'\b(?:Credential|username|oauth_consumer_key|oauth_token)="?([^",\s]+)')


class NotSent(Exception):
    """For a transport to turn into its library's own error."""

    def __init__(self, cause: Denied | NoDecision, *, is_timeout: bool) -> None:
        super().__init__(f"the request was not sent: {cause}")
        self.cause = cause
        self.is_timeout = is_timeout


class _NotReady(Exception):
    """It was a request's turn to ask, but it could not have left."""


def is_overload(status: int, *, has_retry_after: bool) -> bool:
    """Some APIs refuse a caller that is too fast with 403, and only the header tells."""
    return status == 429 or status in _SERVER_IS_OVERLOADED or (status == 403 and has_retry_after)


def credentials_in(fields: Iterable[tuple[str, str]]) -> bytes:
    """A digest of whatever in some headers and query parameters names the caller."""
    found = sorted(
        (name.lower(), _SIGNER.findall(value) or [value])
        for name, value in fields
        if _CREDENTIAL_NAME.search(name)
    )
    return sha256(ascii(found).encode()).digest()


@dataclass(frozen=True)
class Recipient:
    """Where a request goes, and in whose name."""

    origin: Hashable
    credentials: bytes


class Holds:
    """Until when servers have asked to be left alone. Only `seconds_left` is thread-safe."""

    def __init__(self) -> None:
        self._until_ms: dict[Hashable, float] = {}

    def hold(self, recipient: Recipient, status: int, until_ms: float) -> None:
        """An overloaded server holds all its callers. It never shortens an earlier hold."""
        key = recipient.origin if status in _SERVER_IS_OVERLOADED else recipient
        until_ms = max(until_ms, self._until_ms.get(key, -inf))
        if key not in self._until_ms and len(self._until_ms) >= _MAX_HOLDS:
            del self._until_ms[min(self._until_ms, key=self._until_ms.__getitem__)]
        self._until_ms[key] = until_ms

    def seconds_left(self, recipient: Recipient, now_ms: float) -> float:
        until_ms = max(self._until_ms.get(key, -inf) for key in (recipient, recipient.origin))
        return max(0, until_ms - now_ms) / 1000


class ConnectionQueue:
    """The requests that have a grant, but no connection from the HTTP library's pool yet.

    Behind a stalled server they would pile up, and then arrive all at once. So while one is late,
    no more grants are taken. That needs a transport that reports each connection, and not all do.
    Each change is one operation on a dict, so threads need no lock.
    """

    def __init__(self) -> None:
        self._late_at_ms: dict[Hashable, float] = {}
        self._has_reported = False
        self._has_failed_to_report = False

    def join(self, request: Hashable, late_at_ms: float) -> None:
        self._late_at_ms[request] = late_at_ms

    def __contains__(self, request: Hashable) -> bool:
        return request in self._late_at_ms

    def connected(self, request: Hashable) -> None:
        self._has_reported = True
        self.leave(request)

    def answered(self, request: Hashable) -> None:
        if request in self:
            self._has_failed_to_report = True
            self.leave(request)

    def leave(self, request: Hashable) -> None:
        self._late_at_ms.pop(request, None)

    def is_stuck(self, now_ms: float) -> bool:
        is_known = self._has_reported and not self._has_failed_to_report
        return is_known and min(self._late_at_ms.copy().values(), default=inf) < now_ms


@dataclass(frozen=True)
class SendRules:
    """One HTTP client's settings and state, and the functions that its requests wait on."""

    on_no_decision: OnNoDecision
    holds: Holds
    connections: ConnectionQueue
    now_ms: Callable[[], float]
    sleep: Callable[[float], Any]
    enter_slot: Callable[[float | None], Any] | None
    acquire: Callable[..., Steps[Decision]]
    """`(limits, timeout, on_no_decision, ask)`: it runs the steps of `ask()` to ask the store."""
    check: Callable[..., Any]
    spend: Callable[..., Any]
    warn: Callable[[str], None]


class OutboundRequest:
    """One request, from its wait until its response's headers. A redirect or a retry is another."""

    def __init__(
        self,
        rules: SendRules,
        recipient: Recipient,
        limits: Sequence[Limit | Guard],
        timeout: float | None,
    ) -> None:
        self.recipient = recipient
        self.slot: Any = None
        self.decision: Decision | None = None
        self._rules = rules
        self._items = limits
        self._limits = [each for each in limits if isinstance(each, Limit)]
        self._deadline_ms = inf if timeout is None else rules.now_ms() + timeout * 1000
        self._granted_ms = inf
        self._was_sent = False

    def wait_to_send(self) -> Steps[None]:
        """Afterwards the request must leave at once. Raises `NotSent`."""
        try:
            yield from self._wait()
        except BaseException:
            self._give_up_slot()
            raise
        if self.slot is not None:
            self.slot.restart()
        if self.decision and self._limits:
            self._granted_ms = self._rules.now_ms()
            late_at_ms = self._granted_ms + min(map(_late_after_ms, self._limits))
            self._rules.connections.join(self, late_at_ms)

    def connected(self) -> Steps[None]:
        """It has a connection. If that took long, it counts in the window in which it leaves."""
        if self in self._rules.connections:
            waited_ms = self._rules.now_ms() - self._granted_ms
            if late := [each for each in self._limits if waited_ms > _late_after_ms(each)]:
                yield partial(self._rules.spend, *late)
            self._rules.connections.connected(self)

    def sent(self) -> Steps[None]:
        """It is on the wire. A transport below us may send it again, too late to be held back."""
        yield from self.connected()
        if self._was_sent and self._limits:
            yield partial(self._rules.spend, *self._limits)
        self._was_sent = True

    def _wait(self) -> Steps[None]:
        while True:
            yield from self._wait_while_held()
            with suppress(_NotReady):
                if not (self._items and (yield from self._acquire_in_line())):
                    yield from self._wait_for_slot()
                return
            yield from self._wait_for_slot()
            if (yield from self._ask_out_of_line()):
                return
            self._give_up_slot()

    def _acquire_in_line(self) -> Steps[bool]:
        """Returns true with a grant and a slot, or false if the request goes without a decision."""
        choice = "wait" if self._rules.on_no_decision == "wait" else "fail"
        timeout = self._seconds_left()
        try:
            yield from self._rules.acquire(self._items, timeout, choice, self._ask_in_turn)
        except Denied as denial:
            raise NotSent(denial, is_timeout=True) from None
        except NoDecision as error:
            if not self._goes_without_decision(error):  # `acquire` has waited as long as it could
                raise NotSent(error, is_timeout=True) from None
            return False
        return True

    def _ask_in_turn(self) -> Steps[Decision]:
        timeout = min(_SLOT_WAIT_IN_LINE_SECONDS, _or_forever(self._seconds_left()))
        try:
            with suppress(HeldBack):
                if not self._hold():
                    yield from self._take_slot(timeout)
            if self._hold() or (self._rules.enter_slot and self.slot is None):
                raise _NotReady
            return (yield from self._ask())
        finally:
            if not self.decision:
                self._give_up_slot()

    def _ask_out_of_line(self) -> Steps[bool]:
        """For a request that has had its turn. Returns whether it may leave."""
        try:
            return bool((yield from self._ask()))
        except NoDecision as error:
            return self._goes_without_decision(error)

    def _ask(self) -> Steps[Decision]:
        # A timeout of 0 allows one question, as it does for `acquire`.
        timeout = self._seconds_left() or None
        decision: Decision = yield partial(self._rules.check, *self._items, timeout=timeout)
        self.decision = decision or None
        return decision

    def _goes_without_decision(self, error: NoDecision) -> bool:
        """Returns false if the request is to wait, and raises `NotSent` if it is to fail."""
        follows = what_follows(error, self._rules.on_no_decision)
        # The request's own timeout can cut the last question short. That is no outage.
        is_timeout = self._seconds_left() == 0
        if is_timeout or follows == "fail":
            raise NotSent(error, is_timeout=is_timeout) from None
        if follows == "send":
            self._rules.warn(f"no decision on a request (on_no_decision='send'): {error}")
        return follows == "send"

    def _wait_for_slot(self) -> Steps[None]:
        while True:
            yield from self._wait_while_held()
            try:
                yield from self._take_slot(self._seconds_left())
            except HeldBack as refusal:
                raise NotSent(refusal, is_timeout=True) from None
            if not self._hold():
                return
            self._give_up_slot()

    def _take_slot(self, timeout: float | None) -> Steps[None]:
        if self._rules.enter_slot is not None:
            self.slot = yield partial(self._rules.enter_slot, timeout)

    def _give_up_slot(self) -> None:
        if self.slot is not None:
            self.slot._leave("abandoned")
            self.slot = None

    def _wait_while_held(self) -> Steps[None]:
        while hold := self._hold():
            (seconds, reason), left = hold, self._seconds_left()
            if left == 0:
                raise NotSent(HeldBack(reason), is_timeout=True)
            yield partial(self._rules.sleep, min(seconds, _or_forever(left)))

    def _hold(self) -> tuple[float, str] | None:
        """How long to wait before looking again, and why."""
        now_ms = self._rules.now_ms()
        if seconds := self._rules.holds.seconds_left(self.recipient, now_ms):
            return seconds, f"a Retry-After holds such requests for {seconds:.3g} s more"
        if self._limits and self._rules.connections.is_stuck(now_ms):
            return _FULL_POOL_PAUSE_SECONDS, "earlier requests are still waiting for a connection"
        return None

    def _seconds_left(self) -> float | None:
        if self._deadline_ms == inf:
            return None
        return max(0, self._deadline_ms - self._rules.now_ms()) / 1000


def _or_forever(seconds: float | None) -> float:
    return inf if seconds is None else seconds


def _late_after_ms(limit: Limit) -> float:
    return max(_LATE_AT_LEAST_MS, limit.window_size_ms * _LATE_SHARE_OF_WINDOW)
