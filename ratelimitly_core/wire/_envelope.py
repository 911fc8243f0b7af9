"""The header and the authentication block around a PDU."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cache
from struct import Struct
from struct import error as StructError
from typing import TYPE_CHECKING

from ..credential import AuthKeyInfo
from ._layout import (
    AES_TYPE,
    BLOCK_START,
    COOKIE_TYPE,
    HEADER,
    HEADER_TYPE,
    MAX_DATAGRAM_SIZE,
    BadDatagram,
    DropReason,
)

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

_HEADER_SIZE = HEADER.size
_pack_header = HEADER.pack
_unpack_header = HEADER.unpack_from
_AES_START = BLOCK_START.pack(AES_TYPE, 32)
_COOKIE_START = BLOCK_START.pack(COOKIE_TYPE, 36)
_pack_aes_associated = Struct(HEADER.format + "4s12s").pack
_unpack_aes_block = Struct("4s12s16s").unpack_from
# AES-GCM puts its tag last, and the wire puts it first.
_TAG, _CIPHERTEXT = slice(-16, None), slice(-16)

Header = tuple[int, int, int, bytes, int, int]


def read_header(data: bytes) -> Header:
    """Return the type, size, sender's id, request id, timestamp and keep-port flag."""
    try:
        header: Header = _unpack_header(data)
    except StructError:
        raise BadDatagram(DropReason.MALFORMED) from None
    if header[0] == HEADER_TYPE and _HEADER_SIZE <= header[1] <= len(data) <= MAX_DATAGRAM_SIZE:
        return header
    too_long = len(data) > MAX_DATAGRAM_SIZE
    raise BadDatagram(DropReason.OVERSIZED if too_long else DropReason.MALFORMED)


class Envelope(ABC):
    """Seals and opens datagrams in one key's own mode. Make one with `envelope_for`."""

    nonce_size: int
    overhead: int

    @abstractmethod
    def seal(
        self,
        sender_id: int,
        request_id: bytes,
        unix_ms: int,
        nonce: bytes,
        pdu: bytes,
        keep_port: bool = False,
    ) -> bytes: ...

    @abstractmethod
    def open(self, data: bytes, header_size: int) -> bytes:
        """Return the PDU of an authentic datagram, or raise `BadDatagram`."""


@cache
def _aes_gcm() -> "tuple[type[AESGCM], type[Exception]]":
    """Imported once, as nothing can be imported at exit, and late, as cookie keys don't need it."""
    from cryptography.exceptions import InvalidTag
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

    return AESGCM, InvalidTag


class _AesEnvelope(Envelope):
    nonce_size = 12
    overhead = _HEADER_SIZE + 32

    def __init__(self, secret: bytes) -> None:
        cipher_class, self._invalid_tag = _aes_gcm()
        self._cipher = cipher_class(secret)

    def seal(
        self,
        sender_id: int,
        request_id: bytes,
        unix_ms: int,
        nonce: bytes,
        pdu: bytes,
        keep_port: bool = False,
    ) -> bytes:
        associated = _pack_aes_associated(
            HEADER_TYPE, _HEADER_SIZE, sender_id, request_id, unix_ms, keep_port, _AES_START, nonce
        )
        sealed = self._cipher.encrypt(nonce, pdu, associated)
        return associated + sealed[_TAG] + sealed[_CIPHERTEXT]

    def open(self, data: bytes, header_size: int) -> bytes:
        try:
            start, nonce, tag = _unpack_aes_block(data, header_size)
        except StructError:
            start = None
        if start != _AES_START:
            raise _refusal(data, header_size, _COOKIE_START)
        try:
            return self._cipher.decrypt(
                nonce, data[header_size + 32 :] + tag, data[: header_size + 16]
            )
        except self._invalid_tag:
            raise BadDatagram(DropReason.AUTH_FAILED) from None


@cache
def _compare_digest() -> Callable[[bytes, bytes], bool]:
    from hmac import compare_digest

    return compare_digest


class _CookieEnvelope(Envelope):
    nonce_size = 0
    overhead = _HEADER_SIZE + 36

    def __init__(self, secret: bytes) -> None:
        self._cookie = secret
        self._equal = _compare_digest()

    def seal(
        self,
        sender_id: int,
        request_id: bytes,
        unix_ms: int,
        nonce: bytes,
        pdu: bytes,
        keep_port: bool = False,
    ) -> bytes:
        header = _pack_header(HEADER_TYPE, _HEADER_SIZE, sender_id, request_id, unix_ms, keep_port)
        return header + _COOKIE_START + self._cookie + pdu

    def open(self, data: bytes, header_size: int) -> bytes:
        pdu_at = header_size + 36
        if len(data) < pdu_at or not data.startswith(_COOKIE_START, header_size):
            raise _refusal(data, header_size, _AES_START)
        if not self._equal(data[header_size + 4 : pdu_at], self._cookie):
            raise BadDatagram(DropReason.AUTH_FAILED)
        return data[pdu_at:]


def _refusal(data: bytes, header_size: int, other_mode: bytes) -> BadDatagram:
    in_other_mode = data.startswith(other_mode, header_size)
    return BadDatagram(DropReason.WRONG_AUTH_MODE if in_other_mode else DropReason.MALFORMED)


def envelope_for(auth_info: AuthKeyInfo) -> Envelope:
    if not isinstance(auth_info, AuthKeyInfo):
        raise TypeError("auth_info must be an AuthKeyInfo: call parse_auth_key on the key")
    return {"aes": _AesEnvelope, "cookie": _CookieEnvelope}[auth_info.auth_type](auth_info.secret)


def overhead_for(auth_info: AuthKeyInfo) -> int:
    return (_AesEnvelope if auth_info.auth_type == "aes" else _CookieEnvelope).overhead
