"""A replica, and the client's side of the wire to talk to it in virtual time."""

import random
from dataclasses import replace
from itertools import count

from ratelimitly_core import AuthKeyInfo
from ratelimitly_core.server import Replica
from ratelimitly_core.wire._client import (
    decode_reply,
    encode_report,
    encode_request,
    encode_samples,
)
from ratelimitly_core.wire._envelope import envelope_for, read_header

KEY = AuthKeyInfo("aes", 1, 7, bytes(range(32)), 2**16, 2**10, 2**10, 2**10, 2000, 2**32 - 1)
SERVER_ID = 99 << 23
UNIX_MS = 1_800_000_000_000
ROOM = 1124
NO_DEMANDS = bytes(40)  # a request PDU without entries, which any reply satisfies


def request_pdu(resources=(), guards=(), label=None, ttl_ms=60):
    return encode_request(resources, guards, label, ttl_ms, 2**32 - 1, ROOM)


class Bench:
    def __init__(self, **key_fields):
        self.key = replace(KEY, **key_fields)
        self.charges = []
        self.replica = Replica(
            self.key,
            SERVER_ID,
            random_bytes=random.Random(1).randbytes,
            on_charge=self.charges.append,
        )
        self.now_ms = 0
        self._envelope = envelope_for(self.key)
        self._request_ids = (number.to_bytes(16) for number in count())

    def seal(self, pdu, request_id=None, unix_ms=UNIX_MS, **key_fields):
        key = replace(self.key, **key_fields) if key_fields else self.key
        envelope = envelope_for(key) if key_fields else self._envelope
        request_id = request_id or next(self._request_ids)
        return envelope.seal(key.key_id, request_id, unix_ms, bytes(envelope.nonce_size), pdu)

    def deliver(self, data):
        return self.replica.receive_datagram(data, now_ms=self.now_ms, unix_ms=UNIX_MS)

    def read(self, reply):
        _, header_size, server_id, _, _, keep_port = read_header(reply)
        return decode_reply(
            self._envelope.open(reply, header_size), NO_DEMANDS, server_id, keep_port
        )

    def ask(self, *resources, request_id=None, **options):
        return self.read(self.deliver(self.seal(request_pdu(resources, **options), request_id)))

    def entries(self, *resources):
        """(tokens in the window, deficit) for each resource."""
        return [(each.actual_rate, each.tokens_deficit) for each in self.ask(*resources).resources]

    def report(self, guard, *latencies_ms):
        samples = encode_samples([guard.sample(each) for each in latencies_ms], ROOM)
        assert self.deliver(self.seal(encode_report(samples))) is None

    def latency(self, guard):
        return self.ask(guards=[guard]).guards[0].current_latency_ms

    def ignored(self):
        return {why: number for why, number in self.replica.statistics().ignored.items() if number}
