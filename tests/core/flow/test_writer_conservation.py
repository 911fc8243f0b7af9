"""No record vanishes, whatever happens to the writer."""

import random

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from ratelimitly_core import flow

from .helpers import configuration, hand_back
from .test_rules import STRATEGIES


def size_of(record):
    return record % 7


class Writer(RuleBasedStateMachine):
    @initialize(
        strategy=st.sampled_from(sorted(STRATEGIES)),
        slots=st.integers(1, 3),
        attempts=st.integers(1, 4),
        fail_on_timeout=st.booleans(),
        callback=st.sampled_from([None, "works", "raises"]),
        quota=st.sampled_from([None, None, 3]),
    )
    def begin(self, strategy, slots, attempts, fail_on_timeout, callback, quota):
        self.config = configuration(
            max_batch_size=4,
            max_batch_size_in_bytes=12,
            max_record_size_in_bytes=6,
            max_buffered_requests=8,
            max_time_in_buffer_ms=50,
            request_timeout_ms=200,
            max_in_flight_requests=slots,
            max_attempts=attempts,
            fail_on_timeout=fail_on_timeout,
            rate_limiting_strategy=STRATEGIES[strategy](),
        )
        self.callback, self.quota = callback, quota
        self.now_ms, self.written = 0.0, 0
        self.delivered, self.handed_back = [], []
        self.start_machine()

    def start_machine(self):
        self.machine = flow.SinkWriterMachine(
            self.config,
            random=random.Random(0).random,
            size_of=size_of,
            on_undelivered=self.callback and self.take_back,
            quota_records=self.quota,
        )
        self.open, self.ended, self.asked, self.granted = {}, [], 0, 0

    def take_back(self, records, error):
        if self.callback == "raises":
            raise OSError("disk full")
        self.handed_back += records

    def pump(self):
        events = self.machine.events(now_ms=self.now_ms)
        hand_back(self.machine, self.now_ms)
        if self.machine.error is not None:  # a refused hand-back cancels what is in flight
            events += self.machine.events(now_ms=self.now_ms)
        for event in events:
            match event:
                case flow.SendBatch(batch_id, records):
                    assert 1 <= len(records) <= (self.granted if self.quota else 4)
                    assert sum(map(size_of, records)) <= 12
                    assert records == sorted(records)
                    if self.config.max_in_flight_requests == 1 and self.machine.error is None:
                        assert records == self.machine.snapshot()[: len(records)]
                    self.open[batch_id], self.granted = records, 0
                case flow.CancelBatch(batch_id):
                    self.open.pop(batch_id, None)
                    self.ended.append(batch_id)
                case flow.AskQuota(records):
                    assert not self.asked
                    self.asked = records
        self.granted = 0

    def end_batch(self, index):
        batch_id = list(self.open)[index % len(self.open)]
        self.ended.append(batch_id)
        return batch_id, self.open.pop(batch_id)

    @rule(count=st.integers(1, 10))
    def write(self, count):
        for _ in range(count):
            if self.machine.room:
                self.written += 1
                if self.machine.write(self.written - 1, now_ms=self.now_ms):
                    self.pump()

    @precondition(lambda self: self.open)
    @rule(index=st.integers(0, 2), failing=st.sets(st.integers(0, 3)), raised=st.booleans())
    def answer(self, index, failing=(), raised=False):
        batch_id, records = self.end_batch(index)
        failed = [record for place, record in enumerate(records) if place in failing]
        self.delivered += [record for record in records if record not in failed]
        if raised:
            self.machine.fail(batch_id, flow.RetryLater(failed, retry_after=1), now_ms=self.now_ms)
        else:
            self.machine.complete(batch_id, reversed(failed), now_ms=self.now_ms)
        self.pump()

    @precondition(lambda self: self.open)
    @rule(index=st.integers(0, 2), raised=st.booleans())
    def answer_fatally(self, index, raised):
        batch_id, records = self.end_batch(index)
        if raised:
            self.machine.fail(batch_id, KeyError(), now_ms=self.now_ms)
        else:
            self.machine.complete(batch_id, [records[0], -1], now_ms=self.now_ms)
        self.pump()

    @precondition(lambda self: self.ended)
    @rule()
    def answer_again(self):
        self.machine.complete(self.ended[-1], now_ms=self.now_ms)
        self.pump()

    @precondition(lambda self: self.asked)
    @rule(fits=st.none() | st.integers(0, 3))
    def decide(self, fits=None):
        if fits is None:
            self.granted = self.asked
            self.machine.grant()
        else:
            self.machine.deny(fits=fits, retry_after_ms=30, now_ms=self.now_ms)
        self.asked = 0
        self.pump()

    @precondition(lambda self: self.machine.deadline_ms is not None)
    @rule(late_ms=st.sampled_from([0, 0, 300]))
    def tick(self, late_ms=0):
        assert self.machine.deadline_ms > self.now_ms
        self.now_ms = self.machine.deadline_ms + late_ms
        self.pump()

    @rule(seed=st.integers(0, 999))
    def keep_failing_in_part(self, seed):
        """Single steps seldom get as far as a batch that mixes fresh records and spent ones."""
        chance = random.Random(seed)
        for _ in range(15):
            self.write(2)
            if self.open:
                self.answer(chance.randrange(3), chance.sample(range(4), 2))
            elif self.asked:
                self.decide()
            elif self.machine.deadline_ms is not None:
                self.tick()

    @rule()
    def cancel_and_restore(self):
        self.machine.stop("cancelled", now_ms=self.now_ms)
        hand_back(self.machine, self.now_ms)
        records = self.machine.error.undelivered_records
        assert records == self.machine.snapshot()
        self.start_machine()
        self.machine.restore(records, now_ms=self.now_ms)
        self.pump()

    @invariant()
    def every_record_is_in_exactly_one_place(self):
        held = self.machine.snapshot()
        assert sorted(self.delivered + self.handed_back + held) == list(range(self.written))
        assert len(self.open) <= self.config.max_in_flight_requests
        statistics = self.machine.statistics()
        assert statistics.buffered + statistics.in_flight == len(held)
        if held and self.machine.error is None:
            assert self.asked or self.machine.deadline_ms is not None

    def teardown(self):
        """Once the destination is healthy, a flush always ends."""
        if not hasattr(self, "machine"):
            return
        if self.machine.error is not None:
            self.cancel_and_restore()
        mark = self.machine.flush()
        self.pump()
        for _ in range(10 * self.written + 10):
            if self.open:
                self.answer(0)
            elif self.asked:
                self.decide()
            elif not self.machine.is_flushed(mark):
                self.tick()
        assert sorted(self.delivered + self.handed_back) == list(range(self.written))


TestWriter = Writer.TestCase
TestWriter.settings = settings(stateful_step_count=25)
