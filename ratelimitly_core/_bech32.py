"""Bech32 (BIP 173) without its 90-character limit. Errors never quote the text: it is a secret."""

_ALPHABET = "qpzry9x8gf2tvdw0s3jn54khce6mua7l"
_GENERATOR = (0x3B6A57B2, 0x26508E6D, 0x1EA119FA, 0x3D4233DD, 0x2A1462B3)
_CHECKSUM_LENGTH = 6


class Bech32Error(ValueError):
    """The message continues the sentence "The key ..."."""


def _checksum_residue(prefix: str, groups: list[int]) -> int:
    codes = prefix.encode()
    residue = 1
    for group in [*(code >> 5 for code in codes), 0, *(code & 31 for code in codes), *groups]:
        overflow = residue >> 25
        residue = (residue & 0x1FF_FFFF) << 5 ^ group
        for bit, term in enumerate(_GENERATOR):
            if overflow >> bit & 1:
                residue ^= term
    return residue


def _split_into_groups(number: int, count: int) -> list[int]:
    return [number >> 5 * position & 31 for position in reversed(range(count))]


def encode(prefix: str, payload: bytes) -> str:
    padding = -8 * len(payload) % 5
    groups = _split_into_groups(
        int.from_bytes(payload) << padding, (8 * len(payload) + padding) // 5
    )
    checksum = _checksum_residue(prefix, groups + [0] * _CHECKSUM_LENGTH) ^ 1
    groups += _split_into_groups(checksum, _CHECKSUM_LENGTH)
    return prefix + "1" + "".join(_ALPHABET[group] for group in groups)


def decode(text: str) -> tuple[str, bytes]:
    """Return the prefix, in lower case, and the payload."""
    for position, character in enumerate(text, 1):
        if not "!" <= character <= "~":
            kind = "white space" if character.isspace() else "a control or non-ASCII character"
            raise Bech32Error(f"has {kind} at position {position}")
    if text not in (text.lower(), text.upper()):
        raise Bech32Error("mixes upper and lower case")
    prefix, _, data = text.lower().rpartition("1")
    if not prefix or len(data) < _CHECKSUM_LENGTH:
        raise Bech32Error("is not a Bech32 string (a prefix, '1', data and a checksum)")
    groups = [_ALPHABET.find(character) for character in data]
    if -1 in groups:
        position = len(prefix) + groups.index(-1) + 2
        raise Bech32Error(f"has a character that Bech32 doesn't use at position {position}")
    if _checksum_residue(prefix, groups) != 1:
        raise Bech32Error("has a bad checksum, so it was mistyped or cut short")
    number = 0
    for group in groups[:-_CHECKSUM_LENGTH]:
        number = number << 5 | group
    length, padding = divmod(5 * (len(groups) - _CHECKSUM_LENGTH), 8)
    if padding >= 5 or number & (1 << padding) - 1:
        raise Bech32Error("has invalid padding bits")
    return prefix, (number >> padding).to_bytes(length)
