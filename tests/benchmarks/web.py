"""What a limit adds to one web request, beside slowapi, Flask-Limiter and REST framework."""

import sys
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import click

from tests.benchmarks import servers
from tests.benchmarks.clients import CONTENDER, print_ratio, start_case, take_turns

WEB_CONTENDER = Path(__file__).with_name("web_contender.py")
# The names are those of functions in contender.py, and of cases in web_contender.py.
BARE_CALLS = ["check", "acquire", "check_async", "acquire_async"]
# Whole costs that are divided.
OVER_A_CHECK = [
    ("acquire", "check"),
    ("acquire_async", "check_async"),
    ("wsgi+middleware", "check"),
    ("asgi+middleware", "check_async"),
]
# A framework, its usual limiter on Redis, and ours. What each adds to the framework is divided.
RIVALS = [
    ("starlette", "slowapi", "middleware"),
    ("flask", "flask_limiter", "middleware"),
    ("flask", "flask_limiter", "integration"),
    ("fastapi", "slowapi", "integration"),
    ("fastapi", "empty_dependency", "integration"),  # the share that is FastAPI's own
    ("rest_framework", "own_throttle", "our_throttle"),
    ("rest_framework", "own_throttle", "decorator"),
]


def case_names():
    yield from (name for pair in OVER_A_CHECK for name in pair)
    for framework, theirs, ours in RIVALS:
        yield from (framework, f"{framework}+{theirs}", f"{framework}+{ours}")


def added(cases, framework, limiter):
    pairs = zip(cases[f"{framework}+{limiter}"].cpu, cases[framework].cpu, strict=True)
    return [limited - plain for limited, plain in pairs]


def divided(above, below):
    return [a / b for a, b in zip(above, below, strict=True)]


@click.command(help=__doc__)
@click.option("--rounds", default=41, type=click.IntRange(2), help="Slices for each case.")
@click.option("--seconds", default=0.15, help="The length of a slice.")
@click.option("--loop", default="asyncio", type=click.Choice(["asyncio", "uvloop"]))
def main(rounds, seconds, loop):
    with ExitStack() as stack:
        responder = stack.enter_context(servers.responder(1))
        redis_port = stack.enter_context(servers.redis())
        cases = {}
        for name in dict.fromkeys(case_names()):
            program = CONTENDER if name in BARE_CALLS else WEB_CONTENDER
            command = (sys.executable, program, name, servers.KEY, 1, *responder.ports)
            settings = f"REDIS_PORT={redis_port}", f"LOOP={loop}"
            cases[name] = start_case(stack, ("env", *settings, *command))
        take_turns(cases, rounds, seconds)
    for name, case in cases.items():
        print(f"{name:32} {median(case.cpu) * 1e6:6.1f} µs of CPU")
    for above, below in OVER_A_CHECK:
        print_ratio(f"{above} / {below}", divided(cases[above].cpu, cases[below].cpu))
    for framework, theirs, ours in RIVALS:
        ratios = divided(added(cases, framework, theirs), added(cases, framework, ours))
        print_ratio(f"added to {framework}: {theirs} / {ours}", ratios)


if __name__ == "__main__":
    main()
