"""Running one lookup at a time in a worker, and telling an engine what it found."""

import socket
import threading
from collections.abc import Callable, Iterable

from ratelimitly_core import Engine, ServerEndpoint
from ratelimitly_core.engine import keep_oldest

from ..._runtimes.base import Callback
from ..settings import Settings
from .dns import Lookup, LookupFailed, look_up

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
        self._was_hurried = False

    def start(self) -> None:
        """Start one, unless one is running."""
        try:
            if not self._claim:
                self._run_in_worker(self._look_up)
        except RuntimeError as error:  # no thread can start
            self._deliver(error)

    def is_on_this_thread(self) -> bool:
        return self._claim.get("worker") == threading.get_ident()

    def _look_up(self) -> None:
        worker = threading.get_ident()
        if self._claim.setdefault("worker", worker) == worker:
            try:
                found = self._find_servers()
            finally:
                self._claim.clear()
            self._deliver(found)

    def _find_servers(self) -> Found:
        """It never raises, which would end lookups for good."""
        settings = self._settings
        try:
            if settings.resolver is not None:
                return _sort_out(keep_oldest(settings.resolver(settings.dns_srv)))
            found = look_up(settings.dns_srv, settings.dns_server, patient=self._was_hurried)
            # Once calls have servers to use, the next lookup can wait for the slow targets.
            self._was_hurried = bool(found.endpoints and found.unresolved)
            return found
        except Exception as error:
            return error
        except BaseException as error:
            return LookupFailed(f"the resolver raised {error!r}")


def _sort_out(endpoints: Iterable[ServerEndpoint]) -> Lookup:
    """A user's resolver made them, and `sendto` refuses a malformed one with no `OSError`."""
    found = Lookup()
    for each in endpoints:
        if _is_sendable(each):
            found.endpoints.append(each)
        else:
            found.skipped.append((f"{each.address!r:.80}", "an address must be (host, port)"))
    return found


def _is_sendable(endpoint: ServerEndpoint) -> bool:
    match endpoint.family, endpoint.address:
        case (socket.AF_INET, (str(host), int(port))) | (
            socket.AF_INET6,
            (str(host), int(port), *_),
        ):
            return 0 <= port <= 65535 and host.isascii() and host.isprintable()
    return False


def tell_engine(engine: Engine, found: Found, dns_srv: str, now_ms: float) -> str | None:
    """Answer the engine's `Resolve`. Returns a warning if the lookup fell short."""
    if isinstance(found, Lookup):
        engine.set_endpoints(found.endpoints, now_ms=now_ms, unresolved=found.unresolved)
    else:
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
