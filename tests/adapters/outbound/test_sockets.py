"""The three sync transports against one HTTP server on loopback."""

import socketserver
import threading
from collections import Counter
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qsl, urlsplit

import httpx
import httpx2
import pytest
import requests

import ratelimitly.outbound.httpx
import ratelimitly.outbound.httpx2
from ratelimitly import ClientClosed, Denied, HeldBack, Limit, TimedOut
from ratelimitly.flow import AsyncGate, Gate
from ratelimitly.outbound.requests import Adapter
from ratelimitly_core.testing import Partition
from tests.adapters.test_gate import Recorder
from tests.adapters.virtual import sync_client, trio_client

API = Limit("api", "2/minute")


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.server.seen[self.command] += 1
        headers = {"Content-Length": "5", **dict(parse_qsl(urlsplit(self.path).query))}
        self.send_response(int(headers.pop("status", 200)))
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()
        self.close_connection = headers["Content-Length"] != "5"
        if self.command == "GET":
            self.wfile.write(b"hello")

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@contextmanager
def serving():
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.daemon_threads, server.seen = True, Counter()
        server.url = f"http://127.0.0.1:{server.server_address[1]}/"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def server():
    with serving() as server:
        yield server


class Httpx:
    def __init__(self, library, module):
        self.library, self.make = library, module.Transport
        self.timeout, self.unsent = library.PoolTimeout, library.ConnectError
        self.cut_short = library.RemoteProtocolError

    def session(self, **options):
        # Without TLS, and so without the time that loading certificates takes.
        transport = self.make(transport=self.library.HTTPTransport(verify=False), **options)
        return self.library.Client(transport=transport, timeout=None, follow_redirects=True)

    def stream(self, session, url):
        return session.send(session.build_request("GET", url), stream=True)

    def read(self, response):
        return response.read()


class Requests:
    make, timeout, unsent = Adapter, requests.ConnectTimeout, requests.ConnectionError
    cut_short = requests.exceptions.ChunkedEncodingError

    def session(self, **options):
        session = requests.Session()
        session.trust_env = False
        session.mount("http://", Adapter(**options))
        return session

    def stream(self, session, url):
        return session.get(url, stream=True)

    def read(self, response):
        return response.content


LIBRARIES = {
    "httpx": Httpx(httpx, ratelimitly.outbound.httpx),
    "httpx2": Httpx(httpx2, ratelimitly.outbound.httpx2),
    "requests": Requests(),
}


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
    assert strategy.outcomes == ["succeeded", "succeeded", "abandoned", "succeeded"]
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


@pytest.mark.parametrize("status", [429, 503])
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
    inner = "adapter" if library.make is Adapter else "transport"
    for name, value in [
        ("client", trio_client()),
        ("client", requests.Session()),
        ("limits", "10/second"),
        ("limits", [10]),
        ("on_no_decision", "allow"),
        ("gate", AsyncGate(Recorder())),
        ("max_retry_after", -1),
        (inner, object()),
    ]:
        with pytest.raises((TypeError, ValueError), match=f"{name} must"):
            library.make(**{**good, name: value})
    with pytest.raises(TypeError, match="on_no_decision"):
        library.make(client=sync_client(), limits=[API])


def test_the_second_request_of_digest_authentication_pays_too(server):
    client = sync_client()
    challenge = {"status": 401, "WWW-Authenticate": 'Digest realm="r", nonce="n"'}
    with Requests().session(client=client, limits=API, on_no_decision="fail") as session:
        session.get(server.url, params=challenge, auth=requests.auth.HTTPDigestAuth("a", "b"))
    assert server.seen["GET"] == 2 and not client.check(API)


def test_a_dropped_stream_of_requests_frees_its_slot(server, strategy):
    options = {"client": sync_client(), "limits": [], "on_no_decision": "fail"}
    with Requests().session(gate=Gate(strategy), **options) as session:
        session.get(server.url, stream=True)
        assert session.get(server.url, timeout=(5, 30)).ok
    assert strategy.in_flight == 0
