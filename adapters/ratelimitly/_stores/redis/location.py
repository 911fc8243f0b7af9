"""A Redis URL, read, and the connections that it leads to. No message shows its password."""

import re
from dataclasses import dataclass, field
from typing import Any, Literal
from urllib.parse import unquote, urlsplit

import redis
from redis.backoff import NoBackoff
from redis.connection import AbstractConnection, parse_url
from redis.retry import Retry

from ratelimitly_core import InvalidKey

Address = tuple[str, int]

_DEFAULT_SECONDS = 0.9
_SCHEME = re.compile(r"(?:async\+)?(?:redis|valkey)(s?)(?:\+(unix|sentinel|cluster))?")
_FORMS = (
    "redis://host:port/db, rediss:// for TLS, redis+unix:///path, "
    "redis+sentinel://host:port,host:port/name or redis+cluster://host:port,host:port"
)
# A URL that is shared with other code may have these. We hold connections, and never repeat a call.
_IGNORED_OPTIONS = (
    "decode_responses",
    "health_check_interval",
    "max_connections",
    "protocol",
    "retry_on_error",
    "retry_on_timeout",
    "timeout",
)


@dataclass(frozen=True)
class Location:
    kind: Literal["server", "unix", "sentinel", "cluster"]
    name: str
    """The URL without its credentials and options."""

    addresses: list[Address]
    primary_name: str
    key_prefix: str | None
    connection_class: type[AbstractConnection]
    options: dict[str, Any] = field(repr=False)
    sentinel_password: str | None = field(repr=False)

    @property
    def seconds(self) -> float:
        """The longest that a call takes."""
        return float(self.options["socket_timeout"])

    @property
    def uses_tls(self) -> bool:
        return self.connection_class is redis.SSLConnection

    def name_of(self, address: Address | None) -> str:
        if self.kind == "cluster" and address is not None:
            return f"the cluster's node {address[0]}:{address[1]}"
        return self.name

    def new_connection(self, address: Address | None) -> AbstractConnection:
        """It is not yet connected. Without an address, the sentinels are asked, if it has any."""
        if self.kind == "unix":
            return self.connection_class(**self.options)
        host, port = address or self._ask_sentinels()
        options = {"host": host, "port": port, **self.options}
        return self.connection_class(**options)

    def without_password(self, text: str) -> str:
        """A server that doesn't know `AUTH` quotes its arguments."""
        for password in filter(None, (self.options.get("password"), self.sentinel_password)):
            text = text.replace(f"'{password}'", "'...'")
        return text

    def _ask_sentinels(self) -> Address:
        """Sentinels often have the servers' password, and as often none."""
        credentials = {name: self.options.get(name) for name in ("username", "password")}
        if self.sentinel_password:
            return self._find_primary(password=self.sentinel_password)
        try:
            return self._find_primary(**credentials)
        except redis.RedisError:
            if not credentials["password"]:
                raise
        return self._find_primary()

    def _find_primary(self, **credentials: Any) -> Address:
        options = {name: value for name, value in self.options.items() if name.startswith("ssl")}
        options |= credentials | {
            "ssl": self.uses_tls,
            "socket_timeout": self.seconds / 3,  # so that a silent one leaves time for the next
            "socket_connect_timeout": self.seconds / 3,
            "retry": Retry(NoBackoff(), 0),
            "protocol": 2,
        }
        sentinel: Any = redis.Sentinel(self.addresses, sentinel_kwargs=options)
        try:
            host, port = sentinel.discover_master(self.primary_name)
            return host, port
        finally:
            for each in sentinel.sentinels:
                each.close()


class _Malformed(Exception):
    """Its message holds no part of the URL that could be secret."""


def read_location(url: str) -> Location:
    try:
        return _read(url)
    except _Malformed as error:
        cause = str(error)
    except ValueError:  # whose message may quote the URL
        cause = f"write it as {_FORMS}"
    del url
    # Raised out here, so that no frame in its traceback holds the URL.
    raise InvalidKey(f"The Redis URL can't be read: {cause}.")


def _read(url: str) -> Location:
    scheme, _, rest = url.partition("://")
    if not (match := _SCHEME.fullmatch(scheme.lower())):
        raise _Malformed(f"write it as {_FORMS}")
    kind: Any = match[2] or "server"
    # Split by hand, so that a password with / ? # or @ in it works as it was typed.
    credentials, _, rest = ("", "", rest) if rest.startswith("/") else rest.rpartition("@")
    if re.search(r"\?\w+=", credentials):
        raise _Malformed("write an @ in an option as %40, and a ? in a password as %3F")
    hosts, path, query = (parts := urlsplit(f"//{rest}")).netloc, parts.path, parts.query

    primary_name = ""
    if kind == "sentinel":
        primary_name, _, path = path.strip("/").partition("/")
        if not primary_name:
            raise _Malformed("add the primary's name, as in redis+sentinel://host:26379/name")
    if kind == "unix":
        if hosts or not path:
            raise _Malformed("give a full path, as in redis+unix:///run/redis.sock")
        addresses, plain_url = [], f"unix://{path}?{query}"
    else:
        if not re.fullmatch(r"[0-9]{0,9}", path := path.strip("/")):
            raise _Malformed("after the host comes only a database's number, as in /0")
        default_port = 26379 if kind == "sentinel" else 6379
        addresses = [_read_address(each, default_port) for each in hosts.split(",")]
        if kind == "server" and len(addresses) > 1:
            raise _Malformed("several hosts need redis+cluster:// or redis+sentinel://")
        plain_url = f"redis{match[1]}:///{path}?{query}"

    try:
        options = parse_url(plain_url)
    except ValueError as error:  # it names the option, and not the value
        raise _Malformed(str(error).rstrip(".")) from None
    username, _, password = credentials.partition(":")
    typed = {"username": unquote(username), "password": unquote(password)}
    options |= {name: value for name, value in typed.items() if value}
    options = {name: value for name, value in options.items() if name not in _IGNORED_OPTIONS}
    options = {"socket_timeout": _DEFAULT_SECONDS, "protocol": 2, **options}
    options.setdefault("socket_connect_timeout", options["socket_timeout"])
    location = Location(
        kind=kind,
        name=f"{scheme.lower()}://{hosts}{parts.path}",
        addresses=addresses,
        primary_name=unquote(primary_name),
        key_prefix=options.pop("key_prefix", None),
        connection_class=options.pop("connection_class", redis.Connection),
        sentinel_password=options.pop("sentinel_password", None),
        options=options,
    )
    _check_options(location)
    return location


def _read_address(text: str, default_port: int) -> Address:
    parts = urlsplit(f"//{text.strip()}")
    try:
        port = parts.port
    except ValueError:
        raise _Malformed(
            "a port must be a number up to 65,535, and a password needs an @"
        ) from None
    return parts.hostname or "localhost", port or default_port


def _check_options(location: Location) -> None:
    if not 0 < location.seconds <= 3600:
        raise _Malformed("socket_timeout must be a number of seconds above 0")
    if location.kind == "cluster" and location.options.get("db"):
        raise _Malformed("a cluster has only database 0")
    try:
        location.new_connection(("localhost", 0))
    except TypeError as error:
        # The first name in quotes: Python 3.13 goes on to suggest another.
        name = str(error).partition("'")[2].partition("'")[0][:40]
        raise _Malformed(f"redis-py has no option {name!r} for this scheme") from None
    except redis.RedisError:
        raise _Malformed("redis-py refuses one of its options, such as ssl_cert_reqs") from None
