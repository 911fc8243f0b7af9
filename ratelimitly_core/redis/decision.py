"""The script's reply to a request, as a `Decision`. Most of it is read only on first use."""

from collections.abc import Iterator, Sequence
from math import inf
from typing import Any, NamedTuple

from .._values import Entries, GuardResult, ResourceResult, lazy_result
from ..decision import Decision, Waits
from ..limits import Limit
from .requests import GRANTED, ROW, Keys, Parts, cost_in

_SERVER_ID = 1
_DATA = 5  # its place in a `Reply`
_NOT_YET_READ: Waits = 0, {}


class Reply(NamedTuple):
    """A request, and the script's answer: a verdict, and a row for each of its parts."""

    keys: Keys
    parts: Parts
    limits: Sequence[Any]
    guards: Sequence[Any]
    spends: bool
    data: bytes

    def rows(self) -> dict[bytes, tuple[float, ...]]:
        return dict(zip(self.parts, ROW.iter_unpack(self.data[1:]), strict=True))

    def buckets(self) -> Iterator[tuple[Limit, int, float, float, float]]:
        """For each limit: the tokens in use, those that a repeat lacks, and the two waits in ms."""
        rows, is_charged = self.rows(), self.spends and self.data[0] == GRANTED
        for limit in self.limits:
            used, repeat_us, reset_us, _, _ = rows[key := self.keys.of_bucket(limit)]
            cost = cost_in(self.parts[key])
            used += cost if is_charged else 0
            missing = max(0, used + cost - limit.rate_limit) if cost else 0
            # On a cluster, the row may be of a charge that has since been given back.
            yield limit, int(used), missing, missing and repeat_us / 1000, used and reset_us / 1000

    def entries(self) -> Entries:
        rows, verdicts, results = self.rows(), [], []
        for guard in self.guards:
            latency_ms, most_ms = int(rows[self.keys.of_tracker(guard)][0]), guard.threshold_ms
            passed = latency_ms < most_ms
            verdicts.append(GuardResult(guard.latency_tracker_id, most_ms, latency_ms, passed))
        wanted: dict[bytes, float] = {}
        for limit, used, *_ in self.buckets():
            key, tokens = self.keys.of_bucket(limit), limit.tokens_requested
            wanted[key] = wanted.get(key, rows[key][0]) + tokens
            deficit = max(0, min(tokens, int(wanted[key]) - limit.rate_limit))
            results.append(ResourceResult(limit.bucket_id, deficit, used))
        return tuple(verdicts), tuple(results)

    def waits(self) -> Waits:
        repeat_ms, resets_ms = 0.0, {}
        for limit, _, _, its_repeat_ms, reset_ms in self.buckets():
            repeat_ms, resets_ms[limit.bucket_id] = max(repeat_ms, its_repeat_ms), reset_ms
        for guard in self.guards:
            latency_ms, wait_us, *_ = self.rows()[self.keys.of_tracker(guard)]
            if latency_ms >= guard.threshold_ms:
                repeat_ms = max(repeat_ms, wait_us / 1000 if guard.threshold_ms else inf)
        return repeat_ms, resets_ms


class RedisDecision(Decision):
    """Most callers only ask whether it is a grant, so the other attributes are set on first use."""

    __slots__ = ("_fields",)

    def __init__(self, fields: tuple[Any, ...]) -> None:
        """They are those of a `Reply`."""
        self._fields = fields
        _, _, self._limits, self._guards, spends, _ = fields
        self._settled = {} if spends else None

    def __bool__(self) -> bool:
        data: bytes = self._fields[_DATA]
        return data[0] == GRANTED

    def __getattr__(self, name: str) -> Any:
        if name in Decision.__slots__:
            server_id = _SERVER_ID if self._limits or self._guards else 0
            self._result = lazy_result(bool(self), server_id, False, _entries, self._fields)
            self._waits, self._receipt = _NOT_YET_READ, None
        return object.__getattribute__(self, name)

    def reply(self) -> Reply:
        return Reply(*self._fields)

    def _known_waits(self) -> Waits:
        waits = self._waits
        if waits is _NOT_YET_READ or callable(waits):
            waits = self._waits = self.reply().waits()
        return waits


def _entries(fields: tuple[Any, ...]) -> Entries:
    return Reply(*fields).entries()
