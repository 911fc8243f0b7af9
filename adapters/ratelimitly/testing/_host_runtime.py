"""A runtime's I/O on a simulated host, and the construction that the simulated clients share."""

import errno
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, cast

from ratelimitly_core import RequestPolicy, default_request_policy, encode_auth_key
from ratelimitly_core.testing import CheckedEngine, Host, Simulation

from .._client.base import OwnClient
from .._log import logger
from .._runtimes.base import Callback, Runtime, do_nothing
from .._stores.settings import Sources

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
            raise BlockingIOError(errno.EAGAIN, "no datagram is waiting")
        return data[:size]

    def bind(self, address: tuple[str, int]) -> None:
        self._address = address

    def getsockname(self) -> tuple[str, int]:
        return self._address

    def getsockopt(self, level: int, option: int) -> int:
        return _RECEIVE_BUFFER_SIZE

    def fileno(self) -> int:
        return 0

    def _ignore(self, *arguments: object) -> None:
        pass

    setblocking = setsockopt = close = _ignore


class OnHost(Runtime):
    """Its timer, reads and lookups are actions of the simulation.

    Put it before a loop's runtime among the bases, and only the waiting is left to that loop.
    """

    batches_calls = False

    def __init__(self, host: Host) -> None:
        super().__init__()
        self.host = host
        self._cancel_timer: Callback = do_nothing
        self._watched: socket.socket | None = None
        self._closed = False

    def now_ms(self) -> float:
        return self.host.now_ms

    def make_socket(self, family: int, kind: int) -> socket.socket:
        return cast(socket.socket, _Socket(self.host))

    def watch(self, sock: socket.socket, on_readable: Callback) -> None:
        # A host has one inbox, so the newest socket reads for the ones that it has replaced.
        self._watched = sock
        self.host.on_readable = on_readable

    def unwatch(self, sock: socket.socket) -> None:
        if sock is self._watched:
            self.host.on_readable = None

    def set_timer(self, at_ms: float, on_due: Callback) -> None:
        self._cancel_timer()
        self._cancel_timer = self.host.call_at(at_ms, on_due)

    def call_soon(self, callback: Callback) -> None:
        # Else collecting a closed client would add a step to the run, at no fixed moment.
        if not self._closed:
            self.host.call_at(self.host.now_ms, callback)

    def run_in_worker(self, work: Callback) -> None:
        self.host.call_at(self.host.now_ms + self.host.lookup_ms, work)

    def log(self, line: str) -> None:
        self.host.note(f"logs: {line}")
        # Not a warning, or a failed search would print the outages of all its examples.
        logger.info("%s", line)

    def close(self) -> None:
        self._closed = True
        super().close()


class SimulatedBase(OwnClient):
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
        # The environment must not change a simulated run.
        options.setdefault("dns_srv", self._simulation.auth_info.default_dns_srv)
        super().__init__(
            _key_text(self._simulation.auth_info),
            policy=default_request_policy() if policy is None else policy,
            resolver=lambda dns_srv: host.resolve(),
            clock_ms=host.unix_ms,
            **options,
        )

    @property
    def simulation(self) -> Simulation:
        """Where to inject faults, and to read the ledger and the timeline."""
        return self._simulation

    def _sources(self) -> Sources:
        return Sources(self._host.random_bytes, self._host.make_engine)

    @contextmanager
    def _checking_exit(self, error: object) -> Iterator[None]:
        """A failure gets the timeline, and a clean exit must leave the engine idle."""
        if isinstance(error, Exception):
            self._simulation.timeline.attach(error)
        yield
        engine = getattr(self._session.binding.store, "engine", None)  # none without a call
        if error is None and isinstance(engine, CheckedEngine):
            engine.assert_idle()
