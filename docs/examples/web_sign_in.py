"""A sign-in that counts only failures, and forgets them after a success. Run:

RATELIMITLY_AUTH_KEY=redis://localhost gunicorn --workers 4 --threads 8 web_sign_in:app
"""

import os

from flask import Flask, abort, request
from werkzeug.security import check_password_hash, generate_password_hash

from ratelimitly.blocking import Client
from ratelimitly.web.flask import Limiter

PASSWORDS = {"ada": generate_password_hash("engine")}  # stands for your accounts
NOBODY = generate_password_hash(os.urandom(16).hex())

app = Flask(__name__)
limiter = Limiter(app, client=Client(), on_unavailable="local")


def username():
    return request.form.get("username", "").strip().casefold()


def failed(status):
    return status == 401


# The token is taken before the password is checked, so simultaneous guesses can't slip through.
@app.post("/sign-in")
@limiter.limit("50/hour", charge_if=failed)  # for each address
@limiter.limit("5/hour", key=username, name="account", charge_if=failed)
def sign_in():
    password_hash = PASSWORDS.get(username(), NOBODY)
    if not check_password_hash(password_hash, request.form.get("password", "")):
        abort(401)
    # Not the address's count, or a guesser could clear it by signing in to an account of their own.
    limiter.reset("account")
    return {"welcome": username()}


@app.get("/health")
def health():
    return {"worker": os.getpid()}
