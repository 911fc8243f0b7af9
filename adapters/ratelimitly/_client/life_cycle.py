"""A client's life cycle: the process and the loop that it is bound to, and whether it is closed.

No lock is taken here, so a finalizer or a signal handler may come in at any point. Where threads
race to bind, one `setdefault` picks the winner.
"""

from collections.abc import Callable
from os import getpid
from typing import NoReturn

from ratelimitly_core import Statistics
from ratelimitly_core.steps import Steps

from .._runtimes.base import Runtime
from .._stores.base import Store
from .._stores.settings import Settings


class Binding:
    """One process, and the store that serves it, if a call has made one yet."""

    def __init__(self, store: Store | None) -> None:
        self.pid = getpid()
        self.store = store


class Session:
    """What a client and its wrappers share."""

    def __init__(self, settings: Settings, store_class: type[Store]) -> None:
        self.settings = settings
        self.store_class = store_class
        self.binding = Binding(None)
        self.closed = False

    def bind(self, new_runtime: Callable[[], Runtime]) -> Store:
        """The store for this process and loop, made now if need be."""
        while True:
            old = self.notice_fork()
            if old.store is not None:
                if old.store.is_current():
                    return old.store
                old.store.let_go()
            # A store opens nothing until its first call, so one that loses is simply dropped.
            store = self.store_class(self.settings, new_runtime(), old.store)
            if self._succeed(old, Binding(store)) and self.closed:
                store.close(later=False)

    def notice_fork(self) -> Binding:
        """The binding for this process. No fork hook is needed, as some servers run none."""
        while (old := self.binding).pid != getpid():
            if self._succeed(old, Binding(None)) and old.store:
                old.store.let_go_after_fork()
        return old

    def drain(self, new_runtime: Callable[[], Runtime]) -> Steps[None]:
        """Refuse new calls, let the others finish, and close."""
        try:
            was_used, self.closed = self.notice_fork().store is not None, True
            if was_used:
                yield from self.bind(new_runtime).drain()
        finally:
            self.close()

    def close(self, *, later: bool = False) -> None:
        self.closed = True
        if store := self.notice_fork().store:
            store.close(later=later)

    def statistics(self) -> Statistics:
        store = self.notice_fork().store
        return store.statistics() if store else Statistics()

    def _succeed(self, old: Binding, new: Binding) -> bool:
        self.binding = winner = vars(old).setdefault("successor", new)
        return winner is new

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a client can't be pickled or deep-copied, as it holds a key and sockets: make one in "
            "each process"
        )
