"""Keeping a KeyboardInterrupt out of work that the main thread does for other threads."""

import signal
import threading
from collections.abc import Callable
from types import FrameType

_Handler = Callable[[int, FrameType | None], object]


class InterruptSafeLock:
    """While the main thread holds the lock, SIGINT is put off until it lets go."""

    def __init__(self, lock: "threading.Lock") -> None:
        self._lock = lock
        self._main_thread = threading.main_thread().ident
        self._handler: _Handler | None = None
        self._interrupted = False

    def __enter__(self) -> None:
        if threading.get_ident() == self._main_thread:
            self._put_off_interrupts()
        try:
            self._lock.acquire()
        except BaseException:  # from another signal's handler
            self._allow_interrupts()
            raise

    def __exit__(self, *exc_info: object) -> None:
        self._lock.release()
        self._allow_interrupts()

    def _put_off_interrupts(self) -> None:
        handler = signal.getsignal(signal.SIGINT)
        if callable(handler):
            try:
                signal.signal(signal.SIGINT, self._note_interrupt)
            except ValueError:  # not the main interpreter, which alone gets signals
                return
            self._handler = handler

    def _note_interrupt(self, number: int, frame: FrameType | None) -> None:
        self._interrupted = True

    def _allow_interrupts(self) -> None:
        handler = self._handler
        if handler is not None and threading.get_ident() == self._main_thread:
            self._handler = None
            signal.signal(signal.SIGINT, handler)
            if self._interrupted:
                self._interrupted = False
                handler(signal.SIGINT, None)
