"""A `redis.asyncio` connection, for a call on asyncio that finds no other under way.

Waking a thread and being woken by it doubles such a call's cost. This is only a short cut: the
server's thread serves crowds, first calls, and whatever this connection can't.
"""

import asyncio
from collections.abc import AsyncGenerator
from time import monotonic
from typing import Any

import redis.asyncio

from .location import Location
from .server import LONGEST_IDLE_SECONDS, SURELY_OPEN_SECONDS, Command, RedisNode, pack_command

_CALLS_BEFORE_CONNECTING = 32  # so that a short program opens no second connection
_CONNECTING_SHARE_OF_WAIT = 0.25
# Closing one of these in a forked child would take it out of the poller that the parent shares.
_PARENTS_CONNECTIONS: list[object] = []


class AsyncioConnection:
    def __init__(self, location: Location, server: RedisNode) -> None:
        self.is_busy = False
        self._location = location
        self._server = server
        self._connection: Any = None
        self._holder: AsyncGenerator[None, None] | None = None
        self._used_at = 0.0
        self._calls_to_skip = self._calls_between_tries = _CALLS_BEFORE_CONNECTING

    async def ask(self, command: Command, started: float, seconds: float) -> object:
        """The reply, or `None` if nothing was sent."""
        if self._connection is None and self._calls_to_skip:
            self._calls_to_skip -= 1
            return None
        self.is_busy = True
        try:
            if started - self._used_at > SURELY_OPEN_SECONDS or self._connection is None:
                await self._make_ready(seconds * _CONNECTING_SHARE_OF_WAIT)
            if (connection := self._connection) is None:
                return None
            await connection.send_packed_command(pack_command(command), False)
            reply = await connection.read_response(timeout=started + seconds - monotonic())
            # If other code has held the loop up, the reply came together with the timeout.
            if (reply := reply or await connection.read_response(timeout=0)) is None:
                raise redis.TimeoutError
            self._used_at = monotonic()
            return reply
        except redis.ResponseError as error:
            if isinstance(error, redis.ReadOnlyError):
                self.close()
            return error
        except redis.RedisError as error:
            self.close()
            return self._server.note_lost_reply(error, started, seconds)
        except BaseException:
            self.close()
            raise
        finally:
            self.is_busy = False

    def close(self) -> None:
        self._connection = self._holder = None
        self._calls_to_skip = self._calls_between_tries

    def let_go_after_fork(self) -> None:
        _PARENTS_CONNECTIONS.append(self._holder)

    async def _make_ready(self, seconds: float) -> None:
        """Connect, or see that the server has not hung up. On a failure there is no connection."""
        try:
            if self._connection is None:
                await self._connect(seconds)
            elif monotonic() - self._used_at > LONGEST_IDLE_SECONDS:
                self.close()
            else:
                await self._connection.read_response(timeout=0)
        except (redis.RedisError, TimeoutError):
            self.close()

    async def _connect(self, seconds: float) -> None:
        options: Any = self._location.options | {"socket_timeout": None}
        connection: Any
        if self._location.kind == "unix":
            connection = redis.asyncio.UnixDomainSocketConnection(**options)
        else:
            host, port = self._location.addresses[0]
            options = {"host": host, "port": port, **options}
            connection = redis.asyncio.Connection(**options)
        self._holder = _hold(connection)
        await anext(self._holder)
        self._calls_between_tries *= 2  # a server may be too far away ever to connect in time
        async with asyncio.timeout(seconds):
            await connection.connect()
        self._calls_between_tries = _CALLS_BEFORE_CONNECTING
        self._connection = connection if self._holder else None


async def _hold(connection: Any) -> AsyncGenerator[None, None]:
    """A loop closes an async generator when that is dropped, or else when the loop itself ends."""
    try:
        yield
    finally:
        await connection.disconnect(nowait=True)
