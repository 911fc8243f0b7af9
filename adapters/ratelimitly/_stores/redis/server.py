"""The connections to one server, and the thread that pipelines whatever waits for it.

Only that thread connects, as nothing can cut a name lookup or a handshake short. A caller that may
block borrows a connection if one is at hand, and otherwise waits for the thread as a loop's
callers do. A connection goes back only when all its replies have been read, so no reply can reach
another caller. No command is ever sent twice, unless the server has said that it did not run.
"""

import sys
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from math import inf
from queue import SimpleQueue
from time import monotonic
from typing import Any, Protocol, cast

import hiredis
import redis
from redis.connection import AbstractConnection

from ratelimitly_core import NoDecision, SendFailed, TimedOut
from ratelimitly_core.redis.operations import Conversation
from ratelimitly_core.steps import Signal

from ..._runtimes.base import Callback, do_nothing
from .causes import explain
from .location import Address, Location

Command = tuple[bytes, ...]
pack_command = cast(Callable[[Command], bytes], hiredis.pack_command)  # its stub allows one word

_MOST_IDLE = 8
_LARGEST_BATCH = 512
_KNOWN_DOWN_SECONDS = 1.0
_SLOW_FAILURE_SECONDS = 0.1
SURELY_OPEN_SECONDS = 0.01
LONGEST_IDLE_SECONDS = 60.0  # firewalls and load balancers forget idle connections in silence
CLOCK_SLACK_SECONDS = 0.02


class Threads(Protocol):
    def start(self, work: Callback) -> None: ...

    def new_queue(self) -> "SimpleQueue[Exchange | None]": ...

    def after_batch(self) -> None: ...


class Exchange:
    """One operation on its way. Its plan yields a server and commands, and is sent the last reply.

    A failure is sent as a reply too. Once begun, the plan runs to its end, even without a caller.
    """

    server: "RedisNode | None" = None
    """Where the next commands go, or `None` once it has ended."""
    commands: list[Command]
    result: Any = None
    error: NoDecision | None = None

    deadline_ms = inf
    has_callers_deadline = False
    signal: Signal | None = None
    on_end: Callable[["Exchange"], object] = staticmethod(do_nothing)
    # Each side sets its own of these two, and then reads the other's.
    was_sent = is_withdrawn = False

    def __init__(self, plan: Conversation[Any]) -> None:
        self._plan = plan
        self.receive(None)

    def receive(self, reply: object) -> None:
        try:
            self.server, self.commands = self._plan.send(reply)
            return
        except StopIteration as end:
            self.result = end.value
        except NoDecision as error:
            self.error = error
        self.server = None

    def hand_over(self) -> None:
        """Leave the rest to the servers' threads."""
        while self.server is not None:
            if (refusal := self.server.submit(self)) is None:
                return
            self.receive(refusal)
        self.on_end(self)


class ScriptCall(Exchange):
    """One call of the script. Most are answered at once, so the plan starts only if this isn't."""

    _has_plan_begun = False

    def __init__(self, server: "RedisNode", command: Command, plan: Conversation[bytes]) -> None:
        self.server, self.commands, self._plan = server, [command], plan

    def receive(self, reply: object) -> None:
        if type(reply) is bytes:
            self.result, self.server = reply, None
            return
        if not self._has_plan_begun:
            self._has_plan_begun = True
            next(self._plan)  # which asks for the command that has been sent
        super().receive(reply)


class RedisNode:
    def __init__(self, location: Location, address: Address | None, threads: Threads) -> None:
        self.address = address
        self.name = location.name_of(address)
        self._location = location
        self._threads = threads
        self._queue = threads.new_queue()
        self._idle: deque[tuple[AbstractConnection, float]] = deque()
        self._is_started = self._is_closed = False
        # The latest failure, while the server is known to be down.
        self._down_until = 0.0
        self._cause = ""
        self._fails_slowly = self._is_probing = False

    # For callers

    def ask(self, command: Command) -> object:
        """For a caller that may block: the reply, or `None` if no connection is at hand."""
        if (connection := self._borrow(started := monotonic())) is None:
            return None
        try:
            connection.send_packed_command([pack_command(command)], False)
            reply = connection.read_response()
        except redis.ResponseError as error:
            self._give_back(connection, isinstance(error, redis.ReadOnlyError))
            return error
        except redis.RedisError as error:
            failure = error
        except BaseException:
            connection.disconnect()
            raise
        else:
            self._idle.append((connection, monotonic()))
            if self._is_closed or len(self._idle) > _MOST_IDLE:
                self._drop_spare_connections()
            return reply
        connection.disconnect()
        if monotonic() < started + self._location.seconds - CLOCK_SLACK_SECONDS:
            _raise_any_interrupt(failure)
        self.note_failure(failure, started)
        return self.no_reply(failure)

    def submit(self, exchange: Exchange) -> NoDecision | None:
        """Queue it for the thread, or say why not."""
        if self._down_until and monotonic() < self._down_until:
            if self._is_probing:
                return SendFailed(self._cause)
            self._is_probing = True
            if self._fails_slowly:  # so the thread probes by itself, and no caller waits for that
                self._queue.put(None)
                return SendFailed(self._cause)
        if not self._is_started:
            try:
                self._threads.start(self._work)  # two that start in a race do no harm
            except RuntimeError as error:
                return SendFailed(f"no thread could start for {self.name}: {error}")
            self._is_started = True
        self._queue.put(exchange)
        return None

    def close(self) -> None:
        """The thread ends once it has sent what is queued."""
        self._is_closed = True
        self._queue.put(None)

    def drop_connections(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop()[0].disconnect()

    # The thread

    def _work(self) -> None:
        while not (self._is_closed and self._queue.empty()):
            queued = [self._queue.get()]
            while len(queued) < _LARGEST_BATCH and not self._queue.empty():
                queued.append(self._queue.get())
            if any(queued) or not self._is_closed:
                self._serve([each for each in queued if each])
            del queued  # or an idle thread would keep its last replies alive
        self.drop_connections()

    def _serve(self, batch: list[Exchange]) -> None:
        started = monotonic()
        replies: list[object] = []
        try:
            connection = self._borrow(started) or self._find_open() or self._connect()
        except Exception as error:  # TLS and name lookups have errors of their own
            self.note_failure(error, started)
            replies = [SendFailed(self._cause) for _ in batch]
        else:
            batch = [each for each in batch if _claim(each)]
            try:
                packed = [pack_command(command) for each in batch for command in each.commands]
                connection.send_packed_command([b"".join(packed)], False)
                for each in batch:
                    replies.append(_read_last(connection, each.commands))
            except redis.RedisError as error:
                connection.disconnect()
                self.note_failure(error, started)
                replies += [self.no_reply(error) for _ in batch[len(replies) :]]
            else:
                self._down_until = 0
                self._give_back(connection, redis.ReadOnlyError in map(type, replies))
        self._is_probing = False
        for exchange, reply in zip(batch, replies, strict=True):
            exchange.receive(reply)
            exchange.hand_over()
        self._threads.after_batch()

    def _find_open(self) -> AbstractConnection | None:
        """The server may have closed an idle one, and a command sent there would count as lost."""
        with suppress(IndexError):
            while True:
                connection, since = self._idle.pop()
                with suppress(redis.RedisError):
                    if monotonic() - since < LONGEST_IDLE_SECONDS and not connection.can_read():
                        return connection
                connection.disconnect()
        return None

    def _connect(self) -> AbstractConnection:
        """The ping shows a stalled server, or a missing password, before anything is at stake."""
        connection = self._location.new_connection(self.address)
        try:
            connection.connect()
            connection.send_command("PING")
            with suppress(redis.exceptions.NoPermissionError):
                connection.read_response()
        except BaseException:
            connection.disconnect()
            raise
        return connection

    # For both

    def _borrow(self, now: float) -> AbstractConnection | None:
        """Only one that has just been used. A quiet program can afford the way by the thread."""
        try:
            connection, since = self._idle.pop()
        except IndexError:
            return None
        if now - since < SURELY_OPEN_SECONDS:
            return connection
        self._idle.append((connection, since))
        return None

    def _give_back(self, connection: AbstractConnection, is_demoted: bool) -> None:
        self._idle.append((connection, monotonic()))
        if is_demoted:  # the next connection finds the address again
            self.drop_connections()
        self._drop_spare_connections()

    def _drop_spare_connections(self) -> None:
        while len(self._idle) > (0 if self._is_closed else _MOST_IDLE):
            with suppress(IndexError):
                self._idle.popleft()[0].disconnect()

    def note_failure(self, error: Exception, started: float) -> None:
        self.drop_connections()
        took = monotonic() - started
        self._cause = self.explain(error)
        self._fails_slowly = took > _SLOW_FAILURE_SECONDS
        self._down_until = monotonic() + _KNOWN_DOWN_SECONDS + took

    def no_reply(self, error: redis.RedisError) -> NoDecision:
        kind = TimedOut if isinstance(error, redis.TimeoutError) else SendFailed
        return kind(self.explain(error), may_have_charged=True)

    def explain(self, error: Exception) -> str:
        return ": ".join(explain(self._location, self.name, error))


def _claim(exchange: Exchange) -> bool:
    """Whether to send it. One whose caller has gone is dropped, unless it has begun."""
    has_begun, exchange.was_sent = exchange.was_sent, True
    return has_begun or not exchange.is_withdrawn


def _read_last(connection: AbstractConnection, commands: list[Command]) -> object:
    reply: object = None
    for _ in commands:
        try:
            reply = connection.read_response()
        except redis.ResponseError as error:
            reply = error
    return reply


def _raise_any_interrupt(error: BaseException) -> None:
    """redis-py takes a signal handler's `TimeoutError` for its socket's, and wraps it."""
    while (inner := error.__context__) is not None and inner is not sys.exception():
        error = inner
    if isinstance(error, TimeoutError) and error.errno is None:  # else it is the system's
        raise error
