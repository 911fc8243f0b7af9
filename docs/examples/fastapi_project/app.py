"""A FastAPI application with a module-level client. Run its tests with `pytest`, or serve it:

RATELIMITLY_AUTH_KEY=memory:// uvicorn app:app
"""

from fastapi import FastAPI, HTTPException

from ratelimitly import Limit
from ratelimitly.asgi import RateLimitMiddleware
from ratelimitly.asyncio import Client

REQUESTS = Limit("requests", "5/minute")
EXPORTS = Limit("exports", "1/hour")

# Don't close this client in a lifespan: it would then stay closed after the first test.
client = Client()

app = FastAPI()
app.add_middleware(
    RateLimitMiddleware, client=client, limits=lambda request: [REQUESTS], on_unavailable="deny"
)


@app.get("/search")
async def search():
    return {"results": []}


@app.post("/users/{user}/export")
async def export(user: str):
    if not await client.check(EXPORTS.per(user)):
        raise HTTPException(429, "One export an hour")
    return {"started": True}
