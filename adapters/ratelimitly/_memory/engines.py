"""One client's engines. A call borrows one, and has its outcome before it returns."""

from functools import partial
from weakref import WeakKeyDictionary

from ratelimitly_core import Complete, Engine, Send, ServerEndpoint, Statistics

from .._io.calls import Start, is_refusal
from .._io.settings import Settings
from .._io.totals import add_up
from .books import SERVER_ID, UNIX_MS
from .claims import Claim
from .store import STORE

_ENDPOINTS = [ServerEndpoint(0, ("memory", 0), SERVER_ID, "memory")]


class _Lane(Claim):
    """Its clock moves only to end a call that got no reply, so no stall can time a call out."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.engine = settings.new_engine(
            unix_ms=lambda: UNIX_MS, report_delay_ms=0, steering=False
        )
        self.engine.set_endpoints(_ENDPOINTS, now_ms=0)
        self._settings = settings
        self._now_ms = 0.0
        self._was_cut_short = False

    def call(self, start: Start, closed: bool, outcomes: list[Complete]) -> None:
        engine, was_cut_short, self._was_cut_short = self.engine, self._was_cut_short, True
        if was_cut_short:
            engine.recover((), now_ms=self._now_ms)
        if closed:
            engine.abort(now_ms=self._now_ms)
        if engine.policy is not self._settings.policy:
            engine.policy = self._settings.policy
        try:
            handle = self._begin(start)
        except Exception as error:
            self._was_cut_short = not is_refusal(error)
            raise
        while engine.has_events or not outcomes:
            if not engine.has_events:
                self._now_ms = engine.tick_by_ms
                engine.tick(now_ms=self._now_ms)
            for event in engine.events(now_ms=self._now_ms):
                if type(event) is Complete and event.handle == handle:
                    outcomes.append(event)
                elif type(event) is Send and event.kind != "replay":  # the books lose nothing
                    self._send(event.data)
        self._was_cut_short = False

    def _begin(self, start: Start) -> int:
        if not isinstance(start, tuple):
            return start(self.engine, self._now_ms)
        resources, guards, label, timeout_ms = start
        return self.engine.submit(
            resources, guards, label, now_ms=self._now_ms, timeout_ms=timeout_ms
        )

    def _send(self, data: bytes) -> None:
        if reply := STORE.books.exchange(data):
            self.engine.receive_datagram(reply, now_ms=self._now_ms)


class Engines:
    """There are as many as there have been calls at once."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._lanes = {0: _Lane(settings)}

    def call(self, start: Start, *, closed: bool) -> Complete:
        outcomes: list[Complete] = []
        lanes, number = self._lanes, 0
        while not outcomes:
            lane = lanes.get(number) or lanes.setdefault(number, _Lane(self._settings))
            lane.run_if_free(partial(lane.call, start, closed, outcomes))
            number += 1
        return outcomes[0]

    def is_in_call(self) -> bool:
        return any(lane.is_held_by_this_thread() for lane in self._lanes.copy().values())

    def statistics(self) -> Statistics:
        return add_up(*[lane.engine.statistics() for lane in self._lanes.copy().values()])


_BY_OWN_ENGINE: WeakKeyDictionary[Engine, Engines] = WeakKeyDictionary()


def engines_for(settings: Settings, own: Engine) -> Engines:
    """They last as the client's own engine does: from loop to loop, but not across a fork."""
    return _BY_OWN_ENGINE.get(own) or _BY_OWN_ENGINE.setdefault(own, Engines(settings))
