"""The doctor's checks of a Redis URL."""

import logging
from collections.abc import Iterator, Sequence
from statistics import median
from time import perf_counter

import redis

from ratelimitly_core import Limit, NoDecision

from .._log import logger
from .._stores.redis.causes import explain
from .._stores.redis.location import Address, Location, read_location
from ..blocking import Client
from ._examination import Finding

_PROBE = Limit("ratelimitly-doctor", "1000000/second")


def examine_redis(url: str, probes: int) -> list[Finding]:
    location = read_location(url)
    findings: list[Finding] = []
    try:
        for address in _primaries(location):
            findings += _examine_server(location, address, probes)
    except (redis.RedisError, OSError) as error:
        findings.append(_failure("server", location, location.name, error))
    if all(finding.status != "error" for finding in findings):
        findings.append(_try_a_decision(url))
    return findings


def _primaries(location: Location) -> Sequence[Address | None]:
    if location.kind != "cluster":
        return [location.addresses[0] if location.kind == "server" else None]
    for seed in location.addresses:
        try:
            connection = location.new_connection(seed)
            connection.send_command("CLUSTER", "SLOTS")
            owners = [each[2] for each in connection.read_response()]
        except (redis.ConnectionError, redis.TimeoutError):
            if seed is location.addresses[-1]:
                raise
        else:
            return sorted({((host or b"").decode() or seed[0], port) for host, port, *_ in owners})
    return []


def _examine_server(location: Location, address: Address | None, probes: int) -> Iterator[Finding]:
    def ask(*command: object) -> bytes:
        connection.send_command(*command)
        reply: bytes = connection.read_response()
        return reply

    name, connection = location.name_of(address), location.new_connection(address)
    connection.connect()
    round_trips_ms = []
    try:
        for _ in range(probes):
            started = perf_counter()
            ask("EVAL", "return 1", 0)
            round_trips_ms.append((perf_counter() - started) * 1000)
    except redis.ResponseError as error:
        yield _failure("scripts", location, name, error)
        return
    yield Finding("server", "ok", f"{name} has a round trip of {median(round_trips_ms):.2f} ms")
    yield Finding("scripts", "ok", f"{name} allows scripts")
    try:
        lines = ask("INFO", "memory").decode().split()
    except redis.ResponseError:
        lines = []
    memory = dict(line.split(":", 1) for line in lines if ":" in line)
    yield _judge_eviction(name, memory.get("maxmemory_policy"), memory.get("maxmemory"))


def _judge_eviction(name: str, policy: str | None, most_bytes: str | None) -> Finding:
    fix = "Set maxmemory-policy to noeviction. An evicted bucket is empty, and grants again."
    if policy is None:
        detail = f"{name} does not show this user its eviction policy"
        return Finding("memory", "warning", detail, "Allow INFO, or see that it is noeviction.")
    if policy == "noeviction" or most_bytes == "0":
        return Finding("memory", "ok", f"{name} evicts no keys")
    return Finding("memory", "warning", f"{name} may drop counts when it is full: {policy}", fix)


def _try_a_decision(url: str) -> Finding:
    """Only a write shows a server that is full or read-only."""
    level = logger.level
    logger.setLevel(logging.ERROR)  # the finding says it
    try:
        with Client(url) as client:
            client.warm_up()
            client.check(_PROBE)
            if not client.reset(_PROBE):
                return Finding("decide", "error", "a bucket can't be reset", "Allow DEL.")
    except NoDecision as error:
        detail, _, fix = str(error).rpartition(": ")
        return Finding("decide", "error", detail, f"{fix[:1].upper()}{fix[1:]}.")
    finally:
        logger.setLevel(level)
    return Finding("decide", "ok", "a request for the doctor's own bucket was decided")


def _failure(check: str, location: Location, name: str, error: Exception) -> Finding:
    detail, fix = explain(location, name, error)
    return Finding(check, "error", detail, f"{fix[:1].upper()}{fix[1:]}.")
