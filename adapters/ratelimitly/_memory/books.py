"""One replica model that threads, signal handlers and finalizers can all use at once.

A handler or a finalizer may call while the model is half-way through its own thread's datagram.
It can neither wait for that nor trust what it would find. So datagrams go into a journal, which
fixes their order and their time, and two copies of the model each work through it. The model is
pure, so both give the same answers. A call takes whichever copy is free. A copy that an exception
caught half-way is made anew from the other.
"""

import pickle
import time
from functools import partial

from ratelimitly_core import AuthKeyInfo
from ratelimitly_core.server import Replica

from .claims import Claim

SERVER_ID = 1
UNIX_MS = 0
"""The wire's timestamp, at both ends. Nothing here can be replayed from outside."""

_PAUSE_SECONDS = 0.0001
# Two threads could each hold a copy, and be stuck in finalizers that wait for a third.
_PATIENCE_SECONDS = 5.0


class _Entry:
    __slots__ = ("data", "is_answered", "next", "now_ms", "number", "reply")

    def __init__(self, data: bytes) -> None:
        self.data = data
        self.number = 0
        self.now_ms = 0.0
        self.next: dict[None, _Entry] = {}
        self.is_answered = False
        self.reply: bytes | None = None


class _Copy(Claim):
    def __init__(self, auth_info: AuthKeyInfo, start: _Entry) -> None:
        super().__init__()
        self.replica = Replica(auth_info, SERVER_ID, random_bytes=bytes)  # a cookie has no nonce
        self.last_read = start
        self.is_torn = False

    def read_up_to(self, last: _Entry, other: "_Copy") -> None:
        if self.is_torn:
            other.run_if_free(partial(self._mend, other))
        while self.last_read.number < last.number and not self.is_torn:
            self.is_torn = True
            self.last_read = entry = self.last_read.next[None]
            entry.reply = self.replica.receive_datagram(
                entry.data, now_ms=entry.now_ms, unix_ms=UNIX_MS
            )
            entry.is_answered = True
            self.is_torn = False

    def _mend(self, other: "_Copy") -> None:
        # One exception can pass through both. Half a request's charge beats losing every count.
        if not other.is_torn:
            self.replica = pickle.loads(pickle.dumps(other.replica))  # a faster deepcopy
            self.last_read = other.last_read
        self.is_torn = False


class Books:
    def __init__(self, auth_info: AuthKeyInfo) -> None:
        self.ahead_ms = 0.0
        # Entries point forwards only, so one is freed once both copies have read past it.
        self._recent = _Entry(b"")
        self._copies = _Copy(auth_info, self._recent), _Copy(auth_info, self._recent)

    def exchange(self, data: bytes) -> bytes | None:
        """The model's reply. It is `None` for a report, and if neither copy can be had."""
        entry = self._append(data)
        first, second = self._copies
        for _ in range(int(_PATIENCE_SECONDS / _PAUSE_SECONDS)):
            first.run_if_free(partial(first.read_up_to, entry, second))
            second.run_if_free(partial(second.read_up_to, entry, first))
            if entry.is_answered or self._would_wait_for_itself():
                break
            time.sleep(_PAUSE_SECONDS)
        return entry.reply

    def _append(self, data: bytes) -> _Entry:
        entry, previous = _Entry(data), self._recent
        now_ms = time.monotonic() * 1000 + self.ahead_ms
        while previous is not entry:
            entry.number, entry.now_ms = previous.number + 1, max(previous.now_ms, now_ms)
            previous = previous.next.setdefault(None, entry)
        self._recent = entry
        return entry

    def _would_wait_for_itself(self) -> bool:
        others = [copy for copy in self._copies if not copy.is_held_by_this_thread()]
        # A torn copy can't be mended from one that this thread is in the middle of.
        return len(others) < len(self._copies) and all(
            copy.is_torn and not copy.is_held() for copy in others
        )
