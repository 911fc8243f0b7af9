"""Plans on FastAPI. Run:

RATELIMITLY_AUTH_KEY=redis://localhost uvicorn --workers 4 plans_fastapi:app
"""

import os
from typing import Annotated

from fastapi import Depends, FastAPI, Header, HTTPException

from ratelimitly import Limit
from ratelimitly.asyncio import Client
from ratelimitly.web.fastapi import Limiter

USERS = {"ada": "free", "bob": "free", "eve": "paid"}  # stands for your accounts, by API key
PLANS = {"free": Limit("fastapi-plan", "20/hour"), "paid": Limit("fastapi-plan", "1000/hour")}

limiter = Limiter(client=Client(), on_unavailable="local", rate_headers=True)
app = FastAPI(dependencies=[limiter.limit("5000/hour")])  # for each route and address
limiter.init_app(app)


async def current_user(x_api_key: Annotated[str, Header()] = ""):
    if x_api_key not in USERS:
        raise HTTPException(401)
    return x_api_key


async def plan_limits(user: Annotated[str, Depends(current_user)]):
    return PLANS[USERS[user]].per(user)


@app.get("/orders", dependencies=[limiter.limit(plan_limits)])
async def orders():
    return []


@app.get("/search", dependencies=[limiter.limit("10 per 3 seconds")])
async def search():
    return []


@app.get("/health")
@limiter.exempt
async def health():
    return {"worker": os.getpid()}
