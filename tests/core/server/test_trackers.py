from hypothesis import given
from hypothesis import strategies as st

from ratelimitly_core import Guard, LatencyGuard, Limit, ServiceLatencyReport
from ratelimitly_core.wire._client import encode_report, encode_samples

from .bench import ROOM, Bench


def test_a_guard_passes_only_below_its_threshold():
    bench = Bench()
    bench.report(Guard("db", 1), 70, 50, 90, 60, 80)
    assert not bench.ask(guards=[Guard("db", 50)]).success
    assert bench.ask(guards=[Guard("db", 51)]).success
    assert bench.replica.statistics().samples == 5


@given(
    st.integers(0, 4),
    st.lists(st.tuples(st.integers(0, 40), st.none() | st.integers(1, 9)), max_size=50),
)
def test_the_latency_is_the_minimum_of_enough_new_samples(needed, steps):
    bench = Bench()
    guard = Guard("db", 5, ttl_ms=100, max_samples=4, min_sample_threshold=needed)
    history = []
    for gap_ms, latency_ms in steps:
        bench.now_ms += gap_ms
        if latency_ms:
            bench.report(guard, latency_ms)
            history.append((bench.now_ms, latency_ms))
        live = [value for at_ms, value in history[-4:] if at_ms > bench.now_ms - 100]
        assert bench.latency(guard) == (min(live, default=0) if len(live) >= needed else 0)


def test_the_key_caps_the_samples_kept():
    bench = Bench(latency_buffer_size_max=2)
    guard = Guard("db", 5, max_samples=100, min_sample_threshold=1)
    bench.report(guard, 1, 8, 9)
    assert bench.latency(guard) == 8


def test_a_tracker_past_the_quota_is_not_stored():
    bench = Bench(latency_services_max=1)
    first, second = (Guard(name, 5, ttl_ms=100, min_sample_threshold=1) for name in "ab")
    bench.report(first, 7)
    bench.report(second, 8)
    assert (bench.latency(first), bench.latency(second)) == (7, 0)
    bench.now_ms = 100
    bench.report(second, 8)
    assert (bench.latency(first), bench.latency(second)) == (0, 8)


def test_a_tracker_without_room_for_samples_reads_zero():
    bench = Bench()
    samples = encode_samples([ServiceLatencyReport(bytes(16), 9, 1000, 0, 0)], ROOM)
    bench.deliver(bench.seal(encode_report(samples)))
    assert bench.latency(LatencyGuard(bytes(16), 5, 1000, 0, 0)) == 0


def test_labels_past_the_quota_count_as_overflow():
    bench = Bench(metrics_labels_max=2)
    for label in ("a", b"\xff", "c", "a", "d", None):
        bench.ask(Limit("x", "1/s"), label=label)
    assert dict(bench.replica.statistics().labels) == {"a": 2, "\\xff": 1, "overflow": 2}
