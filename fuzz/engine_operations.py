"""Whatever the order of inputs, each call ends once, in time, and the engine ends up idle."""

from ratelimitly_core import (
    Complete,
    FixedSchedule,
    RequestPolicy,
    Send,
    default_request_policy,
)
from tests.core.engine.rig import ALL, DATABASE, Rig, endpoint, endpoints

POLICIES = (
    default_request_policy(),
    RequestPolicy(5, 3, FixedSchedule(2), 0),
    RequestPolicy(30, 0, FixedSchedule(1), 1, False),
)
MEMBERSHIPS = (
    [],
    endpoints(*ALL, ttl_ms=100),
    endpoints(ALL[1]),
    [endpoint(ALL[0]), endpoint(ALL[0], "::1"), endpoint(None)],
)


class Run:
    def __init__(self, setup):
        self.rig = Rig(
            servers=ALL if setup & 1 else (),
            mode="cookie",
            steering=bool(setup & 2),
            initial_in_flight=1 if setup & 4 else 32,
            max_queued=2 if setup & 8 else 100,
            report_delay_ms=10 if setup & 16 else 0,
            max_queue_ms=50 if setup & 32 else 5000,
        )
        self.handles, self.sends = [], []
        self.completed, self.cancelled = set(), set()

    def take(self, events):
        for event in events:
            if isinstance(event, Complete):
                assert event.handle in self.handles and event.handle not in self.completed
                self.completed.add(event.handle)
            elif isinstance(event, Send):
                assert self.rig.now_ms < event.not_after_ms
                assert event.kind == "delivery" or event.handle not in self.cancelled
                self.sends.append(event)

    def apply(self, operation, n):
        rig, engine = self.rig, self.rig.engine
        send = self.sends[-1 - n // 16 % len(self.sends)] if self.sends else None
        match operation % 16:
            case 0 | 1:
                self.handles.append(rig.ask(timeout_ms=n or None))
            case 2:
                self.handles.append(rig.report([DATABASE.sample(n)] * (n % 30)))
            case 3:
                self.handles.append((rig.warm_up, rig.close, rig.abort)[n % 3]())
            case 4 if self.handles:
                handle = self.handles[n % len(self.handles)]
                self.cancelled.add(handle)
                engine.cancel(handle)
            case 5 | 6 if send:
                rig.feed(send, (*ALL, 7)[n % 4], deficit=n & 4, keep_port=n & 8)
            case 7 if send:
                rig.send_failed(send, send.endpoints[n % len(send.endpoints)])
            case 8:
                rig.at(rig.time + (n if n < 200 else (n - 199) * 100))
            case 9:
                engine.tick(now_ms=rig.now_ms)
            case 10:
                rig.set_endpoints(MEMBERSHIPS[n % len(MEMBERSHIPS)])
            case 11:
                rig.port_changed(bool(n % 2))
            case 12:
                engine.policy = POLICIES[n % len(POLICIES)]
            case 13:
                engine.set_receive_buffer(1 + n * 100)
            case _:
                self.take(rig.events())


def check(data):
    run = Run(data[0] if data else 0)
    for operation, n in zip(data[1:200:2], data[2::2], strict=False):
        run.apply(operation, n)
    rig = run.rig
    for _ in range(2000):
        if rig.deadline is None:
            break
        run.take(rig.at(max(rig.time, rig.deadline)).tick())
    rig.assert_idle()
    assert run.completed | run.cancelled == set(run.handles)
    assert not rig.receive_datagram(b""), "buffer space is still reserved"
