"""Warnings for requests that fit a datagram, but exceed what the official clients would send."""

from typing import Any

from .._log import logger

MAX_ENTRIES = 16
_MAX_LABEL_BYTES = 256
_LIMIT_BYTES, _GUARD_BYTES, _DATAGRAM_ROOM_BYTES = 28, 36, 1116

_warned: set[str] = set()


def warn_if_oversized(request: tuple[Any, Any, object, object]) -> None:
    """Once in a process for each cause. What the engine refuses, it explains itself."""
    limits, guards, label_size = len(request[0] or ()), len(request[1] or ()), _size_of(request[2])
    if limits * _LIMIT_BYTES + guards * _GUARD_BYTES + label_size > _DATAGRAM_ROOM_BYTES:
        return
    if limits > MAX_ENTRIES:
        _warn_once("limits", limits, MAX_ENTRIES)
    if guards > MAX_ENTRIES:
        _warn_once("guards", guards, MAX_ENTRIES)
    if label_size > _MAX_LABEL_BYTES:
        _warn_once("bytes in its label", label_size, _MAX_LABEL_BYTES)


def _size_of(label: object) -> int:
    if isinstance(label, str):
        return len(label if label.isascii() else label.encode(errors="replace"))
    return len(label) if isinstance(label, bytes | bytearray | memoryview) else 0


def _warn_once(what: str, count: int, most: int) -> None:
    if what not in _warned:
        _warned.add(what)  # first, as a log handler may make such a request itself
        logger.warning(
            "a request has %d %s, and the hosted servers may take only %d: if it times out, "
            "that may be why. This is said only once",
            count,
            what,
            most,
        )
