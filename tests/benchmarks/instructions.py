"""Instructions for one lone blocking decision: `python -m tests.benchmarks.instructions`.

It needs valgrind. Two runs that differ only in their number of calls cancel the start-up out.
`--against CHECKOUT` counts another checkout of this project too.
"""

import argparse
import os
import re
import subprocess
import sys

from tests.benchmarks.servers import KEY, ROOT, responder

FEW, MANY = 200, 1200
PROGRAM = """
import socket, sys
from ratelimitly import Limit, default_request_policy
from ratelimitly.blocking import Client
from ratelimitly_core import ServerEndpoint

key, port, method, calls = sys.argv[1:]
endpoints = [ServerEndpoint(socket.AF_INET, ("127.0.0.1", int(port)), 1, "s")]
client = Client(key, policy=default_request_policy(600), resolver=lambda _: endpoints)
limit = Limit("api", "1000000/second")
call, argument = getattr(client, method), [limit] if method == "check_rate_limit" else limit
client.warm_up()
for _ in range(int(calls)):
    call(argument)
assert client.statistics().granted == int(calls)
"""


def count(tree, port, method, calls):
    command = ["valgrind", "--tool=callgrind", f"--callgrind-out-file={os.devnull}"]
    command += [sys.executable, "-P", "-c", PROGRAM, KEY, str(port), method, str(calls)]
    path = f"{tree}{os.pathsep}{tree}/adapters"
    environment = {**os.environ, "PYTHONPATH": path, "PYTHONHASHSEED": "0"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    return int(re.search(r"Collected : (\d+)", done.stderr)[1])


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--against", metavar="CHECKOUT")
    parser.add_argument("methods", nargs="*", default=["check_rate_limit", "check", "acquire"])
    arguments = parser.parse_args()
    with responder(1) as server:
        for tree in filter(None, (ROOT, arguments.against)):
            count(tree, server.ports[0], "check", 1)  # so that no run compiles the modules
            for method in arguments.methods:
                few, many = (count(tree, server.ports[0], method, n) for n in (FEW, MANY))
                print(f"{tree} {method}: {(many - few) // (MANY - FEW):,}", flush=True)


if __name__ == "__main__":
    main()
