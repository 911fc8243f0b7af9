"""Paying a client's debts in the background, on a driver's own loop or thread."""

from collections import Counter, deque
from collections.abc import Callable
from functools import partial
from math import inf
from typing import Any

from ratelimitly_core import Limit
from ratelimitly_core.arguments import Amount
from ratelimitly_core.checks import BadArgument
from ratelimitly_core.ledger import OwnGrants
from ratelimitly_core.steps import Signal
from ratelimitly_core.waiting.acquire import AcquireQueue
from ratelimitly_core.waiting.debts import Debts

from ..._lock import STATE_LOCK
from ..base import FORGIVEN
from .calls import DriverCall
from .driver import Driver
from .links import LoopLink
from .pool import Pool

Link = LoopLink[Any] | Pool


class _Payment:
    """One request, and the signal that it has ended."""

    def __init__(self, limit: Limit, now_ms: float, on_end: Callable[["_Payment"], None]) -> None:
        self.limit = limit
        self.asked_ms = now_ms
        self.call = DriverCall(([limit], (), None, None), self)
        self._on_end = on_end

    def set(self) -> None:
        self._on_end(self)


class DebtPayer:
    """The debts share the queue's lines, so they change only in the queue's steps."""

    def __init__(
        self, queue: AcquireQueue, link: Link, grants: OwnGrants, now_ms: Callable[[], float]
    ) -> None:
        self._queue = queue
        self._link = link
        self._grants = grants
        self._now_ms = now_ms
        self._debts = Debts(queue.room)
        self._under_way: set[bytes] = set()
        self._ended: deque[_Payment] = deque()
        self._when_done: Signal | None = None
        queue.on_new_room = self._recover

    def owe(self, amounts: list[Amount]) -> None:
        """Put debts first in their lines, and pay them as tokens return."""

        def add() -> None:
            for amount in amounts:
                self._debts.add(*amount, now_ms=self._now_ms())

        def add_and_pay() -> None:
            self._queue.step(add)
            self._start()

        STATE_LOCK.now_or_after(add_and_pay)

    @property
    def owes(self) -> bool:
        return bool(self._debts)

    def pay_now(self, when_done: Signal) -> None:
        """For a client that is closing: pay what fits, and then set the signal."""
        self._queue.step(lambda: self._debts.pay_now(now_ms=self._now_ms()))
        self._when_done = when_done
        self._start()

    def take_all(self) -> list[Amount]:
        return self._queue.step(self._debts.take_all) if self._debts else []

    def give_up(self, cause: str) -> None:
        if owed := self.take_all():
            tokens: Counter[str] = Counter()
            for limit, units in owed:
                tokens[limit.name] += units * limit.unit
            listed = ", ".join(f"{count:,} of {name!r}" for name, count in tokens.most_common(5))
            self._link.warn(cause, f"spend() has forgiven unpaid tokens, as {cause}: {listed}")

    def _start(self) -> None:
        if not self._link.in_background(self._run):
            self.give_up("no thread could start to pay")
            if self._when_done is not None:
                self._when_done.set()

    def _run(self, driver: Driver[Any]) -> None:
        """Settle the payments that have ended, send those that are due, and set the alarm."""
        if driver.released:
            return
        try:
            limits, forgiven = self._queue.step(self._plan)
            self._send(driver, limits)
            driver.set_alarm(self._debts.due_ms, partial(self._run, driver))
        except BaseException:
            STATE_LOCK.soon(self._queue.start_afresh)  # for payments that were never sent
            raise
        if forgiven:
            driver.warn("debts", FORGIVEN.format(forgiven[0]))
        if self._when_done is not None and not self._under_way and self._debts.due_ms == inf:
            self._when_done.set()

    def _plan(self) -> tuple[list[Limit], list[str]]:
        now_ms = self._now_ms()
        while self._ended:
            payment = self._ended.popleft()
            self._under_way.discard(payment.limit.bucket_id)
            result = payment.call.outcome.result if payment.call.outcome else None
            if result and result.success:
                self._grants.enter([payment.limit], asked_ms=payment.asked_ms, now_ms=now_ms)
            self._debts.settle(payment.limit, result, now_ms=now_ms)
        return self._debts.take_payments(now_ms=now_ms), self._debts.take_forgiven()

    def _send(self, driver: Driver[Any], limits: list[Limit]) -> None:
        def on_end(payment: _Payment) -> None:  # inside a driver's step, so the work comes later
            self._ended.append(payment)
            driver.runtime.call_soon(partial(self._run, driver))

        for limit in limits:
            payment = _Payment(limit, self._now_ms(), on_end)
            try:
                driver.begin(payment.call)
            except BadArgument as error:  # such as a policy that was assigned meanwhile
                payment.set()
                driver.warn("arguments", f"a debt can't be paid: {error}")
            self._under_way.add(limit.bucket_id)

    def _recover(self) -> None:
        self._debts.recover(self._queue.room, self._under_way, now_ms=self._now_ms())
        if self._debts:
            self._link.in_background(self._run)
