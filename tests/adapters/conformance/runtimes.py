"""A harness for each of our runtimes.

Each imports its library only when it is made, since gevent has to patch first.
"""

import heapq
import importlib
import itertools
import os
import runpy
import select
import signal
import threading
import time
from contextlib import suppress
from math import ceil
from pathlib import Path
from types import SimpleNamespace

from ratelimitly.embedding import BaseCallbackClient
from ratelimitly.testing.conformance import AsyncHarness, CallbackHarness, SyncHarness
from ratelimitly.testing.conformance._awaited import as_async

from .world import Resolver


def example(name):
    """The names that one of the docs' programs defines."""
    return runpy.run_path(str(Path(__file__).parents[3] / "docs" / "examples" / name))


class Ours:
    module = None

    def new_client(self, *arguments, **options):
        return importlib.import_module(self.module).Client(*arguments, **options)


class Blocking(Ours, SyncHarness):
    """The scenario's own calls come from the main thread, and are cancelled by a real SIGINT."""

    module = "ratelimitly.blocking"

    def sleep(self, seconds):
        time.sleep(seconds)

    def start(self, function):
        threading.Thread(target=function, daemon=True).start()

    def cancel_after(self, seconds, function):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        timer = threading.Timer(
            seconds, signal.pthread_kill, [threading.main_thread().ident, signal.SIGINT]
        )
        try:
            timer.start()
            function()
        except KeyboardInterrupt:
            return True
        finally:
            timer.cancel()
        return False


class Threads(Blocking):
    """Each call comes from a thread of its own, but for those that SIGINT is to reach."""

    _CALLS = ("acquire", "check", "check_rate_limit", "report", "report_latency", "warm_up")
    _interruptible = False

    def new_client(self, *arguments, **options):
        base = importlib.import_module(self.module).Client
        methods = {name: self._in_a_thread(getattr(base, name)) for name in self._CALLS}
        return type("Client", (base,), methods)(*arguments, **options)

    def _in_a_thread(self, method):
        def call(*arguments, **options):
            from concurrent.futures import ThreadPoolExecutor

            if self._interruptible or threading.current_thread() is not threading.main_thread():
                return method(*arguments, **options)
            with ThreadPoolExecutor(1) as pool:
                return pool.submit(method, *arguments, **options).result()

        return call

    def cancel_after(self, seconds, function):
        self._interruptible = True
        try:
            return super().cancel_after(seconds, function)
        finally:
            self._interruptible = False


class ThreadsWithoutPoll(Threads):
    """As on Windows."""

    def __init__(self):
        del select.poll


class Asyncio(Ours, AsyncHarness):
    module = "ratelimitly.asyncio"

    def __init__(self):
        import asyncio

        self.asyncio = asyncio
        self._tasks = []

    def new_loop(self):
        return self.asyncio.new_event_loop()

    def run(self, coroutine):
        errors = []
        with self.asyncio.Runner(loop_factory=self.new_loop) as runner:
            runner.get_loop().set_exception_handler(lambda loop, context: errors.append(context))
            result = runner.run(coroutine)
        assert not errors
        return result

    def sleep(self, seconds):
        return self.asyncio.sleep(seconds)

    def start(self, coroutine):
        self._tasks.append(self.asyncio.create_task(coroutine))

    async def cancel_after(self, seconds, coroutine):
        task = self.asyncio.create_task(coroutine)
        await self.asyncio.wait([task], timeout=seconds)
        task.cancel()
        with suppress(self.asyncio.CancelledError):
            await task
        return task.cancelled()


class Uvloop(Asyncio):
    def new_loop(self):
        import uvloop

        return uvloop.new_event_loop()


class AsyncioWithoutAddReader(Asyncio):
    """As Windows' proactor loop is."""

    def new_loop(self):
        def refuse(*arguments):
            raise NotImplementedError

        loop = super().new_loop()
        loop.add_reader = loop.remove_reader = refuse
        return loop


class Twisted(AsyncHarness):
    """The docs' example, which is built on the public runtime interface."""

    new_client = None

    def __init__(self):
        from twisted.internet import defer, reactor, task, threads

        self.defer, self.reactor, self.task, self.threads = defer, reactor, task, threads
        # Its own clock, but looked up on each call, so that a scenario can step it.
        reactor.seconds = lambda: time.time()
        self.new_client = example("runtime_twisted.py")["Client"]
        # A reactor can't restart, so one runs for all the scenarios.
        threading.Thread(target=reactor.run, args=[False], daemon=True).start()

    def run(self, coroutine):
        return self.threads.blockingCallFromThread(self.reactor, self.start, coroutine)

    def sleep(self, seconds):
        return self.task.deferLater(self.reactor, seconds)

    def start(self, coroutine):
        return self.defer.Deferred.fromCoroutine(coroutine)

    async def cancel_after(self, seconds, coroutine):
        try:
            await self.start(coroutine).addTimeout(seconds, self.reactor)
        except self.defer.TimeoutError:
            return True
        return False


class Trio(Ours, AsyncHarness):
    module = "ratelimitly.trio"

    def __init__(self):
        import trio

        self._use(trio, trio.open_nursery, {})

    def _use(self, library, open_group, run_options):
        self._library = library
        self._open_group = open_group
        self._run_options = run_options

    def run(self, coroutine):
        async def main():
            async with self._open_group() as self._group:
                try:
                    return await coroutine
                finally:
                    self._group.cancel_scope.cancel()

        return self._library.run(main, **self._run_options)

    def sleep(self, seconds):
        return self._library.sleep(seconds)

    def start(self, coroutine):
        self._group.start_soon(lambda: coroutine)

    async def cancel_after(self, seconds, coroutine):
        with self._library.move_on_after(seconds) as scope:
            await coroutine
        return scope.cancelled_caught


class Anyio(Trio):
    module = "ratelimitly.anyio"

    def __init__(self, backend):
        import anyio

        self._use(anyio, anyio.create_task_group, {"backend": backend})


class Gevent(Ours, SyncHarness):
    def __init__(self, module="ratelimitly.gevent"):
        import gevent

        self.gevent = gevent
        self.module = module

    def new_client(self, *arguments, **options):
        if self.module == "ratelimitly.blocking" and isinstance(options.get("resolver"), Resolver):
            options["resolver"].sleep = time.sleep  # its lookups run in whatever `threading` starts
        return super().new_client(*arguments, **options)

    def sleep(self, seconds):
        self.gevent.sleep(seconds)

    def start(self, function):
        self.gevent.spawn(function)

    def cancel_after(self, seconds, function):
        with self.gevent.Timeout(seconds, False):
            function()
            return False
        return True


class Selectors(CallbackHarness):
    """The docs' example. The scenarios' own timers are added to its selector."""

    def __init__(self, loop=None):
        self.loop = loop or example("runtime_selectors.py")["loop"]
        self._timers, self._serials = [], itertools.count()
        self._select, self.loop.selector.select = self.loop.selector.select, self._select_or_time

    def new_client(self, *arguments, **options):
        class Client(BaseCallbackClient):
            def new_runtime(client):
                return self.loop

        return Client(*arguments, **options)

    def run(self, start):
        self.loop.run_until(future := start())
        return future.result()

    def call_later(self, seconds, callback):
        heapq.heappush(self._timers, (time.monotonic() + seconds, next(self._serials), callback))

    def _select_or_time(self, seconds):
        if self._timers:
            own_seconds = self._timers[0][0] - time.monotonic()
            seconds = own_seconds if seconds is None else min(seconds, own_seconds)
        ready = self._select(seconds)
        while self._timers and self._timers[0][0] <= time.monotonic():
            ready.append((SimpleNamespace(data=heapq.heappop(self._timers)[2]), 0))
        return ready

    def close(self):
        for each in (self.loop.selector, self.loop.wake_reader, self.loop.wake_writer):
            each.close()


class Qt(CallbackHarness):
    """The docs' example."""

    new_client = None

    def __init__(self):
        os.environ["QT_QPA_PLATFORM"] = "offscreen"
        from PySide6 import QtCore

        self.qt, self.app = QtCore, QtCore.QCoreApplication()
        self.new_client = example("runtime_qt.py")["Client"]

    def run(self, start):
        (future := start()).add_done_callback(lambda _: self.app.exit())
        self.app.exec()
        return future.result()

    def call_later(self, seconds, callback):
        self.qt.QTimer.singleShot(ceil(seconds * 1000), lambda: callback())


HARNESSES = {
    "blocking": Blocking,
    "threads": Threads,
    "threads_no_poll": ThreadsWithoutPoll,
    "asyncio": Asyncio,
    "uvloop": Uvloop,
    "asyncio_no_add_reader": AsyncioWithoutAddReader,
    "trio": Trio,
    "anyio_asyncio": lambda: Anyio("asyncio"),
    "anyio_trio": lambda: Anyio("trio"),
    "twisted": Twisted,
    "selectors": Selectors,
    "qt": Qt,
    "gevent": Gevent,
    "gevent_patched": Gevent,
    "blocking_patched": lambda: Gevent("ratelimitly.blocking"),
}
# The same behind the async methods, for other tests that are written once for every runtime.
RUNTIMES = {name: lambda make=make: as_async(make()) for name, make in HARNESSES.items()}
