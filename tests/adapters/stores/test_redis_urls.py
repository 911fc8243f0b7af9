"""Redis URLs as users paste them, and as they mistype them."""

import datetime
import ipaddress
import sys
import traceback

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from ratelimitly import InvalidKey, Limit, NoDecision
from ratelimitly._stores.redis.location import read_location
from ratelimitly.blocking import Client
from tests.support.redis_server import PATIENT, RedisServer, free_port

ORDERS = Limit("orders", "5/hour")


@pytest.mark.parametrize(
    ("url", "kind", "addresses", "options"),
    [
        ("redis://", "server", [("localhost", 6379)], {}),
        ("VALKEY://cache:7000/3", "server", [("cache", 7000)], {"db": 3}),
        ("redis://[::1]:7000/?decode_responses=True", "server", [("::1", 7000)], {}),
        ("async+redis://u:%40@h", "server", [("h", 6379)], {"username": "u", "password": "@"}),
        ("rediss://:a/b?#@c:@h", "server", [("h", 6379)], {"password": "a/b?#@c:"}),
        ("redis+unix://:pw@/r?db=1", "unix", [], {"path": "/r", "password": "pw", "db": 1}),
        ("valkey+sentinel://a,b:1/main/2", "sentinel", [("a", 26379), ("b", 1)], {"db": 2}),
        ("redis+cluster://a:1, b:2", "cluster", [("a", 1), ("b", 2)], {}),
    ],
)
def test_a_url_is_read(url, kind, addresses, options):
    location = read_location(url)
    own = {"protocol": 2, "socket_timeout": 0.9, "socket_connect_timeout": 0.9}
    assert (location.kind, location.addresses, location.options) == (kind, addresses, own | options)


@pytest.mark.parametrize(
    ("url", "advice"),
    [
        ("postgres://ann:s3cret@db/x", "postgres:// names no store"),
        ("redis+ring://:s3cret@h", "write it as redis://"),
        ("redis:/:s3cret@h", "write it as redis://"),
        ("localhost:6379", "has no scheme"),
        ("redis://ann:s3cret", "a password needs an @"),
        ("redis://:s3cret@h:99999", "a port must be"),
        ("redis://:s3cret@[::1", "write it as"),
        ("redis://:s3cret@h/main", "a database's number"),
        ("redis://:s3cret@a,b", "several hosts"),
        ("redis://h?password=s3cret@x", "%40"),
        ("redis://h?pasword=s3cret", "no option 'pasword'"),
        ("redis://:s3cret@h?ssl_ca_certs=x", "no option 'ssl_ca_certs'"),
        ("redis://:s3cret@h?socket_timeout=soon", "socket_timeout"),
        ("rediss://:s3cret@h?ssl_cert_reqs=maybe", "ssl_cert_reqs"),
        ("redis+sentinel://:s3cret@h", "the primary's name"),
        ("redis+cluster://:s3cret@h/1", "only database 0"),
        ("redis+unix://:s3cret@run/r.sock", "a full path"),
        pytest.param("redis://:s3cret@" + "h" * 10**6, "at most 8,192", id="long"),
    ],
)
def test_a_bad_url_fails_at_once_and_shows_no_password(url, advice):
    with pytest.raises(InvalidKey, match=advice) as caught:
        Client(url)
    below_this_test = caught.tb.tb_next
    shown = traceback.TracebackException(
        InvalidKey, caught.value, below_this_test, capture_locals=True
    )
    assert "s3cret" not in "".join(shown.format())


def test_a_missing_extra_says_what_to_install(monkeypatch):
    monkeypatch.delitem(sys.modules, "ratelimitly._stores.redis.location")
    monkeypatch.setitem(sys.modules, "redis", None)
    with pytest.raises(ImportError, match=r"install ratelimitly-core\[redis\]"):
        Client("redis://:s3cret@127.0.0.1")


def test_the_variable_gives_it_as_an_environment_file_leaves_it(redis_url, monkeypatch):
    monkeypatch.setenv("RATELIMITLY_AUTH_KEY", f'\ufeff"{redis_url}"\r\n')
    with Client(max_in_flight=1, steering=False) as client:
        assert client.check(ORDERS)


def test_prefixes_and_databases_keep_applications_apart(shared_redis, redis_url):
    clients = [
        Client(redis_url),
        Client(redis_url, key_prefix="shop:"),
        Client(f"{redis_url}&key_prefix=blog:"),
        Client(redis_url.replace("?", "/1?")),
    ]
    for client in clients:
        with client:
            assert client.check(ORDERS.per("ann@example.test").cost(5))
    name = f"1:b:{ORDERS.per('ann@example.test').bucket_id.hex()}:5:3600000"
    keys = [f"{prefix}:{name}".encode() for prefix in ("blog", "ratelimitly", "shop")]
    assert sorted(shared_redis.admin.keys()) == keys


def test_a_password_and_a_unix_socket(program):
    with RedisServer("unixsocket r.sock", password="a/b@c", program=program) as server:
        for place in (f"://:a/b@c@{server.address}", f"+unix://:a%2Fb%40c@{server.folder}/r.sock"):
            with Client(f"valkey{place}?{PATIENT}") as client:
                assert client.check(ORDERS.cost(2)) and "b@c" not in repr(client)
                used = client.peek(ORDERS).limits[0].used
        assert used == 4


def write_certificate(folder):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "test")])
    day, address = datetime.timedelta(1), x509.IPAddress(ipaddress.ip_address("127.0.0.1"))
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    builder = builder.add_extension(x509.SubjectAlternativeName([address]), critical=False)
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    (folder / "key").write_bytes(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain))
    (folder / "certificate").write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(pem))


def test_tls_checks_the_servers_certificate(tmp_path):
    write_certificate(tmp_path)
    port = free_port()
    files = f"tls-key-file {tmp_path}/key", f"tls-cert-file {tmp_path}/certificate"
    with RedisServer(f"tls-port {port}", "tls-auth-clients no", *files):
        url = f"rediss://127.0.0.1:{port}?{PATIENT}"
        with Client(url) as client, pytest.raises(NoDecision, match="certificate"):
            client.check(ORDERS)
        with Client(f"{url}&ssl_ca_certs={tmp_path}/certificate") as client:
            granted = [bool(client.check(ORDERS, timeout=20)) for _ in range(6)]
    assert granted == [True] * 5 + [False]
