"""What a client keeps for life: its settings, its engine, and the driver that now runs it."""

from __future__ import annotations

import os
import socket
import threading
import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeVar

from ratelimitly_core import (
    AuthKeyInfo,
    Engine,
    RequestPolicy,
    ServerEndpoint,
    default_request_policy,
)

from . import _install  # noqa: F401 - warns even when the official package has our __init__
from ._io.dns import LookupFailed, look_up, parse_dns_server
from ._sockets import SocketFactory

if TYPE_CHECKING:
    from ._driver import Driver

Resolver = Callable[[str], Iterable[ServerEndpoint]]
AnyDriver = TypeVar("AnyDriver", bound="Driver")


def _wall_clock_ms() -> int:
    return time.time_ns() // 1_000_000


class Session:
    def __init__(
        self,
        auth_info: AuthKeyInfo,
        dns_srv: str | None,
        policy: RequestPolicy | None,
        *,
        resolver: Resolver | None = None,
        dns_server: str | None = None,
        socket_factory: SocketFactory | None = None,
        unix_ms: Callable[[], int] | None = None,
        random_bytes: Callable[[int], bytes] = os.urandom,
        **engine_options: Any,
    ) -> None:
        if not isinstance(dns_srv, str | None):
            raise TypeError(f"dns_srv must be a domain name, not {type(dns_srv).__name__}")
        for name, text in (("dns_srv", dns_srv), ("dns_server", dns_server)):
            if isinstance(text, str) and text.lower().startswith(("rl-aes1", "rl-cookie1")):
                raise ValueError(f"{name} holds an API key: pass the key as auth_key")
        functions = {"resolver": resolver, "socket_factory": socket_factory, "clock_ms": unix_ms}
        for name, function in functions.items():
            if function is not None and not callable(function):
                raise TypeError(f"{name} must be a function, not {type(function).__name__}")
        if not isinstance(engine_options.get("steering", False), bool):
            raise TypeError("steering must be True or False")
        if dns_server is not None:
            parse_dns_server(dns_server)
        self.auth_info = auth_info
        self.dns_srv = dns_srv or auth_info.default_dns_srv
        self.socket_factory = socket_factory
        self.random_bytes = random_bytes
        self.report_delay_ms: float = engine_options.get("report_delay_ms", 0)
        self.closed = False
        self.driver: Any = None
        self._resolver = resolver
        self._dns_server = dns_server
        # A user's clock is likely to be `time.time() * 1000`, and the wire takes an integer.
        clock = _wall_clock_ms if unix_ms is None else lambda: int(unix_ms())
        self._engine_options = {"unix_ms": clock, **engine_options}
        self._binding_locks: dict[int, threading.Lock] = {}
        self.engine = self._new_engine(policy)

    def _new_engine(self, policy: RequestPolicy | None) -> Engine:
        return Engine(
            self.auth_info,
            policy,
            random_bytes=self.random_bytes,
            dns_srv=self.dns_srv,
            **self._engine_options,
        )

    def replace_engine(self) -> None:
        """Start afresh, when a fork or an interrupt may have caught the engine half-way."""
        policy = self.engine.policy
        # Built on a policy that fits any key, so that an unfit one still fails call by call.
        self.engine = self._new_engine(default_request_policy(unit_ms=1))
        self.engine.policy = policy
        if self.closed:
            self._close_unused_engine()

    def _close_unused_engine(self) -> None:
        self.engine.abort(now_ms=0)
        self.engine.events(now_ms=0)

    def bind(self, make_driver: Callable[[Session], AnyDriver]) -> AnyDriver:
        """The driver for this process and loop, made now if need be."""
        pid = os.getpid()
        # One lock for each process: a fork can copy a lock while it is held.
        with self._binding_locks.setdefault(pid, threading.Lock()):
            old = self.driver
            if old is None or not old.is_current():
                if old is not None:
                    old.retire()
                self.driver = make_driver(self)
                if self.closed:  # the old driver may not have lived to act on that
                    self.driver.abort_from_any_thread()
                elif old is not None and old.pid == pid and old.lookup_running:
                    self.driver.start_lookup()
            driver: AnyDriver = self.driver
        return driver

    def abort(self, *, from_anywhere: bool = False) -> None:
        """Close at once. `from_anywhere` defers the work to the driver's own loop."""
        self.closed = True
        driver = self.driver
        if driver is None:
            self._close_unused_engine()
        elif driver.pid != os.getpid():
            driver.retire()
        elif from_anywhere:
            driver.abort_soon()
        else:
            driver.abort_from_any_thread()

    def make_socket(self, family: int, kind: int) -> socket.socket:
        return (self.socket_factory or socket.socket)(family, kind)

    def find_servers(self) -> list[ServerEndpoint] | Exception:
        """The blocking lookup."""
        try:
            if self._resolver is not None:
                return list(self._resolver(self.dns_srv))
            found = look_up(self.dns_srv, self._dns_server)
        except Exception as error:
            return error
        except BaseException as error:  # unreported, it would end lookups for good
            return LookupFailed(f"the resolver raised {error!r}")
        if found.endpoints:
            return found.endpoints
        reasons = "; ".join(f"{target}: {reason}" for target, reason in found.skipped[:3])
        return LookupFailed(f"no SRV target is usable ({reasons})")
