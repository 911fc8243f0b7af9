from ratelimitly_core.flow import (
    AsyncSinkWriterConfiguration,
    RequestInfo,
    ResultInfo,
)


def start(strategy, size, now_ms=0):
    strategy.register_in_flight_request(RequestInfo(size), now_ms)


def finish(strategy, size, now_ms=0, *, failed=0, started_ms=None, abandoned=False):
    result = ResultInfo(failed, size, started_ms, abandoned=abandoned)
    strategy.register_completed_request(result, now_ms)


def round_trip(strategy, size, now_ms=0, *, failed=0, latency_ms=0):
    start(strategy, size, now_ms)
    finish(strategy, size, now_ms + latency_ms, failed=failed, started_ms=now_ms)


def blocks(strategy, size, now_ms=0):
    return strategy.should_block(RequestInfo(size), now_ms)


def ready_at(strategy, size, now_ms=0):
    return strategy.ready_at_ms(RequestInfo(size), now_ms)


def configuration(**changes):
    defaults = {
        "max_batch_size": 10,
        "max_batch_size_in_bytes": 10_000,
        "max_in_flight_requests": 1,
        "max_buffered_requests": 100,
        "max_time_in_buffer_ms": 1_000,
        "max_record_size_in_bytes": 30,
        "close_timeout_ms": 0,
    }
    return AsyncSinkWriterConfiguration(**defaults | changes)


def hand_back(machine, now_ms=0):
    """Make the calls of `on_undelivered` that are due, as a driver does."""
    while call := machine.take_hand_back():
        try:
            call()
        except Exception as refusal:
            machine.finish_hand_back(refusal, now_ms=now_ms)
        else:
            machine.finish_hand_back(now_ms=now_ms)


class RecordedMetrics:
    def __init__(self):
        self.counters, self.gauges, self.histograms = {}, {}, {}

    def increment(self, name):
        self.counters[name] = self.counters.get(name, 0) + 1

    def set_gauge(self, name, value):
        self.gauges[name] = value

    def observe(self, name, value):
        self.histograms.setdefault(name, []).append(value)


class FourMethods:
    """A strategy as Flink has them. It keeps `gap_ms` between starts, and can't say so."""

    def __init__(self, gap_ms=0):
        self.gap_ms, self.starts = gap_ms, []

    def register_in_flight_request(self, request, now_ms):
        self.starts.append((request.batch_size, now_ms))

    def register_completed_request(self, result, now_ms):
        pass

    def should_block(self, request, now_ms):
        return bool(self.starts) and now_ms < self.starts[-1][1] + self.gap_ms

    def get_max_batch_size(self, now_ms):
        return 10
