"""Status codes, and the plain values that requests and replies are made of."""

from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass
from typing import TYPE_CHECKING, Any, Final

RCLIENT_OK: Final = 0
RCLIENT_ERR_IO: Final = -1
RCLIENT_ERR_TIMEOUT: Final = -2
RCLIENT_ERR_PROTOCOL: Final = -3
RCLIENT_ERR_AUTH: Final = -4
RCLIENT_ERR_DNS: Final = -5
RCLIENT_ERR_CONFIG: Final = -6
RCLIENT_ERR_NOMEM: Final = -7


@dataclass(frozen=True)
class ResourceRequest:
    """Tokens wanted from one bucket."""

    bucket_id: bytes
    window_size_ms: int
    rate_limit: int
    tokens_requested: int = 1


@dataclass(frozen=True)
class LatencyGuard:
    """A condition on a request: the tracker's latency must be below `threshold_ms`."""

    latency_tracker_id: bytes
    threshold_ms: int
    ttl_ms: int
    max_samples: int
    min_sample_threshold: int


@dataclass(frozen=True)
class ServiceLatencyReport:
    """One measurement for a latency tracker."""

    latency_tracker_id: bytes
    observed_latency_ms: int
    ttl_ms: int
    max_samples: int
    min_sample_threshold: int


@dataclass(frozen=True)
class GuardResult:
    """A server's verdict on one guard."""

    latency_tracker_id: bytes
    threshold_ms: int
    current_latency_ms: int
    passed: bool


@dataclass(frozen=True)
class ResourceResult:
    """A server's verdict on one bucket. `tokens_deficit` is 0 when the request fitted."""

    bucket_id: bytes
    tokens_deficit: int
    actual_rate: int


Entries = tuple[tuple[GuardResult, ...], tuple[ResourceResult, ...]]


class _DecodedOnFirstUse:
    """Fills in a reply's entries when they are first read. Most callers never read them."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, result: object, owner: type) -> object:
        if result is None:
            if is_dataclass(owner):
                return self
            raise AttributeError(self._name)  # which tells `dataclass` that there is no default
        values = result.__dict__
        if encoded := values.get("_encoded"):  # else another thread was faster
            decode, entries = encoded
            values["guards"], values["resources"] = decode(entries)
            values.pop("_encoded", None)
        return values[self._name]


@dataclass(frozen=True)
class RateLimitResult:
    """A server's reply. It is truthy even for a denial: read `success`."""

    success: bool
    server_id: int
    steering_feedback: bool
    guards: tuple[GuardResult, ...]
    resources: tuple[ResourceResult, ...]

    if not TYPE_CHECKING:
        guards = _DecodedOnFirstUse()
        resources = _DecodedOnFirstUse()

    def __getstate__(self) -> dict[str, object]:
        # The engine's results decode their entries on first use, so `__dict__` may lack them.
        return {field.name: getattr(self, field.name) for field in fields(self)}


_new = object.__new__


def lazy_result(
    success: bool,
    server_id: int,
    keep_port: bool,
    decode: Callable[[Any], Entries],
    encoded: object,
) -> RateLimitResult:
    """A result whose entries are `decode(encoded)`."""
    result = _new(RateLimitResult)
    values = result.__dict__
    values["success"] = success
    values["server_id"] = server_id
    values["steering_feedback"] = keep_port
    values["_encoded"] = decode, encoded
    return result


@dataclass(frozen=True)
class ServerEndpoint:
    """One address of one server. `address` is what `socket.sendto` takes for `family`."""

    family: int
    address: tuple[Any, ...]
    server_id: int | None
    target: str
    ttl_ms: int = 0
