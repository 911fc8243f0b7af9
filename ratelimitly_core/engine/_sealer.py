"""Turning PDUs into datagrams, with ids, nonces and timestamps from the engine's two sources."""

from collections.abc import Callable, Container
from math import floor
from struct import Struct
from struct import error as StructError

from ..checks import BadArgument
from ..credential import AuthKeyInfo
from ..wire._envelope import envelope_for
from ..wire._layout import MAX_DATAGRAM_SIZE

# A version 4 UUID, split around the two bytes that hold its fixed bits.
_ID = Struct("6sBsB7s")
# The system has no randomness to give, or a source has returned what the wire can't hold.
_SOURCE_ERRORS = (OSError, NotImplementedError, StructError, OverflowError, BadArgument)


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
        self._id_and_nonce = Struct(f"{_ID.format}{self.envelope.nonce_size}s")
        self._draw_size = self._id_and_nonce.size
        self._key_id = auth_info.key_id
        self._random_bytes = random_bytes
        self._unix_ms = unix_ms

    def seal_new(self, pdu: bytes, ids_in_use: Container[bytes]) -> tuple[bytes, bytes] | None:
        """A fresh request id, and the first datagram under it."""
        try:
            random = self._random_bytes(self._draw_size)
            head, version, middle, variant, tail, nonce = self._id_and_nonce.unpack(random)
            request_id = _ID.pack(head, version & 0x0F | 0x40, middle, variant & 0x3F | 0x80, tail)
            if request_id in ids_in_use:
                return None
            # A user's clock is likely to be `time.time() * 1000`, and the wire takes an integer.
            unix_ms = floor(self._unix_ms())
            return request_id, self.envelope.seal(self._key_id, request_id, unix_ms, nonce, pdu)
        except _SOURCE_ERRORS as error:
            _require_errno(error)
            return None

    def seal_again(self, request_id: bytes, pdu: bytes) -> bytes | None:
        size = self.envelope.nonce_size
        try:
            nonce = self._random_bytes(size) if size else b""
            if len(nonce) != size:
                return None
            return self.envelope.seal(self._key_id, request_id, floor(self._unix_ms()), nonce, pdu)
        except _SOURCE_ERRORS as error:
            _require_errno(error)
            return None

    def jitter(self) -> float:
        """A number from 0 to 1."""
        try:
            return int.from_bytes(self._random_bytes(1)) / 255
        except _SOURCE_ERRORS as error:
            _require_errno(error)
            return 0


def _require_errno(error: Exception) -> None:
    """An `OSError` without one is no system call's: it may be a signal handler's `TimeoutError`."""
    if isinstance(error, OSError) and error.errno is None:
        raise error
