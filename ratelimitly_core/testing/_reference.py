"""A second, plain reading of the protocol, against which the engine is judged.

It shares no logic with `engine/` or `wire/`, so that one mistake is not made twice.
"""

from collections.abc import Collection, Iterable
from itertools import accumulate
from struct import iter_unpack, unpack_from
from typing import NamedTuple

from .._values import (
    RCLIENT_ERR_IO,
    RCLIENT_ERR_TIMEOUT,
    RCLIENT_OK,
    GuardResult,
    RateLimitResult,
    ResourceResult,
    ServerEndpoint,
)
from ..credential import AuthKeyInfo
from ..policy import RequestPolicy

REQUEST, REPLY = b"RT", b"RR"


class Datagram(NamedTuple):
    sender_id: int
    request_id: bytes
    keep_port: bool
    nonce: bytes
    pdu: bytes

    @property
    def kind(self) -> bytes:
        return self.pdu[:2]

    @property
    def ttl_ms(self) -> int:
        return int.from_bytes(self.pdu[4:8], "little")


class Reader:
    """Opens the datagrams of one key."""

    def __init__(self, auth_info: AuthKeyInfo) -> None:
        from cryptography.exceptions import InvalidTag
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        self._cookie_block = b"CA\x24\0" + auth_info.secret
        self._cipher = AESGCM(auth_info.secret) if auth_info.auth_type == "aes" else None
        self._invalid_tag = InvalidTag

    def open(self, data: bytes) -> Datagram | None:
        """What an authentic datagram holds, or `None`."""
        if not 40 <= len(data) <= 1200 or data[:2] != b"RL":
            return None
        size, sender_id, request_id, keep_port = unpack_from("<2xHQ16s8x?", data)
        block = data[size:]
        if size < 40:
            return None
        if self._cipher is None:
            if block[:36] != self._cookie_block:
                return None
            return Datagram(sender_id, request_id, keep_port, b"", block[36:])
        if block[:4] != b"AE\x20\0" or len(block) < 32:
            return None
        nonce, tag, ciphertext = block[4:16], block[16:32], block[32:]
        try:
            pdu = self._cipher.decrypt(nonce, ciphertext + tag, data[: size + 16])
        except self._invalid_tag:
            return None
        return Datagram(sender_id, request_id, keep_port, nonce, pdu)


def read_reply(datagram: Datagram) -> RateLimitResult | None:
    """The decision in a well-formed reply, or `None`."""
    pdu = datagram.pdu
    if datagram.kind != REPLY or len(pdu) < 12:
        return None
    size, guard_count, resource_count = unpack_from("<2xH4xHH", pdu)
    middle = 12 + 36 * guard_count
    end = middle + 28 * resource_count
    if end > size or size > len(pdu):
        return None
    guards = tuple(
        GuardResult(tracker_id, threshold, latency, latency < threshold)
        for tracker_id, threshold, latency in iter_unpack("<16s12xII", pdu[12:middle])
    )
    resources = tuple(
        ResourceResult(bucket_id, deficit, rate)
        for bucket_id, rate, deficit in iter_unpack("<16s4xIH2x", pdu[middle:end])
    )
    granted = all(each.passed for each in guards) and not any(
        each.tokens_deficit for each in resources
    )
    return RateLimitResult(granted, datagram.sender_id, datagram.keep_port, guards, resources)


Place = tuple[object, ...]


def place(endpoint: ServerEndpoint) -> Place:
    """What tells one endpoint from another."""
    return endpoint.server_id, endpoint.family, endpoint.address


def snapshot(endpoints: Iterable[ServerEndpoint]) -> frozenset[Place]:
    """The endpoints that a client keeps of one lookup: those of the oldest servers, up to 64."""
    return _oldest(map(place, endpoints))


def _oldest(places: Iterable[Place]) -> frozenset[Place]:
    by_age = sorted(places, key=lambda each: (each[0] is None, each[0]))
    return frozenset(list(dict.fromkeys(by_age))[:64])


class KnownPlaces:
    """Where new requests must go. Engines that share their servers share one of these."""

    def __init__(self) -> None:
        self.places: frozenset[Place] = frozenset()

    def update(self, endpoints: Iterable[ServerEndpoint], unresolved: Collection[int]) -> None:
        found = snapshot(endpoints)
        answered = {each[:2] for each in found}
        kept = [each for each in self.places if each[0] in unresolved and each[:2] not in answered]
        self.places = _oldest([*found, *kept]) or self.places


class Outcome(NamedTuple):
    status: int
    result: RateLimitResult | None = None


class Rounds:
    """What one request must do, from its first send to its outcome."""

    def __init__(
        self,
        policy: RequestPolicy,
        places: frozenset[Place],
        buckets: Collection[bytes],
        trackers: Collection[bytes],
        sent_ms: float,
        give_up_ms: float,
    ) -> None:
        units = [policy.replay_gap.get_gap(k) for k in range(policy.replay_count + 1)]
        self._lengths_ms = [
            total * policy.unit_ms for total in accumulate([*units, policy.final_receive_units])
        ]
        self.ttl_ms = self._lengths_ms[-1]
        self.horizon_ms = sent_ms + self.ttl_ms
        self.outcome: Outcome | None = None
        self._policy = policy
        self._places = places
        self._server_ids = {each[0] for each in places}
        self.anonymous = None in self._server_ids
        self._buckets = buckets
        self._trackers = trackers
        self._sent_ms = sent_ms
        self._give_up_ms = give_up_ms
        self._round = 0
        self._replies: dict[int, RateLimitResult] = {}
        self._heard: set[int] = set()
        self._unreachable: set[Place] = set()
        self._send_owed = False

    @property
    def tick_due_ms(self) -> float:
        return min(self._sent_ms + self._lengths_ms[self._round], self._give_up_ms)

    @property
    def missing(self) -> set[Place]:
        return {each for each in self._places if each[0] not in self._heard}

    def receive(self, reply: RateLimitResult) -> None:
        """Take a reply that has no `flaw`."""
        self._replies.setdefault(reply.server_id, reply)
        self._heard.add(reply.server_id)
        if self.outcome is None and (
            self.anonymous or self._round > 0 or reply.server_id == min(self._server_ids)  # type: ignore[type-var]
        ):
            self._decide(reply)

    def tick(self, now_ms: float) -> None:
        """Call once `tick_due_ms` has come, while there is no outcome."""
        if self._replies:
            self._decide(self._replies[min(self._replies)])
        elif now_ms >= min(self.horizon_ms, self._give_up_ms):
            self.fail(RCLIENT_ERR_TIMEOUT)
        else:
            while now_ms >= self.tick_due_ms:
                self._round += 1
            self._send_owed = self._round <= self._policy.replay_count

    def first_send_delayed(self, now_ms: float) -> None:
        if self.outcome is None and self._round == 0 and now_ms < self._give_up_ms:
            self._sent_ms = now_ms
            self.horizon_ms = now_ms + self.ttl_ms

    def recover(self) -> None:
        """An undecided request goes to every server again, unless it is in its final interval."""
        self._heard.clear()
        self._send_owed = self.outcome is None and self._round <= self._policy.replay_count

    def first_send_failed(self, endpoint: ServerEndpoint) -> None:
        self._unreachable.add(place(endpoint))
        if self._unreachable == self._places and self._round == 0:
            self.fail(RCLIENT_ERR_IO)

    def fail(self, status: int) -> None:
        if self.outcome is None:
            self.outcome = Outcome(status)
            self._send_owed = False

    def take_send(self, now_ms: float) -> set[Place]:
        """Where a replay or a completion delivery must go now. Empty if none is called for."""
        owed, self._send_owed = self._send_owed, False
        too_late = now_ms >= self.horizon_ms or (not self.outcome and now_ms >= self._give_up_ms)
        return self.missing if owed and not too_late else set()

    def _decide(self, reply: RateLimitResult) -> None:
        self.outcome = Outcome(RCLIENT_OK, reply)
        self._send_owed = self._policy.completion_delivery

    def flaw(self, reply: RateLimitResult) -> str | None:
        """Why a well-formed reply is not valid for this request, if it isn't."""
        if not self.anonymous and reply.server_id not in self._server_ids:
            return "the server's id is unknown"
        if reply.success and not (
            {each.bucket_id for each in reply.resources}.issuperset(self._buckets)
            and {each.latency_tracker_id for each in reply.guards}.issuperset(self._trackers)
        ):
            return "the grant is incomplete"
        return None
