"""One view of an ASGI scope and a WSGI environ."""

import re
from collections.abc import Mapping
from contextlib import suppress
from operator import itemgetter
from typing import Any
from urllib.parse import urlparse

from ..decision import Decision

DECISION_KEY = "ratelimitly.decision"
# A mount point that the application will strip, although the server doesn't know of it.
ROOT_PATH_KEY = "ratelimitly.root_path"
FORWARDING_HEADERS = "X-Forwarded-For", "Forwarded", "X-Real-IP"

_FORWARDING_IN_ASGI = {name.lower().encode() for name in FORWARDING_HEADERS}
_FORWARDING_IN_WSGI = {f"HTTP_{name.upper().replace('-', '_')}" for name in FORWARDING_HEADERS}
_name_of = itemgetter(0)
_LONGEST_QUOTED_TEXT = 200


class Request:
    """The head of a request, which reads the same under ASGI and WSGI.

    Attributes:
        raw: Its ASGI scope or its WSGI environ.
        native: The framework's own request object in an integration, or else `None`.
    """

    __slots__ = ("_is_wsgi", "native", "raw")

    def __init__(self, raw: Mapping[str, Any], native: Any = None) -> None:
        self.raw: Any = require_raw(raw) if native is None else raw
        self.native = native
        self._is_wsgi = "REQUEST_METHOD" in raw

    @property
    def method(self) -> str:
        """The HTTP method, which is GET for a WebSocket handshake."""
        return str(self.raw.get("REQUEST_METHOD" if self._is_wsgi else "method", "GET"))

    @property
    def path(self) -> str:
        """The path that the application routes by: percent-decoded, and without its mount point.

        Spellings that routers take for the same route come out the same, or a caller could use
        one to escape that route's limits.
        """
        if self._is_wsgi:  # which passes the path's bytes as Latin-1
            encoded: bytes = self.raw.get("PATH_INFO", "").encode("latin-1", "replace")
            path = encoded.decode("utf-8", "replace")
        else:
            path = self.raw["path"]
            root = self.raw.get(ROOT_PATH_KEY, self.raw.get("root_path", "")).rstrip("/")
            if not path.startswith("/"):  # Quart takes a whole URL
                with suppress(ValueError):
                    path = urlparse(path).path
            if f"{path}/".startswith(f"{root}/"):
                path = path.removeprefix(root)
        # Flask and Quart ignore extra slashes in front, and Starlette 0.x a final newline.
        return re.sub("/+", "/", "/" + path.removesuffix("\n"))

    @property
    def query(self) -> str:
        """The query string as it was sent, for `urllib.parse.parse_qs`."""
        if self._is_wsgi:
            return str(self.raw.get("QUERY_STRING", ""))
        return str(self.raw.get("query_string", b""), "latin-1")

    @property
    def peer(self) -> str | None:
        """The address that the server says connected, or `None`, as on a Unix socket."""
        if self._is_wsgi:
            return self.raw.get("REMOTE_ADDR") or None
        return (self.raw.get("client") or [None])[0] or None

    def header(self, name: str) -> str | None:
        """A header's value, by its name in any case. Repeated headers are joined with commas."""
        lines = self._header_lines(name)
        return ",".join(lines) if lines else None

    def _is_forwarded(self) -> bool:
        """Whether it has a header that proxies write. This is asked of every internal request."""
        if self._is_wsgi:
            return not self.raw.keys().isdisjoint(_FORWARDING_IN_WSGI)
        return not _FORWARDING_IN_ASGI.isdisjoint(map(_name_of, self.raw.get("headers", ())))

    def _header_lines(self, name: str) -> list[str]:
        if not self._is_wsgi:
            wanted = name.lower().encode("latin-1")
            headers = self.raw.get("headers", ())
            return [value.decode("latin-1") for key, value in headers if key.lower() == wanted]
        key = name.upper().replace("-", "_")
        if key in ("CONTENT_LENGTH", "CONTENT_TYPE"):
            value = self.raw.get(key) or None  # some servers write "" for a missing one
        else:
            value = self.raw.get(f"HTTP_{key}")
        return [] if value is None else [value]

    def __repr__(self) -> str:
        return f"<Request {quoted(f'{self.method} {self.path}')}>"


def decision_of(raw: Mapping[str, Any]) -> Decision | None:
    """The latest decision on the request with this ASGI scope or WSGI environ.

    It is `None` for an exempt request, and for one that was let through without a decision.
    """
    return require_raw(raw).get(DECISION_KEY)


def quoted(text: str) -> str:
    """Text that may come from a request, made fit for a log line."""
    return ascii(text[:_LONGEST_QUOTED_TEXT])


def require_raw(raw: Mapping[str, Any]) -> Mapping[str, Any]:
    if not isinstance(raw, (dict, Mapping)) or not ("REQUEST_METHOD" in raw or "type" in raw):
        raise TypeError(
            "expected an ASGI scope or a WSGI environ, such as request.scope or request.environ, "
            f"not this {type(raw).__name__}"
        )
    return raw
