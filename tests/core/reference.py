"""Keys and datagrams written a second time, from docs/wire-format.md, to judge the core by.

Nothing here imports the core, so a fault in its codecs can't cancel itself out.
"""

from typing import NamedTuple

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

SECRET = bytes(range(32))
KEY_ID = 4242
MODES = ("aes", "cookie")
REQUEST, REPLY, REPORT = 0x5452, 0x5252, 0x524C
ALPHABET = "qpzry9x8gf2tvdw0s3jn54khce6mua7l"
QUOTA_SHIFTS = {"buckets": 0, "services": 5, "labels": 10, "buffer": 15, "ttl": 19, "window": 27}


def u16(*numbers):
    return b"".join(number.to_bytes(2, "little") for number in numbers)


def u32(*numbers):
    return b"".join(number.to_bytes(4, "little") for number in numbers)


def u64(number):
    return number.to_bytes(8, "little")


def number_at(data, offset, size):
    return int.from_bytes(data[offset : offset + size], "little")


def five_bit_groups(payload):
    bits = "".join(f"{byte:08b}" for byte in payload)
    return [int(bits[at : at + 5].ljust(5, "0"), 2) for at in range(0, len(bits), 5)]


def bech32(prefix, groups, constant=1):
    codes = [ord(character) for character in prefix]
    remainder = 1
    for value in [c // 32 for c in codes] + [0] + [c % 32 for c in codes] + groups + [0] * 6:
        top, rest = divmod(remainder, 2**25)
        remainder = rest * 32 + value
        for term in (0x3B6A57B2, 0x26508E6D, 0x1EA119FA, 0x3D4233DD, 0x2A1462B3):
            top, bit = divmod(top, 2)
            remainder ^= term * bit
    checksum = five_bit_groups(((remainder ^ constant) << 2).to_bytes(4))[:6]
    return prefix + "1" + "".join(ALPHABET[group] for group in groups + checksum)


def key_payload(*, version=1, key_id=KEY_ID, secret=SECRET, **codes):
    """`codes` are quota codes, named as in QUOTA_SHIFTS."""
    roomy = {"buckets": 16, "services": 10, "labels": 12, "buffer": 5, "ttl": 200, "window": 31}
    word = sum(code << QUOTA_SHIFTS[name] for name, code in (roomy | codes).items())
    return bytes([version]) + u64(key_id) + secret + u32(word)


def key_text(mode="aes", payload=None, **fields):
    payload = key_payload(**fields) if payload is None else payload
    return bech32(f"rl-{mode}", five_bit_groups(payload))


def guard_block(guard, latency_ms=0):
    settings = guard.ttl_ms, guard.max_samples, guard.min_sample_threshold
    return guard.latency_tracker_id + u32(*settings, guard.threshold_ms, latency_ms)


def resource_block(resource, rate, tokens):
    return resource.bucket_id + u32(resource.window_size_ms, rate) + u16(tokens, 0)


def pdu(kind, body, ttl_ms=0):
    return u16(kind, 8 + len(body)) + u32(ttl_ms) + body


def request_pdu(resources=(), guards=(), label=b"", ttl_ms=60):
    body = u16(len(guards), len(resources)) + b"".join(map(guard_block, guards))
    for each in resources:
        body += resource_block(each, each.rate_limit, each.tokens_requested)
    if label:
        size = (6 + len(label) + 3) // 4 * 4
        body += (u16(0x4C4D, size, len(label)) + label).ljust(size, b"\0")
    return pdu(REQUEST, body, ttl_ms)


def report_pdu(reports):
    body = u16(len(reports), 0)
    for each in reports:
        settings = each.ttl_ms, each.max_samples, each.min_sample_threshold
        body += each.latency_tracker_id + u32(*settings, each.observed_latency_ms)
    return pdu(REPORT, body)


def reply_pdu(resources=(), guards=(), tail=b""):
    """From (resource, actual rate, deficit) and (guard, latency) entries."""
    blocks = [guard_block(*entry) for entry in guards]
    blocks += [resource_block(*entry) for entry in resources]
    return pdu(REPLY, u16(len(guards), len(resources)) + b"".join(blocks) + tail)


def seal(
    mode,
    sender_id,
    request_id,
    pdu,
    *,
    keep_port=0,
    unix_ms=0,
    nonce=bytes(12),
    secret=SECRET,
    header_excess=b"",
):
    header = u16(0x4C52, 40 + len(header_excess)) + u64(sender_id) + request_id + u64(unix_ms)
    header += bytes([keep_port, 0, 0, 0]) + header_excess
    if mode == "cookie":
        return header + u16(0x4143, 36) + secret + pdu
    before_tag = header + u16(0x4541, 32) + nonce
    encrypted = AESGCM(secret).encrypt(nonce, pdu, before_tag)
    return before_tag + encrypted[len(pdu) :] + encrypted[: len(pdu)]


class Opened(NamedTuple):
    sender_id: int
    request_id: bytes
    unix_ms: int
    keep_port: int
    nonce: bytes
    pdu: bytes


def unseal(mode, data, secret=SECRET):
    """The contents of a datagram that is authentic in `mode`, or None."""
    size = number_at(data, 2, 2)
    if len(data) > 1200 or data[:2] != u16(0x4C52) or size < 40:
        return None
    block, nonce = data[size:], b""
    if mode == "cookie":
        if block[:36] != u16(0x4143, 36) + secret:
            return None
        inside = block[36:]
    else:
        if block[:4] != u16(0x4541, 32) or len(block) < 32:
            return None
        nonce = block[4:16]
        try:
            inside = AESGCM(secret).decrypt(nonce, block[32:] + block[16:32], data[: size + 16])
        except InvalidTag:
            return None
    return Opened(
        number_at(data, 4, 8), data[12:28], number_at(data, 28, 8), data[36], nonce, inside
    )


def verdict(reply, resources, guards):
    """True if the PDU `reply` grants the request, False if it denies it, and None if neither."""
    size, guard_count, resource_count = (number_at(reply, at, 2) for at in (2, 8, 10))
    middle = 12 + 36 * guard_count
    end = middle + 28 * resource_count
    if reply[:2] != u16(REPLY) or size < end or size > len(reply):
        return None
    guards_at, resources_at = range(12, middle, 36), range(middle, end, 28)
    if any(number_at(reply, at + 32, 4) >= number_at(reply, at + 28, 4) for at in guards_at):
        return False
    if any(number_at(reply, at + 24, 2) for at in resources_at):
        return False
    missing = {each.latency_tracker_id for each in guards} - {reply[i : i + 16] for i in guards_at}
    missing |= {each.bucket_id for each in resources} - {reply[i : i + 16] for i in resources_at}
    return None if missing else True
