"""The judge behind the middlewares and the framework integrations, and what it takes and gives."""

from ratelimitly_core.web.check import Check
from ratelimitly_core.web.request import Request, decision_of
from ratelimitly_core.web.response import Response, rate_limit_headers, response_for
from ratelimitly_core.web.verdict import Verdict

from ._judge import AsyncJudge, Judge, MiddlewareStatistics, reset
from ._keys import by_address, by_header

__all__ = [
    "AsyncJudge",
    "Check",
    "Judge",
    "MiddlewareStatistics",
    "Request",
    "Response",
    "Verdict",
    "by_address",
    "by_header",
    "decision_of",
    "rate_limit_headers",
    "reset",
    "response_for",
]
