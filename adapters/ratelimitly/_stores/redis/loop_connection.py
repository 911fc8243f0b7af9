"""A connection that an event loop reads itself, to one server without TLS.

Going by the server's thread, or by `redis.asyncio`, doubles a lone call's cost. This is only a
short cut for decisions: the thread serves the first calls, and whatever this connection can't.
"""

import socket
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from math import inf
from time import monotonic

import hiredis
import redis
from redis.connection import DefaultParser

from ..._runtimes.base import AsyncRuntime
from .location import Location
from .server import (
    CLOCK_SLACK_SECONDS,
    LONGEST_IDLE_SECONDS,
    SURELY_OPEN_SECONDS,
    Exchange,
    RedisNode,
    pack_command,
)

_CALLS_BEFORE_CONNECTING = 32  # so that a short program opens no second connection
_SECONDS_BETWEEN_TRIES = 1.0
_READ_SIZE = 65_536
_KNOWN_OPTIONS = {
    *("username", "password", "db", "path", "protocol"),
    *("socket_timeout", "socket_connect_timeout"),
}


class LoopConnection:
    """Replies come in the order of `_sent`. If anything cuts a step short, the socket is closed."""

    def __init__(
        self,
        location: Location,
        server: RedisNode,
        runtime: AsyncRuntime,
        on_reply: Callable[[Exchange, object], None],
    ) -> None:
        self._location = location
        self._server = server
        self._runtime = runtime
        self._on_reply = on_reply
        self._socket: socket.socket | None = None
        self._opened: socket.socket | None = None  # by a worker, for the next call to take up
        self._sent: deque[Exchange] = deque()
        self._unwritten = bytearray()
        self._held: list[tuple[Exchange, float]] = []  # for the loop's next turn, and since when
        self._heard_at = 0.0
        self._calls_to_skip = _CALLS_BEFORE_CONNECTING
        self._next_try = 0.0
        self._is_closed = False

    def submit(self, exchange: Exchange) -> bool:
        """Send its one command, or return false to leave that to the thread."""
        now = monotonic()
        if self._socket is None:
            self._seek_socket(now)
        if now - self._heard_at > SURELY_OPEN_SECONDS:
            self._examine(now)
        if self._socket is None:
            return False
        try:
            exchange.was_sent, is_alone = True, not self._sent
            self._sent.append(exchange)
            self._unwritten += pack_command(exchange.commands[0])
            if not is_alone:  # the rest of a crowd shares one system call
                if not self._held:
                    self._runtime.call_soon(self._write)
                self._held.append((exchange, now))
        except BaseException:
            self.drop()
            raise
        if is_alone:
            self._heard_at = now
            self._write()
        return True

    def catch_up(self) -> None:
        """Before a deadline counts, as other code may have kept the loop from this socket."""
        self._write()
        self._read()

    def drop(self, error: redis.RedisError | None = None) -> None:
        """Close the socket. An `error` is the server's, so other calls then expect an outage."""
        sock, self._socket = self._socket, None
        self._unwritten.clear()
        self._held.clear()
        if sock is not None:
            self._runtime.unwatch(sock)
            sock.close()
        if error and self._sent:
            self._server.note_failure(error, self._heard_at)
        while self._sent:
            cause = error or redis.ConnectionError("the client closed the connection")
            self._on_reply(self._sent.popleft(), self._server.no_reply(cause))

    def close(self) -> None:
        self._is_closed = True
        self._sent.clear()  # the store tells their callers
        self.drop()
        if self._opened is not None:
            self._opened.close()

    def let_go_after_fork(self) -> None:
        # The poller is shared with the parent, so unwatching here would deafen it.
        for sock in filter(None, (self._socket, self._opened)):
            sock.close()

    def _examine(self, now: float) -> None:
        """After a silence. The loop may have been too busy to see a reply, or the server's end."""
        self._read()
        silence = now - self._heard_at
        if self._sent and silence > self._location.seconds - CLOCK_SLACK_SECONDS:
            self.drop(redis.TimeoutError())
        elif not self._sent and silence > LONGEST_IDLE_SECONDS:
            self.drop()

    def _write(self) -> None:
        """If the socket's buffer is full, replies are due, and the rest goes when they come."""
        if self._held and (now := monotonic()) - self._held[0][1] > CLOCK_SLACK_SECONDS:
            # A task has blocked the loop. That time was not the server's.
            for exchange, since in self._held:
                if not exchange.has_callers_deadline:
                    exchange.deadline_ms += (now - since) * 1000
        self._held.clear()
        try:
            if self._socket is not None and self._unwritten:
                del self._unwritten[: self._socket.send(self._unwritten)]
        except BaseException as error:
            self._note(error)

    def _read(self) -> None:
        if self._socket is None:
            return
        try:
            if not (data := self._socket.recv(_READ_SIZE)):
                raise redis.ConnectionError("Connection closed by server")
            self._heard_at, is_demoted = monotonic(), False
            self._reader.feed(data)
            while (reply := self._reader.gets()) is not False:
                if not self._sent:
                    raise redis.ConnectionError("the server sent a reply to no command")
                is_demoted |= type(reply) is redis.ReadOnlyError
                self._on_reply(self._sent.popleft(), reply)
        except BaseException as error:
            self._note(error)
            return
        if is_demoted:  # the next connection finds the address again
            self.drop()
        elif self._unwritten:
            self._write()

    def _note(self, error: BaseException) -> None:
        if not (isinstance(error, redis.RedisError) or getattr(error, "errno", None)):
            self.drop()
            raise error
        if not isinstance(error, BlockingIOError):
            self.drop(redis.ConnectionError(str(error)))

    # Connecting

    def _seek_socket(self, now: float) -> None:
        if self._opened is not None:
            self._reader = hiredis.Reader(redis.InvalidResponse, DefaultParser.parse_error)
            self._socket, self._opened = self._opened, None
            self._runtime.watch(self._socket, self._read)
        elif self._calls_to_skip:
            self._calls_to_skip -= 1
        elif now >= self._next_try:
            self._next_try = inf
            with suppress(RuntimeError):  # no thread can start
                self._runtime.run_in_worker(self._connect)

    def _connect(self) -> None:
        """In a worker. A failure needs no word, as the thread meets the same one."""
        with suppress(OSError, UnicodeError):
            self._heard_at, self._opened = monotonic(), _open(self._location)
            if self._is_closed:
                self._opened.close()
        self._next_try = monotonic() + _SECONDS_BETWEEN_TRIES


def can_serve(location: Location) -> bool:
    is_one_server = location.kind in ("server", "unix") and not location.uses_tls
    return is_one_server and location.options.keys() <= _KNOWN_OPTIONS


def _open(location: Location) -> socket.socket:
    """redis-py lends out no socket, so this signs in by itself."""
    options = location.options
    greetings = [["SELECT", str(options["db"])]] if options.get("db") else []
    if "username" in options or "password" in options:
        names = [options["username"]] if "username" in options else []
        greetings.insert(0, ["AUTH", *names, options.get("password", "")])
    is_unix = location.kind == "unix"
    with (
        socket.socket(socket.AF_UNIX)
        if is_unix
        else socket.create_connection(location.addresses[0], location.seconds)
    ) as sock:
        if is_unix:
            sock.settimeout(location.seconds)
            sock.connect(options["path"])
        else:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for words in greetings:
            sock.sendall(pack_command(tuple(word.encode() for word in words)))
            if sock.recv(_READ_SIZE) != b"+OK\r\n":
                raise ConnectionRefusedError
        opened = socket.socket(fileno=sock.detach())
    opened.setblocking(False)
    return opened
