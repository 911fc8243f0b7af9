"""Imports the slow libraries once, and then runs each program that it is sent in a forked child.

A request is a line of JSON. The answers are a line with the child's id, and one with its exit code.
The child ends as any script does, with exit handlers and finalizers, which multiprocessing's fork
server would skip. gevent is left out, as the clients act on whether it has been imported.
"""

import gc
import importlib
import json
import os
import sys
import types

PRELOADED = (
    "anyio",
    "asyncio",
    "trio",
    "ratelimitly.blocking",
    "ratelimitly._stores.redis.store",
    "ratelimitly._stores.service.dns_queries",
    "ratelimitly._stores.service.store",
    "cryptography.hazmat.primitives.ciphers.aead",
    "tests.adapters.conformance.runtimes",
)


def serve():
    """Returns only in a child, with its request."""
    for line in sys.stdin:
        if (pid := os.fork()) == 0:
            return json.loads(line)
        print(pid, flush=True)
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
    os._exit(0)


def run(source, environ, stdout, stderr):
    for descriptor, path in enumerate([os.devnull, stdout, stderr]):
        with open(path, "a" if descriptor else "r") as file:
            os.dup2(file.fileno(), descriptor)
    os.environ.clear()
    os.environ.update(environ)
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    exec(source, vars(main))


if __name__ == "__main__":
    for name in PRELOADED:
        importlib.import_module(name)
    gc.freeze()  # or each child's collections would copy all of this memory
    run(**serve())
