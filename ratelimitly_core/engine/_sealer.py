"""Turning PDUs into datagrams, with ids, nonces and timestamps from the engine's two sources."""

from collections.abc import Callable, Container

from ..credential import AuthKeyInfo
from ..wire._envelope import envelope_for
from ..wire._layout import MAX_DATAGRAM_SIZE
from ._interrupts import is_interrupt

_ID_SIZE = 16
_UUID_KEPT_BITS = ~(0xF0 << 8 * 6 | 0xC0 << 8 * 8)
_UUID_4_BITS = 0x40 << 8 * 6 | 0x80 << 8 * 8


class Sealer:
    """A source that fails is no exception here: the answer is `None`, and nothing is sent."""

    def __init__(
        self,
        auth_info: AuthKeyInfo,
        random_bytes: Callable[[int], bytes],
        unix_ms: Callable[[], float],
    ) -> None:
        self.envelope = envelope_for(auth_info)
        for name, source in (("random_bytes", random_bytes), ("unix_ms", unix_ms)):
            if not callable(source):
                raise TypeError(f"{name} must be a function, not {type(source).__name__}")
        self.room = MAX_DATAGRAM_SIZE - self.envelope.overhead
        self._key_id = auth_info.key_id
        self._random_bytes = random_bytes
        self._unix_ms = unix_ms

    def seal_new(self, pdu: bytes, ids_in_use: Container[bytes]) -> tuple[bytes, bytes] | None:
        """A fresh request id, and the first datagram under it."""
        random = self._draw(_ID_SIZE + self.envelope.nonce_size)
        if random is None:
            return None
        id_bits = int.from_bytes(random[:_ID_SIZE], "little") & _UUID_KEPT_BITS | _UUID_4_BITS
        request_id = id_bits.to_bytes(_ID_SIZE, "little")
        data = None if request_id in ids_in_use else self._seal(request_id, random[_ID_SIZE:], pdu)
        return None if data is None else (request_id, data)

    def seal_again(self, request_id: bytes, pdu: bytes) -> bytes | None:
        nonce = self._draw(self.envelope.nonce_size) if self.envelope.nonce_size else b""
        return None if nonce is None else self._seal(request_id, nonce, pdu)

    def jitter(self) -> float:
        """A number from 0 to 1."""
        random = self._draw(1)
        return 0 if random is None else random[0] / 255

    def _draw(self, size: int) -> bytes | None:
        try:
            random = self._random_bytes(size)
            return random if len(random) == size else None
        except Exception as error:
            if is_interrupt(error):
                raise
            return None

    def _seal(self, request_id: bytes, nonce: bytes, pdu: bytes) -> bytes | None:
        try:
            # A user's clock is likely to be `time.time() * 1000`, and the wire takes an integer.
            return self.envelope.seal(self._key_id, request_id, int(self._unix_ms()), nonce, pdu)
        except Exception as error:
            if is_interrupt(error):
                raise
            return None
