"""A client's settings, which it keeps for life, and the engines and lookups made from them."""

import os
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

from ratelimitly_core import (
    AuthKeyInfo,
    Engine,
    RequestPolicy,
    ServerEndpoint,
    default_request_policy,
)

from .. import _install  # noqa: F401 - warns even when the official package has our __init__
from .._environment import (
    UNIT_VARIABLE,
    dns_srv_from_environment,
    looks_like_a_key,
    unit_ms_from_environment,
)
from .dns import Lookup, LookupFailed, look_up, parse_dns_server
from .sockets import SocketFactory

Resolver = Callable[[str], Iterable[ServerEndpoint]]

_FITS_ANY_KEY = default_request_policy(unit_ms=1)
# On Linux this is the source behind `urandom`. It keeps the GIL, which can take long to regain.
_random_bytes: Callable[[int], bytes] = getattr(os, "getrandom", os.urandom)


class Sources(NamedTuple):
    """Where engines and randomness come from. A simulation has its own."""

    new_engine: Callable[..., Engine]
    random_bytes: Callable[[int], bytes]

    @classmethod
    def real(cls, auth_info: AuthKeyInfo) -> "Sources":
        return cls(partial(Engine, auth_info, random_bytes=_random_bytes), _random_bytes)


class Settings:
    def __init__(
        self,
        auth_info: AuthKeyInfo,
        dns_srv: str | None,
        policy: RequestPolicy | None,
        sources: Sources,
        *,
        in_memory: bool = False,
        resolver: Resolver | None,
        dns_server: str | None,
        socket_factory: SocketFactory | None,
        clock_ms: Callable[[], float] | None,
        **engine_options: Any,
    ) -> None:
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
        self.auth_info = auth_info
        self.in_memory = in_memory
        self.dns_srv = dns_srv or dns_srv_from_environment() or auth_info.default_dns_srv
        self.policy = _default_policy(auth_info) if policy is None else policy
        self.socket_factory = socket_factory
        self.random_bytes = sources.random_bytes
        self.engine_options = {"unix_ms": clock_ms or _wall_clock_ms, **engine_options}
        self._new_engine = sources.new_engine
        self._resolver = resolver
        self._dns_server = dns_server
        self._was_hurried = False
        self._horizon: tuple[RequestPolicy | None, int] = None, 0

    def new_engine(self, policy: RequestPolicy = _FITS_ANY_KEY, **changes: Any) -> Engine:
        """Drivers assign the client's policy later, so that an unfit one fails call by call."""
        return self._new_engine(policy, dns_srv=self.dns_srv, **self.engine_options | changes)

    def horizon_ms(self) -> int:
        """The present policy's, which is worked out once."""
        policy, horizon_ms = self._horizon
        if policy is not self.policy:
            policy = self.policy
            self._horizon = policy, (horizon_ms := policy.calculate_horizon_ms())
        return horizon_ms

    def find_servers(self) -> Lookup | Exception:
        """The blocking lookup. It never raises, which would end lookups for good."""
        try:
            if self._resolver is not None:
                return Lookup(list(self._resolver(self.dns_srv)))
            found = look_up(self.dns_srv, self._dns_server, patient=self._was_hurried)
            # Once calls have servers to use, the next lookup can wait for the slow targets.
            self._was_hurried = bool(found.endpoints and found.unresolved)
            return found
        except Exception as error:
            return error
        except BaseException as error:
            return LookupFailed(f"the resolver raised {error!r}")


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
