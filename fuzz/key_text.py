"""Any text is refused with `InvalidKey`, or is the one spelling of the key that it parses to."""

from ratelimitly_core import InvalidKey, encode_auth_key, parse_auth_key
from tests.core import reference


def text_from(data):
    """The first byte can ask for a valid checksum, which a fuzzer would never find by itself."""
    match data[:1]:
        case b"a":
            return reference.key_text("aes", data[1:])
        case b"c":
            return reference.bech32("rl-cookie", [byte % 32 for byte in data[1:]])
    return data.decode("utf-8", "surrogateescape")


def check(data):
    text = text_from(data)
    try:
        info = parse_auth_key(text)
    except InvalidKey:
        return
    before, key, after = text.lower().partition(encode_auth_key(info))
    assert key
    assert "".join((before + after).split()).removeprefix("\ufeff") in ("", "''", '""')
