import itertools
import math
from types import SimpleNamespace

import pytest

from ratelimitly_core import flow
from ratelimitly_core.flow import AskQuota, CancelBatch, RetryLater, SendBatch

from .helpers import FourMethods, RecordedMetrics, blocks, configuration, hand_back


class Bench:
    """A machine, its clock, and a destination that answers at once or when told to."""

    def __init__(self, *, instant=False, machine=(), **changes):
        options = {"random": lambda: 1.0, "size_of": lambda _: 4} | dict(machine)
        self.machine = flow.SinkWriterMachine(configuration(**changes), **options)
        self.instant, self.now_ms = instant, 0
        self.batches, self.cancelled, self.asked = [], [], []

    @property
    def sent(self):
        return list(itertools.chain(*self.batches))

    def pump(self):
        while events := self.machine.events(now_ms=self.now_ms):
            for event in events:
                match event:
                    case SendBatch(batch_id, records):
                        assert batch_id == len(self.batches)
                        self.batches.append(records)
                        if self.instant:
                            self.machine.complete(batch_id, now_ms=self.now_ms)
                    case CancelBatch(batch_id):
                        self.cancelled.append(batch_id)
                    case AskQuota(records):
                        self.asked.append(records)

    def write(self, records):
        for record in records:
            if self.machine.write(record, now_ms=self.now_ms):
                self.pump()
        return self

    def run_until(self, end_ms):
        while (deadline := self.machine.deadline_ms) is not None and deadline <= end_ms:
            assert deadline > self.now_ms
            self.now_ms = deadline
            self.pump()
        self.now_ms = end_ms

    def answer(self, batch_id, outcome=None):
        if isinstance(outcome, BaseException):
            self.machine.fail(batch_id, outcome, now_ms=self.now_ms)
        else:
            self.machine.complete(batch_id, outcome, now_ms=self.now_ms)
        self.pump()


def unpaced(**options):
    return Bench(rate_limiting_strategy=flow.NoOpRateLimitingStrategy(), **options)


class TestKnownAnswers:
    def test_full_batches_go_and_the_rest_waits_for_a_flush(self):
        bench = Bench(instant=True).write(range(23))
        assert (bench.sent, bench.machine.snapshot()) == (list(range(20)), [20, 21, 22])
        mark = bench.machine.flush()
        assert not bench.machine.is_flushed(mark)
        bench.pump()
        assert bench.sent == list(range(23))
        assert bench.machine.is_flushed(mark)

    def test_byte_limit(self):
        bench = Bench(instant=True, max_batch_size_in_bytes=30)
        for i in range(100):
            assert len(bench.write([i]).sent) == 7 * (i // 7)

    def test_buffer_time(self):
        bench = Bench(instant=True, max_time_in_buffer_ms=100, max_in_flight_requests=20)
        for i in range(98):
            bench.run_until(i)
            bench.write([i])
        bench.run_until(99)
        assert len(bench.sent) == 90
        bench.run_until(190)
        assert len(bench.sent) == 98
        assert bench.machine.deadline_ms is None


class TestBatching:
    def test_a_batch_stops_at_the_first_record_that_does_not_fit(self):
        bench = Bench(instant=True, max_batch_size_in_bytes=30, machine={"size_of": int})
        bench.machine.restore([10, 25, 5, 1], now_ms=0)
        bench.pump()
        assert bench.batches == [[10], [25, 5]]

    @pytest.mark.parametrize(
        ("size", "message"), [(31, "max_record_size_in_bytes"), (-1, "size_of"), (1.5, "size_of")]
    )
    def test_a_bad_record_leaves_the_rest_untouched(self, size, message):
        bench = Bench(machine={"size_of": lambda record: record}).write([1, 2])
        with pytest.raises((TypeError, ValueError), match=message):
            bench.write([size])
        with pytest.raises((TypeError, ValueError), match=message):
            bench.machine.restore([3, size], now_ms=0)
        assert bench.machine.snapshot() == [1, 2]

    def test_the_buffer_is_bounded(self):
        bench = Bench().write(range(110))
        with pytest.raises(RuntimeError, match="full"):
            bench.write([110])
        bench.answer(0)
        assert bench.machine.room == 10

    def test_the_writer_caps_requests_even_with_no_op(self):
        assert len(unpaced(max_in_flight_requests=3).write(range(100)).batches) == 3

    def test_the_default_strategy_starts_at_one_batch_and_grows(self):
        bench = Bench(max_in_flight_requests=3).write(range(100))
        in_flight = []
        for batch_id in range(4):
            in_flight.append(bench.machine.statistics().in_flight_requests)
            bench.answer(batch_id)
        assert in_flight == [1, 2, 3, 3]

    def test_the_strategy_hears_the_real_size_of_every_attempt(self):
        strategy = FourMethods()
        bench = Bench(rate_limiting_strategy=strategy).write(range(10))
        bench.answer(0, [4, 5])
        bench.run_until(100)
        assert strategy.starts == [(10, 0), (2, pytest.approx(75, abs=25))]

    def test_a_strategy_with_four_methods_is_asked_again_at_intervals(self):
        strategy = FourMethods(gap_ms=95)
        Bench(instant=True, rate_limiting_strategy=strategy).write(range(30)).run_until(500)
        assert strategy.starts == [(10, 0), (10, 100), (10, 200)]

    def test_a_token_bucket_sets_the_timer(self):
        strategy = flow.TokenBucketRateLimitingStrategy(5, 10)
        bench = Bench(instant=True, rate_limiting_strategy=strategy).write(range(20))
        bench.run_until(1000)
        assert len(bench.sent) == 15

    def test_flush_does_not_wait_for_later_records(self):
        bench = Bench().write([0])
        mark = bench.machine.flush()
        bench.pump()
        bench.write([1]).answer(0)
        assert bench.machine.is_flushed(mark)
        assert bench.sent == [0]

    def test_restoring_arms_the_timer(self):
        first = Bench().write(range(13))
        bench = Bench(instant=True)
        bench.machine.restore(first.machine.snapshot(), now_ms=0)
        bench.pump()
        bench.run_until(1000)
        assert bench.sent == list(range(13))


class TestDefaults:
    def machine(self, **settings):
        config = flow.AsyncSinkWriterConfiguration(**settings)
        return flow.SinkWriterMachine(config, random=lambda: 0)

    def test_any_object_is_a_record_and_one_batch_goes_at_a_time(self):
        machine = self.machine()
        assert machine.room == 10_000
        machine.restore(range(1200), now_ms=0)
        assert machine.events(now_ms=0) == [SendBatch(0, list(range(500)))]

    def test_the_buffer_follows_a_large_batch(self):
        assert self.machine(max_batch_size=50_000).room == 100_000

    @pytest.mark.parametrize("limit", ["max_batch_size_in_bytes", "max_record_size_in_bytes"])
    def test_either_limit_on_bytes_can_be_set_alone(self, limit):
        machine = self.machine(**{limit: 5})
        assert machine.measure(b"12345") == 5
        with pytest.raises(ValueError, match=limit):
            machine.measure(b"123456")


class TestRetries:
    @pytest.mark.parametrize(
        "answer", [(3,), {3}, {"id": 3}.values(), filter(None, [3]), (n for n in [3])]
    )
    def test_may_be_named_by_any_collection_or_lazily(self, answer):
        bench = unpaced().write(range(10))
        bench.answer(0, answer)
        assert (bench.machine.error, bench.machine.snapshot()) == (None, [3])

    @pytest.mark.parametrize(
        "error", [RetryLater(5), RetryLater("5"), ExceptionGroup("", [RetryLater(0.5)])]
    )
    def test_a_wait_in_place_of_records_points_to_retry_after(self, error):
        bench = unpaced().write(range(10))
        bench.answer(0, error)
        assert "RetryLater(retry_after=" in str(bench.machine.error)
        assert bench.machine.error.undelivered_records == list(range(10))

    def test_go_to_the_head_in_order_after_a_back_off(self):
        bench = unpaced().write(range(30))
        bench.answer(0, [7, 2])
        bench.run_until(99)
        assert len(bench.batches) == 1
        bench.run_until(100)
        assert bench.batches[1] == [2, 7, *range(10, 18)]
        assert bench.machine.statistics() == flow.SinkStatistics(
            buffered=12, in_flight=10, in_flight_requests=1, delivered=8, retried=2, handed_back=0
        )

    def test_from_several_batches_merge_in_order(self):
        bench = unpaced(max_in_flight_requests=2).write(range(20))
        bench.answer(1, [11, 15])
        bench.answer(0, [3])
        bench.run_until(100)
        assert bench.batches[2] == [3, 11, 15]

    def test_stray_failures_share_one_slot_and_failed_batches_hold_theirs(self):
        bench = unpaced(max_in_flight_requests=3).write(range(100))
        bench.answer(0, [0])
        bench.answer(1, [10])
        assert len(bench.batches) == 4
        bench.answer(2, RetryLater())
        bench.answer(3, RetryLater())
        assert len(bench.batches) == 4

    @pytest.mark.parametrize(("jitter", "scale"), [(1.0, 1), (0.0, 0.5)])
    def test_back_off_doubles_to_its_cap_with_jitter(self, jitter, scale):
        bench = unpaced(max_retry_backoff_ms=500, machine={"random": lambda: jitter})
        bench.write(range(10))
        for batch_id, wait_ms in enumerate([100, 200, 400, 500, 500]):
            bench.answer(batch_id, [0])
            assert bench.machine.deadline_ms == bench.now_ms + wait_ms * scale
            bench.run_until(bench.machine.deadline_ms)

    def test_retry_after_pauses_every_slot(self):
        bench = unpaced(max_in_flight_requests=5).write(range(10))
        bench.answer(0, RetryLater([9], retry_after=2))
        bench.write(range(10, 30)).run_until(1999)
        assert len(bench.batches) == 1
        bench.run_until(2000)
        assert bench.batches[1][:2] == [9, 10]

    @pytest.mark.parametrize(
        ("value", "wait_ms"),
        [
            *((value, 120_000) for value in (120, "120", " 120 ", b"120")),
            ("1.5", 1500),
            *(
                (value, 100)
                for value in (-0.3, "-5", 0, math.nan, "nan", "", "soon", b"\xff", None)
            ),
            *((value, 86_400_000) for value in (math.inf, 10**400, "9" * 5000)),
        ],
        ids=lambda value: repr(value)[:12],
    )
    def test_no_retry_after_stops_the_writer(self, value, wait_ms):
        bench = unpaced().write(range(10))
        bench.answer(0, RetryLater(retry_after=value))
        bench.run_until(wait_ms - 1)
        assert len(bench.batches) == 1
        bench.run_until(wait_ms)
        assert len(bench.batches) == 2

    @pytest.mark.parametrize(
        ("error", "wait_ms"),
        [
            (ConnectionResetError(), 100),
            (ExceptionGroup("", [OSError(), ExceptionGroup("", [TimeoutError()])]), 100),
            (ExceptionGroup("", [OSError(), RetryLater([3], retry_after=2)]), 2000),
        ],
    )
    def test_retry_on_retries_the_whole_batch(self, error, wait_ms):
        bench = unpaced(retry_on=(OSError,)).write(range(10))
        bench.answer(0, error)
        bench.run_until(wait_ms - 1)
        assert len(bench.batches) == 1
        bench.run_until(wait_ms)
        assert bench.batches[1] == bench.batches[0]

    def test_copies_of_unhashable_records_are_matched_by_equality(self):
        bench = unpaced().write({"id": i % 5} for i in range(10))
        bench.answer(0, ({"id": i} for i in (4, 1, 1)))
        assert bench.machine.snapshot() == [{"id": 1}, {"id": 1}, {"id": 4}]

    def test_send_may_change_its_list(self):
        bench = unpaced().write(range(10))
        del bench.batches[0][:8]
        bench.answer(0, bench.batches[0])
        assert bench.machine.snapshot() == [8, 9]

    def test_a_timeout_retries_whole_and_the_first_outcome_counts(self):
        bench = unpaced(request_timeout_ms=500).write(range(10))
        bench.run_until(500)
        bench.answer(0)
        bench.answer(0, KeyError())
        bench.run_until(600)
        assert (bench.cancelled, bench.batches[1]) == ([0], list(range(10)))


class TestGivingUp:
    @pytest.mark.parametrize(
        ("outcome", "message"),
        [
            (KeyError("boom"), "send raised KeyError: 'boom'"),
            (ExceptionGroup("", [RetryLater(), KeyError("boom")]), "send raised KeyError"),
            ([99], "not in its batch"),
            ([1, 1], "more copies"),
            (itertools.count(), "not in its batch"),
            (True, "None or a list"),
            ("ok", "not str"),
            ({1: "failed"}, "not dict"),
        ],
    )
    def test_a_bad_outcome_stops_the_writer_and_loses_nothing(self, outcome, message):
        strategy = flow.CongestionControlRateLimitingStrategy(2, 20, flow.AIMDScalingStrategy(20))
        bench = Bench(max_in_flight_requests=2, rate_limiting_strategy=strategy).write(range(25))
        bench.answer(0, outcome)
        machine = bench.machine
        assert message in str(machine.error)
        assert machine.error.undelivered_records == machine.snapshot() == list(range(25))
        assert (bench.cancelled, machine.room, machine.deadline_ms) == ([0, 1], 0, None)
        assert not blocks(strategy, 20)
        with pytest.raises(RuntimeError, match="stopped"):
            machine.restore([1], now_ms=0)

    def test_a_timeout_can_be_fatal(self):
        bench = Bench(fail_on_timeout=True).write(range(10))
        bench.run_until(30_000)
        assert isinstance(bench.machine.error.__cause__, TimeoutError)

    def test_a_destination_that_always_hangs_ends_in_a_clear_error(self):
        bench = unpaced(max_attempts=3).write(range(10))
        bench.run_until(10**6)
        assert len(bench.batches) == 3
        assert "max_attempts (3)" in str(bench.machine.error)
        assert "request_timeout_ms" in str(bench.machine.error)

    def test_the_callback_takes_spent_records_and_the_writer_goes_on(self):
        taken = []
        bench = unpaced(max_attempts=2, machine={"on_undelivered": lambda r, _: taken.append(r)})
        bench.write(range(19)).answer(0, [3])
        bench.run_until(100)
        bench.answer(1, [3, 10])
        hand_back(bench.machine, 100)
        assert (taken, bench.machine.error, bench.machine.snapshot()) == ([[3]], None, [10])
        bench.machine.stop("closed", now_ms=100)
        bench.machine.stop("again", now_ms=100)
        hand_back(bench.machine, 100)
        assert (taken, bench.machine.error.undelivered_records) == ([[3], [10]], [])
        assert (bench.machine.snapshot(), bench.machine.statistics().handed_back) == ([], 2)

    @pytest.mark.parametrize("outcome", [[3], KeyError()])
    def test_a_failing_callback_leaves_the_records_on_the_error(self, outcome):
        bench = Bench(max_attempts=1, machine={"on_undelivered": lambda *_: 1 / 0})
        bench.write(range(10)).answer(0, outcome)
        hand_back(bench.machine)
        with pytest.raises(flow.SinkError, match="on_undelivered") as caught:
            raise bench.machine.error
        assert 3 in caught.value.undelivered_records

    @pytest.mark.parametrize("ready_ms", [None, 0])
    def test_a_strategy_that_would_hang_or_spin_stops_the_writer(self, ready_ms):
        strategy = flow.NoOpRateLimitingStrategy()
        strategy.should_block, strategy.ready_at_ms = lambda *_: True, lambda *_: ready_ms
        error = Bench(rate_limiting_strategy=strategy).write(range(10)).machine.error
        assert "would never end" in str(error)
        assert error.undelivered_records == list(range(10))

    @pytest.mark.parametrize("wrap", [lambda inner: inner, flow.MultiTierRateLimitingStrategy])
    @pytest.mark.parametrize(("window", "sizes"), [(5, [5, 5]), (1, [1] * 10)])
    def test_a_strategy_that_blocks_its_own_maximum_gets_smaller_batches(self, wrap, window, sizes):
        strategy = SimpleNamespace(
            register_in_flight_request=lambda *_: None,
            register_completed_request=lambda *_: None,
            should_block=lambda request, now_ms: now_ms < 50 or request.batch_size > window,
            get_max_batch_size=lambda _: 10,
        )
        bench = Bench(instant=True, rate_limiting_strategy=wrap(strategy)).write(range(10))
        bench.machine.flush()
        bench.run_until(49)
        assert bench.sent == []
        bench.run_until(50)
        assert (bench.sent, list(map(len, bench.batches))) == (list(range(10)), sizes)

    @pytest.mark.parametrize(("gap_ms", "warnings"), [(9_990, 0), (10_020, 1), (math.inf, 1)])
    def test_a_long_block_with_nothing_in_flight_is_logged_once(self, gap_ms, warnings):
        bench = Bench(instant=True, rate_limiting_strategy=FourMethods(gap_ms)).write(range(50))
        bench.run_until(35_000)
        assert (len(bench.machine.take_notices()), bench.machine.error) == (warnings, None)

    def test_a_strategy_that_raises_loses_nothing(self):
        strategy = flow.NoOpRateLimitingStrategy()
        strategy.register_completed_request = lambda *_: 1 / 0
        bench = Bench(max_in_flight_requests=2, rate_limiting_strategy=strategy).write(range(20))
        bench.answer(0, [9])
        assert isinstance(bench.machine.error.__cause__, ZeroDivisionError)
        assert bench.machine.snapshot() == list(range(9, 20))


class TestDeferredCallbacks:
    @pytest.fixture
    def bench(self):
        def take(records, error):
            bench.taken.append((records, str(error)))

        bench = unpaced(max_attempts=1, max_in_flight_requests=2, machine={"on_undelivered": take})
        bench.taken = []
        return bench.write(range(20))

    def test_records_stay_until_the_hand_back_is_finished(self, bench):
        machine = bench.machine
        mark = machine.flush()
        bench.answer(0, [3, 4])
        bench.answer(1, [15])
        call = machine.take_hand_back()
        assert (bench.taken, machine.take_hand_back()) == ([], None)
        assert (machine.snapshot(), machine.room) == ([3, 4, 15], 97)
        call()
        machine.finish_hand_back(now_ms=0)
        assert not machine.is_flushed(mark)
        machine.take_hand_back()()
        machine.finish_hand_back(now_ms=0)
        assert [records for records, _ in bench.taken] == [[3, 4], [15]]
        assert (machine.is_flushed(mark), machine.room, machine.error) == (True, 100, None)
        with pytest.raises(RuntimeError, match="take_hand_back"):
            machine.finish_hand_back(now_ms=0)

    def test_a_refusal_keeps_every_record(self, bench):
        bench.answer(0, [3])
        bench.machine.take_hand_back()
        bench.machine.finish_hand_back(OSError("disk full"), now_ms=0)
        assert bench.machine.error.undelivered_records == [3, *range(10, 20)]
        assert bench.machine.take_hand_back() is None

    def test_a_stop_hands_back_the_rest_and_late_records_once(self, bench):
        machine = bench.machine
        bench.answer(0, [3])
        call = machine.take_hand_back()
        machine.stop("closed", now_ms=0)
        machine.add(20, 4, now_ms=0)
        assert machine.error.undelivered_records == [3, *range(10, 21)]
        while call:
            call()
            machine.finish_hand_back(now_ms=0)
            call = machine.take_hand_back()
        assert bench.taken[1:] == [(list(range(10, 21)), "closed")]
        assert (machine.error.undelivered_records, machine.statistics().handed_back) == ([], 12)

    def test_listeners_wait_for_their_notices(self):
        metrics = RecordedMetrics()
        bucket = flow.TokenBucketRateLimitingStrategy(10, 1)
        strategy = flow.MetricsEnabledRateLimitingStrategy(bucket, metrics)
        bench = Bench(rate_limiting_strategy=strategy)
        bench.write(range(20)).answer(0)
        assert (metrics.counters, metrics.histograms) == ({}, {})
        for notice in bench.machine.take_notices():
            notice()
        assert metrics.counters == {"requests_allowed": 1, "requests_blocked": 1}
        assert metrics.histograms == {"request_latency": [0]}


class TestQuota:
    @pytest.fixture
    def bench(self):
        return unpaced(max_in_flight_requests=5, machine={"quota_records": 8}).write(range(12))

    def grant(self, bench):
        bench.machine.grant()
        bench.pump()

    def deny(self, bench, **answer):
        bench.machine.deny(now_ms=bench.now_ms, **answer)
        bench.pump()

    def test_every_attempt_waits_for_a_grant(self, bench):
        assert (bench.asked, bench.batches) == ([8], [])
        self.grant(bench)
        bench.answer(0, [1])
        bench.run_until(100)
        assert (bench.asked, bench.batches) == ([8, 5], [list(range(8))])
        bench.write([12])
        self.grant(bench)
        assert bench.batches[1] == [1, 8, 9, 10, 11]

    def test_a_denial_shrinks_the_batch_to_what_fits(self, bench):
        self.deny(bench, fits=3)
        self.deny(bench, fits=3)  # always smaller, so it can't loop
        self.grant(bench)
        assert (bench.asked, bench.batches) == ([8, 3, 2, 8], [[0, 1]])

    def test_waits_when_nothing_fits(self, bench):
        self.deny(bench, retry_after_ms=400)
        bench.run_until(399)
        assert bench.asked == [8]
        bench.run_until(500)
        assert bench.asked == [8, 8]

    def test_backs_off_without_an_estimate_and_spends_no_attempts(self, bench):
        waits_ms = []
        for _ in range(20):
            self.deny(bench)
            waits_ms.append(bench.machine.deadline_ms - bench.now_ms)
            bench.run_until(bench.machine.deadline_ms)
        assert waits_ms[:3] == [100, 200, 400]
        assert bench.machine.error is None

    def test_records_written_during_the_question_do_not_waste_the_grant(self):
        bench = Bench(max_in_flight_requests=2, machine={"quota_records": 10}).write(range(5))
        bench.run_until(1000)
        self.grant(bench)
        bench.write(range(5, 8)).run_until(2000)
        self.grant(bench.write(range(8, 14)))  # the window has room for the 3, but not for 9
        assert (bench.asked, bench.batches[1:]) == ([5, 3], [[5, 6, 7]])

    def test_a_grant_that_cannot_be_used_at_once_lapses(self, bench):
        self.grant(bench)
        bench.write(range(12, 16))
        bench.answer(0, RetryLater([], retry_after=5))
        self.grant(bench)
        bench.run_until(5000)
        assert (bench.asked, len(bench.batches)) == ([8, 8, 8], 1)
