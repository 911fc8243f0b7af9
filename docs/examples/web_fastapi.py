"""FastAPI on uvicorn. With the variables that `ratelimitly serve` prints, run:

uvicorn web_fastapi:app
"""

import asyncio
from contextlib import asynccontextmanager

from fastapi import FastAPI, Request
from web_rules import POLICY, limits, on_unavailable

from ratelimitly.asgi import RateLimitMiddleware
from ratelimitly.asyncio import Client
from ratelimitly.web import decision_of

client = Client(policy=POLICY)


@asynccontextmanager
async def lifespan(app):
    async with client:
        yield


app = FastAPI(lifespan=lifespan)
app.add_middleware(
    RateLimitMiddleware,
    client=client,
    limits=limits,
    on_unavailable=on_unavailable,
    rate_headers=True,
)


@app.get("/health")
async def health():
    return {}


@app.post("/signup")
async def signup():
    return {"welcome": True}


@app.get("/search")
async def search(request: Request):
    return {"results_left": decision_of(request.scope).limits[0].remaining}


@app.get("/report")
async def report(work_ms: int = 0):
    await asyncio.sleep(work_ms / 1000)  # stands for a query to the warehouse
    return {"rows": []}
