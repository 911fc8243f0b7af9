"""API keys: their text form and the quotas that they carry."""

import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from . import _bech32
from .checks import U32_MAX, U64_MAX, require_bytes, require_int
from .errors import InvalidKey

__all__ = ["AuthKeyInfo", "encode_auth_key", "parse_auth_key"]

_FORMAT_VERSION = 1
_PAYLOAD = struct.Struct("<BQ32sI")
_LEGACY_PAYLOAD_SIZE = 60
_MAX_TEXT_LENGTH = 1024
_AUTH_TYPES: dict[str, Literal["aes", "cookie"]] = {"rl-aes": "aes", "rl-cookie": "cookie"}
_COPY_AGAIN = "Copy the whole key again, and nothing else."


class _QuotaField(NamedTuple):
    name: str
    shift: int
    width: int
    codes: range
    value_of: Callable[[int], int]


def _power_of_two(code: int) -> int:
    return 1 << code


_QUOTAS = (
    _QuotaField("rate_buckets_max", 0, 5, range(25), _power_of_two),
    _QuotaField("latency_services_max", 5, 5, range(25), _power_of_two),
    _QuotaField("metrics_labels_max", 10, 5, range(32), _power_of_two),
    _QuotaField("latency_buffer_size_max", 15, 4, range(16), _power_of_two),
    _QuotaField("dedup_ttl_ms_max", 19, 8, range(1, 201), lambda code: 10 * code),
    _QuotaField(
        "rate_window_size_ms_max",
        27,
        5,
        range(32),
        lambda code: 1 << code if code < 31 else U32_MAX,
    ),
)


@dataclass(frozen=True)
class AuthKeyInfo:
    """A parsed API key. Its `repr` leaves the secret out."""

    auth_type: Literal["aes", "cookie"]
    format_version: int
    key_id: int
    secret: bytes = field(repr=False)
    rate_buckets_max: int
    latency_services_max: int
    metrics_labels_max: int
    latency_buffer_size_max: int
    dedup_ttl_ms_max: int
    rate_window_size_ms_max: int

    @property
    def default_dns_srv(self) -> str:
        return f"c-{self.key_id}.p0.ratelimitly.com"


def parse_auth_key(key_str: str) -> AuthKeyInfo:
    """Parse a key, or raise `InvalidKey`.

    White space, a byte-order mark and one pair of quotes around the key are dropped.
    """
    if not isinstance(key_str, str):
        raise TypeError(f"the key must be a str, not {type(key_str).__name__}")
    try:
        return _parse(key_str)
    except (InvalidKey, _bech32.Bech32Error) as error:
        problem = str(error) if isinstance(error, InvalidKey) else f"The key {error}. {_COPY_AGAIN}"
    # Raised afresh, so that tools which print a traceback's locals find no key in our frames.
    del key_str
    raise InvalidKey(problem)


def _parse(text: str) -> AuthKeyInfo:
    if len(text) > _MAX_TEXT_LENGTH:
        raise InvalidKey(f"The key is over {_MAX_TEXT_LENGTH:,} characters long. {_COPY_AGAIN}")
    text = _trim(text)
    if not text:
        raise InvalidKey("The key is empty. Supply one that starts with rl-aes1 or rl-cookie1.")
    if "=" in text:
        raise InvalidKey("The key contains '='. Supply the value alone, without 'NAME='.")
    prefix, payload = _bech32.decode(text)
    if prefix not in _AUTH_TYPES:
        # Only known prefixes are quoted: an unknown one could be somebody else's secret.
        named = f"the prefix {prefix}" if prefix in ("rl-none", "rl-secret") else "another prefix"
        raise InvalidKey(f"The key has {named}. Use an API key with rl-aes or rl-cookie.")
    if len(payload) == _LEGACY_PAYLOAD_SIZE:
        raise InvalidKey("The key has the legacy unversioned format. Have a new key issued.")
    if payload and payload[0] != _FORMAT_VERSION:
        raise InvalidKey(f"The key has format version {payload[0]}. Use a key of version 1.")
    if len(payload) != _PAYLOAD.size:
        raise InvalidKey(
            f"The key's payload length is {len(payload)} bytes, not {_PAYLOAD.size}. {_COPY_AGAIN}"
        )
    version, key_id, secret, quota_word = _PAYLOAD.unpack(payload)
    quotas = []
    for quota in _QUOTAS:
        code = quota_word >> quota.shift & (1 << quota.width) - 1
        if code not in quota.codes:
            raise InvalidKey(
                f"The key has the reserved code {code} for {quota.name} (valid codes are "
                f"{quota.codes[0]} to {quota.codes[-1]}). Have a new key issued."
            )
        quotas.append(quota.value_of(code))
    return AuthKeyInfo(_AUTH_TYPES[prefix], version, key_id, secret, *quotas)


def _trim(text: str) -> str:
    text = text.strip().removeprefix("\ufeff").strip()
    if len(text) >= 2 and text[0] == text[-1] and text[0] in "'\"":
        return text[1:-1].strip()
    return text


def encode_auth_key(auth_info: AuthKeyInfo) -> str:
    """The text form of a key, for local servers. The result contains the secret."""
    prefix = f"rl-{auth_info.auth_type}"
    if prefix not in _AUTH_TYPES:
        raise ValueError("auth_type must be 'aes' or 'cookie'")
    quota_word = 0
    for quota in _QUOTAS:
        code_of = {quota.value_of(code): code for code in quota.codes}
        value = require_int(quota.name, getattr(auth_info, quota.name), min(code_of), max(code_of))
        if value not in code_of:
            below = max(valid for valid in code_of if valid < value)
            above = min(valid for valid in code_of if valid > value)
            raise ValueError(f"a key can't hold a {quota.name} of {value}: use {below} or {above}")
        quota_word |= code_of[value] << quota.shift
    payload = _PAYLOAD.pack(
        require_int("format_version", auth_info.format_version, _FORMAT_VERSION, _FORMAT_VERSION),
        require_int("key_id", auth_info.key_id, 0, U64_MAX),
        require_bytes("secret", auth_info.secret, 32),
        quota_word,
    )
    return _bech32.encode(prefix, payload)
