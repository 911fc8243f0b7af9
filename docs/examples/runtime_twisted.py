"""A whole client for Twisted's reactor, from a runtime of six methods.

Run it with RATELIMITLY_AUTH_KEY and RCLIENT_DNS_SERVER set, as `ratelimitly serve` prints them.
"""

import time
from math import inf
from types import SimpleNamespace

from twisted.internet import defer, reactor, task
from twisted.internet.abstract import FileDescriptor

from ratelimitly import Limit, default_request_policy
from ratelimitly.embedding import AsyncRuntime, BaseAsyncClient

# `callLater` follows `reactor.seconds`, which is the wall clock. This one never steps.
CLOCK_OFFSET = time.time() - time.monotonic()
reactor.seconds = lambda: time.monotonic() + CLOCK_OFFSET


class TwistedRuntime(AsyncRuntime):
    def __init__(self):
        super().__init__()
        self.readers = {}
        self.timer = None

    def watch(self, sock, on_readable):
        reader = self.readers[sock] = FileDescriptor(reactor)
        reader.fileno, reader.doRead = sock.fileno, on_readable
        reactor.addReader(reader)

    def unwatch(self, sock):
        if reader := self.readers.pop(sock, None):
            reactor.removeReader(reader)

    def set_timer(self, at_ms, on_due):
        if self.timer is not None and self.timer.active():
            self.timer.cancel()
        if at_ms < inf:
            self.timer = reactor.callLater(max(0, at_ms - self.now_ms()) / 1000, on_due)

    def call_soon(self, callback):
        reactor.callFromThread(callback)

    def new_signal(self):
        done = defer.Deferred()

        def fire():
            if not done.called:
                done.callback(None)

        # A Deferred runs its waiter at once, so `set` leaves that to the reactor.
        return SimpleNamespace(done=done, set=lambda: reactor.callLater(0, fire))

    async def wait(self, signal, seconds):
        timer = None if seconds is None else reactor.callLater(seconds, signal.set)
        try:
            await signal.done
        finally:
            if timer is not None and timer.active():
                timer.cancel()

    def spawn(self, job):  # only a writer needs it
        running = task.deferLater(reactor, 0, lambda: defer.Deferred.fromCoroutine(job()))
        return running.addErrback(lambda failure: failure.trap(defer.CancelledError)).cancel


class Client(BaseAsyncClient):
    def new_runtime(self):
        return TwistedRuntime()


async def main(_reactor):
    orders = Limit("orders", "5/minute")
    async with Client(policy=default_request_policy(unit_ms=300)) as client:
        checks = [defer.Deferred.fromCoroutine(client.check(orders)) for _ in range(8)]
        for decision in await defer.gatherResults(checks):
            print(decision)


if __name__ == "__main__":
    task.react(main)
