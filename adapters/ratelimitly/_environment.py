"""The environment variables that clients read, and that a local cluster hands out."""

import os
import re

from ratelimitly_core import InvalidKey

KEY_VARIABLE = "RATELIMITLY_AUTH_KEY"
DNS_SERVER_VARIABLE = "RCLIENT_DNS_SERVER"
DNS_SRV_VARIABLE = "RATELIMITLY_DNS_SRV"
UNIT_VARIABLE = "RATELIMITLY_UNIT_MS"

MEMORY = "memory://"
"""What stands in a key's place to choose the in-process store."""

_LEFT_AROUND_A_VALUE = "\ufeff'\" \t\r\n"
_LONGEST_URL = 8192


def names_memory(key: object) -> bool:
    text = key[:1024].strip(_LEFT_AROUND_A_VALUE).lower() if isinstance(key, str) else ""
    del key  # out of the reach of tools that print a traceback's locals
    if text.startswith("memory") and text != MEMORY:
        raise InvalidKey(f"For the in-process store, the key must be {MEMORY} and nothing more.")
    return text == MEMORY


def url_in(key: object) -> str:
    """The Redis URL that stands in a key's place, or an empty string."""
    text = key[: _LONGEST_URL + 1] if isinstance(key, str) else ""
    is_too_long, text = len(text) > _LONGEST_URL, text.strip(_LEFT_AROUND_A_VALUE)
    del key  # out of the reach of tools that print a traceback's locals
    scheme = re.match(r"([\w+.-]{1,30})://", text)
    if re.match(r"(async\+)?(redis|valkey)", text, re.IGNORECASE) and not is_too_long:
        return text
    if scheme is None and not re.fullmatch(r"[\w.-]+:[0-9]+(/[0-9]*)?", text):
        return ""
    cause = f"{scheme[1]}:// names no store" if scheme else "This address has no scheme"
    del text, scheme
    if is_too_long:
        raise InvalidKey(f"A URL must have at most {_LONGEST_URL:,} characters.")
    raise InvalidKey(f"{cause}. Give {MEMORY}, a URL like redis://host:6379, or an API key.")


def looks_like_a_key(text: object) -> bool:
    return isinstance(text, str) and text.lower().startswith(("rl-aes1", "rl-cookie1"))


def parse_dns_server(text: str) -> tuple[str, int]:
    """Split `host`, `host:port`, `v6` or `[v6]:port`."""
    if not isinstance(text, str):
        raise TypeError(f"dns_server must be a str like '127.0.0.1:53', not {type(text).__name__}")
    host, port = text.strip(), "53"
    if host.startswith("["):
        host, bracket, rest = host[1:].partition("]")
        if rest or not bracket:
            port = rest[1:] if rest.startswith(":") else ""
    elif host.count(":") == 1:
        host, port = host.split(":")
    port_is_valid = port.isascii() and port.isdigit() and len(port) < 6 and 0 < int(port) < 65536
    if not port_is_valid or len(host.split()) != 1 or "/" in host:
        raise ValueError(
            f"dns_server and {DNS_SERVER_VARIABLE} take host, host:port or [v6]:port, with a port "
            f"from 1 to 65,535, not {text[:80]!r}"
        )
    return host, int(port)


def dns_srv_from_environment() -> str | None:
    if looks_like_a_key(_value_of(DNS_SRV_VARIABLE)):
        raise ValueError(f"{DNS_SRV_VARIABLE} holds an API key: put that in {KEY_VARIABLE}")
    if not re.fullmatch(r"[\w.-]{0,254}", _value_of(DNS_SRV_VARIABLE)):
        raise ValueError(
            f"{DNS_SRV_VARIABLE} must be a domain name, without a scheme or a port. A DNS server's "
            f"address goes in {DNS_SERVER_VARIABLE}"
        )
    return _value_of(DNS_SRV_VARIABLE) or None


def unit_ms_from_environment() -> int | None:
    if not _value_of(UNIT_VARIABLE):
        return None
    if match := re.fullmatch(r"0*([1-9][0-9]{0,8}) ?(?:ms)?", _value_of(UNIT_VARIABLE).lower()):
        return int(match[1])
    raise ValueError(f"{UNIT_VARIABLE} must be a whole number of milliseconds above 0, such as 80")


def _value_of(variable: str) -> str:
    """Without what an environment file leaves around it.

    It could be a misplaced key, so callers keep it out of their messages and their locals.
    """
    return os.environ.get(variable, "").strip(_LEFT_AROUND_A_VALUE)
