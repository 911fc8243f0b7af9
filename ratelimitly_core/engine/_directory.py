"""The servers that are known now, and when to look them up again.

Engines on several threads may share one directory without a lock. Each field changes by a single
assignment, and any mix of old and new values costs at worst one more lookup.
"""

from collections.abc import Collection
from math import inf

from .._values import ServerEndpoint
from ._membership import NO_SERVERS, Membership, Server

_FIRST_BACKOFF_MS = 100
_MAX_BACKOFF_MS = 5000
_MIN_EARLY_REFRESH_INTERVAL_MS = 1000
# Silence for this long is suspect even under a policy whose first round is longer.
_SUSPECT_SILENCE_MS = 500


class Directory:
    """One lookup at a time: at the TTL, sooner after silence, with back-off after a failure."""

    def __init__(self, refresh_interval_ms: float) -> None:
        self.membership = NO_SERVERS
        self.known_since_ms = inf
        self.replies_per_send = 0
        self.lookup_due_ms = -inf
        self._refresh_interval_ms = refresh_interval_ms
        # Whoever takes the one item out of this list starts the lookup.
        self._lookup_permit = [True]
        self._lookup_started_ms: float | None = None
        self._backoff_ms = 0
        self._unanswered_since_ms = -inf

    @property
    def has_servers(self) -> bool:
        return self.membership is not NO_SERVERS

    @property
    def is_looking_up(self) -> bool:
        return not self._lookup_permit

    def start_lookup(self, now_ms: float) -> bool:
        """Whether one is due, and so has started."""
        if now_ms < self.lookup_due_ms:
            return False
        try:
            self._lookup_permit.pop()
        except IndexError:
            return False
        self._lookup_started_ms = now_ms
        return True

    def unconfirmed(
        self, server_ids: Collection[int], found: tuple[ServerEndpoint, ...]
    ) -> list[ServerEndpoint]:
        """The known addresses of these servers, in the families for which none was `found`."""
        confirmed = {(each.server_id, each.family) for each in found}
        return [
            each
            for each in self.membership.endpoints
            if each.server_id in server_ids and (each.server_id, each.family) not in confirmed
        ]

    def replace(self, endpoints: tuple[ServerEndpoint, ...], now_ms: float) -> None:
        membership = Membership(endpoints, self.membership.servers)
        self.known_since_ms = min(self.known_since_ms, now_ms)
        self.replies_per_send = membership.replies_from(endpoints)
        self.membership = membership

    def lookup_succeeded(self, now_ms: float) -> None:
        self._backoff_ms = 0
        if self._lookup_started_ms is None and not self.is_looking_up:
            self._end_lookup(inf)  # nobody asked for these endpoints, so they are static
        else:
            ttls_ms = [each.ttl_ms for each in self.membership.endpoints if each.ttl_ms]
            self._end_lookup(now_ms + min([self._refresh_interval_ms, *ttls_ms]))

    def lookup_failed(self, jitter: float, now_ms: float) -> None:
        """`jitter`, from 0 to 1, takes up to a fifth off the wait."""
        self._backoff_ms = min(2 * self._backoff_ms or _FIRST_BACKOFF_MS, _MAX_BACKOFF_MS)
        self._end_lookup(now_ms + self._backoff_ms * (1 - jitter / 5))

    def _end_lookup(self, next_due_ms: float) -> None:
        self.lookup_due_ms = next_due_ms
        self._lookup_permit = [True]

    def suspect_restart(self) -> None:
        """A restarted server has a new id, and counts for nothing until it is looked up."""
        if self._lookup_started_ms is not None and not self._backoff_ms:
            early_ms = self._lookup_started_ms + _MIN_EARLY_REFRESH_INTERVAL_MS
            self.lookup_due_ms = min(self.lookup_due_ms, early_ms)

    def note_unanswered(self, sent_ms: float, first_round_ms: float, now_ms: float) -> None:
        """A caller stopped waiting. One short wait proves nothing, but a run of them does."""
        heard_ms = max(server.heard_ms for server in self.membership.servers.values())
        if heard_ms > sent_ms:
            return
        if self._unanswered_since_ms <= heard_ms:
            self._unanswered_since_ms = sent_ms
        if now_ms - self._unanswered_since_ms >= min(first_round_ms, _SUSPECT_SILENCE_MS):
            self.suspect_restart()

    def set_silent(self, server: Server, silent: bool) -> None:
        server.silent = silent
        membership = self.membership
        self.replies_per_send = membership.replies_from(membership.endpoints)
