"""Verdicts as OpenTelemetry metrics. `ratelimitly.metrics` publishes this."""

from collections.abc import Mapping

from ratelimitly_core.web.verdict import Verdict

from .._extras import needs_extra
from .._version import __version__

with needs_extra("metrics", "opentelemetry"):
    from opentelemetry.metrics import MeterProvider, get_meter


class OpenTelemetryWebMetrics:
    """An `on_verdict` that counts requests as `ratelimitly.web.requests`."""

    def __init__(
        self,
        *,
        meter_provider: MeterProvider | None = None,
        attributes: Mapping[str, str | bool | int | float] | None = None,
    ) -> None:
        self._attributes = dict(attributes or {})
        self._requests = get_meter("ratelimitly", __version__, meter_provider).create_counter(
            "ratelimitly.web.requests", "{request}", "Web requests, by outcome, fallback and action"
        )

    def __call__(self, verdict: Verdict) -> None:
        action = "would_refuse" if verdict.would_refuse else "served"
        attributes = {
            **self._attributes,
            "outcome": verdict.outcome,
            "fallback": verdict.fallback or "none",
            "action": action if verdict.refusal is None else "refused",
        }
        self._requests.add(1, attributes)
