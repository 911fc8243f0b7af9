"""A bare ASGI application on trio. With the variables that `ratelimitly serve` prints, run:

hypercorn --worker-class trio web_trio:app
"""

import json
from urllib.parse import parse_qs

import trio
from web_rules import POLICY, limits, on_unavailable

from ratelimitly.asgi import RateLimitMiddleware
from ratelimitly.trio import Client
from ratelimitly.web import decision_of


async def service(scope, receive, send):
    if scope["type"] != "http":
        return
    answer = {}
    if scope["path"] == "/search":
        answer = {"results_left": decision_of(scope).limits[0].remaining}
    elif scope["path"] == "/report":
        work_ms = int(parse_qs(scope["query_string"]).get(b"work_ms", [0])[0])
        await trio.sleep(work_ms / 1000)  # stands for a query to the warehouse
    headers = [(b"content-type", b"application/json")]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": json.dumps(answer).encode()})


# Nothing else starts this client, so the middleware runs it from start-up to shutdown.
app = RateLimitMiddleware(
    service,
    client=Client(policy=POLICY),
    limits=limits,
    on_unavailable=on_unavailable,
    rate_headers=True,
)
