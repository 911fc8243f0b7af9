"""One small interface over every runtime, so that a scenario is written once.

Scenarios are coroutines. On a sync runtime nothing in them suspends, so one `send` runs them.
Each runtime imports its library only when it is made, since gevent has to patch first.
"""

import importlib
import select
import signal
import threading
import time
from contextlib import suppress

_CALLS = {"check", "check_rate_limit", "report", "report_latency", "warm_up"}


def finish(coroutine):
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value
    raise AssertionError("a sync runtime suspended")


class Awaited:
    """A sync client behind the async clients' methods."""

    def __init__(self, client, invoke):
        vars(self).update(client=client, invoke=invoke)

    def __getattr__(self, name):
        attribute = getattr(self.client, name)
        if name not in _CALLS:
            return attribute

        async def call(*arguments, **options):
            return self.invoke(lambda: attribute(*arguments, **options))

        return call

    def __setattr__(self, name, value):
        setattr(self.client, name, value)

    def __repr__(self):
        return repr(self.client)

    async def aclose(self):
        self.client.__exit__(None, None, None)

    async def __aenter__(self):
        assert self.client.__enter__() is self.client
        return self

    async def __aexit__(self, *exc_info):
        return self.client.__exit__(*exc_info)


class Runtime:
    """`run`, `sleep`, `start` and `cancel_after` are each runtime's own."""

    module = None
    longest_hub_pause = 0

    def new_client(self, *arguments, **options):
        return importlib.import_module(self.module).Client(*arguments, **options)


class Blocking(Runtime):
    """The scenario's own calls come from the main thread, and are cancelled by a real SIGINT."""

    module = "ratelimitly.blocking"

    def new_client(self, *arguments, **options):
        return Awaited(super().new_client(*arguments, **options), self.invoke)

    def invoke(self, call):
        return call()

    def run(self, coroutine):
        return finish(coroutine)

    async def sleep(self, seconds):
        time.sleep(seconds)

    def start(self, coroutine):
        threading.Thread(target=finish, args=[coroutine], daemon=True).start()

    async def cancel_after(self, seconds, coroutine):
        """Whether the coroutine was still running after `seconds`, and so was cancelled."""
        signal.signal(signal.SIGINT, signal.default_int_handler)
        timer = threading.Timer(
            seconds, signal.pthread_kill, [threading.main_thread().ident, signal.SIGINT]
        )
        try:
            timer.start()
            await coroutine
        except KeyboardInterrupt:
            return True
        finally:
            timer.cancel()
        return False


class Threads(Blocking):
    """Each call comes from a thread of its own, but for those that SIGINT is to reach."""

    _interruptible = False

    def invoke(self, call):
        from concurrent.futures import ThreadPoolExecutor

        if self._interruptible or threading.current_thread() is not threading.main_thread():
            return call()
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(call).result()

    async def cancel_after(self, seconds, coroutine):
        self._interruptible = True
        try:
            return await super().cancel_after(seconds, coroutine)
        finally:
            self._interruptible = False


class ThreadsWithoutPoll(Threads):
    """As on Windows."""

    def __init__(self):
        del select.poll


class Asyncio(Runtime):
    module = "ratelimitly.asyncio"

    def __init__(self):
        import asyncio

        self.asyncio = asyncio
        self.sleep = asyncio.sleep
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


class Trio(Runtime):
    module = "ratelimitly.trio"

    def __init__(self):
        import trio

        self._use(trio, trio.open_nursery, {})

    def _use(self, library, open_group, run_options):
        self._library = library
        self._open_group = open_group
        self._run_options = run_options
        self.sleep = library.sleep

    def run(self, coroutine):
        async def main():
            async with self._open_group() as self._group:
                try:
                    return await coroutine
                finally:
                    self._group.cancel_scope.cancel()

        return self._library.run(main, **self._run_options)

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


class Gevent(Blocking):
    """A ticker runs beside every scenario, and keeps the longest time that it was kept waiting."""

    def __init__(self, module="ratelimitly.gevent"):
        import gevent

        self.gevent = gevent
        self.module = module

    def run(self, coroutine):
        self.longest_hub_pause = 0
        ticker = self.gevent.spawn(self._tick)
        try:
            self.gevent.sleep(0)
            return finish(coroutine)
        finally:
            self.gevent.sleep(0.01)  # so that a pause at the very end is seen too
            ticker.kill()

    def _tick(self):
        while True:
            before = time.monotonic()
            self.gevent.sleep(0.005)
            self.longest_hub_pause = max(self.longest_hub_pause, time.monotonic() - before)

    async def sleep(self, seconds):
        self.gevent.sleep(seconds)

    def start(self, coroutine):
        self.gevent.spawn(finish, coroutine)

    async def cancel_after(self, seconds, coroutine):
        with self.gevent.Timeout(seconds, False):
            await coroutine
            return False
        return True


RUNTIMES = {
    "blocking": Blocking,
    "threads": Threads,
    "threads_no_poll": ThreadsWithoutPoll,
    "asyncio": Asyncio,
    "uvloop": Uvloop,
    "asyncio_no_add_reader": AsyncioWithoutAddReader,
    "trio": Trio,
    "anyio_asyncio": lambda: Anyio("asyncio"),
    "anyio_trio": lambda: Anyio("trio"),
    "gevent": Gevent,
    "gevent_patched": Gevent,
    "blocking_patched": lambda: Gevent("ratelimitly.blocking"),
}
