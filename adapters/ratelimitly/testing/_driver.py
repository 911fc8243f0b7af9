"""The real driver on a simulated host, and the construction that both simulated clients share."""

import socket
from collections.abc import Callable
from functools import lru_cache
from textwrap import shorten
from typing import Any, cast

from ratelimitly_core import RequestPolicy, encode_auth_key
from ratelimitly_core.testing import CheckedEngine, Host, Simulation
from ratelimitly_core.testing._scheduler import Action

from .._base import BaseClient
from .._driver import Driver
from .._session import Session

_RECEIVE_BUFFER_SIZE = 4 << 20
_SUPPLIED_BY_THE_SIMULATION = ("auth_key", "resolver", "dns_server", "clock_ms", "socket_factory")
_key_text = lru_cache(maxsize=16)(encode_auth_key)


class _Socket:
    """As much of a socket as the driver uses."""

    def __init__(self, host: Host) -> None:
        self.sendto = host.sendto
        self._host = host
        self._address = ("", 0)

    def recv(self, size: int) -> bytes:
        data = self._host.receive()
        if data is None:
            raise BlockingIOError
        return data

    def bind(self, address: tuple[str, int]) -> None:
        self._address = address

    def getsockname(self) -> tuple[str, int]:
        return self._address

    def getsockopt(self, level: int, option: int) -> int:
        return _RECEIVE_BUFFER_SIZE

    def _ignore(self, *arguments: object) -> None:
        pass

    setblocking = setsockopt = close = _ignore


class SimulatedDriver(Driver):
    """Its timer, reads and lookups are actions of the simulation."""

    batches_calls = False

    def __init__(self, session: Session, host: Host) -> None:
        self.host = host
        self.scheduler = host._scheduler
        self._alarm = Action(bool)
        self._watched: socket.socket | None = None
        super().__init__(session)

    def now_ms(self) -> float:
        return self.scheduler.now_ms

    def make_socket(self, family: int, kind: int) -> socket.socket:
        return cast(socket.socket, _Socket(self.host))

    def watch(self, sock: socket.socket) -> None:
        # A host has one inbox, so the newest socket reads for the ones that it has replaced.
        self._watched = sock
        self.host._on_readable = lambda: self.on_readable(sock)

    def unwatch(self, sock: socket.socket) -> None:
        if sock is self._watched:
            self.host._on_readable = None

    def arm(self, deadline_ms: float) -> None:
        self._alarm.cancel()
        self._alarm = self.host._at(deadline_ms, self.on_timer)

    def run_soon(self, callback: Callable[[], None]) -> None:
        # Else collecting a closed client would add a step to the run, at no fixed moment.
        if not self.released:
            self.host._at(self.scheduler.now_ms, callback)

    def run_in_worker(self, work: Callable[[], None]) -> None:
        self.host._at(self.now_ms() + self.host._lookup_ms, work)

    def log(self, line: str) -> None:
        self.host._note(f"logs: {shorten(line, 50, placeholder=' ...')}")


class SimulatedBase(BaseClient[Any]):
    def __init__(
        self,
        simulation: Simulation | None = None,
        policy: RequestPolicy | None = None,
        **options: Any,
    ) -> None:
        """Join `simulation`, or a new one without faults. `options` are those of any client."""
        if not isinstance(simulation, Simulation | None):
            raise TypeError(f"simulation must be a Simulation, not {type(simulation).__name__}")
        for name in _SUPPLIED_BY_THE_SIMULATION:
            if name in options:
                raise TypeError(f"{name} comes from the simulation: leave it out")
        self._simulation = simulation or Simulation()
        self._host = host = self._simulation.add_host()
        super().__init__(
            _key_text(self._simulation.auth_info),
            policy=policy,
            resolver=lambda dns_srv: host.resolve(),
            clock_ms=host.unix_ms,
            **options,
        )
        session = self._session
        session.random_bytes = host.random_bytes
        session.engine = host.make_engine(
            policy, dns_srv=session.dns_srv, **session._engine_options
        )

    @property
    def simulation(self) -> Simulation:
        """Where to inject faults, and to read the ledger and the timeline."""
        return self._simulation

    def _explain(self, error: object) -> None:
        if isinstance(error, Exception):
            self._simulation.timeline._attach(error)

    def _assert_idle(self) -> None:
        # Without a driver there was no call, and nobody takes the event that ends the close.
        if self._session.driver and isinstance(self._session.engine, CheckedEngine):
            self._session.engine.assert_idle()
