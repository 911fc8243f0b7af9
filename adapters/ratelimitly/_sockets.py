"""Opening the client's UDP sockets."""

import errno
import socket
from collections.abc import Callable, Iterable
from contextlib import suppress

SocketFactory = Callable[[int, int], socket.socket]

# Room for about a thousand requests to three replicas. Linux caps it silently; BSDs refuse it.
_WANTED_BUFFER_SIZES = (2 << 20, 1 << 20, 1 << 19)


def open_socket(factory: SocketFactory, family: int, ports: Iterable[int]) -> socket.socket:
    """A non-blocking, unconnected socket on the first free one of `ports`."""
    sock = factory(family, socket.SOCK_DGRAM)
    try:
        sock.setblocking(False)
        if family == socket.AF_INET6:
            sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
        if exclusive := getattr(socket, "SO_EXCLUSIVEADDRUSE", None):
            sock.setsockopt(socket.SOL_SOCKET, exclusive, 1)
        for size in _WANTED_BUFFER_SIZES:
            with suppress(OSError):
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, size)
                break
        _bind(sock, ports)
    except BaseException:
        sock.close()
        raise
    return sock


def _bind(sock: socket.socket, ports: Iterable[int]) -> None:
    for port in ports:
        try:
            sock.bind(("", port))
        except OSError as error:
            if error.errno not in (errno.EADDRINUSE, errno.EACCES):
                raise
        else:
            return
    raise OSError(errno.EADDRINUSE, "no source port is free")


def receive_buffer_size(sock: socket.socket) -> int:
    return sock.getsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF)


def is_loss(error: BaseException) -> bool:
    """A full send buffer, or an ICMP error left by some earlier datagram."""
    return isinstance(error, BlockingIOError | ConnectionError) or (
        isinstance(error, OSError) and error.errno == errno.ENOBUFS
    )
