"""Flask on gunicorn. With the variables that `ratelimitly serve` prints, run:

gunicorn --workers 4 --worker-class gevent web_flask:app
"""

import os
from contextlib import suppress

import gevent
from flask import Flask, request
from web_rules import POLICY, limits, on_unavailable

from ratelimitly import NoDecision
from ratelimitly.gevent import Client
from ratelimitly.web import decision_of
from ratelimitly.wsgi import RateLimitMiddleware

# Each worker looks the servers up before it serves. That can be slow when all workers start at
# once, so allow it ten seconds.
client = Client(policy=POLICY, dns_wait_ms=10_000)
with suppress(NoDecision):  # an outage must not stop the start
    client.warm_up()

app = Flask(__name__)
app.wsgi_app = RateLimitMiddleware(
    app.wsgi_app,
    client=client,
    limits=limits,
    on_unavailable=on_unavailable,
    rate_headers=True,
)


@app.get("/health")
def health():
    return {"worker": os.getpid()}


@app.post("/signup")
def signup():
    return {"welcome": True}


@app.get("/search")
def search():
    return {"results_left": decision_of(request.environ).limits[0].remaining}


@app.get("/report")
def report():
    gevent.sleep(request.args.get("work_ms", 0, int) / 1000)  # stands for a query to the warehouse
    return {"rows": []}
