"""What `limit(...)` means in every integration, and the buckets that it leads to."""

import json
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from ratelimitly_core import Guard, Limit
from ratelimitly_core.arguments import MOST_LIMITS
from ratelimitly_core.web.check import Check, is_exempt
from ratelimitly_core.web.judging import Raw

from ._arguments import read_methods, require_arguments
from ._judge import Options
from ._keys import KeyFunction, by_address

Rates = str | Limit | Guard | Check | Sequence[str | Limit | Guard]

ADDRESS, FUNCTION = "address", "key"
_FUNCTION_KEYS = "ratelimitly.function_keys"


class SiteOptions(Options, total=False):
    """What an integration takes beside the judge's options."""

    address: KeyFunction
    prefix: str


class Site:
    """How an application tells its callers apart, and its buckets from other applications'."""

    def __init__(
        self, address: KeyFunction | None, prefix: str, key: Callable[[], object] | None = None
    ) -> None:
        if key is not None and not callable(key):
            raise TypeError(f"key must be a function, not {type(key).__name__}")
        if address is not None and not callable(address):
            raise TypeError("address must be a function, such as by_address(trusted_hops=1)")
        if not isinstance(prefix, str):
            raise TypeError(f"prefix must be a str, not {type(prefix).__name__}")
        require_arguments("key", key)
        require_arguments("address, such as what by_address() returns,", address, "request")
        self.address = address or by_address()
        self.prefix = prefix
        self.key = key


class _Parts(NamedTuple):
    rates: tuple[str, ...]
    items: tuple[Limit | Guard, ...]
    label: str | None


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
        kind: str = FUNCTION,
    ) -> None:
        if key is not None and not callable(key):
            raise TypeError(f"key must be a function, not {type(key).__name__}")
        if name is not None and not (isinstance(name, str) and name):
            raise TypeError("name must be a str that is not empty")
        self.choose = limits if callable(limits) else None
        self.parts = None if callable(limits) else _read(limits)
        self.key, self.kind, self.cost, self.name = key, kind, cost, name
        self.methods = None if methods is None else read_methods(methods)
        # Made here only so that a mistake in them shows at start-up.
        self.fixed: list[Limit | Guard] = []
        if self.parts is not None:
            self.fixed = [*_buckets(name or "", self.parts.rates, kind), *self.parts.items]
            if not self.fixed:
                raise ValueError("limits is empty: give a rate, a Limit or a Guard")
        rates = [each for each in self.fixed if isinstance(each, Limit)]
        if len(rates) > MOST_LIMITS:
            raise ValueError(f"a request takes {MOST_LIMITS} limits, not {len(rates)}")
        if cost is not None and not callable(cost):
            for limit in rates or [Limit("", "1/s")]:
                limit.cost(cost)

    @property
    def callbacks(self) -> tuple[object, ...]:
        return self.choose, self.key, self.cost

    def require_arguments(self, *arguments: str, is_dependency: bool = False) -> None:
        require_arguments("limits", None if is_dependency else self.choose, *arguments)
        require_arguments("key", self.key, *arguments)
        require_arguments("cost", self.cost, *arguments)

    def covers(self, method: str) -> bool:
        return self.methods is None or method.upper() in self.methods


class Question:
    """Collects the limits that some rules put on one request, to ask about them all at once."""

    __slots__ = ("_items", "_label", "_raw", "_route", "_site")

    def __init__(self, site: Site, route: str, raw: Raw) -> None:
        self._site = site
        self._route = route
        self._raw = raw
        self._items: list[Limit | Guard] = []
        self._label: str | None = None

    def add_all(self, rules: Iterable[Rule], method: str, *arguments: object) -> "Question":
        """Add rules whose callbacks are plain functions of `arguments`."""
        for rule in rules:
            kind = self.kind_of(rule)
            if not rule.covers(method):
                continue
            chosen = rule.choose(*arguments) if rule.choose else None
            if not is_exempt(chosen):
                key_function = rule.key or self._site.key
                key = key_function(*arguments) if key_function else None
                cost = rule.cost(*arguments) if callable(rule.cost) else rule.cost
                self.add(rule, chosen, kind, key, cost)
        return self

    def kind_of(self, rule: Rule) -> str:
        """The first part of a bucket, which keeps a username from posing as an address.

        A route's key functions are numbered, so that neither can pose as the other.
        """
        if rule.key is None or rule.key is self._site.key or rule.kind != FUNCTION or rule.name:
            return rule.kind
        earlier = self._raw.get(_FUNCTION_KEYS, 1 if self._site.key else 0)
        count = self._raw[_FUNCTION_KEYS] = earlier + 1
        return FUNCTION if count == 1 else f"{FUNCTION}{count}"

    def add(self, rule: Rule, chosen: object, kind: str, key: Any, cost: Any) -> None:
        """Add a rule, given what its callbacks returned."""
        rates, items, label = rule.parts or _read(chosen)
        if key is None or key == "":
            kind = ADDRESS
            key = self._site.address(self._raw) if rates or rule.key else None
        elif isinstance(key, (tuple, list, dict, float, bool)):  # as a caller's JSON may hold
            key = json.dumps(key, sort_keys=True)
        name = self._site.prefix + (rule.name or self._route)
        found: list[Limit | Guard] = [each.per(key) for each in _buckets(name, rates, kind)]
        for item in items:
            found.append(item.per(kind, key) if rule.key and isinstance(item, Limit) else item)
        if rule.cost is not None:
            found = [each.cost(cost) if isinstance(each, Limit) else each for each in found]
        # What two rules both ask for is charged once.
        self._items += [each for each in found if each not in self._items]
        self._label = label or self._label

    def take(self) -> list[Limit | Guard] | Check | Literal["exempt"]:
        items, self._items = self._items, []
        if not items:
            return "exempt"
        return items if self._label is None else Check(*items, label=self._label)

    def __bool__(self) -> bool:
        return bool(self._items)


@lru_cache(4096)
def _buckets(name: str, rates: tuple[str, ...], kind: str) -> tuple[Limit, ...]:
    limits = (limit.per(kind) for text in rates for limit in Limit.many(name, text))
    return tuple(dict.fromkeys(limits))


def _read(limits: object) -> _Parts:
    if isinstance(limits, Check):
        return _Parts((), limits.limits, limits.label)
    if isinstance(limits, (str, Limit, Guard)):
        limits = [limits]
    if not isinstance(limits, Iterable):
        raise TypeError(
            "limits must be a rate such as '10/minute', a Limit, a Guard, a list of those, a "
            f"Check, or a function that returns one or 'exempt', not {type(limits).__name__}"
        )
    entries = list(limits)
    rates = tuple([each for each in entries if isinstance(each, str)])
    return _Parts(rates, Check(*[it for it in entries if not isinstance(it, str)]).limits, None)
