"""A correct driver, one broken driver for each rule, and a long search for false alarms.

`python -m tests.core.testing.drivers 10000` runs each correct driver on that many examples.
"""

import sys
import time
from contextlib import suppress
from functools import partial

from hypothesis import HealthCheck, Phase, given, settings

from ratelimitly import NoDecision
from ratelimitly.testing import SimulatedClient
from ratelimitly.testing import asyncio as simulated_asyncio
from ratelimitly_core import Complete, Guard, Limit, Resolve, Send
from ratelimitly_core.testing.strategies import simulations

API = Limit("api", "100/second")


class Correct:
    reads_in_a_pass = 400

    def __init__(self, host):
        self.host = host
        self.engine = host.make_engine()
        self.outcomes = []

    def run(self):
        self.engine.submit([API], now_ms=self.now())
        while self.engine.deadline_ms is not None:
            self.wait()
            self.read_and_tick()
            for event in self.engine.events(now_ms=self.now()):
                if isinstance(event, Resolve):
                    self.engine.set_endpoints(self.host.resolve(), now_ms=self.now())
                elif isinstance(event, Send):
                    self.send(event)
                elif isinstance(event, Complete):
                    self.outcomes.append(event)
        self.engine.assert_idle()
        assert len(self.outcomes) == 1

    def now(self):
        return self.host.now_ms

    def wait(self):
        self.host.wait(self.engine.deadline_ms)

    def read_and_tick(self):
        now_ms = self.now()
        self.read(now_ms)
        self.engine.tick(now_ms=now_ms)

    def read(self, now_ms):
        for _ in range(self.reads_in_a_pass):
            with suppress(ConnectionError):
                if (data := self.host.receive()) is None:
                    return
                self.pass_on(data, now_ms)

    def pass_on(self, data, now_ms):
        self.engine.receive_datagram(data, now_ms=now_ms)

    def send(self, send):
        for endpoint in send.endpoints:
            if self.host.now_ms < send.not_after_ms:
                self.send_copy(send, endpoint)

    def send_copy(self, send, endpoint, loss=ConnectionError, suffix=b""):
        try:
            self.host.sendto(send.data + suffix, endpoint.address)
        except loss:
            pass
        except OSError:
            self.engine.send_failed(send, endpoint, now_ms=self.now())


class RoundsItsTimerUp(Correct):
    def wait(self):
        self.host.wait(-(-self.engine.deadline_ms // 1))


BROKEN = {}


def breaks(invariant):
    return lambda driver: BROKEN.setdefault(driver, invariant) and driver


@breaks("sends-made")
class NeverSends(Correct):
    def send(self, send):
        pass


@breaks("sends-made")
class SkipsReplays(Correct):
    def send(self, send):
        if send.kind != "replay":
            super().send(send)


@breaks("sends-made")
class SendsToOneServer(Correct):
    def send(self, send):
        self.send_copy(send, send.endpoints[0])


@breaks("same-bytes")
class AltersWhatItSends(Correct):
    def send_copy(self, send, endpoint):
        super().send_copy(send, endpoint, suffix=b"\n")


@breaks("same-bytes")
class AltersWhatItReads(Correct):
    def pass_on(self, data, now_ms):
        super().pass_on(data if len(data) > 1200 else data[:64], now_ms)


@breaks("whole-datagrams")
class ReadsOnly1200Bytes(Correct):
    def pass_on(self, data, now_ms):
        super().pass_on(data[:1200], now_ms)


@breaks("passes-on")
class DropsWhatItReads(Correct):
    def pass_on(self, data, now_ms):
        pass


@breaks("reads-first")
class TicksBeforeItReads(Correct):
    def read_and_tick(self):
        self.engine.tick(now_ms=self.now())
        self.read(self.now())


@breaks("reads-first")
class TakesTheTimeAfterReading(Correct):
    def read_and_tick(self):
        self.read(self.now())
        self.engine.tick(now_ms=self.now())


@breaks("bounded-reads")
class ReadsWithoutEnd(Correct):
    reads_in_a_pass = 10**9


@breaks("ticks-on-time")
class Oversleeps(Correct):
    def wait(self):
        self.host.wait(self.engine.deadline_ms + (0 if self.engine.has_events else 5))


@breaks("ticks-on-time")
class SleepsOnItsEvents(Correct):
    def wait(self):
        self.host.wait(self.engine.deadline_ms + (5 if self.engine.has_events else 0))


@breaks("ticks-on-time")
class NeverTicks(Correct):
    def read_and_tick(self):
        self.read(self.now())


@breaks("ticks-on-time")
class NeverTakesEvents(Correct):
    def run(self):
        self.engine.submit([API], now_ms=self.now())
        while True:
            self.wait()
            self.read_and_tick()


@breaks("reads-first")
class StopsReadingAtAnIcmpError(Correct):
    def read(self, now_ms):
        with suppress(ConnectionError):
            for _ in range(self.reads_in_a_pass):
                if (data := self.host.receive()) is None:
                    return
                self.pass_on(data, now_ms)


@breaks("horizon")
class IgnoresNotAfter(Correct):
    def send(self, send):
        for endpoint in send.endpoints:
            self.send_copy(send, endpoint)


@breaks("monotonic-clock")
class UsesTheWallClock(Correct):
    def now(self):
        return self.host.unix_ms()


@breaks("icmp-is-loss")
class ReportsIcmpAsFailure(Correct):
    def send_copy(self, send, endpoint):
        super().send_copy(send, endpoint, loss=())


@breaks("icmp-is-loss")
class DiesOfIcmp(Correct):
    def read(self, now_ms):
        for _ in range(self.reads_in_a_pass):
            if (data := self.host.receive()) is None:
                return
            self.pass_on(data, now_ms)


def drive(driver, simulation):
    with simulation:
        driver(simulation.add_host(harsh=True)).run()


def drive_the_scripted_client(simulation):
    with simulation:
        client = simulation.add_client()
        client.submit(API)
        client.submit(API, after_ms=30)


def drive_our_own(simulation, harsh=False):
    with simulation, SimulatedClient(simulation) as client:
        client._host.harsh = harsh
        for _ in range(2):
            with suppress(NoDecision):
                client.check(API)
        client.report(Guard("db", 50), 10)


def drive_our_own_on_asyncio(simulation):
    import asyncio

    async def main():
        async with simulated_asyncio.SimulatedClient() as client:
            await asyncio.gather(client.check(API), client.check(API), return_exceptions=True)

    with simulation:
        simulated_asyncio.run(main(), simulation)


CORRECT = {
    "plain": partial(drive, Correct),
    "rounding": partial(drive, RoundsItsTimerUp),
    "scripted": drive_the_scripted_client,
    "ours": drive_our_own,
    "ours-harsh": partial(drive_our_own, harsh=True),
    "ours-on-asyncio": drive_our_own_on_asyncio,
}


def search(use, **options):
    options = {"deadline": None, "suppress_health_check": list(HealthCheck), **options}
    configured = settings(database=None, phases=[Phase.generate], **options)
    configured(given(simulations())(lambda simulation: use(simulation)))()


if __name__ == "__main__":
    for name in sys.argv[2:] or CORRECT:
        started = time.process_time()
        search(CORRECT[name], max_examples=int(sys.argv[1]))
        print(f"{name}: passed, in {time.process_time() - started:.0f} s", flush=True)
