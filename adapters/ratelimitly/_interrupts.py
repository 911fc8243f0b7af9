"""Keeping a KeyboardInterrupt out of work that the main thread does for other threads."""

import signal
import threading
from collections.abc import Callable
from types import FrameType

_Handler = Callable[[int, FrameType | None], object]


class InterruptShield:
    """While the main thread is inside, SIGINT is put off until it leaves.

    It takes no lock itself: another signal's handler can raise anywhere in Python code, which
    would leave the lock held.
    """

    def __init__(self) -> None:
        self._main_thread = threading.main_thread().ident
        self._handler: _Handler | None = None
        self._interrupted = False

    def __enter__(self) -> None:
        if threading.get_ident() == self._main_thread:
            self._put_off_interrupts()

    def __exit__(self, *exc_info: object) -> None:
        self._allow_interrupts()

    def _put_off_interrupts(self) -> None:
        handler = signal.getsignal(signal.SIGINT)
        if handler == self._note_interrupt:
            return  # the last exit was cut short, so the next one makes up for it
        self._handler = handler if callable(handler) else None
        if self._handler is not None:
            try:
                signal.signal(signal.SIGINT, self._note_interrupt)
            except ValueError:  # not the main interpreter, which alone gets signals
                self._handler = None

    def _note_interrupt(self, number: int, frame: FrameType | None) -> None:
        self._interrupted = True

    def _allow_interrupts(self) -> None:
        handler = self._handler
        if handler is not None and threading.get_ident() == self._main_thread:
            signal.signal(signal.SIGINT, handler)
            if self._interrupted:
                self._interrupted = False
                handler(signal.SIGINT, None)
