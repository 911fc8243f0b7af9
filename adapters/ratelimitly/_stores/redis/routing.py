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
from .server import Exchange, RedisNode, Threads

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
        self._first = seeds[0] if seeds else self._server_at(None)
        self._owners: list[RedisNode | None] = (
            [None] * REDIS_CLUSTER_HASH_SLOTS if self.slot_of else []
        )
        self._next_map = 0.0

    @property
    def servers(self) -> list[RedisNode]:
        return list(self._servers.values())

    def run_script(self, operation: bytes, parts: Parts) -> Conversation[bytes]:
        slot = self.slot_of(next(iter(parts))) if self.slot_of else None
        server = self._first if slot is None else self._owners[slot] or self._first
        script: tuple[bytes, object] = b"EVALSHA", self._digest
        # As bytes, because hiredis crashes if a signal's handler raises while it formats an int.
        count = b"%d" % len(parts)
        first_commands: list[tuple[Any, ...]] = []
        failures: dict[RedisNode, NoDecision] = {}
        for _ in range(_MOST_TRIES):
            reply = yield (
                server,
                [*first_commands, (*script, count, *parts, operation, *parts.values())],
            )
            if type(reply) is bytes:
                return reply
            if isinstance(reply, redis.exceptions.NoScriptError):
                script = b"EVAL", self._script  # which also loads it, and needs no SCRIPT command
                continue
            failure = reply if isinstance(reply, NoDecision) else SendFailed(server.explain(reply))
            if slot is not None and isinstance(reply, redis.exceptions.AskError):
                server, first_commands = self._redirect(server, reply)
                if server in failures:
                    raise failures[server]
            elif isinstance(reply, redis.ReadOnlyError) and server not in failures:
                failures[server] = failure  # once more, on a new connection
            elif slot is not None and failure is reply and not failure.may_have_charged:
                failures[server] = failure
                # Any other node will say who has the slot now.
                if not (others := [each for each in self.servers if each not in failures]):
                    break
                server, first_commands = choice(others), []
                self._first = server
            else:
                break
        else:
            failure = SendFailed(f"the nodes of {self._location.name} disagree on who has a slot")
        raise failure

    def _redirect(self, asked: RedisNode, reply: Any) -> tuple[RedisNode, list[tuple[Any, ...]]]:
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
