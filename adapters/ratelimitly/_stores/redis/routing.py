"""Getting one call of the script to the server that has its keys."""

from hashlib import sha1
from importlib.resources import files
from random import choice
from time import monotonic
from typing import Any

import redis
from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot

from ratelimitly_core import NoDecision, SendFailed
from ratelimitly_core.redis.operations import Conversation
from ratelimitly_core.redis.requests import Parts

from .location import Address, Location
from .server import Command, Exchange, RedisNode, Threads

SCRIPT = files("ratelimitly_core.redis").joinpath("script.lua").read_bytes()

_MOST_TRIES = 8
_SECONDS_BETWEEN_MAPS = 1.0


class Router:
    """A call is sent again only after a reply that says it did not run."""

    def __init__(self, location: Location, threads: Threads) -> None:
        self.slot_of = key_slot if location.kind == "cluster" else None
        self._location = location
        self._threads = threads
        self._script = SCRIPT
        self._digest = sha1(SCRIPT, usedforsecurity=False).hexdigest().encode()
        self._servers: dict[Address | None, RedisNode] = {}
        has_addresses = location.kind in ("server", "cluster")
        seeds = [self._server_at(each) for each in location.addresses] if has_addresses else []
        self.first = seeds[0] if seeds else self._server_at(None)
        self._owners: list[RedisNode | None] = (
            [None] * REDIS_CLUSTER_HASH_SLOTS if self.slot_of else []
        )
        self._next_map = 0.0

    @property
    def servers(self) -> list[RedisNode]:
        return list(self._servers.values())

    def server_for(self, parts: Parts) -> RedisNode | None:
        """Where one call of the script can serve all these keys, if it can."""
        if self.slot_of is None:
            return self.first if parts else None
        slots = set(map(self.slot_of, parts))
        return self._owners[slots.pop()] or self.first if len(slots) == 1 else None

    def command(self, operation: bytes, parts: Parts) -> Command:
        # All bytes, because hiredis crashes if a signal's handler raises while it formats an int.
        return b"EVALSHA", self._digest, b"%d" % len(parts), *parts, operation, *parts.values()

    def run_script(self, operation: bytes, parts: Parts) -> Conversation[bytes]:
        server, command = self.server_for(parts), self.command(operation, parts)
        assert server is not None
        is_cluster = self.slot_of is not None
        first_commands: list[Command] = []
        failures: dict[RedisNode, NoDecision] = {}
        for _ in range(_MOST_TRIES):
            reply = yield server, [*first_commands, command]
            if type(reply) is bytes:
                return reply
            if isinstance(reply, redis.exceptions.NoScriptError):
                command = b"EVAL", self._script, *command[2:]  # which loads it, without SCRIPT
                continue
            failure = reply if isinstance(reply, NoDecision) else SendFailed(server.explain(reply))
            if is_cluster and isinstance(reply, redis.exceptions.AskError):
                server, first_commands = self._redirect(server, reply)
                if server in failures:
                    raise failures[server]
            elif isinstance(reply, redis.ReadOnlyError) and server not in failures:
                failures[server] = failure  # once more, on a new connection
            elif is_cluster and failure is reply and not failure.may_have_charged:
                failures[server] = failure
                # Any other node will say who has the slot now.
                if not (others := [each for each in self.servers if each not in failures]):
                    break
                server, first_commands = choice(others), []
                self.first = server
            else:
                break
        else:
            failure = SendFailed(f"the nodes of {self._location.name} disagree on who has a slot")
        raise failure

    def _redirect(self, asked: RedisNode, reply: Any) -> tuple[RedisNode, list[Command]]:
        owner = self._named_by(asked, reply.host, reply.port)
        if not isinstance(reply, redis.exceptions.MovedError):
            return owner, [(b"ASKING",)]  # the slot is on its way there
        if self._owners[reply.slot_id] is not owner and monotonic() >= self._next_map:
            self._next_map = monotonic() + _SECONDS_BETWEEN_MAPS
            Exchange(self._read_map(asked)).hand_over()
        self._owners[reply.slot_id] = owner
        return owner, []

    def _read_map(self, asked: RedisNode) -> Conversation[None]:
        """It only saves redirections, so it may fail."""
        ranges = yield asked, [(b"CLUSTER", b"SLOTS")]
        for first, last, (host, port, *_), *_ in ranges if isinstance(ranges, list) else ():
            owner = self._named_by(asked, (host or b"").decode(), port)
            self._owners[first : last + 1] = [owner] * (last + 1 - first)

    def _named_by(self, asked: RedisNode, host: str, port: int) -> RedisNode:
        assert asked.address is not None
        return self._server_at((host or asked.address[0], port))  # no host means the same one

    def _server_at(self, address: Address | None) -> RedisNode:
        return self._servers.get(address) or self._servers.setdefault(
            address, RedisNode(self._location, address, self._threads)
        )
