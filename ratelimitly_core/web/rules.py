"""What `limit(...)` means in every integration, and the buckets that it leads to."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache, partial
from inspect import isawaitable, iscoroutine
from typing import Any, NamedTuple

from ..arguments import MOST_LIMITS
from ..limits import Guard, Limit
from ..steps import Steps
from .check import ChargeIf, Check, is_exempt, require_charge_if
from .request import Request
from .verdict import Verdict

Rates = str | Limit | Guard | Check | Sequence[str | Limit | Guard]

Question = tuple[Sequence[Limit | Guard], str | None, Mapping[bytes, ChargeIf]]
"""What a request is held to, its label, and by bucket the condition on which it stays charged."""

NO_LOOP = "a sync client has no event loop: its callbacks must be plain functions"
ADDRESS, FUNCTION = "address", "key"
# django-ratelimit's name for these methods.
_UNSAFE = {"DELETE", "PATCH", "POST", "PUT"}
# HTTP's own, those of caches, and those of WebDAV and its extensions.
_METHODS = (
    "GET HEAD POST PUT PATCH DELETE OPTIONS TRACE CONNECT QUERY PURGE LINK UNLINK PROPFIND "
    "PROPPATCH MKCOL COPY MOVE LOCK UNLOCK REPORT SEARCH ACL MKCALENDAR"
)


class Naming(NamedTuple):
    """How an application tells its callers apart, and its buckets from other applications'."""

    address: Callable[[Request], str]
    prefix: str
    key: Callable[..., object] | None
    as_json: Callable[[object], str]


class Parts(NamedTuple):
    """`Rates`, with the texts apart. Only they take their name from the route."""

    rates: tuple[str, ...]
    items: tuple[Limit | Guard, ...] = ()
    label: str | None = None
    charge_if: ChargeIf | None = None


class Rule:
    """The arguments of one call of `limit`, checked when it is made."""

    def __init__(
        self,
        limits: Rates | Callable[..., Any],
        *,
        key: Callable[..., Any] | None = None,
        cost: int | Callable[..., Any] | None = None,
        name: str | None = None,
        methods: str | Iterable[str] | None = None,
        charge_if: ChargeIf | None = None,
        overrides: bool = False,
        kind: str = FUNCTION,
    ) -> None:
        if key is not None and not callable(key):
            raise TypeError(f"key must be a function, not {type(key).__name__}")
        if name is not None and not (isinstance(name, str) and name):
            raise TypeError("name must be a str that is not empty")
        require_charge_if(charge_if)
        self.choose = limits if callable(limits) else None
        self.parts = None if callable(limits) else _read_parts(limits)
        self.key, self.kind, self.cost, self.name = key, kind, cost, name
        self.methods = None if methods is None else _read_methods(methods)
        self.charge_if = charge_if or (self.parts.charge_if if self.parts else None)
        self.overrides = overrides
        # Made here so that a mistake in them shows at start-up.
        self.fixed: list[Limit | Guard] = []
        if self.parts is not None:
            self.fixed = [*_limits_of("", self.parts.rates, ""), *self.parts.items]
            if not self.fixed:
                raise ValueError("limits is empty: give a rate, a Limit or a Guard")
        rates = [each for each in self.fixed if isinstance(each, Limit)]
        if len(rates) > MOST_LIMITS:
            raise ValueError(f"a request takes {MOST_LIMITS} limits, not {len(rates)}")
        if cost is not None and not callable(cost):
            for limit in rates or [Limit("", "1/s")]:
                limit.cost(cost)

    def covers(self, method: str) -> bool:
        return self.methods is None or method.upper() in self.methods

    def buckets(self, name: str, parts: Parts, kind: str, key: Any) -> list[Limit | Guard]:
        found: list[Limit | Guard] = []
        for limit in _limits_of(name, parts.rates, kind):
            found.append(limit.per(key))
        for item in parts.items:
            found.append(item.per(kind, key) if self.key and isinstance(item, Limit) else item)
        return found

    def may_share_rate_with(self, other: "Rule") -> bool:
        if self.name or other.name:
            return False  # a name is a wish to share
        if self.parts is None or other.parts is None:
            return True
        own, others = (_limits_of("", each.rates, "") for each in (self.parts, other.parts))
        return any(each in others for each in own)

    def clashes_with(self, other: "Rule") -> bool:
        """Whether the two count different things, and yet could be given one bucket."""
        own, others = ((each.methods, each.cost, each.charge_if) for each in (self, other))
        return own != others and self.may_share_rate_with(other)


class Kinds(NamedTuple):
    """The first part of a rule's buckets, which keeps a username from posing as an address."""

    with_key: str
    without_key: str


class BucketKinds:
    """Keeps the buckets of one view's rules apart. It must meet them in a fixed order."""

    def __init__(self, naming: Naming, earlier: "BucketKinds | None" = None) -> None:
        self.naming = naming
        self._function_keys: int = earlier._function_keys if earlier else bool(naming.key)
        self._known: dict[tuple[str, Rule], Kinds] = dict(earlier._known) if earlier else {}

    def of(self, route: str, rule: Rule) -> Kinds:
        return self._known.get((route, rule)) or self._add(route, rule)

    def _add(self, route: str, rule: Rule) -> Kinds:
        kind, suffix = rule.kind, ""
        if rule.name is None:
            # Key functions are numbered, so that neither's result can pose as the other's.
            if kind == FUNCTION and rule.key is not None and rule.key is not self.naming.key:
                self._function_keys += 1
                kind += str(self._function_keys) if self._function_keys > 1 else ""
            for (other_route, other), kinds in self._known.items():
                is_alike = self._usual_kind(other, kinds.with_key) == self._usual_kind(rule, kind)
                if is_alike and other_route == route and rule.clashes_with(other):
                    suffix = f"#{len(self._known) + 1}"
        kinds = self._known[route, rule] = Kinds(kind + suffix, ADDRESS + suffix)
        return kinds

    def _usual_kind(self, rule: Rule, kind: str) -> str:
        return kind.partition("#")[0] if rule.key or self.naming.key else ADDRESS


class Stack:
    """The limits on one view, as one request meets them.

    Other code, such as a sign-in, may run between them, and then they are asked about in turn.
    Still a bucket is charged once, and a refusal gives back what the earlier ones took.
    """

    __slots__ = ("arguments", "asked", "kinds", "request", "verdicts")

    def __init__(self, kinds: BucketKinds, request: Request, arguments: tuple[object, ...]) -> None:
        self.kinds = kinds
        self.request = request
        self.arguments = arguments  # for the application's functions
        self.asked: list[Limit | Guard] = []
        self.verdicts: list[Verdict] = []

    def collect(
        self, route: str, rules: Iterable[Rule], results: Mapping[Any, object] | None = None
    ) -> Steps[Question | None]:
        """What to ask for these rules together. `results` are those of functions that have run."""
        naming, label = self.kinds.naming, None
        items: list[Limit | Guard] = []
        conditions: dict[bytes, ChargeIf] = {}
        for rule in rules:
            kind, address_kind = self.kinds.of(route, rule)
            if rule.methods and not rule.covers(self.request.method):
                continue
            if (parts := rule.parts) is None:
                if is_exempt(chosen := (yield from self._result_of(rule.choose, results))):
                    continue
                parts = _read_parts(chosen)
            key_function = rule.key or naming.key
            key = (yield from self._result_of(key_function, results)) if key_function else None
            if key is None or key == "":
                kind = address_kind
                key = naming.address(self.request) if parts.rates or rule.key else None
            elif isinstance(key, (tuple, list, dict, float, bool)):  # as a caller's JSON may hold
                key = naming.as_json(key)
            found = rule.buckets(naming.prefix + (rule.name or route), parts, kind, key)
            if (cost := rule.cost) is not None:
                tokens = (yield from self._result_of(cost, results)) if callable(cost) else cost
                found = [each.cost(tokens) if isinstance(each, Limit) else each for each in found]
            if (charge_if := rule.charge_if or parts.charge_if) or conditions:
                _note_condition(conditions, found, charge_if, items)
            for each in found:
                if each not in self.asked:
                    self.asked.append(each)
                    items.append(each)
            label = parts.label or label
        return (items, label, conditions) if items else None

    def _result_of(self, function: Any, results: Mapping[Any, object] | None) -> Steps[Any]:
        if results and function in results:
            return results[function]
        return (yield from call(function, *self.arguments))


def _note_condition(
    conditions: dict[bytes, ChargeIf],
    found: list[Limit | Guard],
    charge_if: ChargeIf | None,
    earlier: list[Limit | Guard],
) -> None:
    """A bucket that two rules share, on different conditions, stays charged."""
    shared = {each.bucket_id for each in earlier if isinstance(each, Limit)}
    for bucket_id in (each.bucket_id for each in found if isinstance(each, Limit)):
        if charge_if and bucket_id not in shared:
            conditions[bucket_id] = charge_if
        elif conditions.get(bucket_id) is not charge_if:
            conditions.pop(bucket_id, None)


def call(callback: Callable[..., Any], *arguments: object) -> Steps[Any]:
    """One of the user's callbacks. Only an async runner awaits what it returns."""
    result = yield partial(callback, *arguments)
    if isawaitable(result):
        if iscoroutine(result):
            result.close()
        raise TypeError(NO_LOOP)
    return result


@lru_cache(4096)
def _limits_of(name: str, rates: tuple[str, ...], kind: str) -> tuple[Limit, ...]:
    limits = (limit.per(kind) for text in rates for limit in Limit.many(name, text))
    return tuple(dict.fromkeys(limits))


def _read_parts(limits: object) -> Parts:
    if isinstance(limits, str):
        return Parts((limits,))
    if isinstance(limits, (Limit, Guard)):
        return Parts((), (limits,))
    if isinstance(limits, Check):
        return Parts((), limits.limits, limits.label, limits.charge_if)
    if not isinstance(limits, Iterable):
        raise TypeError(
            "limits must be a rate such as '10/minute', a Limit, a Guard, a list of those, a "
            f"Check, or a function that returns one or 'exempt', not {type(limits).__name__}"
        )
    entries = list(limits)
    rates = tuple([each for each in entries if isinstance(each, str)])
    return Parts(rates, Check(*[it for it in entries if not isinstance(it, str)]).limits)


def _read_methods(methods: str | Iterable[str]) -> frozenset[str] | None:
    """`None` stands for every method."""
    names = methods.replace(",", " ").split() if isinstance(methods, str) else list(methods)
    found = {str(name).upper() for name in names}
    if not found or found - {*_METHODS.split(), "UNSAFE", "ALL", "*"}:
        raise ValueError(f"methods must name HTTP methods, as ['POST', 'PUT'], not {methods!r}")
    if found & {"ALL", "*"}:
        return None
    if "UNSAFE" in found:
        found |= _UNSAFE
    return frozenset(found | {"HEAD"} if "GET" in found else found)  # both run the same view
