"""What the framework integrations share: their settings, and the checks of a limit."""

import json
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar
from weakref import WeakSet

from ratelimitly_core.web.request import Request
from ratelimitly_core.web.rules import Naming, Rule

from ._arguments import (
    read_switch,
    refuse_async,
    require_arguments,
    require_function,
    require_known,
)
from ._judge import BaseJudge, Judge, Options
from ._keys import KeyFunction, by_address

_Judge = TypeVar("_Judge", bound=BaseJudge[Any])


class IntegrationOptions(Options, total=False):
    """What an integration takes beside the judge's options."""

    address: KeyFunction
    prefix: str


class Setup(NamedTuple, Generic[_Judge]):
    """What one application's settings lead to."""

    judge: _Judge
    naming: Naming


def set_up(
    new_judge: type[_Judge],
    arguments: tuple[str, ...],
    *,
    address: KeyFunction | None = None,
    prefix: str = "",
    key: Callable[[], object] | None = None,
    exempt_when: Callable[..., object] | None = None,
    **options: Any,
) -> Setup[_Judge]:
    """`arguments` names what the framework's functions are given: its request, or nothing."""
    if address is not None and not callable(address):
        raise TypeError("address must be a function, such as by_address(trusted_hops=1)")
    if not isinstance(prefix, str):
        raise TypeError(f"prefix must be a str, not {type(prefix).__name__}")
    require_arguments("address, such as what by_address() returns,", address, "request")
    require_function("key", key, *arguments)
    require_function("exempt_when", exempt_when, *arguments)
    if new_judge is Judge:
        refuse_async(key, exempt_when)

    def is_exempt(request: Request) -> object:
        assert exempt_when is not None
        return exempt_when(request.native) if arguments else exempt_when()

    judge = new_judge(exempt_when=exempt_when and is_exempt, **options)
    return Setup(
        judge,
        Naming(
            _of_request(address or by_address()), prefix, key, partial(json.dumps, sort_keys=True)
        ),
    )


def _of_request(address: KeyFunction) -> Callable[[Request], str]:
    """An application's own function is given the scope or environ. Ours take the `Request`."""
    return address if hasattr(address, "key_of_value") else lambda request: address(request.raw)


def require_plain_functions(rule: Rule, *arguments: str) -> None:
    refuse_async(rule.choose, rule.key, rule.cost)
    for name, function in (("limits", rule.choose), ("key", rule.key), ("cost", rule.cost)):
        require_arguments(name, function, *arguments)
    require_arguments("charge_if", rule.charge_if, "status")


class BaseLimiter(Generic[_Judge]):
    """Serves any number of applications, whose limits may be written before or after they come."""

    _setting_names: ClassVar[Collection[str]]

    def __init__(self, settings: Any) -> None:
        require_known(settings, self._setting_names)
        self._settings: dict[str, Any] = dict(settings)
        self._judges: WeakSet[_Judge] = WeakSet()
        self._rules: WeakSet[Rule] = WeakSet()

    @property
    def enabled(self) -> bool:
        """Whether limits apply in this process. It can be set at any time."""
        if not self._judges:
            return read_switch("enabled", self._settings.get("enabled", True))
        return any(judge.enabled for judge in self._judges)

    @enabled.setter
    def enabled(self, enabled: bool) -> None:
        for judge in self._judges:
            judge.enabled = enabled
        self._settings["enabled"] = read_switch("enabled", enabled)

    def _merge(self, settings: Any) -> dict[str, Any]:
        require_known(settings, self._setting_names)
        return {**self._settings, **settings}

    def _add_judge(self, judge: _Judge) -> None:
        for rule in self._rules:
            judge._require_possible(rule.fixed, rule.charge_if)
        self._judges.add(judge)

    def _add_rule(self, rule: Rule) -> None:
        for judge in self._judges:
            judge._require_possible(rule.fixed, rule.charge_if)
        self._rules.add(rule)
