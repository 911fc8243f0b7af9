"""How many requests may be in flight, so that a burst swamps neither a server nor our socket."""

from math import inf

from ._membership import Membership, Server

# What Linux charges a socket's buffer for one datagram, bookkeeping included.
SMALL_REPLY_SIZE = 192
SMALL_REPLY_COST = 1024
LARGE_REPLY_COST = 2304
DEFAULT_RECEIVE_BUFFER = 212_992

IDLE_RESTART_MS = 1000
_FLOOR = 8
# For each prompt reply, once any has been delayed. Doubling again would overshoot into timeouts.
_CAUTIOUS_GROWTH = 1 / 8
# The rest of the buffer is for the replies to replays and completion deliveries.
_BUFFER_SHARE = 2 / 3
# Shares of the first round. Growth overshoots the target up to threefold.
_TARGET_DELAY = 1 / 5
_TOLERATED_DELAY = 1 / 2


class Window:
    """Two bounds: a number of undecided requests, and buffer space for the replies still due.

    The number is steered only while requests queue, by each reply's delay above the lowest round
    trip to the same server. Distance and dead replicas so leave it alone.
    """

    def __init__(self, initial_size: int, max_size: int) -> None:
        self.initial_size = min(initial_size, max_size)
        self.size = self.initial_size
        self.steered = False
        self._exact_size: float = self.size
        self.in_flight = 0
        self.reserved_bytes = 0
        self.set_receive_buffer(DEFAULT_RECEIVE_BUFFER)
        self.samples = 0
        self._growth = 1.0
        self._delayed = 0
        self._overdue = 0
        self._min_size = min(_FLOOR, self.initial_size)
        self._max_size = max_size

    def set_receive_buffer(self, size_bytes: int) -> None:
        self.budget_bytes = int(size_bytes * _BUFFER_SHARE)

    def sample(self, server: Server, rtt_ms: float, first_round_ms: int) -> None:
        delay_ms = rtt_ms - server.lowest_rtt_ms
        self.samples += 1
        self.steered = True
        if delay_ms > first_round_ms * _TARGET_DELAY:
            self._delayed += 1
            if delay_ms > first_round_ms * _TOLERATED_DELAY:
                self._overdue += 1

    def adjust(self, membership: Membership) -> None:
        """Act on the samples of one pass over the socket."""
        if self._delayed:
            self._growth = _CAUTIOUS_GROWTH
        if self.in_flight >= self.samples:
            change = self._growth * (self.samples - self._delayed) - self._delayed / 2
        else:
            # Most requests have been answered, so the replies waited here and not at the server.
            change = self._growth * (self.samples - self._overdue)
        self.samples = self._delayed = self._overdue = 0
        if self._exact_size + change < self._min_size:
            # Even the smallest window is delayed: the path itself has become slower.
            for server in membership.servers.values():
                server.lowest_rtt_ms = inf
        self._resize(change)

    def note_loss(self, membership: Membership, first_round_ms: int) -> None:
        """A first round passed in silence. From distant servers, that is to be expected."""
        if any(2 * each.lowest_rtt_ms < first_round_ms for each in membership.servers.values()):
            self._resize(-0.5)

    def restart(self) -> None:
        """What was learnt before a quiet spell may no longer hold."""
        self._exact_size = self.size = self.initial_size
        self._growth = 1.0
        self.steered = False

    def _resize(self, change: float) -> None:
        self._exact_size = max(self._min_size, min(self._exact_size + change, self._max_size))
        self.size = int(self._exact_size)
        self.steered = True
