"""One driver's UDP sockets: one for each address family, and those that steering has replaced."""

import errno
import socket
from collections.abc import Callable, Iterable
from functools import partial

from ratelimitly_core import Engine, steering_ports

from ..._runtimes.base import Runtime
from ..settings import SocketFactory

READ_SIZE = 2048  # over the protocol's limit, so that an oversized datagram shows as one

# Room for about a thousand requests to three replicas. Linux caps it silently; BSDs refuse it.
_WANTED_BUFFER_SIZES = (2 << 20, 1 << 20, 1 << 19)
_SMALLEST_BUFFERED_DATAGRAM = 512


class Ports:
    """Which source port a driver starts on. Drivers that share a client share one of these."""

    def __init__(self) -> None:
        self.changes = 0

    def first_choices(self) -> Iterable[int]:
        """The ports to try before the system is left to choose."""
        return ()


class Sockets:
    def __init__(
        self,
        engine: Engine,
        runtime: Runtime,
        factory: SocketFactory | None,
        ports: Ports,
        on_readable: Callable[[socket.socket], None],
    ) -> None:
        self.by_family: dict[int, socket.socket] = {}
        self._old: list[socket.socket] = []
        self._opening: list[socket.socket] = []
        self._engine = engine
        self._runtime = runtime
        self._factory = runtime.make_socket if factory is None else partial(_users_socket, factory)
        self._ports = ports
        self._on_readable = on_readable
        self._reads_per_pass = 0

    def open(self, family: int) -> socket.socket:
        sock = self._new(family, self._ports.first_choices(), or_any_port=True)
        self._use({family: sock})
        return sock

    def change_port(self) -> None:
        """Send from new sockets from now on. If this raises, the old ones stay in use."""
        fresh = {
            family: self._new(family, steering_ports(old.getsockname()[1]))
            for family, old in self.by_family.items()
        }
        self._old += self.by_family.values()
        self._use(fresh)
        self._ports.changes += 1

    def read(self, sock: socket.socket, now_ms: float, *, until_empty: bool) -> None:
        """Feed the engine, but no more than the buffer holds, or a flood could starve the loop."""
        receive_datagram = self._engine.receive_datagram
        for _ in range(self._reads_per_pass):
            try:
                data = sock.recv(READ_SIZE)
            except BlockingIOError:
                return
            except OSError as error:  # an ICMP error about an earlier datagram, which is only loss
                if error.errno is None:
                    raise
                continue
            if not receive_datagram(data, now_ms=now_ms) and not until_empty:
                return

    def read_all(self, now_ms: float) -> None:
        for sock in (*self._old, *self.by_family.values()):
            self.read(sock, now_ms, until_empty=True)

    def close_old(self) -> None:
        while self._old:
            sock = self._old[-1]
            if sock.fileno() != -1:
                self._runtime.unwatch(sock)
                sock.close()
            self._old.pop()

    def close_unopened(self) -> None:
        """After `open` or `change_port` has raised."""
        for sock in self._opening:
            sock.close()
        self._opening.clear()

    def close_all(self) -> None:
        self.close_unopened()
        self._old += self.by_family.values()
        self.by_family.clear()
        self.close_old()

    def close_after_fork(self) -> None:
        # The poller is shared with the parent, so unwatching here would deafen it.
        for sock in (*self._old, *self.by_family.values()):
            sock.close()

    def _new(self, family: int, ports: Iterable[int], or_any_port: bool = False) -> socket.socket:
        """A non-blocking, unconnected socket on the first free one of `ports`."""
        self._opening.append(sock := self._factory(family, socket.SOCK_DGRAM))
        _configure(sock, family)
        try:
            _bind(sock, ports)
        except OSError as error:
            if error.errno is None or not or_any_port:
                raise
            sock.bind(("", 0))
        return sock

    def _use(self, sockets: dict[int, socket.socket]) -> None:
        self.by_family.update(sockets)
        self._opening.clear()
        for sock in sockets.values():
            self._runtime.watch(sock, partial(self._on_readable, sock))
        sizes = [
            sock.getsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF) for sock in self.by_family.values()
        ]
        if sizes:
            self._engine.set_receive_buffer(min(sizes))
            self._reads_per_pass = max(sizes) // _SMALLEST_BUFFERED_DATAGRAM + 1


def _users_socket(factory: SocketFactory, family: int, kind: int) -> socket.socket:
    try:
        return factory(family, kind)
    except Exception as error:
        raise OSError(errno.EIO, f"socket_factory raised {error!r}") from error


def _configure(sock: socket.socket, family: int) -> None:
    sock.setblocking(False)
    if family == socket.AF_INET6:
        sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
    if exclusive := getattr(socket, "SO_EXCLUSIVEADDRUSE", None):
        sock.setsockopt(socket.SOL_SOCKET, exclusive, 1)
    for size in _WANTED_BUFFER_SIZES:
        try:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, size)
            return
        except OSError as error:
            if error.errno is None:
                raise


def _bind(sock: socket.socket, ports: Iterable[int]) -> None:
    for port in ports:
        try:
            return sock.bind(("", port))
        except OSError as error:
            if error.errno not in (errno.EADDRINUSE, errno.EACCES):
                raise
    raise OSError(errno.EADDRINUSE, "no source port is free")


def is_loss(error: BaseException) -> bool:
    """A full send buffer, or an ICMP error left by some earlier datagram."""
    return isinstance(error, BlockingIOError | ConnectionError) or (
        isinstance(error, OSError) and error.errno == errno.ENOBUFS
    )
