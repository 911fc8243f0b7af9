"""From a decision to a status and headers."""

import re
import string
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from http import HTTPStatus
from math import ceil
from typing import NamedTuple
from urllib.parse import quote

from ..checks import require_int, text_or_bytes
from ..decision import Decision, LimitOutcome
from ..errors import NoDecision

Headers = list[tuple[str, str]]

_HEADER_NAME = re.compile(r"[0-9A-Za-z!#$%&'*+.^_`|~-]+")
_SAFE_IN_VALUES = string.punctuation + " "
_PHRASES = {status.value: status.phrase for status in HTTPStatus}
_STATUSES_WITHOUT_BODY = (204, 304)


@dataclass(frozen=True)
class Response:
    """What is sent in place of the application's response.

    Attributes:
        status: From 200 to 599.
        body: Text is sent as UTF-8.
        headers: Control and non-ASCII characters in their values are percent-encoded.
        content_type: Used unless `headers` has one.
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

    `Retry-After` is the decision's `retry_after`. It is left out when waiting can't help.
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
    return refusal_of(outcome, outcome._repeat_ms(), headers)


def refusal_of(denial: Decision, wait_ms: float | None, headers: Mapping[str, str]) -> Response:
    if wait_ms is not None and denial.denied_by:
        headers = {**headers, "Retry-After": str(max(1, ceil(wait_ms / 1000)))}
    within_limits = all(each.passed for each in denial.limits)
    return plain_response(503 if within_limits else 429, headers)


def rate_limit_headers(decision: Decision) -> dict[str, str]:
    """`X-RateLimit-Limit` and `-Remaining`, of a limit that denied or else of the emptiest."""
    outcomes = decision.limits
    return count_headers(min(outcomes, key=room_left)) if outcomes else {}


def room_left(outcome: LimitOutcome) -> tuple[bool, int, int]:
    """Least for the tightest limit: one that denied, then the emptiest, then the slowest."""
    return outcome.passed, outcome.remaining, -outcome.limit.window_size_ms


def count_headers(outcome: LimitOutcome) -> dict[str, str]:
    return {
        "X-RateLimit-Limit": str(outcome.limit.capacity),
        "X-RateLimit-Remaining": str(outcome.remaining),
    }


class RateStatus(NamedTuple):
    """What the reset headers are made from."""

    tightest: LimitOutcome
    outcomes: Sequence[LimitOutcome]
    reset_ms: float
    unix_ms: float


def _x_ratelimit_headers(status: RateStatus) -> dict[str, str]:
    reset = ceil((status.unix_ms + status.reset_ms) / 1000)
    return {**count_headers(status.tightest), "X-RateLimit-Reset": str(reset)}


def _draft_8_headers(status: RateStatus) -> dict[str, str]:
    """A policy is named by its rate, as a limit's name is the application's own affair."""
    policies = {}
    for limit in (outcome.limit for outcome in status.outcomes):
        seconds, fraction = divmod(limit.window_size_ms, 1000)
        window = "" if fraction else f";w={seconds}"
        policies[limit.rate] = f'"{limit.rate}";q={limit.capacity}{window}'
    tightest, reset = status.tightest, ceil(status.reset_ms / 1000)
    return {
        "RateLimit-Policy": ", ".join(policies.values()),
        "RateLimit": f'"{tightest.limit.rate}";r={tightest.remaining};t={reset}',
    }


ResetHeaders = Callable[[RateStatus], dict[str, str]]
_RESET_HEADERS = {"x-ratelimit": _x_ratelimit_headers, "draft-8": _draft_8_headers}


def read_reset_headers(styles: str | Iterable[str]) -> list[ResetHeaders]:
    names = [styles] if isinstance(styles, str) or not isinstance(styles, Iterable) else styles
    try:
        return [_RESET_HEADERS[str(name).strip().lower()] for name in names]
    except KeyError as error:
        raise ValueError(
            f"reset_headers takes 'x-ratelimit', 'draft-8' or a list of them, not {error}"
        ) from None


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
