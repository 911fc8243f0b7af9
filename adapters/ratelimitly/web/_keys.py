"""Functions from a request to the part that `Limit.per` takes."""

from base64 import b64decode, b64encode
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from typing import Any

from ratelimitly_core.checks import require_int
from ratelimitly_core.web.request import Request, quoted

from .._log import Throttle
from ._addresses import (
    Network,
    forwarded_hops,
    is_unix_socket,
    key_for,
    listed_hops,
    read_address,
    read_network,
)
from ._arguments import read_header_name
from ._log import log_sparingly

KeyFunction = Callable[[Request | Mapping[str, Any]], str]

_MOST_HOPS = 64
_LONGEST_ADDRESS = 128
_REMEMBERED_ADDRESSES = 8192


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

    `header` is read from the right, and only as far as trusted proxies wrote it. Either list them
    in `trusted_proxies`, as addresses, networks, or "unix" for a peer on a Unix socket, or say in
    `trusted_hops` how many of them each request passes. One subscriber has a whole IPv6 network,
    so such callers are keyed by their first `ipv6_prefix` bits.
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

    @lru_cache(_REMEMBERED_ADDRESSES)
    def read(text: str) -> tuple[str | None, bool]:
        """An address's key, or `None` if it is no address, and whether it is a trusted proxy's."""
        if (address := read_address(text)) is None:
            return None, trusts_unix and is_unix_socket(text)
        return key_for(address, ipv6_prefix), any(address in network for network in networks)

    def warn(problem: str) -> None:
        log_sparingly(throttle, "", f"{header} {problem}, so its callers share a proxy's bucket")

    def warn_of_entry(entry: str) -> None:
        if is_unix_socket(entry):
            warn("has a hop on a Unix socket that is not trusted (see 'unix' in trusted_proxies)")
        else:
            warn(f"has the entry {quoted(entry.strip())} where a proxy should write an address")

    def behind_listed_proxies(value: str, nearest: str | None) -> str | None:
        for entry in islice(hops_in(value), _MOST_HOPS):
            found, is_trusted = read(entry.strip()[:_LONGEST_ADDRESS])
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

    if header.lower() != "x-forwarded-for" and not (proxies or trusted_hops):
        warn("is not read without trusted_proxies or trusted_hops")
    behind_proxies = behind_counted_proxies if trusted_hops else behind_listed_proxies

    def key(request: Request | Mapping[str, Any]) -> str:
        if type(request) is not Request:
            request = _as_request(request)
        found, is_trusted = read((request.peer or "")[:_LONGEST_ADDRESS])
        may_be_proxy = is_trusted or trusted_hops or (trusts_unix and found is None)
        if may_be_proxy and (value := request.header(header)):
            found = behind_proxies(value, found)
        elif trusted_hops:
            warn(f"is missing although trusted_hops={trusted_hops}")
        return found or "unknown"

    return key


def by_header(name: str, *, fallback: Callable[[Request], str] | None = None) -> KeyFunction:
    """A function from a request, scope or environ to a key for the value of the header `name`.

    Requests without the header are keyed by `fallback`, or else share one key.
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

    return key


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
