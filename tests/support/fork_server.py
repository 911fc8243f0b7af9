"""Imports the slow libraries once, and then runs each program that it is sent in a forked child.

`python -m tests.support.fork_server KIND DESCRIPTOR` serves a Unix datagram socket until its
standard input ends. A request is JSON, with a pipe and the child's descriptors attached. The pipe
gets a line with the child's id, and one with its exit code.

The child waits for its threads and runs its exit handlers as any script does, which
multiprocessing's fork server would skip. Tearing the modules down after that costs more than most
programs do, so a child that succeeded does it only if the request says `tears_down`.

The clients act on whether gevent has been imported, and has patched, so each state has a server.
"""

import atexit
import fcntl
import gc
import importlib
import json
import os
import socket
import sys
import types

# Taken before gevent patches them: its own would start a hub, which every child would inherit.
from os import close, fork, waitpid
from select import select

COMMON = (
    "ratelimitly.blocking",
    "ratelimitly._stores.redis.store",
    "ratelimitly._stores.service.dns_queries",
    "ratelimitly._stores.service.store",
    "cryptography.hazmat.primitives.ciphers.aead",
    "tests.adapters.conformance.worker",
)
PRELOADED = {
    "plain": (
        "ratelimitly.anyio",
        "ratelimitly.asyncio",
        "ratelimitly.trio",
        "twisted.internet.posixbase",
        "twisted.internet.task",
        *COMMON,
    ),
    "web": (
        *("django.core.wsgi", "django.test", "fastapi", "flask", "httpx", "requests"),
        *("gunicorn.app.wsgiapp", "hypothesis.stateful", "uvicorn"),
        *("ratelimitly.asyncio", "ratelimitly.web", *COMMON),
    ),
    "gevent": ("ratelimitly.gevent", *COMMON),
    "patched": ("ratelimitly.gevent", *COMMON),
}
skips_teardown = False


def preload(kind):
    gc.disable()
    if kind == "patched":
        importlib.import_module("gevent.monkey").patch_all()
    for name in PRELOADED[kind]:
        importlib.import_module(name)
    assert ("gevent" in sys.modules) == (kind in ("gevent", "patched"))
    gc.freeze()  # or each child's collections would copy all of this memory
    gc.enable()


def serve(kind, requests):
    """Returns only in a child, with its request and its descriptors."""
    is_loaded, waiters = False, []
    while True:
        must_end = sys.stdin in select([sys.stdin, requests], [], [])[0]
        waiters = [each for each in waiters if not waitpid(each, os.WNOHANG)[0]]
        if must_end:
            os._exit(0)
        if not is_loaded:
            preload(kind)
            is_loaded = True
        request, descriptors, _, _ = socket.recv_fds(requests, 1 << 20, 16)
        if (waiter := fork()) == 0:
            requests.close()
            fork_and_wait(answers=descriptors[0])
            return json.loads(request), descriptors[1:]
        waiters.append(waiter)
        for each in descriptors:
            close(each)


def fork_and_wait(answers):
    """Returns only in the child."""
    if pid := fork():
        os.write(answers, b"%d\n" % pid)
        os.write(answers, b"%d\n" % os.waitstatus_to_exitcode(waitpid(pid, 0)[1]))
        os._exit(0)
    close(answers)


def renumber(descriptors, numbers):
    out_of_the_way = [fcntl.fcntl(each, fcntl.F_DUPFD, max(numbers) + 1) for each in descriptors]
    for each in descriptors:
        close(each)
    for each, number in zip(out_of_the_way, numbers, strict=True):
        os.dup2(each, number)
        close(each)


def run(request, descriptors):
    global skips_teardown
    renumber(descriptors, request["numbers"])
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["environ"])
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    try:
        exec(request["source"], vars(module))
    except SystemExit as end:
        if end.code:
            raise
    skips_teardown = not request["tears_down"]


def skip_teardown_if_allowed():
    if skips_teardown:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0)


if __name__ == "__main__":
    atexit.register(skip_teardown_if_allowed)  # before any library's handler, so that it runs last
    run(*serve(sys.argv[1], socket.socket(fileno=int(sys.argv[2]))))
