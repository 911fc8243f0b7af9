"""Calls either middleware the way a server would, so that one test serves both."""

import asyncio
import time
from dataclasses import dataclass, field
from wsgiref.util import setup_testing_defaults
from wsgiref.validate import validator

import anyio

import ratelimitly.asyncio
import ratelimitly.blocking
from ratelimitly import Limit, asgi, default_request_policy, wsgi
from ratelimitly.web import decision_of


@dataclass
class Answer:
    status: int = 0
    header_list: list = field(default_factory=list)
    body: bytes = b""

    @property
    def headers(self):
        return dict(self.header_list)


def client_options(cluster, unit_ms=600, **options):
    return {
        "auth_key": cluster.auth_key,
        "policy": default_request_policy(unit_ms),
        "resolver": lambda _: cluster.endpoints,
        **options,
    }


def scope_for(path="/", *, method="GET", headers=(), peer="192.0.2.1", query="", kind="http"):
    scope = {
        "type": kind,
        "path": path,
        "query_string": query.encode(),
        "headers": [(name.lower().encode(), value.encode("latin-1")) for name, value in headers],
        "client": peer and (peer, 4000),
    }
    return {**scope, "method": method} if kind == "http" else scope


def environ_for(path="/", *, method="GET", headers=(), peer="192.0.2.1", query=""):
    environ = {
        "REQUEST_METHOD": method,
        "SCRIPT_NAME": "",
        "PATH_INFO": path.encode().decode("latin-1"),
        "QUERY_STRING": query,
        "REMOTE_ADDR": peer or "",
    }
    for name, value in headers:
        key = "HTTP_" + name.upper().replace("-", "_")
        environ[key] = f"{environ[key]},{value}" if key in environ else value
    setup_testing_defaults(environ)
    return environ


async def messages_from(app, scope, incoming=({"type": "http.request"},)):
    sent, incoming = [], list(incoming)

    async def receive():
        return incoming.pop(0) if incoming else await anyio.sleep_forever()

    async def send(message):
        sent.append(message)

    await app(scope, receive, send)
    return sent


def play(steps):
    """Yields a response's chunks. A number among them is a pause, and an error is raised."""
    for step in steps:
        if isinstance(step, BaseException):
            raise step
        if isinstance(step, bytes):
            yield step
        else:
            time.sleep(step)


class Protocol:
    """A middleware around an application that answers with `status`, `headers` and `steps`."""

    def __init__(self, cluster):
        self.cluster = cluster
        self.status, self.headers, self.steps = 200, [], [b"hello"]
        self.decisions = []
        self.clients = []

    def new_client(self, **options):
        self.clients.append(self.Client(**client_options(self.cluster, **options)))
        return self.clients[-1]

    def cluster_client(self):
        return ratelimitly.blocking.Client(**client_options(self.cluster))

    def wrap(self, limits, *, client=None, on_unavailable="deny", **options):
        self.middleware = self.Middleware(
            self.app,
            client=client or self.new_client(),
            limits=limits,
            on_unavailable=on_unavailable,
            **options,
        )

    def samples(self):
        """Those that the server has. It reads in order, so one more check waits for them."""
        with self.cluster_client() as client:
            client.check(Limit("probe", "1/hour").cost(0))
        return self.cluster.replicas[0].statistics().samples

    def statuses(self, count, *arguments, **options):
        return [self.ask(*arguments, **options).status for _ in range(count)]


class Asgi(Protocol):
    Client = ratelimitly.asyncio.Client
    Middleware = asgi.RateLimitMiddleware

    async def app(self, scope, receive, send):
        self.decisions.append(decision_of(scope))
        headers = [(name.encode(), value.encode()) for name, value in self.headers]
        await send({"type": "http.response.start", "status": self.status, "headers": headers})
        for chunk in play(self.steps):
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
        await send({"type": "http.response.body"})

    def ask(self, *arguments, **options):
        return ask_asgi(self.middleware, *arguments, **options)


class Wsgi(Protocol):
    Client = ratelimitly.blocking.Client
    Middleware = wsgi.RateLimitMiddleware

    def app(self, environ, start_response):
        self.decisions.append(decision_of(environ))
        start_response(f"{self.status} Whatever", [("Content-Type", "text/plain"), *self.headers])
        return play(self.steps)

    def ask(self, *arguments, **options):
        return ask_wsgi(validator(self.middleware), *arguments, **options)


def used(*limits):
    """The tokens that memory:// holds in each of these buckets."""
    with ratelimitly.blocking.Client("memory://") as client:
        return [client.peek(each).limits[0].used for each in limits]


def ask_asgi(app, *arguments, **options):
    start, *rest = asyncio.run(messages_from(app, scope_for(*arguments, **options)))
    headers = [(name.decode().lower(), value.decode()) for name, value in start["headers"]]
    return Answer(start["status"], headers, b"".join(each.get("body", b"") for each in rest))


def ask_wsgi(app, *arguments, **options):
    answer = Answer()

    def start_response(status, headers, exc_info=None):
        assert not answer.status
        answer.status = int(status[:3])
        answer.header_list = [(name.lower(), value) for name, value in headers]

    body = app(environ_for(*arguments, **options), start_response)
    try:
        answer.body = b"".join(body)
    finally:
        if hasattr(body, "close"):
            body.close()
    return answer
