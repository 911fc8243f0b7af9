"""Which limits a FastAPI route has, under what name, and which of them are asked about together."""

import re
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from fastapi.routing import iter_route_contexts
from starlette.routing import Match, compile_path

from ratelimitly_core.web.rules import BucketKinds, Naming, Rule

Groups = dict[Rule, tuple[Rule, ...]]
"""What to ask about when a rule's dependency runs. A rule that doesn't apply has nothing."""

_MOST_WRAPPERS = 64
_OWN_LEVEL = 3


class ServedRoute:
    """A route as it is served: with the prefixes and dependencies of everything above it."""

    def __init__(self, context: Any, mount: str, level_starts: Sequence[int]) -> None:
        self.context = context
        self.mount = mount
        methods = ",".join(sorted(getattr(context, "methods", None) or ["WEBSOCKET"]))
        self.name = f"{methods} {mount}{context.path}"
        self._level_starts = level_starts

    def rules(self, owner: object) -> list[Rule]:
        return [rule for rule, _ in self._run_order(owner, {}) if rule is not None]

    def owners(self) -> list[Any]:
        calls = _calls_of(self.context.dependant, {})
        marked = (each for each in calls if hasattr(each, "_ratelimitly_rule"))
        return list(dict.fromkeys(each._ratelimitly_rule[0] for each in marked))

    def kinds(self, owner: object, naming: Naming) -> BucketKinds:
        kinds = BucketKinds(naming)
        for rule in self.rules(owner):
            kinds.of(self.name, rule)
        return kinds

    def groups(
        self, owner: object, method: str, overrides: Mapping[object, object], is_exempt: bool
    ) -> Groups:
        """A rule joins the one before it if no other dependency runs between the two."""
        order = list(self._run_order(owner, overrides))
        lowest = max(
            (at for it, at in order if it and it.overrides and it.covers(method)), default=0
        )
        lowest = _OWN_LEVEL if is_exempt else lowest
        groups: Groups = {rule: () for rule, _ in order if rule is not None}
        open_rules: list[Rule] = []
        for rule, level in order:
            if rule is None:
                open_rules = []
            elif level >= lowest and not groups[rule]:
                open_rules.append(rule)
                for each in open_rules:  # any of them may be the first to run
                    groups[each] += (rule,)
        return groups

    def is_hit_by(self, scope: Any) -> bool:
        is_mounted_here = self._mount_pattern.match(mount_path_of(scope) or "/")
        return bool(is_mounted_here) and self.context.matches(scope)[0] == Match.FULL

    @cached_property
    def _mount_pattern(self) -> re.Pattern[str]:
        return compile_path("/" + self.mount.partition("/")[2])[0]  # without a host in front

    def _run_order(
        self, owner: object, overrides: Mapping[object, object]
    ) -> Iterator[tuple[Rule | None, int]]:
        """Each dependency's rule, or `None` for others' dependencies, and its level."""
        for index, dependant in enumerate(self.context.dependant.dependencies):
            level = bisect_right(self._level_starts, index)
            for call in _calls_of(dependant, overrides):
                its_owner, rule = getattr(call, "_ratelimitly_rule", (None, None))
                yield rule if its_owner is owner else None, level


def _calls_of(dependant: Any, overrides: Mapping[object, object]) -> Iterator[object]:
    if dependant.call in overrides:
        yield None
        return
    for each in dependant.dependencies:
        yield from _calls_of(each, overrides)
    yield dependant.call


def served_routes(router: Any, mount: str = "") -> Iterator[ServedRoute]:
    """Those of a router or an application, and of everything that is mounted in it."""
    router = _router_of(router)
    inherited = len(getattr(router, "dependencies", ()))
    from_routers = dict(_inherited_counts(router))
    for context in iter_route_contexts(getattr(router, "routes", ())):
        declared: Any = context.original_route
        if getattr(context, "dependant", None):
            # The levels: the application, what includes the router, the router, and the route.
            outer = len(context.dependencies) - len(declared.dependencies)
            own_start = outer + from_routers.get(id(declared), 0)
            yield ServedRoute(context, mount, sorted((inherited, outer, own_start)))
        elif hasattr(declared, "routes"):
            place = context.path or getattr(declared, "host", "")
            yield from served_routes(declared.app, mount + place)


def routes_for(scope: Any) -> list[ServedRoute]:
    """Each way in which the request's route is served. A router can be included more than once."""
    declared = scope["route"]
    mount = (
        "" if len(scope["path_params"]) > len(declared.param_convertors) else mount_path_of(scope)
    )
    # The second is for an application that is mounted behind a wrapper which hides it.
    for routes in served_routes(scope.get("router")), served_routes(scope.get("app"), mount):
        # An included router's WebSocket routes are copies.
        if found := [
            each
            for each in routes
            if each.context.original_route is declared
            or each.context.dependant is declared.dependant
        ]:
            return found
    return [ServedRoute(declared, mount, ())]


def mount_path_of(scope: Any) -> str:
    """What mounts have matched of the request's path, without the server's own root path."""
    root_path: str = scope.get("root_path", "")
    return root_path.removeprefix(scope.get("app_root_path", root_path))


def _router_of(app: Any) -> Any:
    for _ in range(_MOST_WRAPPERS):
        if hasattr(app, "routes"):
            break
        app = getattr(app, "app", None)
    return getattr(app, "router", app)


def _inherited_counts(router: Any) -> Iterator[tuple[int, int]]:
    """For each route's id, how many of its dependencies are its own router's."""
    for route in getattr(router, "routes", ()):
        if (included := getattr(route, "original_router", None)) is not None:
            yield from _inherited_counts(included)
        else:
            yield id(route), len(getattr(router, "dependencies", ()))
