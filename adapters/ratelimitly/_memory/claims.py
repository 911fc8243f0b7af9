"""Using something alone without a lock, which an interrupt could leave held."""

from collections.abc import Callable
from threading import get_ident


class Claim:
    def __init__(self) -> None:
        # The value is a list, so that it is one call's own, which holds its thread's id.
        self._holder: dict[None, list[int]] = {}

    def is_held(self) -> bool:
        return bool(self._holder)

    def is_held_by_this_thread(self) -> bool:
        return self._holder.get(None) == [get_ident()]

    def run_if_free(self, work: Callable[[], object]) -> None:
        me, holder = [get_ident()], self._holder
        try:
            if holder.setdefault(None, me) is me:
                work()
                del holder[None]
        except BaseException:
            # Python runs a handler only at a call or a loop, so no second signal gets in here.
            if None in holder and holder[None] is me:
                del holder[None]
            raise
