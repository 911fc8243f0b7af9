"""How many requests may be in flight, so that a burst swamps neither a server nor our socket."""

from math import inf

from ._membership import Membership, Server
from ._request import EngineRequest

# What Linux charges a socket's buffer for one datagram, bookkeeping included.
_SMALL_REPLY_SIZE = 192
_SMALL_REPLY_COST = 1024
_LARGE_REPLY_COST = 2304
_DEFAULT_RECEIVE_BUFFER = 212_992

_IDLE_RESTART_MS = 1000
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

    The number is steered only while requests queue. The signal is each reply's delay above the
    lowest round trip to the same server, which neither distance nor a dead replica adds to.
    """

    def __init__(self, initial_size: int, max_size: int, datagram_overhead: int) -> None:
        self.initial_size = min(initial_size, max_size)
        self.size = self.initial_size
        self.in_flight = 0
        self.reserved_bytes = 0
        self.last_answer_ms = -inf
        self._budget_bytes = int(_DEFAULT_RECEIVE_BUFFER * _BUFFER_SHARE)
        self._small_pdu_size = _SMALL_REPLY_SIZE - datagram_overhead
        self._exact_size: float = self.size
        self._min_size = min(_FLOOR, self.initial_size)
        self._max_size = max_size
        self.is_steered = False
        self._growth = 1.0
        self._samples = self._delayed = self._overdue = 0

    def set_receive_buffer(self, size_bytes: int) -> None:
        self._budget_bytes = int(size_bytes * _BUFFER_SHARE)

    def take_in(self, request: EngineRequest, replies: int) -> bool:
        """Count a request as in flight, with space for that many replies, if there is room."""
        cost = _SMALL_REPLY_COST if len(request.pdu) <= self._small_pdu_size else _LARGE_REPLY_COST
        reserved_bytes = self.reserved_bytes + replies * cost
        if self.in_flight >= self.size or (
            reserved_bytes > self._budget_bytes and self.reserved_bytes
        ):
            return False
        self.in_flight += 1
        self.reserved_bytes = reserved_bytes
        request.replies_due = replies
        request.reply_cost = cost
        return True

    def take_back(self, request: EngineRequest) -> None:
        """A request that was taken in is not sent after all."""
        self.in_flight -= 1
        self.expect(request, -request.replies_due)

    def expect(self, request: EngineRequest, replies: int) -> None:
        """Keep space for more replies to a request, or with a negative number for fewer."""
        request.replies_due += replies
        self.reserved_bytes += replies * request.reply_cost

    def on_reply(self, request: EngineRequest, was_expected: bool, now_ms: float) -> None:
        self.last_answer_ms = now_ms
        if was_expected and request.replies_due:
            request.replies_due -= 1
            self.reserved_bytes -= request.reply_cost

    def start_over(self, in_flight: list[EngineRequest]) -> None:
        """Count only these requests, and expect no reply until they are sent again."""
        self.in_flight, self.reserved_bytes = len(in_flight), 0
        for request in in_flight:
            request.replies_due = 0

    def sample(self, server: Server, rtt_ms: float, first_round_ms: int) -> None:
        delay_ms = rtt_ms - server.lowest_rtt_ms
        self._samples += 1
        self.is_steered = True
        if delay_ms > first_round_ms * _TARGET_DELAY:
            self._delayed += 1
            if delay_ms > first_round_ms * _TOLERATED_DELAY:
                self._overdue += 1

    def on_loss(self, membership: Membership, first_round_ms: int) -> None:
        """A first round passed in silence. From distant servers, that is to be expected."""
        if any(2 * each.lowest_rtt_ms < first_round_ms for each in membership.servers.values()):
            self._resize(-0.5)

    def steer(self, membership: Membership, now_ms: float) -> None:
        """While `is_steered`: act on what has happened since requests were last let in."""
        if self._samples:
            self._adjust(membership)
        elif not self.in_flight and now_ms - self.last_answer_ms > _IDLE_RESTART_MS:
            # What was learnt before a quiet spell may no longer hold.
            self._exact_size = self.size = self.initial_size
            self._growth = 1.0
            self.is_steered = False

    def _adjust(self, membership: Membership) -> None:
        if self._delayed:
            self._growth = _CAUTIOUS_GROWTH
        if self.in_flight >= self._samples:
            change = self._growth * (self._samples - self._delayed) - self._delayed / 2
        else:
            # Most requests have been answered, so the replies waited here and not at the server.
            change = self._growth * (self._samples - self._overdue)
        self._samples = self._delayed = self._overdue = 0
        if self._exact_size + change < self._min_size:
            # Even the smallest window is delayed: the path itself has become slower.
            for server in membership.servers.values():
                server.lowest_rtt_ms = inf
        self._resize(change)

    def _resize(self, change: float) -> None:
        self._exact_size = max(self._min_size, min(self._exact_size + change, self._max_size))
        self.size = int(self._exact_size)
        self.is_steered = True
