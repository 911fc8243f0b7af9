"""A client's life cycle: which stage it is in, and which process and loop it is bound to.

No lock is taken here, so a finalizer or a signal handler may come in at any point. Where threads
race to bind, one `setdefault` picks the winner.
"""

from collections.abc import Callable
from enum import Enum, auto
from os import getpid
from typing import Any, NoReturn

from ratelimitly_core import Engine, Statistics

from .links import Link
from .settings import Settings


class Stage(Enum):
    NEW = auto()
    """Nothing is open, and no loop is known."""

    BOUND = auto()
    """A link serves one process and one loop."""

    CLOSING = auto()
    """New calls are refused, and those under way may finish."""

    CLOSED = auto()
    """Every call ends at once in `ClientClosed`."""


class Change(Enum):
    BIND = auto()
    """A call came from a loop that has no link. The old link lets go, and the engine stays."""

    FORK = auto()
    """The process is a child. It gets an engine of its own, and the parent's calls stay there."""

    DRAIN = auto()
    """A `with` block ended cleanly, or `aclose` was called."""

    ABORT = auto()
    """`close` was called, a block ended in an exception, or the client was dropped."""


NEW, BOUND, CLOSING, CLOSED = Stage
BIND, FORK, DRAIN, ABORT = Change

NEXT_STAGE = {
    NEW: {BIND: BOUND, FORK: NEW, DRAIN: CLOSED, ABORT: CLOSED},
    BOUND: {BIND: BOUND, FORK: NEW, DRAIN: CLOSING, ABORT: CLOSED},
    CLOSING: {BIND: CLOSED, FORK: CLOSED, DRAIN: CLOSING, ABORT: CLOSED},
    CLOSED: {BIND: CLOSED, FORK: CLOSED, DRAIN: CLOSED, ABORT: CLOSED},
}

NewLink = Callable[[Settings, Engine], Link]


class Binding:
    """An engine in one process, and the link that runs it, if there is one yet."""

    def __init__(self, engine: Engine, link: Link | None) -> None:
        self.pid = getpid()
        self.engine = engine
        self.link: Any = link
        self.successor: dict[None, Binding] = {}


class Session:
    """What a client and its wrappers share."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._closing_stages: set[Stage] = set()
        self.binding = Binding(settings.new_engine(settings.policy), None)

    @property
    def stage(self) -> Stage:
        if self._closing_stages:
            return CLOSED if CLOSED in self._closing_stages else CLOSING
        return NEW if self.binding.link is None else BOUND

    @property
    def closed(self) -> bool:
        return bool(self._closing_stages)

    def bind(self, new_link: NewLink) -> Any:
        """The link for this process and loop, made now if need be."""
        while True:
            old = self.notice_fork()
            if old.link is not None:
                if old.link.is_current():
                    return old.link
                old.link.let_go()
            link = new_link(self.settings, old.engine)
            if self.closed:
                link.abort(later=False)
            # A link opens nothing until its first call, so one that loses is simply dropped.
            if not self._succeed(old, Binding(old.engine, link), BIND):
                continue
            if self.closed:
                link.abort(later=False)
            elif old.link is not None:
                link.owe(old.link.take_debts())

    def notice_fork(self) -> Binding:
        """The binding for this process. No fork hook is needed, as some servers run none."""
        while (old := self.binding).pid != getpid():
            if self._succeed(old, Binding(self.settings.new_engine(), None), FORK) and old.link:
                old.link.let_go_after_fork()
        return old

    def start_draining(self) -> bool:
        """Whether there is a link to drain. The caller then does that, and at last aborts."""
        has_link = self.notice_fork().link is not None
        self._change(DRAIN)
        return has_link

    def abort(self, *, later: bool = False) -> None:
        self._change(ABORT)
        if link := self.notice_fork().link:
            link.abort(later=later)

    def statistics(self) -> Statistics:
        binding = self.notice_fork()
        statistics: Statistics = (binding.link or binding.engine).statistics()
        return statistics

    def _succeed(self, old: Binding, new: Binding, change: Change) -> bool:
        self.binding = winner = old.successor.setdefault(None, new)
        if winner is new:
            self._change(change)
        return winner is new

    def _change(self, change: Change) -> None:
        # These two are only ever added, so a thread that binds can't undo another's close.
        if (stage := NEXT_STAGE[self.stage][change]) in (CLOSING, CLOSED):
            self._closing_stages.add(stage)

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a client can't be pickled or deep-copied, as it holds a key and sockets: make one in "
            "each process"
        )
