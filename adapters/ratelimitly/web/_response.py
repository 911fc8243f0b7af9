"""From a decision to a status and headers."""

import re
import string
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from http import HTTPStatus
from math import ceil
from urllib.parse import quote

from ratelimitly_core import Decision, NoDecision
from ratelimitly_core._checks import require_int, text_or_bytes

Headers = list[tuple[str, str]]

_HEADER_NAME = re.compile(r"[0-9A-Za-z!#$%&'*+.^_`|~-]+")
_SAFE_IN_VALUES = string.punctuation + " "
_PHRASES = {status.value: status.phrase for status in HTTPStatus}
_STATUSES_WITHOUT_BODY = (204, 304)


@dataclass(frozen=True)
class Response:
    """What is sent in place of the application's response.

    Control and non-ASCII characters in header values are percent-encoded.
    """

    status: int
    body: bytes | str = b""
    _: KW_ONLY
    headers: Mapping[str, str] = field(default_factory=dict)
    content_type: str = "text/plain; charset=utf-8"

    def __post_init__(self) -> None:
        require_int("status", self.status, 200, 599)
        text_or_bytes("body", self.body)
        self.__dict__.update(
            headers={
                require_header_name(name): _escape(value)
                for name, value in dict(self.headers).items()
            },
            content_type=_escape(self.content_type),
        )


def response_for(outcome: Decision | NoDecision, *, rate_headers: bool = False) -> Response:
    """429 for a rate denial, and 503 for a failed guard or for no decision.

    `Retry-After` is an estimate. It is left out when waiting can't help.
    """
    if isinstance(outcome, NoDecision):
        return plain_response(503, {"Retry-After": "1"})
    if not isinstance(outcome, Decision):
        raise TypeError(
            f"outcome must be a Decision or a NoDecision, not {type(outcome).__name__}: "
            "for a Denied, pass its decision"
        )
    if outcome:
        raise ValueError("a grant needs no refusal: call response_for() only `if not decision`")
    headers = rate_limit_headers(outcome) if rate_headers else {}
    if (retry_after := outcome.retry_after) is not None:
        headers["Retry-After"] = str(max(1, ceil(retry_after)))
    within_limits = all(each.passed for each in outcome.limits)
    return plain_response(503 if within_limits else 429, headers)


def rate_limit_headers(decision: Decision) -> dict[str, str]:
    """`X-RateLimit-Limit` and `-Remaining`, of a limit that denied or else of the emptiest."""
    if not (outcomes := decision.limits):
        return {}
    tightest = min(outcomes, key=lambda each: (each.passed, each.remaining))
    return {
        "X-RateLimit-Limit": str(tightest.limit.capacity),
        "X-RateLimit-Remaining": str(tightest.remaining),
    }


def plain_response(status: int, headers: Mapping[str, str]) -> Response:
    return Response(status, f"{_PHRASES[status]}\n", headers=headers)


def status_line(response: Response) -> str:
    return f"{response.status:d} {_PHRASES.get(response.status, 'Refused')}"


def render(response: Response, method: str) -> tuple[Headers, bytes]:
    """Every header to send, and the body."""
    headers = {name.lower(): (name, value) for name, value in response.headers.items()}
    if response.status in _STATUSES_WITHOUT_BODY:
        return list(headers.values()), b""
    body = text_or_bytes("body", response.body)
    headers.setdefault("content-type", ("Content-Type", response.content_type))
    headers["content-length"] = "Content-Length", str(len(body))
    return list(headers.values()), b"" if method == "HEAD" else body


def require_header_name(name: str) -> str:
    if not isinstance(name, str):
        raise TypeError(f"a header's name must be a str, not {type(name).__name__}")
    if not _HEADER_NAME.fullmatch(name):
        raise ValueError(f"{name!a} is not a header's name: use letters, digits and hyphens")
    return name


def _escape(value: str) -> str:
    if not isinstance(value, str):
        raise TypeError(f"a header's value must be a str, not {type(value).__name__}")
    return quote(value, _SAFE_IN_VALUES, errors="backslashreplace").strip()
