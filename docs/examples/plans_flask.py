"""Plans on Flask. Run:

RATELIMITLY_AUTH_KEY=redis://localhost gunicorn --workers 4 --threads 4 'plans_flask:create_app()'
"""

import os

from flask import Blueprint, Flask, abort, g, request

from ratelimitly.blocking import Client
from ratelimitly.web.flask import Limiter

USERS = {"ada": "free", "bob": "free", "eve": "paid"}  # stands for your accounts, by API key
PLANS = {"free": "20/hour", "paid": "1000/hour"}

limiter = Limiter(on_unavailable="local", default_limits="5000/hour", rate_headers=True)
public = Blueprint("public", __name__)
account = Blueprint("account", __name__)


@account.before_request
def sign_in():
    g.user = request.headers.get("X-API-Key")
    if g.user not in USERS:
        abort(401)


@account.get("/orders")
@limiter.limit(lambda: PLANS[USERS[g.user]], key=lambda: g.user, override_defaults=False)
def orders():  # the default still applies, and so counts failed sign-ins by address
    return []


@public.get("/search")
@limiter.limit("10 per 3 seconds")
def search():
    return []


@public.get("/health")
@limiter.exempt
def health():
    return {"worker": os.getpid()}


@public.app_errorhandler(429)
def too_many(error):
    return {"error": error.name}, 429


def create_app():
    app = Flask(__name__)
    limiter.init_app(app, client=Client())
    app.register_blueprint(public)
    app.register_blueprint(account)
    return app
