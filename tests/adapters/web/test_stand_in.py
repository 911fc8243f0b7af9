"""What a judge remembers for an outage, and what it logs of one, in virtual time."""

from ratelimitly import Limit, NoServers
from ratelimitly.blocking import Client
from ratelimitly.testing import SimulatedClient
from ratelimitly.web import Judge
from ratelimitly_core.testing import Cluster, Simulation
from ratelimitly_core.web.outages import OutageLog

from .helpers import environ_for

RATES = Limit.many("api", "200/day; 2/hour")


def new_judge(client, **options):
    judge, environ = Judge(client=client, on_unavailable="local", **options), environ_for()
    return lambda *limits: judge.decide(environ, limits).refusal is None


def test_it_forgets_none_of_8300_callers(caplog):
    is_served = new_judge(client := Client("memory://"))
    callers = [[rate.per(number).cost(2) for rate in RATES] for number in range(8300)]
    assert all(is_served(*each) for each in callers)
    client.close()
    assert not any(is_served(*each) for each in callers[::83])
    assert "forgotten" not in caplog.text


def test_expired_buckets_go_before_a_live_one_and_an_eviction_is_logged(caplog):
    client = SimulatedClient(Simulation(Cluster(1), checked=False))
    is_served = new_judge(client, max_local_buckets=100)
    live, brief = Limit("live", "1/day"), Limit("brief", "1/minute")
    assert is_served(live)
    for crowd in range(3):
        assert all(is_served(brief.per(crowd, number)) for number in range(99))
        client.sleep(61)
    client.close()
    assert not is_served(live)
    assert "forgotten" not in caplog.text
    assert all(is_served(brief.per(number)) for number in range(100))
    assert caplog.text.count("raise max_local_buckets") == 1


def test_a_store_that_flickers_does_not_fill_the_log_or_hide_a_long_outage():
    lines = []
    log = OutageLog("deny", lines.append)
    for now_ms in range(0, 10_000, 100):
        log.begin(NoServers(), now_ms)
        log.end(now_ms + 50)
    assert len(lines) == 6
    for now_ms in range(10_000, 100_000, 1000):
        log.begin(NoServers(), now_ms)
    assert len(lines) == 7 and "gets 503" in lines[-1]
