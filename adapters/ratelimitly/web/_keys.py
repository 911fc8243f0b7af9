"""Functions from a request to the part that `Limit.per` takes."""

from collections.abc import Callable, Iterable, Mapping
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network
from typing import Any

from ratelimitly_core._checks import require_int

from ._request import Request
from ._response import require_header_name

KeyFunction = Callable[[Request | Mapping[str, Any]], str]

_UNIX_SOCKET = "unix"


def by_address(
    *,
    trusted_proxies: Iterable[str] = (),
    header: str = "X-Forwarded-For",
    ipv6_prefix: int = 64,
) -> KeyFunction:
    """A function from a request, scope or environ to the caller's address.

    `header` is read from the right, and only as far as `trusted_proxies` wrote it. Those are
    addresses, networks, or "unix" for a peer that has no address. One subscriber has a whole
    IPv6 network, so such callers are keyed by their first `ipv6_prefix` bits.
    """
    if isinstance(trusted_proxies, str):
        raise TypeError("trusted_proxies must be a list, such as ['10.0.0.0/8'], not a str")
    if require_header_name(header).lower() == "forwarded":
        raise ValueError("header must hold plain addresses, as X-Forwarded-For and X-Real-IP do")
    host_bits = 128 - require_int("ipv6_prefix", ipv6_prefix, 1, 128)
    proxies = list(trusted_proxies)
    networks = [_parse_network(proxy) for proxy in proxies if proxy != _UNIX_SOCKET]

    def is_trusted(address: IPv4Address | IPv6Address | None) -> bool:
        if address is None:
            return _UNIX_SOCKET in proxies
        return any(address in network for network in networks)

    def key(request: Request | Mapping[str, Any]) -> str:
        request = _as_request(request)
        address = _parse_address(request.peer or "")
        if is_trusted(address):
            for entry in reversed((request.header(header) or "").split(",")):
                forwarded = _parse_address(entry.strip())
                if forwarded is None:
                    break  # whatever is further left can't be vouched for
                address = forwarded
                if not is_trusted(address):
                    break
        if isinstance(address, IPv6Address):
            return f"{IPv6Address(int(address) >> host_bits << host_bits)}/{ipv6_prefix}"
        return "unknown" if address is None else str(address)

    return key


def by_header(name: str, *, fallback: Callable[[Request], str] | None = None) -> KeyFunction:
    """A function from a request, scope or environ to a key for the value of the header `name`.

    Requests without the header are keyed by `fallback`, or else share one key.
    """
    name = require_header_name(name).lower()
    if fallback is not None and not callable(fallback):
        raise TypeError(f"fallback must be a function, not {type(fallback).__name__}")

    def key(request: Request | Mapping[str, Any]) -> str:
        request = _as_request(request)
        values = {line.strip() for line in request._header_lines(name)}
        if len(values) > 1:
            # The application would accept one of them, and the others could pick the bucket.
            raise ValueError(f"the request has conflicting {name} headers")
        if any(values):
            # The name keeps a value from posing as a key of the fallback.
            return f"{name}={values.pop()}"
        return "" if fallback is None else fallback(request)

    return key


def _as_request(request: Request | Mapping[str, Any]) -> Request:
    return request if isinstance(request, Request) else Request(request)


def _parse_network(proxy: str) -> IPv4Network | IPv6Network:
    try:
        return ip_network(str(proxy))
    except ValueError as error:
        raise ValueError(
            f"trusted_proxies takes addresses, networks like '10.0.0.0/8', and 'unix': {error}"
        ) from None


def _parse_address(text: str) -> IPv4Address | IPv6Address | None:
    """Read an address, which some proxies write with a port."""
    if text.startswith("["):
        text = text[1:].partition("]")[0]
    elif text.count(":") == 1:
        text = text.partition(":")[0]
    try:
        address = ip_address(text)
    except ValueError:
        return None
    return (address.ipv4_mapped or address) if isinstance(address, IPv6Address) else address
