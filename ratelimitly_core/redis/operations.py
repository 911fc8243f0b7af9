"""The store's operations as calls of `script.lua`, each call for keys in one slot of a cluster.

Each operation is a generator, which leaves the sending to the `run_script` that it is given.
"""

from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any, TypeAlias, TypeVar

from .._values import ServiceLatencyReport
from ..arguments import Amount
from ..decision import Decision
from ..errors import NoDecision
from ..limits import Limit
from ..settling import Spent
from .decision import RedisDecision
from .requests import (
    GRANTED,
    ROW,
    Keys,
    Parts,
    capacity_in,
    cost_in,
    describe_bucket,
    describe_refund,
    describe_sample,
)

_Result = TypeVar("_Result")
Conversation: TypeAlias = Generator[Any, Any, _Result]
RunScript = Callable[[bytes, Parts], Conversation[bytes]]
"""From an operation's name and its parts to the script's reply. It may raise `NoDecision`."""

_SPENT: dict[int, Spent] = {ord("f"): "charged", ord("o"): "carried", ord("u"): "unpaid"}


class Operations:
    def __init__(
        self, keys: Keys, run_script: RunScript, slot_of: Callable[[bytes], int] | None
    ) -> None:
        """`slot_of` is for a cluster."""
        self._keys = keys
        self._run_script = run_script
        self._slot_of = slot_of

    def decide(self, operation: bytes, parts: Parts) -> Conversation[bytes]:
        """The reply that one server would give to "take" or "peek", from the slots in turn.

        Once one slot has denied, the rest are only read, and the earlier ones are given back.
        """
        rows: dict[bytes, bytes] = {}
        taken: Parts = {}
        granted, failure = True, None
        # Guards and tight limits come first, as a denial there leaves nothing to give back.
        ordered = sorted(parts.items(), key=lambda part: (capacity_in(part[1]), part[0]))
        try:
            for group in self._by_slot(ordered):
                reply = yield from self._run_script(operation if granted else b"peek", group)
                granted = granted and reply[0] == GRANTED
                for number, (key, description) in enumerate(group.items()):
                    rows[key] = reply[1 + number * ROW.size :][: ROW.size]
                    if granted and operation == b"take" and cost_in(description):
                        taken[key] = describe_refund(description, ROW.unpack(rows[key]))
        except NoDecision as error:
            granted, failure = False, error
        if not granted:
            try:
                yield from self._each_slot(b"refund", taken.items())
            except NoDecision:
                if failure is not None:
                    failure.may_have_charged = True
        if failure is not None:
            raise failure
        return (b"y" if granted else b"n") + b"".join(rows[key] for key in parts)

    def spend(
        self, amounts: list[Amount], keep: Callable[[list[Amount]], object]
    ) -> Conversation[list[tuple[Limit, Spent]]]:
        """What was surely not charged goes to `keep`, and then `NoDecision` is raised."""
        by_key = {self._keys.of_bucket(amount[0]): amount for amount in amounts}
        outcomes, failure = [], None
        for group in self._by_slot((key, describe_bucket(*by_key[key])) for key in by_key):
            try:
                letters = yield from self._run_script(b"spend", group)
            except NoDecision as error:
                failure = error
                if not error.may_have_charged:
                    keep([by_key[key] for key in group])
            else:
                for key, letter in zip(group, letters, strict=True):
                    outcomes.append((by_key[key][0], _SPENT[letter]))
        if failure is not None:
            raise failure
        return outcomes

    def refund(self, grant: Decision, amounts: list[Amount]) -> Conversation[bool]:
        """False for a grant from another store, or under another prefix."""
        rows = grant.reply().rows() if isinstance(grant, RedisDecision) else {}
        parts = {self._keys.of_bucket(each[0]): describe_bucket(*each) for each in amounts}
        if not parts.keys() <= rows.keys():
            return False
        refunds = [(key, describe_refund(parts[key], rows[key])) for key in parts]
        yield from self._each_slot(b"refund", refunds)
        return True

    def reset(self, limits: Sequence[Limit]) -> Conversation[None]:
        return self._each_slot(b"reset", [(self._keys.of_bucket(each), b"") for each in limits])

    def report(self, samples: list[ServiceLatencyReport]) -> Conversation[None]:
        parts = [(self._keys.of_tracker(each), describe_sample(each)) for each in samples]
        return self._each_slot(b"report", parts)

    def warm_up(self) -> Conversation[None]:
        return self._each_slot(b"warm up", [(self._keys.prefix, b"")])

    def _each_slot(
        self, operation: bytes, parts: Iterable[tuple[bytes, bytes]]
    ) -> Conversation[None]:
        for group in self._by_slot(parts):
            yield from self._run_script(operation, group)

    def _by_slot(self, parts: Iterable[tuple[bytes, bytes]]) -> list[Parts]:
        """A key that comes again, as in two samples for one tracker, starts a further group."""
        groups: dict[tuple[int, int], Parts] = {}
        seen: dict[bytes, int] = {}
        for key, description in parts:
            seen[key] = seen.get(key, 0) + 1
            slot = 0 if self._slot_of is None else self._slot_of(key)
            groups.setdefault((slot, seen[key]), {})[key] = description
        return list(groups.values())
