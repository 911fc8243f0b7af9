"""The three sync libraries, attached and with a transport, against HTTP servers on loopback."""

from contextlib import closing
from functools import partial

import httpx
import httpx2
import pytest
import requests
from requests.adapters import HTTPAdapter
from urllib3 import Retry

import ratelimitly.outbound.httpx
import ratelimitly.outbound.httpx2
import ratelimitly.outbound.requests
from ratelimitly import ClientClosed, Denied, HeldBack, Limit, TimedOut
from ratelimitly.blocking import Client
from ratelimitly.flow import AsyncGate, Gate
from ratelimitly.outbound import decision_of
from ratelimitly_core.testing import Partition
from tests.adapters.outbound.server import serving
from tests.adapters.test_gate import Recorder
from tests.adapters.virtual import sync_client, trio_client

API = Limit("api", "2/minute")


@pytest.fixture
def server():
    with serving() as server:
        yield server


class Httpx:
    def __init__(self, library, is_attached):
        self.library, self.is_attached = library, is_attached
        self.ours = getattr(ratelimitly.outbound, library.__name__)
        self.timeout, self.unsent = library.PoolTimeout, library.ConnectError
        self.cut_short = library.RemoteProtocolError

    def plain(self, **options):
        # Without TLS, and so without the time that loading certificates takes.
        defaults = {"verify": False, "trust_env": False, "timeout": None, "follow_redirects": True}
        return self.library.Client(**{**defaults, **options})

    def session(self, **options):
        if self.is_attached:
            return self.ours.attach(self.plain(), **options)
        inner = self.library.HTTPTransport(verify=False)
        return self.plain(transport=self.ours.Transport(transport=inner, **options))

    def stream(self, session, url):
        return session.send(session.build_request("GET", url), stream=True)

    def read(self, response):
        return response.read()


class Requests:
    ours = ratelimitly.outbound.requests
    timeout, unsent = requests.ConnectTimeout, requests.ConnectionError
    cut_short = requests.exceptions.ChunkedEncodingError

    def __init__(self, is_attached):
        self.is_attached = is_attached

    def plain(self, proxy=None):
        session = requests.Session()
        session.trust_env, session.proxies = False, {"http": proxy} if proxy else {}
        return session

    def session(self, **options):
        session = self.plain()
        if self.is_attached:
            return self.ours.attach(session, **options)
        session.mount("http://", self.ours.Adapter(**options))
        return session

    def stream(self, session, url):
        return session.get(url, stream=True)

    def read(self, response):
        return response.content


LIBRARIES = {
    "httpx": Httpx(httpx, True),
    "httpx2": Httpx(httpx2, True),
    "requests": Requests(True),
    "httpx-transport": Httpx(httpx, False),
    "httpx2-transport": Httpx(httpx2, False),
    "requests-adapter": Requests(False),
}


def only(*names):
    return pytest.mark.parametrize("library", names, indirect=True)


attached = only("httpx", "httpx2", "requests")


@pytest.fixture(params=LIBRARIES)
def library(request):
    return LIBRARIES[request.param]


@pytest.fixture
def strategy():
    return Recorder()


@pytest.fixture
def open_session(library, strategy):
    def open_session(**options):
        defaults = {"client": sync_client(), "limits": [], "on_no_decision": "fail"}
        return library.session(**{"gate": Gate(strategy), **defaults, **options})

    return open_session


def test_a_request_waits_for_its_grant_within_its_timeout(library, open_session, server, strategy):
    client = sync_client()
    with open_session(client=client, limits=[API]) as session:
        assert [session.get(server.url).text for _ in range(2)] == ["hello"] * 2
        with pytest.raises(library.timeout, match="api") as caught:
            session.get(server.url + "?key=secret", timeout=5)
        assert isinstance(caught.value.__cause__, Denied) and "secret" not in str(caught.value)
        assert client.monotonic() < 6 and server.seen["GET"] == 2
        assert session.get(server.url).status_code == 200
    assert 60 <= client.monotonic() < 62
    assert (strategy.outcomes.count("succeeded"), strategy.in_flight) == (3, 0)
    assert "failed" not in strategy.outcomes
    assert client.check(Limit("still-open", "1/second"))


def test_limits_may_depend_on_the_request_and_each_redirect_pays(open_session, server):
    client = sync_client()
    limits = {"GET": API, "HEAD": None}
    with open_session(client=client, limits=lambda request: limits[request.method]) as session:
        for _ in range(3):
            session.head(server.url)
        assert client.simulation.requests_sent == 0
        assert session.get(server.url + "?status=302&Location=/").status_code == 200
    assert not client.check(API)


@attached
@pytest.mark.parametrize("status", [429, 503, 529, 403])
def test_an_overload_counts_and_holds_only_its_origin(
    status, library, open_session, server, strategy
):
    with open_session() as session, serving() as other:
        assert session.get(f"{server.url}?status={status}&Retry-After=50").status_code == status
        assert session.get(f"{other.url}?status=500&Retry-After=50").status_code == 500
        with pytest.raises(library.timeout, match="Retry-After") as caught:
            session.get(server.url, timeout=0.01)
        assert session.get(other.url).status_code == 200
    assert isinstance(caught.value.__cause__, HeldBack)
    assert (server.seen["GET"], strategy.outcomes) == (1, ["failed", "succeeded", "succeeded"])


def test_a_stream_holds_its_slot_until_it_is_read_closed_or_cut(
    library, open_session, server, strategy
):
    with open_session() as session:
        unread = library.stream(session, server.url)
        with closing(unread), pytest.raises(library.timeout, match="1 in flight"):
            session.get(server.url, timeout=0.01)
        response = library.stream(session, server.url)
        assert (strategy.in_flight, library.read(response), strategy.in_flight) == (1, b"hello", 0)
        response = library.stream(session, server.url + "?Content-Length=9")
        with pytest.raises(library.cut_short):
            library.read(response)
        with pytest.raises(library.cut_short):
            session.get(server.url + "?Content-Length=9")
    assert strategy.outcomes == ["succeeded", "succeeded", "failed", "failed"]


@attached
@pytest.mark.parametrize(
    ("error", "outcome"),
    [(KeyboardInterrupt, "abandoned"), (KeyError, "succeeded"), (GeneratorExit, "succeeded")],
)
def test_what_made_the_reader_close_a_stream(
    library, open_session, server, strategy, error, outcome
):
    with (
        open_session() as session,
        pytest.raises(error),
        closing(library.stream(session, server.url)),
    ):
        raise error
    assert strategy.outcomes == [outcome]


def test_a_refused_connection_is_a_failure(library, open_session, strategy):
    with serving() as gone:
        pass
    with open_session() as session, pytest.raises(library.unsent):
        session.get(gone.url)
    assert strategy.outcomes == ["failed"]


def test_the_gates_own_test_of_results_sees_the_response(open_session, server, strategy):
    gate = Gate(strategy, failed_if_returns=lambda response: response.status_code >= 500)
    with open_session(gate=gate) as session:
        session.get(server.url + "?status=502")
    assert strategy.outcomes == ["failed"]


def test_without_a_decision_it_does_as_told(library, open_session, server, caplog):
    client = sync_client(Partition())
    session = open_session(client=client, limits=API)
    with session, pytest.raises(library.unsent, match="not sent") as caught:
        session.get(server.url)
    assert isinstance(caught.value.__cause__, TimedOut) and not server.seen
    with open_session(client=client, limits=API, on_no_decision="send") as session:
        assert [session.get(server.url).status_code for _ in range(3)] == [200] * 3
        client.close()
        with pytest.raises(library.unsent) as caught:
            session.get(server.url)
    assert isinstance(caught.value.__cause__, ClientClosed)
    assert caplog.text.count("on_no_decision='send'") == 1


def test_mistakes_are_named(library):
    good = {"client": sync_client(), "limits": [API], "on_no_decision": "fail"}
    for name, value in [
        ("client", trio_client()),
        ("client", requests.Session()),
        ("limits", "10/second"),
        ("limits", [10]),
        ("on_no_decision", "allow"),
        ("gate", AsyncGate(Recorder())),
        ("max_retry_after", -1),
    ]:
        with pytest.raises((TypeError, ValueError), match=f"{name} must"):
            library.session(**{**good, name: value})
    with pytest.raises(TypeError, match="on_no_decision"):
        library.session(client=sync_client(), limits=[API])


def test_the_wrong_thing_to_limit_is_named():
    good = {"client": sync_client(), "limits": [API], "on_no_decision": "fail"}
    one, three = LIBRARIES["httpx"], LIBRARIES["requests"]
    for message, mistake in [
        ("http_client", partial(one.ours.attach, three.plain())),
        ("session must", partial(three.ours.attach, requests)),
        ("limited already", partial(one.ours.attach, one.session(**good))),
        ("limited already", partial(three.ours.attach, three.session(**good))),
        ("transport must", partial(one.ours.Transport, transport=object())),
        ("adapter must", partial(three.ours.Adapter, adapter=object())),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            mistake(**good)


def test_retry_after_is_waited_out_in_the_clients_time(open_session, server):
    client = sync_client()
    with open_session(client=client) as session:
        for header, seconds in [
            ("Retry-After=5", 5),
            ("retry-after-ms=700&Retry-After=1", 0.7),
            ("retry-after-ms=soon&Retry-After=2", 2),
        ]:
            started = client.monotonic()
            session.get(f"{server.url}?status=429&{header}")
            session.get(server.url)
            assert client.monotonic() - started == pytest.approx(seconds, abs=0.001)


@attached
def test_a_403_without_retry_after_is_no_overload(open_session, server, strategy):
    with open_session() as session:
        session.get(server.url + "?status=403")
    assert strategy.outcomes == ["succeeded"]


@attached
def test_a_429_holds_only_its_credentials_and_a_503_holds_all(library, open_session, server):
    def get(key, query=""):
        return session.get(server.url + query, headers={"X-Api-Key": key}, timeout=20)

    with open_session() as session:
        get("one", "?status=429&Retry-After=30")
        assert get("two").status_code == 200
        with pytest.raises(library.timeout, match="Retry-After"):
            get("one")
        get("two", "?status=503&Retry-After=30")
        with pytest.raises(library.timeout, match="Retry-After"):
            get("three")


@pytest.mark.parametrize("status", [429, 500])
def test_an_unread_failure_leaves_the_only_slot_to_its_retry(
    status, library, open_session, server, strategy
):
    gate = Gate(strategy, failed_if_returns=lambda response: response.status_code == 500)
    with open_session(gate=gate) as session:
        unread = library.stream(session, f"{server.url}?status={status}")
        assert session.get(server.url, timeout=20).status_code == 200
        assert library.read(unread) == b"hello"
    assert strategy.outcomes == ["failed", "succeeded"]


@attached
def test_the_gate_judges_a_streams_error_as_its_reader_gets_it(
    library, open_session, server, strategy
):
    for errors in (KeyError, library.cut_short):
        session = open_session(gate=Gate(strategy, failed_if_raises=errors))
        with session, pytest.raises(library.cut_short):
            library.read(library.stream(session, server.url + "?Content-Length=9"))
    assert strategy.outcomes == ["succeeded", "failed"]


def test_a_responses_grant_can_be_settled(library, open_session, server, request):
    tokens = Limit(request.node.name, "100/hour")
    with Client("memory://") as client:
        with open_session(client=client, limits=tokens.cost(40)) as session:
            response = session.get(server.url + "?status=307&Location=/")
        assert response.elapsed.total_seconds() > 0
        assert client.settle(decision_of(response), tokens.cost(7))
        assert client.settle(decision_of(response.history[0]), tokens.cost(0))
        assert client.peek(tokens).limits[0].used == 7


@attached
def test_a_response_without_a_grant_says_why(library, open_session, server):
    with open_session(
        client=sync_client(Partition()), limits=API, on_no_decision="send"
    ) as session:
        assert decision_of(session.get(server.url)) is None
    with library.plain() as session, pytest.raises(ValueError, match="not limited"):
        decision_of(session.get(server.url))
    with pytest.raises(TypeError, match=r"stream\.response"):
        decision_of(object())


# Proxies, hooks and retries


@attached
def test_attach_limits_a_client_that_has_a_proxy(library, server):
    client = sync_client()
    with serving() as proxy, library.plain(proxy=proxy.url) as session:
        options = {"client": client, "limits": API, "on_no_decision": "fail"}
        assert library.ours.attach(session, **options) is session
        for _ in range(3):
            session.get(server.url)
    assert (proxy.seen["GET"], server.seen["GET"]) == (3, 0) and client.monotonic() >= 60


@only("httpx-transport", "httpx2-transport")
def test_a_transport_obeys_the_environments_proxy(library, server, monkeypatch):
    client = sync_client()
    with serving() as proxy, serving() as exempt:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", exempt.url.rstrip("/"))
        transport = library.ours.Transport(client=client, limits=API, on_no_decision="fail")
        with library.plain(transport=transport) as session:
            response = session.get(server.url + "?Set-Cookie=a%3Db")
            assert (response.text, dict(session.cookies)) == ("hello", {"a": "b"})
            session.get(exempt.url)
    assert [each.seen["GET"] for each in (proxy, server, exempt)] == [1, 0, 1]
    assert not client.check(API)


@only("httpx", "httpx2")
def test_the_users_hooks_and_trace_still_run_and_hide_nothing(library, open_session, server):
    client, events = sync_client(), []
    with open_session(
        client=client, limits=lambda request: API.per(request.headers["who"])
    ) as http:
        http.get(
            server.url, headers={"who": "a"}, extensions={"trace": lambda *e: events.append(e)}
        )
        http.event_hooks["request"].append(lambda request: request.headers.update({"who": "b"}))
        http.event_hooks["response"] = [library.library.Response.raise_for_status]
        with pytest.raises(library.library.HTTPStatusError):
            http.get(server.url + "?status=429&Retry-After=9")
        http.get(server.url)
    assert events[0][0] == "connection.connect_tcp.started"
    assert client.monotonic() >= 9 and not client.check(API.per("b"))


@only("httpx", "httpx2")
def test_what_an_inner_transport_sends_again_is_charged(library, server):
    class Twice(library.library.HTTPTransport):
        def handle_request(self, request):
            super().handle_request(request).close()
            return super().handle_request(request)

    client = sync_client()
    with library.plain(transport=Twice(verify=False)) as session:
        library.ours.attach(session, client=client, limits=API, on_no_decision="fail")
        session.get(server.url)
    assert server.seen["GET"] == 2 and client.peek(API).limits[0].used == 2


@only("requests")
def test_an_adapter_mounted_later_is_limited_and_so_are_its_retries(
    library, open_session, server, strategy
):
    class UsersRetry(Retry):
        def is_retry(self, method, status_code, has_retry_after=False):
            return status_code == 418

    client, url = sync_client(), server.url + "?status=418"
    adapter = HTTPAdapter(max_retries=UsersRetry(2, raise_on_status=False))
    with open_session(client=client, limits=API) as session, library.plain() as unlimited:
        for each in (session, unlimited):
            each.mount(server.url, adapter)
        assert session.get(url).status_code == 418
        assert server.seen["GET"] == 3 and 60 <= client.monotonic() < 62
        with pytest.raises(library.timeout):
            session.get(url, timeout=20)
        assert server.seen["GET"] == 4
        unlimited.get(url)
    assert (server.seen["GET"], strategy.outcomes.count("failed"), strategy.in_flight) == (7, 3, 0)


@only("requests", "requests-adapter")
def test_the_second_request_of_digest_authentication_pays_too(open_session, server):
    client = sync_client()
    challenge = {"status": 401, "WWW-Authenticate": 'Digest realm="r", nonce="n"'}
    with open_session(client=client, limits=API) as session:
        session.get(server.url, params=challenge, auth=requests.auth.HTTPDigestAuth("a", "b"))
    assert server.seen["GET"] == 2 and not client.check(API)


@only("requests")
def test_a_dropped_stream_of_requests_frees_its_slot(open_session, server, strategy):
    with open_session() as session:
        session.get(server.url, stream=True)
        assert session.get(server.url, timeout=(5, 30)).ok
    assert strategy.in_flight == 0
