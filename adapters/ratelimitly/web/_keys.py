"""Functions from a request to the part that `Limit.per` takes."""

import re
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from typing import Any, TypeVar

from ratelimitly_core.checks import require_int
from ratelimitly_core.web.request import FORWARDING_HEADERS, Request, quoted

from .._log import Throttle
from ._addresses import (
    Network,
    forwarded_hops,
    is_internal,
    is_unix_socket,
    key_for,
    listed_hops,
    read_address,
    read_network,
)
from ._arguments import read_header_name
from ._log import log_sparingly, logger

KeyFunction = Callable[[Request | Mapping[str, Any]], str]
_Function = TypeVar("_Function", bound=Callable[..., object])

_MOST_HOPS = 64
_LONGEST_ADDRESS = 128
_REMEMBERED_ADDRESSES = 8192
_UNTRUSTED_PROXY = (
    "a proxy seems to forward these requests, but none is trusted, so all its callers share one "
    'bucket: set address=by_address(trusted_proxies=[...]), which is "ADDRESS" in Django'
)


class ConflictingHeaders(ValueError):
    """The caller's mistake, wherever it is raised."""


def by_address(
    *,
    trusted_proxies: Iterable[str] = (),
    header: str = "X-Forwarded-For",
    ipv6_prefix: int = 64,
    trusted_hops: int = 0,
) -> KeyFunction:
    """A function from a request, scope or environ to the caller's address.

    Behind a proxy, give `trusted_proxies` or `trusted_hops`, or all callers share its bucket.
    Where the header has no address in the right place, the nearest proxy's is used and a warning
    is logged. Callers with no address share one key.

    Args:
        trusted_proxies: Addresses, networks, and "unix" for a peer on a Unix socket. The caller is
            the last entry of `header` that is not listed, provided that the peer is listed.
        header: What the proxies write, such as "X-Real-IP" or "Forwarded".
        ipv6_prefix: One subscriber has a whole IPv6 network, so such callers are keyed by this
            many leading bits. IPv4 callers behind NAT64 keep their own address.
        trusted_hops: How many proxies every request passes. The caller is that entry of `header`,
            counted from the right. Use it only if nobody can go round the proxies.
    """
    if isinstance(trusted_proxies, str):
        raise TypeError("trusted_proxies must be a list, such as ['10.0.0.0/8'], not a str")
    header = read_header_name(header)
    hops_in = forwarded_hops if header.lower() == "forwarded" else listed_hops
    require_int("ipv6_prefix", ipv6_prefix, 1, 128)
    proxies = [str(proxy) for proxy in trusted_proxies]
    if require_int("trusted_hops", trusted_hops, 0, _MOST_HOPS) and proxies:
        raise ValueError("give trusted_proxies or trusted_hops, not both")
    trusts_unix = any(map(is_unix_socket, proxies))
    networks = [_read_proxy(proxy) for proxy in proxies if not is_unix_socket(proxy)]
    throttle = Throttle()
    may_miss_a_proxy = not (proxies or trusted_hops)

    @lru_cache(_REMEMBERED_ADDRESSES)
    def read(text: str) -> tuple[str | None, bool, bool]:
        """An address's key or `None`, whether it is a trusted proxy's, and whether internal."""
        if (address := read_address(text)) is None:
            return None, trusts_unix and is_unix_socket(text), True
        is_trusted = any(address in network for network in networks)
        return key_for(address, ipv6_prefix), is_trusted, is_internal(address)

    def warn(problem: str) -> None:
        log_sparingly(throttle, "", f"{header} {problem}, so its callers share a proxy's bucket")

    def warn_of_entry(entry: str) -> None:
        if is_unix_socket(entry):
            warn("has a hop on a Unix socket that is not trusted (see 'unix' in trusted_proxies)")
        else:
            warn(f"has the entry {quoted(entry.strip())} where a proxy should write an address")

    def behind_listed_proxies(value: str, nearest: str | None) -> str | None:
        for entry in islice(hops_in(value), _MOST_HOPS):
            found, is_trusted, _ = read(entry.strip()[:_LONGEST_ADDRESS])
            nearest = found or nearest
            if not is_trusted:
                if found is None:
                    warn_of_entry(entry)
                break  # whatever is further left can't be vouched for
        return nearest

    def behind_counted_proxies(value: str, nearest: str | None) -> str | None:
        entry = next(islice(hops_in(value), trusted_hops - 1, None), None)
        if entry is None:  # the request went round a proxy, so the caller may have written them
            warn(f"has fewer entries than trusted_hops={trusted_hops}")
        elif found := read(entry.strip()[:_LONGEST_ADDRESS])[0]:
            return found
        else:
            warn_of_entry(entry)
        return nearest

    def warn_of_untrusted_proxy(request: Request) -> None:
        nonlocal may_miss_a_proxy
        values = ",".join(request.header(name) or "" for name in FORWARDING_HEADERS)
        # A server that believes the proxy has made one of the entries the peer.
        if request.peer not in re.split(r'[\s,;="\[\]]+', values):
            may_miss_a_proxy = False
            logger.warning(_UNTRUSTED_PROXY)

    if header.lower() != "x-forwarded-for" and may_miss_a_proxy:
        warn("is not read without trusted_proxies or trusted_hops")
    behind_proxies = behind_counted_proxies if trusted_hops else behind_listed_proxies

    def key(request: Request | Mapping[str, Any]) -> str:
        if type(request) is not Request:
            request = _as_request(request)
        found, is_trusted, is_inside = read((request.peer or "")[:_LONGEST_ADDRESS])
        if may_miss_a_proxy and is_inside and request._is_forwarded():
            warn_of_untrusted_proxy(request)
        may_be_proxy = is_trusted or trusted_hops or (trusts_unix and found is None)
        if may_be_proxy and (value := request.header(header)):
            found = behind_proxies(value, found)
        elif trusted_hops:
            warn(f"is missing although trusted_hops={trusted_hops}")
        return found or "unknown"

    return with_key_of_value(key, lambda value: read(value)[0] or value)


def by_header(name: str, *, fallback: Callable[[Request], str] | None = None) -> KeyFunction:
    """A function from a request, scope or environ to a key for the value of the header `name`.

    Spellings of the same `Authorization` value get the same key. Conflicting copies of the header
    get 400 under ASGI, while WSGI servers join them. A caller can invent values, so also limit by
    address.

    Args:
        name: The header, in any case.
        fallback: Makes the key of requests without the header. Otherwise they share one.
    """
    name = read_header_name(name).lower()
    if fallback is not None and not callable(fallback):
        raise TypeError(f"fallback must be a function, not {type(fallback).__name__}")
    clean = _clean_credentials if name in ("authorization", "proxy-authorization") else str.strip

    def key(request: Request | Mapping[str, Any]) -> str:
        request = _as_request(request)
        values = set(map(clean, request._header_lines(name)))
        if len(values) > 1:
            # The application would accept one of them, and the others could pick the bucket.
            raise ConflictingHeaders(f"the request has conflicting {name} headers")
        if any(values):
            # The name keeps a value from posing as a key of the fallback.
            return f"{name}={values.pop()}"
        return "" if fallback is None else fallback(request)

    return with_key_of_value(key, lambda value: f"{name}={clean(value)}")


def with_key_of_value(function: _Function, key_of_value: Callable[[str], str]) -> _Function:
    """Tell the command line, which has no request, what key a caller's value leads to."""
    vars(function)["key_of_value"] = key_of_value
    return function


def _clean_credentials(line: str) -> str:
    """One spelling for all those that an application takes for the same credentials."""
    words = line.split(None, 1)
    if len(words) < 2:
        return line.strip()
    scheme, credentials = words[0].capitalize(), words[1].strip()
    if scheme == "Basic":
        with suppress(ValueError):  # decoders skip stray characters and spare bits
            credentials = b64encode(b64decode(credentials)).decode()
    return f"{scheme} {credentials}"


def _as_request(request: Request | Mapping[str, Any]) -> Request:
    if isinstance(request, Request):
        return request
    return Request(getattr(request, "META", request))  # which is where Django keeps the environ


def _read_proxy(proxy: str) -> Network:
    try:
        return read_network(proxy)
    except ValueError as error:
        raise ValueError(
            f"trusted_proxies takes addresses, networks like '10.0.0.0/8', and 'unix': {error}"
        ) from None
