"""The process's one store: its books, its clock, and who must hear when a test changes them."""

import weakref
from collections.abc import Callable
from os import getpid
from typing import Protocol

from ratelimitly_core import AuthKeyInfo
from ratelimitly_core._checks import require_number

from .books import Books

# No datagram leaves the process, so there is nothing to encrypt and no secret to keep.
AUTH_INFO = AuthKeyInfo(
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

NOTICE = "memory:// is in use: its limits hold for this process only, and end with it"

_LONGEST_ADVANCE_SECONDS = 10**9  # the clock must still tell milliseconds apart


class Listener(Protocol):
    def on_store_changed(self, *, was_reset: bool) -> None: ...


class Store:
    def __init__(self) -> None:
        self.skipped_ms = 0.0
        """The time that tests have skipped. A reset counts as the longest window."""

        # By process id, so that a forked child starts empty even where no fork hook runs.
        self._books: dict[int, Books] = {}
        self._listeners: dict[int, weakref.ref[Listener]] = {}
        self._announced_in: dict[int, object] = {}

    @property
    def books(self) -> Books:
        pid = getpid()
        return self._books.get(pid) or self._books.setdefault(pid, Books(AUTH_INFO))

    def reset(self) -> None:
        self._books = {}
        self.skipped_ms += AUTH_INFO.rate_window_size_ms_max
        self._tell_listeners(was_reset=True)

    def advance(self, seconds: float) -> None:
        if require_number("seconds", seconds, zero_allowed=True) > _LONGEST_ADVANCE_SECONDS:
            raise ValueError(
                f"seconds must be at most {_LONGEST_ADVANCE_SECONDS:,}: to empty the store, "
                "call reset()"
            )
        self.books.ahead_ms += seconds * 1000
        self.skipped_ms += seconds * 1000
        self._tell_listeners(was_reset=False)

    def announce(self, log: Callable[[str], object]) -> None:
        """Give `NOTICE` to `log`, unless this process has had it."""
        me = object()
        if self._announced_in.setdefault(getpid(), me) is me:
            log(NOTICE)

    def listen(self, listener: Listener) -> None:
        for key, known in self._listeners.copy().items():
            if known() is None:
                self._listeners.pop(key, None)
        reference = weakref.ref(listener)
        self._listeners[id(reference)] = reference

    def _tell_listeners(self, *, was_reset: bool) -> None:
        for reference in self._listeners.copy().values():
            if listener := reference():
                listener.on_store_changed(was_reset=was_reset)


STORE = Store()
