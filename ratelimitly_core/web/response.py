"""From a decision to a status and headers."""

import re
import string
from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from http import HTTPStatus
from math import ceil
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
    return count_headers(min(outcomes, key=tightness)) if outcomes else {}


def tightness(outcome: LimitOutcome) -> tuple[bool, int, int]:
    """Least for the tightest limit: one that denied, then the emptiest, then the slowest."""
    return outcome.passed, outcome.remaining, -outcome.limit.window_size_ms


def count_headers(outcome: LimitOutcome) -> dict[str, str]:
    return {
        "X-RateLimit-Limit": str(outcome.limit.capacity),
        "X-RateLimit-Remaining": str(outcome.remaining),
    }


def _x_ratelimit_headers(outcome: LimitOutcome, reset_ms: float, unix_ms: float) -> dict[str, str]:
    return {**count_headers(outcome), "X-RateLimit-Reset": str(ceil((unix_ms + reset_ms) / 1000))}


def _draft_8_headers(outcome: LimitOutcome, reset_ms: float, unix_ms: float) -> dict[str, str]:
    limit = outcome.limit
    policy = f'"{limit.rate}"'  # and not the limit's name, which is the application's own affair
    seconds, fraction = divmod(limit.window_size_ms, 1000)
    return {
        "RateLimit-Policy": f"{policy};q={limit.capacity}" + ("" if fraction else f";w={seconds}"),
        "RateLimit": f"{policy};r={outcome.remaining};t={ceil(reset_ms / 1000)}",
    }


ResetHeaders = Callable[[LimitOutcome, float, float], dict[str, str]]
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
