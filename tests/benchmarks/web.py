"""What a limit adds to one web request, beside slowapi, Flask-Limiter and REST framework.

The rivals use Redis. We use the same server, and then the service.
"""

import sys
from contextlib import ExitStack
from statistics import median

import click

from tests.benchmarks import servers
from tests.benchmarks.clients import print_ratio, start_case, take_turns

# A framework, its usual limiter, ours, the requests at once, and what is switched on in both. The
# names are those in web_contender.py. What each limiter adds to the framework is divided.
RIVALS = [
    ("fastapi", "slowapi", "integration", 1, ""),
    ("fastapi", "slowapi", "integration", 64, ""),
    ("flask", "flask_limiter", "integration", 1, "headers"),
    ("rest_framework", "own_throttle", "our_throttle", 1, ""),
]
MORE_RIVALS = [
    ("fastapi", "empty_dependency", "integration", 1, ""),  # the share that is FastAPI's own
    ("fastapi", "bare_check", "integration", 1, ""),  # and the client's
    ("fastapi", "bare_check", "integration", 64, ""),
    # Unless the view awaits, only our requests suspend, and the others still run one at a time.
    ("fastapi", "slowapi", "integration", 64, "awaiting"),
    ("starlette", "slowapi", "middleware", 1, ""),
    ("flask", "flask_limiter", "middleware", 1, ""),
    ("flask", "flask_limiter", "integration", 1, ""),
    ("rest_framework", "own_throttle", "decorator", 1, ""),
]


def cases_of(row, store):
    framework, theirs, ours, callers, feature = row
    return (
        (framework, callers, feature, "redis"),
        (f"{framework}+{theirs}", callers, feature, "redis"),
        (f"{framework}+{ours}", callers, feature, store),
    )


@click.command(help=__doc__)
@click.option("--rounds", default=41, type=click.IntRange(2), help="Slices for each case.")
@click.option("--seconds", default=0.15, help="The length of a slice.")
@click.option("--loop", default="asyncio", type=click.Choice(["asyncio", "uvloop"]))
@click.option("--more", is_flag=True, help="Add the middlewares, and the parts of FastAPI's cost.")
@click.option("--only", default="", metavar="FRAMEWORK")
def main(rounds, seconds, loop, more, only):
    rows = [row for row in RIVALS + MORE_RIVALS * more if row[0].startswith(only)]
    compared = {
        (row, store): cases_of(row, store) for store in ("redis", "service") for row in rows
    }
    with ExitStack() as stack:
        responder = stack.enter_context(servers.responder(1))
        redis_port = stack.enter_context(servers.redis())
        cases = {}
        for case in dict.fromkeys(case for three in compared.values() for case in three):
            name, callers, feature, store = case
            settings = (
                f"REDIS_PORT={redis_port}",
                f"LOOP={loop}",
                f"WITH={feature}",
                f"STORE={store}",
            )
            program = sys.executable, "-m", "tests.benchmarks.web_contender"
            arguments = name, servers.KEY, callers, *responder.ports
            cases[case] = start_case(stack, ("env", *settings, *program, *arguments))
        take_turns(cases, rounds, seconds)
    for ((framework, theirs, ours, callers, feature), store), three in compared.items():
        plain, *limited = (cases[each].cpu for each in three)
        their_cpu, our_cpu = ([a - b for a, b in zip(it, plain, strict=True)] for it in limited)
        print_ratio(
            f"{framework}, {callers} at once{feature and ', with '}{feature}: {theirs} "
            f"{median(their_cpu) * 1e6:.0f} µs / {ours} on {store} {median(our_cpu) * 1e6:.0f} µs",
            [a / b for a, b in zip(their_cpu, our_cpu, strict=True)],
        )


if __name__ == "__main__":
    main()
