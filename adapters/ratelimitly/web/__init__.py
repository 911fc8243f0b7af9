"""What the middleware in `ratelimitly.asgi` and `ratelimitly.wsgi` take and give."""

from ._keys import by_address, by_header
from ._middleware import Check, MiddlewareStatistics
from ._request import Request, decision_of
from ._response import Response, rate_limit_headers, response_for

__all__ = [
    "Check",
    "MiddlewareStatistics",
    "Request",
    "Response",
    "by_address",
    "by_header",
    "decision_of",
    "rate_limit_headers",
    "response_for",
]
