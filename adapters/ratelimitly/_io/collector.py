"""Paying a client's debts in the background, on a driver's own loop or thread."""

from collections import deque
from collections.abc import Callable
from typing import Any

from ratelimitly_core import RCLIENT_ERR_PROTOCOL, Complete, Limit

from .calls import Call, is_refusal
from .driver import Driver
from .lobby import Hall, Lobby


class _Payment:
    """One request, and the signal that it has ended."""

    def __init__(self, hall: Hall, limit: Limit, on_end: Callable[["_Payment"], None]) -> None:
        self.hall = hall
        self.limit = limit
        self.call = Call(([limit], None, None, None), self)
        self._on_end = on_end

    def set(self) -> None:
        self._on_end(self)


class Collector:
    def __init__(self, lobby: Lobby, driver: Driver[Any]) -> None:
        self._lobby = lobby
        self._driver = driver
        self._ended: deque[_Payment] = deque()
        driver.runtime.protect(self.run)

    def run(self) -> None:
        """Settle the payments that have ended, send those that are due, and set the alarm."""
        lobby, driver = self._lobby, self._driver
        if lobby.closed or driver.released:
            return
        try:
            hall, limits, forgiven = lobby.in_room(self._plan)
            # If the hall has been replaced, the new one may owe these tokens too.
            for limit in limits if hall is lobby.hall else ():
                self._send(_Payment(hall, limit, self._on_end))
            driver.set_alarm(hall.debts.due_ms if hall is lobby.hall else 0, self.run)
        except BaseException:
            lobby.start_over()  # a payment that never ends would hold its line for ever
            driver.runtime.call_soon(self.run)
            raise
        if forgiven:
            driver.warn(
                "debts",
                f"spend() has forgiven tokens of the limit {forgiven[0]!r}: too much was owed, or "
                "for too long. Estimate the cost higher when you acquire it",
            )

    def _plan(self, hall: Hall) -> tuple[Hall, list[Limit], list[str]]:
        now_ms = self._lobby.now_ms()
        while self._ended:
            payment = self._ended.popleft()
            outcome, payment.call.outcome = payment.call.outcome, None
            if outcome is not None and payment.hall is hall:
                hall.debts.settle(payment.limit, outcome, now_ms=now_ms)
        return hall, hall.debts.take_payments(now_ms=now_ms), hall.debts.take_forgiven()

    def _send(self, payment: _Payment) -> None:
        try:
            self._driver.begin(payment.call)
        except (TypeError, ValueError) as error:  # such as a policy that was assigned meanwhile
            if not is_refusal(error):
                raise
            payment.call.outcome = Complete(0, RCLIENT_ERR_PROTOCOL, None)
            payment.set()
            self._driver.warn("arguments", f"a debt can't be paid: {error}")

    def _on_end(self, payment: _Payment) -> None:
        """This runs inside a driver's step, so the work is left for later."""
        self._ended.append(payment)
        self._driver.runtime.call_soon(self.run)
