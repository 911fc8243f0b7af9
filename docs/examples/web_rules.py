"""The rules of the three web examples. The same functions serve ASGI and WSGI."""

from urllib.parse import parse_qs

from ratelimitly import Guard, Limit, default_request_policy
from ratelimitly.web import Check, by_address, by_header

# This waits long enough for a busy laptop. For production, `ratelimitly doctor` suggests unit_ms.
POLICY = default_request_policy(unit_ms=200)

signups = Limit("signups", "100/hour")  # shared by all callers
results = Limit("search-results", "50/minute")
others = Limit("others", "600/minute")
warehouse = Guard("warehouse", threshold_ms=100, ttl_ms=2000, min_sample_threshold=3)
caller = by_header("X-API-Key", fallback=by_address())


def limits(request):
    if request.path == "/health":
        return "exempt"
    if request.path == "/signup":
        return Check(signups, label="signup")
    if request.path == "/search":
        # A bad count raises ValueError, so the caller gets 400. A count of 0 still costs 1.
        count = int(parse_qs(request.query).get("count", ["10"])[0])
        return Check(results.per(caller(request)).cost(count or 1), label="search")
    if request.path == "/report":
        return Check(warehouse, label="report")
    return [others.per(caller(request))]


def on_unavailable(request, error):
    return {"/signup": "deny", "/search": "local"}.get(request.path, "allow")
