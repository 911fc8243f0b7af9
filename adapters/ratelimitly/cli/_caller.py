"""`ratelimitly caller`: one caller's buckets on one route of a web application."""

import os
import sys
from collections.abc import Callable, Generator
from functools import partial
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

import click

from ratelimitly_core import NoDecision
from ratelimitly_core.errors import format_wait

from .._environment import MEMORY
from ._common import Misuse, as_misuse, print_table

if TYPE_CHECKING:
    from ..web._listing import Candidates, ListedLimit

_EXIT_STORE_FAILED = 3


@click.command()
@click.argument("app")
@click.argument("route")
@click.argument("caller")
@click.option("--reset", is_flag=True, help="Empty the buckets.")
@click.option("--rate", help="The caller's rate, for a limit whose rate a function chooses.")
def caller(app: str, route: str, caller: str, reset: bool, rate: str | None) -> None:
    """Show or reset the buckets of a CALLER on a ROUTE of a web application.

    APP is imported, so run this where the application runs. It is named as for gunicorn:
    shop:app, 'shop:create_app()' or mysite.wsgi:application. ROUTE is a path as the application
    writes it, or the route's name in the log. CALLER is an address, or the value of a key, such as
    a Django user's primary key.

    The exit code is 0 if it worked, 2 for misuse, and 3 if the store could not do it.
    """
    from ..web._listing import NeedsRate, limits_in

    by_client: dict[Any, dict[Candidates, str]] = {}
    needs_rate = False
    for listed in _on_route(limits_in(_load(app)), route):
        if listed.client is None:
            raise Misuse("The application's limiter is switched off, and has no client.")
        if listed.client.dns_srv == MEMORY:
            raise Misuse(
                f"On {MEMORY} each worker has its own counts, which this command can't see or "
                "reset. Restart the workers to empty them, or use a redis:// URL."
            )
        try:
            with as_misuse():
                for candidates in listed.buckets(caller.strip(), rate):
                    by_client.setdefault(listed.client, {})[candidates] = listed.route
        except NeedsRate:
            needs_rate = True
    if needs_rate:
        click.echo(
            "A function chooses a limit of this route. If it returns a rate, give that as --rate. "
            "If it returns a Limit, use `ratelimitly check --cost 0` or `ratelimitly reset`.",
            err=True,
        )
    if not by_client:
        raise Misuse(f"No known limit of {route!r} has a bucket for such a caller.")
    rows: list[list[str]] = []
    try:
        for client, buckets in by_client.items():
            rows += _run(client, _visit(client, buckets, reset))
    except NoDecision as error:
        click.echo(f"no decision: {error}", err=True)
        click.get_current_context().exit(_EXIT_STORE_FAILED)
    print_table(rows, ["route", "key", "rate", "used", ""])
    if any(row[-1] == "not reset" for row in rows):  # the client has logged the cause
        click.get_current_context().exit(_EXIT_STORE_FAILED)


def _load(name: str) -> Any:
    sys.path.insert(0, os.getcwd())  # as gunicorn and uvicorn do
    try:
        found = resolve_name(name.removesuffix("()"))
    except (ImportError, AttributeError, ValueError) as error:
        raise Misuse(f"APP can't be imported, as in shop:app: {error}") from None
    return found() if name.endswith("()") else found


def _on_route(limits: "list[ListedLimit]", route: str) -> "list[ListedLimit]":
    if not limits:
        raise Misuse(
            "APP has no limits of the FastAPI, Flask or Django integration. For a middleware's, "
            "use `ratelimitly check --cost 0` or `ratelimitly reset`."
        )
    path = (route.split() or [""])[-1].strip("/")  # without a method in front
    named = [each for each in limits if each.route == route.strip()]
    if found := named or [each for each in limits if each.path.strip("/") == path]:
        return found
    known = dict.fromkeys(f"  {each.path}  ({each.route})" for each in limits)
    raise Misuse("\n".join([f"No limited route is called {route!r}. There are these:", *known]))


def _visit(
    client: Any, buckets: "dict[Candidates, str]", reset: bool
) -> Generator[Callable[[], Any], Any, list[list[str]]]:
    yield client.warm_up
    rows = []
    for candidates, route in buckets.items():
        kinds = {limit.bucket_id: kind for limit, kind in candidates}
        outcomes = (yield partial(client.peek, *[limit.cost(0) for limit, _ in candidates])).limits
        for outcome in [each for each in outcomes if each.used] or outcomes[:1]:
            limit, used, note = outcome.limit, outcome.used, ""
            if reset and (yield partial(client.reset, limit)):
                used, note = 0, f"reset from {used}"
            elif reset:
                note = "not reset"
            elif used:
                note = f"the next token returns in {format_wait(outcome.reset_after)} s"
            rows.append(
                [route, kinds[limit.bucket_id], limit.rate, f"{used} of {limit.capacity}", note]
            )
    return rows


def _run(client: Any, steps: Generator[Callable[[], Any], Any, list[list[str]]]) -> list[list[str]]:
    from .._client.runners import run, run_async
    from .._client.sync import SyncClient

    async def run_on_loop() -> list[list[str]]:
        async with client:
            return await run_async(steps)

    if isinstance(client, SyncClient):
        with client:
            return run(steps)
    if (trio := sys.modules.get("ratelimitly.trio")) and isinstance(client, trio.Client):
        rows: list[list[str]] = sys.modules["trio"].run(run_on_loop)
        return rows
    import asyncio

    return asyncio.run(run_on_loop())
