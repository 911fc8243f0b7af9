"""Addresses as servers, proxies and settings write them."""

import re
from collections.abc import Iterator
from contextlib import suppress
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

Address = IPv4Address | IPv6Address
Network = IPv4Network | IPv6Network

_MAPPED = IPv6Network("::ffff:0:0/96")
# NAT64 puts an IPv4 caller's address at the end of the first, and somewhere in the second.
_NAT64 = IPv6Network("64:ff9b::/96")
_LOCAL_NAT64 = IPv6Network("64:ff9b:1::/48")
# Where proxies live. Python's `is_private` also holds for the ranges kept for documentation.
_INTERNAL = [
    ip_network(text)
    for text in (
        *("10.0.0.0/8", "100.64.0.0/10", "127.0.0.0/8", "169.254.0.0/16", "172.16.0.0/12"),
        *("192.168.0.0/16", "::1/128", "fc00::/7", "fe80::/10"),
    )
]
_PORT = re.compile(r":[0-9]{1,5}\Z")
# One `name=value` of a Forwarded header and the separator before it, spelled backwards.
_REVERSED_PAIR = re.compile(r'([ \t]*(?:"(?:[^"]|"\\)*"(?!\\))?[^",;]*)([,;]?)')


def is_unix_socket(text: str) -> bool:
    """nginx writes "unix:" for a peer on a Unix socket, and may add the socket's path."""
    return text.strip().partition(":")[0].lower() == "unix"


def is_internal(address: Address) -> bool:
    return any(address in network for network in _INTERNAL)


def read_address(text: str) -> Address | None:
    """Read an address, which some proxies write with a port."""
    text = text.strip()
    if text.startswith("["):
        text = text[1:].partition("]")[0]
    elif text.count(":") == 1:
        text = text.partition(":")[0]
    for spelling in (text, _PORT.sub("", text)):  # some leave out an IPv6 address's brackets
        with suppress(ValueError):
            address = ip_address(spelling)
            return (address.ipv4_mapped or address) if isinstance(address, IPv6Address) else address
    return None


def read_network(text: str) -> Network:
    """Read an address or a network, so that it holds what `read_address` makes of its members."""
    address = None if "/" in text else read_address(text)
    network = ip_network(address or text.strip())
    if isinstance(network, IPv6Network) and network.subnet_of(_MAPPED):
        return IPv4Network((network.network_address.packed[12:], network.prefixlen - 96))
    return network


def key_for(address: Address, ipv6_prefix: int) -> str:
    if isinstance(address, IPv4Address):
        return str(address)
    if address in _NAT64:
        return str(IPv4Address(address.packed[12:]))
    prefix = 128 if address in _LOCAL_NAT64 else ipv6_prefix
    host_bits = 128 - prefix
    return f"{IPv6Address(int(address) >> host_bits << host_bits)}/{prefix}"


def listed_hops(value: str) -> Iterator[str]:
    """The entries of a header such as X-Forwarded-For, the nearest first."""
    return filter(str.strip, reversed(value.split(",")))


def forwarded_hops(value: str) -> Iterator[str]:
    """The `for` of each element of RFC 7239's Forwarded, the nearest first, or "" for none.

    It is read from the right, so that a caller's unclosed quote can't hide what proxies added.
    """
    nodes, is_empty = [], True
    for match in _REVERSED_PAIR.finditer(value[::-1]):
        is_empty = is_empty and not match[1].strip()
        name, _, node = match[1][::-1].partition("=")
        if name.strip().lower() == "for":
            nodes.append(node.strip().strip('"'))
        if match[2] != ";":
            if not is_empty:
                yield nodes[0] if len(nodes) == 1 else ""
            nodes, is_empty = [], True
        if not match[2]:
            return
