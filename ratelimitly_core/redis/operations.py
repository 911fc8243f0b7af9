"""The store's operations as calls of `script.lua`, each call for keys in one slot of a cluster.

Each operation is a generator, which leaves the sending to the `run_script` that it is given.
"""

from collections.abc import Callable, Generator, Sequence
from math import inf
from struct import Struct
from typing import Any, TypeAlias, TypeVar

from .._values import Entries, GuardResult, ResourceResult, ServiceLatencyReport, lazy_result
from ..arguments import Amount
from ..decision import Decision
from ..errors import NoDecision
from ..limits import Limit
from ..settling import Spent
from .known_waits import KnownWaits

_Result = TypeVar("_Result")
Plan: TypeAlias = Generator[Any, Any, _Result]
RunScript = Callable[[list[bytes], list[bytes]], Plan[bytes]]
"""From the keys and the arguments to the reply. It may raise `NoDecision`."""

MOST_SAMPLES = 1024

_SERVER_ID = 1
_BUCKET, _TRACKER = 0, 1
_describe = Struct("<6d").pack
_read_rows = Struct("<5d").iter_unpack
_SPENT: dict[int, Spent] = {ord("f"): "charged", ord("o"): "carried", ord("u"): "unpaid"}

_Part = tuple[bytes, bytes]  # a key and its description
_Row = tuple[float, ...]


class Operations:
    def __init__(
        self, prefix: bytes, run_script: RunScript, slot_of: Callable[[bytes], int] | None
    ) -> None:
        """`slot_of` is for a cluster."""
        self._prefix = prefix
        self._run_script = run_script
        self._slot_of = slot_of

    def bucket_key(self, limit: Limit) -> bytes:
        name = limit.bucket_id.hex().encode()
        return b"%b1:b:%b:%d:%d" % (self._prefix, name, limit.rate_limit, limit.window_size_ms)

    def tracker_key(self, entry: Any) -> bytes:
        settings = entry.ttl_ms, entry.max_samples, entry.min_sample_threshold
        name = entry.latency_tracker_id.hex().encode()
        return b"%b1:g:%b:%d:%d:%d" % (self._prefix, name, *settings)

    def decide(
        self, limits: Sequence[Any], guards: Sequence[Any], spends: bool, waits: KnownWaits
    ) -> Plan[Decision]:
        keys = [self.bucket_key(limit) for limit in limits]
        costs: dict[bytes, Amount] = {}
        for key, limit in zip(keys, limits, strict=True):
            costs[key] = limit, limit.tokens_requested + (costs[key][1] if key in costs else 0)
        parts = [
            (
                self.tracker_key(each),
                _describe(_TRACKER, each.threshold_ms, max(1, each.min_sample_threshold), 0, 0, 0),
            )
            for each in guards
        ]
        tracker_keys = [key for key, _ in parts]
        order = list(costs)
        if self._slot_of is not None:
            # The tightest limit is the likeliest to deny, which then leaves nothing to give back.
            order.sort(key=lambda key: (costs[key][0].rate_limit, key))
        parts += [(key, _describe_bucket(*costs[key])) for key in order]
        granted, rows = yield from self._take_in_turn(parts, costs, spends)

        verdicts, repeat_ms, resets_ms = [], 0.0, {}
        for key, guard in zip(tracker_keys, guards, strict=True):
            latency_ms, threshold_ms = int(rows[key][0]), guard.threshold_ms
            passed = latency_ms < threshold_ms
            verdicts.append(GuardResult(guard.latency_tracker_id, threshold_ms, latency_ms, passed))
            if not passed:
                repeat_ms = max(repeat_ms, rows[key][1] / 1000 if threshold_ms else inf)
        is_charged = granted and spends
        for key, (limit, cost) in costs.items():
            used, repeat_us, reset_us, _, _ = rows[key]
            resets_ms[limit.bucket_id] = reset_us / 1000
            if repeat_us:
                repeat_ms = max(repeat_ms, repeat_us / 1000)
                missing = used + cost * (1 + is_charged) - limit.rate_limit
                waits.note(limit, missing, repeat_us / 1000)
        parts_of_result = tuple(verdicts), limits, keys, rows, costs if is_charged else {}
        result = lazy_result(granted, _SERVER_ID if parts else 0, False, _entries, parts_of_result)
        decision = Decision(result, limits, guards)
        decision._waits = repeat_ms, resets_ms
        if spends:
            decision._receipt = rows
        else:
            decision._settled = None
        return decision

    def _take_in_turn(
        self, parts: list[_Part], costs: dict[bytes, Amount], spends: bool
    ) -> Plan[tuple[bool, dict[bytes, _Row]]]:
        """Once one slot has denied, the rest are only read, and the earlier ones are given back."""
        granted = True
        rows: dict[bytes, _Row] = {}
        taken: list[bytes] = []
        failure = None
        try:
            for keys, descriptions in self._by_slot(parts):
                operation = b"take" if granted and spends else b"peek"
                reply = yield from self._run_script(keys, [operation, *descriptions])
                rows.update(zip(keys, _read_rows(reply[1:]), strict=True))
                granted = granted and reply.startswith(b"y")
                if granted and spends:
                    taken += keys
        except NoDecision as error:
            granted, failure = False, error
        if not granted and (amounts := [costs[key] for key in taken if key in costs]):
            try:
                yield from self.refund(rows, amounts)
            except NoDecision:
                if failure is not None:
                    failure.may_have_charged = True
            for limit, _ in amounts:  # these had room, and have it again
                used, _, reset_us, *receipt = rows[key := self.bucket_key(limit)]
                rows[key] = used, 0, reset_us if used else 0, *receipt
        if failure is not None:
            raise failure
        return granted, rows

    def spend(
        self, amounts: list[Amount], keep: Callable[[list[Amount]], object]
    ) -> Plan[list[tuple[Limit, Spent]]]:
        """What was surely not charged goes to `keep`, and then `NoDecision` is raised."""
        by_key = {self.bucket_key(amount[0]): amount for amount in amounts}
        parts = [(key, _describe_bucket(*amount)) for key, amount in by_key.items()]
        outcomes, failure = [], None
        for keys, descriptions in self._by_slot(parts):
            try:
                letters = yield from self._run_script(keys, [b"spend", *descriptions])
            except NoDecision as error:
                failure = error
                if not error.may_have_charged:
                    keep([by_key[key] for key in keys])
            else:
                for key, letter in zip(keys, letters, strict=True):
                    outcomes.append((by_key[key][0], _SPENT[letter]))
        if failure is not None:
            raise failure
        return outcomes

    def is_receipt(self, receipt: object, amounts: list[Amount]) -> bool:
        """Whether `decide` made this for a grant of these buckets."""
        keys = (self.bucket_key(limit) for limit, _ in amounts)
        return isinstance(receipt, dict) and all(key in receipt for key in keys)

    def refund(self, receipt: dict[bytes, _Row], amounts: list[Amount]) -> Plan[None]:
        parts = [
            (key := self.bucket_key(limit), _describe_bucket(limit, tokens, *receipt[key][3:]))
            for limit, tokens in amounts
        ]
        return self._each_slot(b"refund", parts)

    def reset(self, limits: Sequence[Limit]) -> Plan[None]:
        return self._each_slot(b"reset", [(self.bucket_key(limit), b"") for limit in limits])

    def report(self, samples: list[ServiceLatencyReport]) -> Plan[None]:
        parts = []
        for each in samples:
            settings = each.ttl_ms * 1000, max(1, min(each.max_samples, MOST_SAMPLES))
            description = _describe(_TRACKER, *settings, each.observed_latency_ms, 0, 0)
            parts.append((self.tracker_key(each), description))
        return self._each_slot(b"report", parts)

    def warm_up(self) -> Plan[None]:
        return self._each_slot(b"warm up", [(self._prefix, b"")])

    def _each_slot(self, operation: bytes, parts: list[_Part]) -> Plan[None]:
        for keys, descriptions in self._by_slot(parts):
            yield from self._run_script(keys, [operation, *descriptions])

    def _by_slot(self, parts: list[_Part]) -> list[tuple[list[bytes], list[bytes]]]:
        groups: dict[int, tuple[list[bytes], list[bytes]]] = {}
        for key, description in parts:
            slot = 0 if self._slot_of is None else self._slot_of(key)
            keys, descriptions = groups.setdefault(slot, ([], []))
            keys.append(key)
            descriptions.append(description)
        return list(groups.values())


def _describe_bucket(limit: Limit, tokens: int, created: float = 0, granted: float = 0) -> bytes:
    window_us = limit.window_size_ms * 1000
    return _describe(_BUCKET, window_us, limit.rate_limit, tokens, created, granted)


def _entries(parts: Any) -> Entries:
    verdicts, limits, keys, rows, charged = parts
    wanted: dict[bytes, int] = {}
    results = []
    for key, limit in zip(keys, limits, strict=True):
        used, tokens = int(rows[key][0]), limit.tokens_requested
        wanted[key] = wanted.get(key, 0) + tokens
        deficit = max(0, min(tokens, used + wanted[key] - limit.rate_limit))
        used += charged[key][1] if charged else 0
        results.append(ResourceResult(limit.bucket_id, deficit, used))
    return verdicts, tuple(results)
