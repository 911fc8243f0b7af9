"""The judge behind the middlewares and the framework integrations, and what it takes and gives."""

from ._books import MiddlewareStatistics
from ._check import Check
from ._judge import AsyncJudge, Judge
from ._keys import by_address, by_header
from ._request import Request, decision_of
from ._response import Response, rate_limit_headers, response_for
from ._verdict import Verdict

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
    "response_for",
]
