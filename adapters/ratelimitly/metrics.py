"""Metrics through OpenTelemetry's API. A client that isn't instrumented pays nothing."""

import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from ratelimitly_core import (
    RCLIENT_ERR_AUTH,
    RCLIENT_ERR_CONFIG,
    RCLIENT_ERR_DNS,
    RCLIENT_ERR_IO,
    RCLIENT_ERR_NOMEM,
    RCLIENT_ERR_TIMEOUT,
    Decision,
    HeldBack,
    Limit,
    NoDecision,
    Statistics,
)

from ._client.asynchronous import AsyncClient
from ._client.base import BaseClient
from ._client.interceptors import InterceptedCall
from ._client.sync import SyncClient
from ._extras import needs_extra
from ._version import __version__
from .embedding import BaseCallbackClient
from .web._metrics import OpenTelemetryWebMetrics

with needs_extra("metrics", "opentelemetry"):
    from opentelemetry.metrics import (
        CallbackOptions,
        Meter,
        MeterProvider,
        Observation,
        get_meter,
        get_meter_provider,
    )

__all__ = ["OpenTelemetryFlowMetrics", "OpenTelemetryWebMetrics", "instrument", "uninstrument"]

_Attributes = Mapping[str, str | bool | int | float]
_Series = frozenset[tuple[str, str | bool | int | float]]

_FAILURES = {
    RCLIENT_ERR_TIMEOUT: "timed_out",
    RCLIENT_ERR_DNS: "no_servers",
    RCLIENT_ERR_IO: "send_failed",
    RCLIENT_ERR_AUTH: "crypto_failed",
    RCLIENT_ERR_CONFIG: "closed",
    RCLIENT_ERR_NOMEM: "shed",
}
_OUTCOMES = ("granted", "denied", "held_back", "cancelled", "peek", "spend", *_FAILURES.values())
_MAX_LIMIT_NAMES = 256
_MAX_NAME_LENGTH = 200
_OTHER_LIMITS = "(other)"
# The SDK's own boundaries suit milliseconds: every decision would be in the first of them.
_DURATION_BOUNDARIES = (
    *(0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01),
    *(0.02, 0.04, 0.06, 0.1, 0.25, 0.5, 1, 2.5, 5),
)
# A field of `Statistics`: its instrument's name, unit and description.
_TOTALS = {
    "replays": ("replays", "{request}", "Requests sent again after a silent round"),
    "datagrams_sent": ("datagrams.sent", "{datagram}", "Datagrams sent"),
    "send_failures": ("datagrams.unsent", "{datagram}", "Datagrams that could not be sent"),
    "datagrams_received": ("datagrams.received", "{datagram}", "Datagrams received"),
    "dropped": ("datagrams.dropped", "{datagram}", "Datagrams received and ignored, by reason"),
    "reports_sent": ("reports.sent", "{report}", "Latency reports sent"),
    "reports_failed": ("reports.failed", "{report}", "Latency reports that could not be sent"),
    "lookups": ("lookups.started", "{lookup}", "Lookups of the servers"),
    "lookup_failures": ("lookups.failed", "{lookup}", "Lookups that found no server"),
}
_LEVELS = {
    "in_flight": ("requests.in_flight", "{request}", "Requests that await a reply"),
    "queued": ("requests.queued", "{request}", "Requests that wait to be sent"),
    "window": ("window", "{request}", "Requests that may be in flight at once"),
    "endpoints": ("endpoints", "{endpoint}", "Server addresses known"),
}


def instrument(
    client: SyncClient | AsyncClient | BaseCallbackClient,
    *,
    meter_provider: MeterProvider | None = None,
    attributes: _Attributes | None = None,
    by_limit: bool = False,
) -> None:
    """Record a client's metrics until `uninstrument`. Each name starts with `ratelimitly.`.

    - `decisions` counts requests, and `decision.duration` is a histogram of their whole wait in
      seconds. Each attempt of `acquire` is one. Their `outcome` is "granted", "denied", "peek",
      "spend" or "cancelled", or names the error: "timed_out", "no_servers", "send_failed",
      "crypto_failed", "shed", "held_back" or "closed".
    - `replays`, `datagrams.sent`, `datagrams.unsent`, `datagrams.received`, `datagrams.dropped` (by
      `reason`), `reports.sent`, `reports.failed`, `lookups.started` and `lookups.failed` are
      counters that follow `Statistics`.
    - `requests.in_flight`, `requests.queued`, `window` and `endpoints` are up-down counters.

    Args:
        client: With a flow-control wrapper, give only the wrapper, or requests count twice.
        meter_provider: The default is the global one, which may be set later.
        attributes: They go on every data point. Clients with the same ones are added together.
        by_limit: Also count `limit.decisions`, once for each name in a request, by `limit` and
            `outcome`. In a denial, the limits that had room count as "denied_by_other". The first
            256 names are kept, cut to 200 characters, and later ones count as "(other)".
    """
    if not isinstance(client, BaseClient):
        raise TypeError(
            f"client must be one of this library's clients, not {type(client).__name__}"
        )
    with _lock:
        if client in _probes:
            raise ValueError("this client is instrumented already: call uninstrument() first")
        _probes[client] = _Probe(
            client, _instruments_of(meter_provider), attributes or {}, by_limit
        )


def uninstrument(client: SyncClient | AsyncClient | BaseCallbackClient) -> None:
    """Stop recording `client`'s metrics. Nothing happens if it isn't instrumented."""
    with _lock:
        if probe := _probes.pop(client, None):
            probe.remove(client)


class OpenTelemetryFlowMetrics:
    """The `FlowMetrics` of a `MetricsEnabledRateLimitingStrategy`, as `ratelimitly.flow.*`.

    `requests_allowed` counts the requests started, and `requests_blocked` those that had to wait or
    were held back. `current_batch_size` is a gauge of the largest batch allowed, or 2,147,483,647
    without a limit. `request_latency` is a histogram in milliseconds. The arguments are as for
    `instrument`.
    """

    def __init__(
        self, *, meter_provider: MeterProvider | None = None, attributes: _Attributes | None = None
    ) -> None:
        self._meter = get_meter("ratelimitly", __version__, meter_provider)
        self._attributes = dict(attributes or {})
        self._made: dict[str, Any] = {}

    def increment(self, name: str) -> None:
        self._instrument(name, self._meter.create_counter).add(1, self._attributes)

    def set_gauge(self, name: str, value: float) -> None:
        self._instrument(name, self._meter.create_gauge).set(value, self._attributes)

    def observe(self, name: str, value: float) -> None:
        self._instrument(name, self._meter.create_histogram).record(value, self._attributes)

    def _instrument(self, name: str, create: Callable[..., object]) -> Any:
        if name not in self._made:
            unit = "ms" if name == "request_latency" else ""
            self._made[name] = create(f"ratelimitly.flow.{name}", unit=unit)
        return self._made[name]


class _Instruments:
    """One provider's instruments. Its clients share them, as the SDK ignores the callbacks of a
    second instrument with the same name."""

    def __init__(self, meter: Meter) -> None:
        self.decisions = meter.create_counter(
            "ratelimitly.decisions", "{request}", "Requests for a decision, by outcome"
        )
        self.limit_decisions = meter.create_counter(
            "ratelimitly.limit.decisions", "{request}", "Requests, by limit's name and outcome"
        )
        self._limit_names: set[str] = set()
        self.duration = meter.create_histogram(
            "ratelimitly.decision.duration",
            "s",
            "The wait for a decision, lookup and queue included",
            explicit_bucket_boundaries_advisory=_DURATION_BOUNDARIES,
        )
        # Kept here, so that a total doesn't fall when one of its clients goes away.
        self.totals: dict[str, Counter[_Series]] = {field: Counter() for field in _TOTALS}
        for table, create in (
            (_TOTALS, meter.create_observable_counter),
            (_LEVELS, meter.create_observable_up_down_counter),
        ):
            for field, (name, unit, description) in table.items():
                create(f"ratelimitly.{name}", [partial(self._observe, field)], unit, description)

    def attribute_for(self, limit_name: str) -> str:
        """An application may put users' text in a name, so the names are bounded."""
        name = limit_name[:_MAX_NAME_LENGTH]
        if len(self._limit_names) < _MAX_LIMIT_NAMES:
            self._limit_names.add(name)
        return name if name in self._limit_names else _OTHER_LIMITS

    def _observe(self, field: str, options: CallbackOptions) -> Iterable[Observation]:
        with _lock:
            return self._read_clients(field)

    def _read_clients(self, field: str) -> list[Observation]:
        values = self.totals.get(field, Counter())
        for client, probe in list(_probes.items()):
            if probe.instruments is self:
                statistics = client.statistics()
                if field in _TOTALS:
                    probe.add_to_total(field, statistics)
                else:
                    values[probe.series] += getattr(statistics, field)
        return [Observation(value, dict(series)) for series, value in values.items()]


class _Probe:
    """Watches one client, which it must not keep alive: a dropped client closes its sockets."""

    def __init__(
        self,
        client: BaseClient,
        instruments: _Instruments,
        attributes: _Attributes,
        by_limit: bool,
    ) -> None:
        self._by_limit = by_limit
        self.instruments = instruments
        self.series = frozenset(attributes.items())
        self._attributes = {name: {**attributes, "outcome": name} for name in _OUTCOMES}
        statistics = client.statistics()
        self._counted = {field: self._read(field, statistics) for field in _TOTALS}
        client._interceptors = (self, *client._interceptors)

    def remove(self, client: BaseClient) -> None:
        statistics = client.statistics()
        for field in _TOTALS:
            self.add_to_total(field, statistics)
        client._interceptors = tuple(each for each in client._interceptors if each is not self)

    def add_to_total(self, field: str, statistics: Statistics) -> None:
        counts = self._read(field, statistics)
        for series, count in counts.items():
            growth = count - self._counted[field][series]
            # A client counts from zero again in a forked process.
            self.instruments.totals[field][series] += growth if growth >= 0 else count
        self._counted[field] = counts

    def _read(self, field: str, statistics: Statistics) -> dict[_Series, int]:
        if field == "dropped":
            return {self.series | {("reason", why)}: n for why, n in statistics.dropped.items()}
        return {self.series: getattr(statistics, field)}

    def before(self, call: InterceptedCall) -> None:
        pass

    def after(self, call: InterceptedCall, outcome: object) -> None:
        seconds = (call.now_ms() - call.started_ms) / 1000
        name: str
        if isinstance(outcome, NoDecision):
            name = "held_back" if isinstance(outcome, HeldBack) else _FAILURES[outcome.status]
        elif isinstance(outcome, Exception):
            return  # bad arguments: nothing was asked
        elif isinstance(outcome, BaseException):
            name = "cancelled"
        elif call.purpose != "decide":
            name = call.purpose  # its answer lets no work in and turns none away
        else:
            name = "granted" if outcome else "denied"
        self.instruments.decisions.add(1, self._attributes[name])
        self.instruments.duration.record(seconds, self._attributes[name])
        if self._by_limit:
            self._count_limits(call, outcome, name)

    def _count_limits(self, call: InterceptedCall, outcome: object, outcome_name: str) -> None:
        """Limits that share a name, as those of `Limit.many` do, count once in a request."""
        limits = [each for each in call.limits if isinstance(each, Limit)]
        attribute_for = self.instruments.attribute_for
        outcomes = {attribute_for(limit.name): outcome_name for limit in limits}
        if outcome_name == "denied" and isinstance(outcome, Decision):
            outcomes = dict.fromkeys(outcomes, "denied_by_other")
            for each in Decision(outcome._result, limits).denied_by:
                outcomes[attribute_for(each.name)] = "denied"
        common = dict(self.series)
        for limit_name, name in outcomes.items():
            self.instruments.limit_decisions.add(
                1, {**common, "limit": limit_name, "outcome": name}
            )


_lock = threading.RLock()
_probes: weakref.WeakKeyDictionary[Any, _Probe] = weakref.WeakKeyDictionary()
_by_provider: weakref.WeakKeyDictionary[object, _Instruments] = weakref.WeakKeyDictionary()


def _instruments_of(provider: MeterProvider | None) -> _Instruments:
    provider = provider or get_meter_provider()
    if provider not in _by_provider:
        # Until the global provider is set it is a proxy, whose instruments then pass to the real
        # one. So both are filed under one key.
        key = get_meter_provider if provider is get_meter_provider() else provider
        if key not in _by_provider:
            _by_provider[key] = _Instruments(get_meter("ratelimitly", __version__, provider))
        return _by_provider[key]
    return _by_provider[provider]
