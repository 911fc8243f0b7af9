"""Running one lookup at a time in a worker, and telling an engine what it found."""

import threading
from collections.abc import Callable

from ratelimitly_core import Engine
from ratelimitly_core.engine import is_interrupt

from .dns import Lookup
from .runtime import Callback
from .settings import Settings

Found = Lookup | Exception


class Lookups:
    """The worker itself claims the job, so a caller that is interrupted has nothing to undo."""

    def __init__(
        self,
        settings: Settings,
        run_in_worker: Callable[[Callback], None],
        deliver: Callable[[Found], None],
    ) -> None:
        self._settings = settings
        self._run_in_worker = run_in_worker
        self._deliver = deliver
        self._claim: dict[str, int] = {}

    def start(self) -> None:
        """Start one, unless one is running."""
        try:
            if not self._claim:
                self._run_in_worker(self._look_up)
        except RuntimeError as error:  # no thread can start
            if is_interrupt(error):
                raise
            self._deliver(error)

    def is_on_this_thread(self) -> bool:
        return self._claim.get("worker") == threading.get_ident()

    def _look_up(self) -> None:
        worker = threading.get_ident()
        if self._claim.setdefault("worker", worker) == worker:
            try:
                found = self._settings.find_servers()
            finally:
                self._claim.clear()
            self._deliver(found)


def tell_engine(engine: Engine, found: Found, dns_srv: str, now_ms: float) -> str | None:
    """Answer the engine's `Resolve`. Returns a warning if the lookup fell short."""
    if isinstance(found, Lookup):
        try:
            engine.set_endpoints(found.endpoints, now_ms=now_ms, unresolved=found.unresolved)
        except (TypeError, ValueError) as error:  # a user's resolver made them
            if is_interrupt(error):
                raise
            found = error
    if isinstance(found, Exception):
        engine.resolve_failed(now_ms=now_ms)
        return f"found no servers for {dns_srv}: {type(found).__name__}: {found}"
    if not found.endpoints:
        reasons = "; ".join(f"{target}: {reason}" for target, reason in found.skipped[:3])
        cause = f"no SRV target is usable ({reasons})" if reasons else "the resolver returned none"
        return f"found no servers for {dns_srv}: {cause}"
    if missing := set(found.unresolved) - {each.server_id for each in found.endpoints}:
        return (
            f"{len(missing)} of the servers of {dns_srv} got no answer to an address "
            "lookup: they keep their last known addresses, and the lookup will be repeated"
        )
    return None
