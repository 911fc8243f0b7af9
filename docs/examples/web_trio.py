"""The middleware around a bare ASGI application, on trio. Run:

RATELIMITLY_AUTH_KEY=redis://localhost hypercorn --worker-class trio web_trio:app
"""

import json
from urllib.parse import parse_qs

from ratelimitly import Limit
from ratelimitly.asgi import RateLimitMiddleware
from ratelimitly.trio import Client
from ratelimitly.web import by_address, by_header, decision_of

results = Limit("search-results", "50/minute")
others = Limit("others", "600/minute")
caller = by_header("X-API-Key", fallback=by_address())


def limits(request):
    if request.path == "/health":
        return "exempt"
    if request.path == "/search":
        # A bad count raises ValueError, so the caller gets 400. A count of 0 still costs 1.
        count = int(parse_qs(request.query).get("count", ["10"])[0])
        return [results.per(caller(request)).cost(count or 1)]
    return [others.per(caller(request))]


async def service(scope, receive, send):
    if scope["type"] != "http":
        return
    decision = decision_of(scope)
    answer = {"left": decision.limits[0].remaining} if decision else {}
    headers = [(b"content-type", b"application/json")]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": json.dumps(answer).encode()})


# Nothing else starts this client, so the middleware runs it from start-up to shutdown.
app = RateLimitMiddleware(
    service, client=Client(), limits=limits, on_unavailable="local", rate_headers=True
)
