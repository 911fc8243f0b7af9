"""What only ASGI has: async callbacks, WebSockets, lifespan and cancellation."""

import asyncio
import subprocess
import sys
from contextlib import asynccontextmanager

import anyio
import pytest
import trio

import ratelimitly.anyio
import ratelimitly.asyncio
import ratelimitly.trio
from ratelimitly import ClientClosed, Guard, Limit
from ratelimitly.asgi import RateLimitMiddleware
from ratelimitly.flow import AsyncFlowControlledClient
from ratelimitly.web import Response
from ratelimitly_core.flow import NoOpRateLimitingStrategy

from .helpers import Asgi, client_options, messages_from, scope_for

ONE = Limit("one", "1/hour")
CONNECT = [{"type": "websocket.connect"}]
STRUCTURED = {
    "trio": ("trio", ratelimitly.trio.Client),
    "anyio-trio": ("trio", ratelimitly.anyio.Client),
    "anyio-asyncio": ("asyncio", ratelimitly.anyio.Client),
    "wrapped": (
        "trio",
        lambda **options: AsyncFlowControlledClient(
            ratelimitly.trio.Client(**options), NoOpRateLimitingStrategy()
        ),
    ),
}
structured = pytest.mark.parametrize(("backend", "make"), STRUCTURED.values(), ids=STRUCTURED)


@pytest.fixture
def web(cluster):
    return Asgi(cluster)


def wrap(app, client, limits=(ONE,), **options):
    return RateLimitMiddleware(app, client=client, limits=limits, on_unavailable="deny", **options)


def test_importing_it_loads_no_runtime_or_framework():
    program = "import sys, ratelimitly.asgi, ratelimitly.wsgi; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    assert "ratelimitly.web" in loaded
    assert not loaded & {"asyncio", "trio", "anyio", "gevent", "starlette", "opentelemetry", "dns"}


def test_a_sync_client_is_refused(web):
    with pytest.raises(TypeError, match="would block the event loop"):
        wrap(web.app, web.cluster_client())


def test_every_callback_may_be_async(web):
    def later(value):
        async def callback(*_):
            await asyncio.sleep(0)
            return value

        return callback

    client = web.new_client(resolver=lambda _: [])
    web.wrap(
        later([ONE]), client=client, on_unavailable=later("local"), respond=later(Response(418))
    )
    assert web.statuses(2) == [200, 418]


def test_waiting_for_decisions_does_not_block_the_loop(web):
    async def main():
        scopes = [scope_for() for _ in range(5)]
        calls = asyncio.gather(*(messages_from(web.middleware, scope) for scope in scopes))
        while client.statistics().in_flight < 5:
            assert not calls.done()
            await asyncio.sleep(0.001)
        return sorted(sent[0]["status"] for sent in await calls)

    web.cluster.replicas[0].delay(200)
    web.wrap([ONE], client=(client := web.new_client()))
    assert asyncio.run(main()) == [200, 429, 429, 429, 429]


def test_a_websocket_handshake_is_limited_and_timed(web):
    async def app(scope, receive, send):
        assert await receive() == CONNECT[0]
        await send({"type": "websocket.accept"})
        await send({"type": "websocket.send", "text": str(web.samples())})

    def shake(**extensions):
        scope = {**scope_for(kind="websocket"), **extensions}
        return asyncio.run(messages_from(middleware, scope, CONNECT))

    middleware = wrap(app, web.new_client(), [ONE, Guard("db", 60_000)], rate_headers=True)
    accept, message = shake()
    assert (b"x-ratelimit-remaining", b"0") in accept["headers"]
    assert message["text"] == "1"
    assert shake() == [{"type": "websocket.close", "code": 1013}]
    start, body = shake(extensions={"websocket.http.response": {}})
    assert (start["type"], start["status"]) == ("websocket.http.response.start", 429)
    assert body == {"type": "websocket.http.response.body", "body": b"Too Many Requests\n"}


def test_other_protocols_pass_through(web):
    async def app(scope, receive, send):
        await send(scope)

    scope = {"type": "future"}
    assert asyncio.run(messages_from(wrap(app, web.new_client()), scope)) == [scope]
    assert web.clients[0].statistics().requests == 0


@pytest.mark.parametrize(("threshold_ms", "samples"), [(10, 1), (60_000, 0)])
def test_a_cancelled_handler_is_reported_only_if_slow(web, threshold_ms, samples):
    async def main():
        async def app(*_):
            cancel_scope.deadline = trio.current_time() + 0.03
            await trio.sleep_forever()

        async with ratelimitly.trio.Client(**client_options(web.cluster)) as client:
            with trio.CancelScope() as cancel_scope:
                await messages_from(wrap(app, client, [Guard("db", threshold_ms)]), scope_for())
        assert cancel_scope.cancelled_caught

    trio.run(main)
    assert web.samples() == samples


@asynccontextmanager
async def served(app):
    """Runs the lifespan protocol around the block, as a server does."""
    to_app, app_inbox = anyio.create_memory_object_stream(1)
    to_server, server_inbox = anyio.create_memory_object_stream(1)
    with to_app, app_inbox, to_server, server_inbox, anyio.fail_after(20):
        async with anyio.create_task_group() as group:
            group.start_soon(app, {"type": "lifespan"}, app_inbox.receive, to_server.send)
            await to_app.send({"type": "lifespan.startup"})
            assert await server_inbox.receive() == {"type": "lifespan.startup.complete"}
            yield
            await to_app.send({"type": "lifespan.shutdown"})
            assert await server_inbox.receive() == {"type": "lifespan.shutdown.complete"}


def with_lifespan(app, lifespan):
    async def outer(scope, receive, send):
        if scope["type"] != "lifespan":
            return await app(scope, receive, send)
        await receive()
        async with lifespan():
            await send({"type": "lifespan.startup.complete"})
            await receive()
        return await send({"type": "lifespan.shutdown.complete"})

    return outer


@structured
@pytest.mark.parametrize("style", ["raises", "returns", "speaks", "starts the client"])
def test_a_structured_client_runs_for_the_life_of_the_server(web, backend, make, style):
    client = make(**client_options(web.cluster))

    async def without_lifespan(scope, receive, send):
        if scope["type"] == "http":
            await web.app(scope, receive, send)
        elif style == "raises":
            raise ValueError("only HTTP")

    @asynccontextmanager
    async def uses_the_client_at_shutdown():
        yield
        assert not await client.check(ONE)

    app = {
        "speaks": with_lifespan(web.app, uses_the_client_at_shutdown),
        "starts the client": with_lifespan(web.app, lambda: client),
    }.get(style, without_lifespan)
    middleware = wrap(app, client)

    async def main():
        async with served(middleware):
            assert client.statistics().endpoints == 1
            assert (await messages_from(middleware, scope_for()))[0]["status"] == 200
        with pytest.raises(ClientClosed):
            await client.check(ONE)

    anyio.run(main, backend=backend)


@structured
def test_a_client_that_was_started_outside_is_left_running(web, backend, make):
    async def main():
        async with make(**client_options(web.cluster)) as client:
            async with served(wrap(with_lifespan(web.app, nothing), client)):
                pass
            assert await client.check(ONE)

    anyio.run(main, backend=backend)


@asynccontextmanager
async def nothing():
    yield


def test_an_asyncio_client_serves_one_lifespan_after_another(web):
    async def status():
        async with served(middleware):
            return (await messages_from(middleware, scope_for()))[0]["status"]

    middleware = wrap(with_lifespan(web.app, nothing), web.new_client())
    assert [asyncio.run(status()) for _ in range(2)] == [200, 429]


def test_an_outage_does_not_stop_the_start(web):
    async def main():
        client = ratelimitly.trio.Client(**client_options(web.cluster, resolver=lambda _: []))
        middleware = wrap(with_lifespan(web.app, nothing), client)
        async with served(middleware):
            return (await messages_from(middleware, scope_for()))[0]["status"]

    assert trio.run(main) == 503


def test_a_crash_at_startup_reaches_the_server(web):
    middleware = wrap(with_lifespan(web.app, lambda: 1 / 0), web.new_client())
    with pytest.raises(ZeroDivisionError):
        asyncio.run(messages_from(middleware, {"type": "lifespan"}, [{"type": "lifespan.startup"}]))


def test_without_lifespan_an_unstarted_client_says_so(web):
    middleware = wrap(web.app, ratelimitly.trio.Client(**client_options(web.cluster)))
    with pytest.raises(RuntimeError, match="not been started"):
        trio.run(messages_from, middleware, scope_for())
