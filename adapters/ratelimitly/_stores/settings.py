"""A client's settings. They are checked alike whichever store it has."""

import os
import socket
import time
from collections.abc import Callable, Iterable
from math import floor
from typing import Any, NamedTuple

from ratelimitly_core import AuthKeyInfo, RequestPolicy, ServerEndpoint, default_request_policy
from ratelimitly_core.checks import BadValue, require_int, require_number

from .. import _install  # noqa: F401 - warns even when the official package has our __init__
from .._environment import (
    UNIT_VARIABLE,
    dns_srv_from_environment,
    looks_like_a_key,
    parse_dns_server,
    unit_ms_from_environment,
)

FindServers = Callable[[str], Iterable[ServerEndpoint]]
SocketFactory = Callable[[int, int], socket.socket]

NO_KEY = AuthKeyInfo(
    auth_type="cookie",
    format_version=1,
    key_id=0,
    secret=bytes(32),
    rate_buckets_max=2**18,
    latency_services_max=2**12,
    metrics_labels_max=2**10,
    latency_buffer_size_max=2**10,
    dedup_ttl_ms_max=2000,
    rate_window_size_ms_max=2**32 - 1,
)
"""What stands for the key of a store that needs none."""

_LONGEST_PREFIX = 200


class Sources(NamedTuple):
    """Where randomness and engines come from. A simulation has its own."""

    # On Linux this is the source behind `urandom`. It keeps the GIL, which can take long to regain.
    random_bytes: Callable[[int], bytes] = getattr(os, "getrandom", os.urandom)
    new_engine: Callable[..., Any] | None = None


class Settings:
    def __init__(
        self,
        auth_info: AuthKeyInfo,
        location: Any,
        dns_srv: str | None,
        policy: RequestPolicy | None,
        sources: Sources,
        *,
        key_prefix: str | None,
        resolver: FindServers | None,
        dns_server: str | None,
        socket_factory: SocketFactory | None,
        clock_ms: Callable[[], float] | None,
        **engine_options: Any,
    ) -> None:
        if not isinstance(key_prefix, str | None):
            raise TypeError(f"key_prefix must be a str, not {type(key_prefix).__name__}")
        if key_prefix and len(key_prefix) > _LONGEST_PREFIX:
            raise ValueError(f"key_prefix must have at most {_LONGEST_PREFIX} characters")
        if not isinstance(dns_srv, str | None):
            raise TypeError(f"dns_srv must be a domain name, not {type(dns_srv).__name__}")
        for name, text in (("dns_srv", dns_srv), ("dns_server", dns_server)):
            if looks_like_a_key(text):
                raise ValueError(f"{name} holds an API key: pass the key as auth_key")
        functions = {"resolver": resolver, "socket_factory": socket_factory, "clock_ms": clock_ms}
        for name, function in functions.items():
            if function is not None and not callable(function):
                raise TypeError(f"{name} must be a function, not {type(function).__name__}")
        if dns_server is not None:
            parse_dns_server(dns_server)
        for name in ("dns_wait_ms", "dns_refresh_interval_ms", "max_queue_ms", "report_delay_ms"):
            require_number(name, engine_options[name], zero_allowed=name == "report_delay_ms")
        require_int("max_in_flight", engine_options["max_in_flight"], 1)
        require_int("max_queued", engine_options["max_queued"], 0)
        if not isinstance(engine_options["steering"], bool):
            raise TypeError("steering must be True or False")
        self.policy = _default_policy(auth_info) if policy is None else policy
        if not isinstance(self.policy, RequestPolicy):
            raise TypeError(f"policy must be a RequestPolicy, not {type(policy).__name__}")
        self.policy.calculate_horizon_ms(auth_info.dedup_ttl_ms_max)
        self.auth_info = auth_info
        self.location = location
        self.key_prefix = key_prefix
        self.dns_srv = dns_srv or dns_srv_from_environment() or auth_info.default_dns_srv
        self.resolver = resolver
        self.dns_server = dns_server
        self.socket_factory = socket_factory
        self.sources = sources
        unix_ms = _wall_clock_ms if clock_ms is None else _users_clock(clock_ms)
        self.engine_options = {"unix_ms": unix_ms, **engine_options}
        self._horizon: tuple[RequestPolicy | None, int] = None, 0

    def horizon_ms(self) -> int:
        """The present policy's, which is worked out once."""
        policy, horizon_ms = self._horizon
        if policy is not self.policy:
            policy = self.policy
            self._horizon = policy, (horizon_ms := policy.calculate_horizon_ms())
        return horizon_ms


def _default_policy(auth_info: AuthKeyInfo) -> RequestPolicy:
    unit_ms = unit_ms_from_environment()
    if unit_ms is None:
        return default_request_policy()
    longest_ms = auth_info.dedup_ttl_ms_max // default_request_policy(1).calculate_horizon_ms()
    if unit_ms > longest_ms:
        raise ValueError(
            f"{UNIT_VARIABLE} must be at most {longest_ms} with this key, whose dedup_ttl_ms_max "
            f"is {auth_info.dedup_ttl_ms_max}, not {unit_ms}"
        )
    return default_request_policy(unit_ms)


def _wall_clock_ms() -> float:
    return time.time() * 1000.0


def _users_clock(clock_ms: Callable[[], float]) -> Callable[[], int]:
    def read() -> int:
        try:
            return floor(clock_ms())
        except Exception as error:
            raise BadValue(f"clock_ms() failed: {error!r}") from error

    return read
