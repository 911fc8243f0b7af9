"""The runner for callback loops. It steps a coroutine, and puts its outcome in a future."""

from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from functools import partial
from typing import Any, Generic, NoReturn, TypeVar

from ratelimitly_core import Denied, NoDecision

from .._runtimes.base import Callback
from .._runtimes.callbacks import Wakeup

_Result = TypeVar("_Result")


class _LoopFuture(Future[_Result]):
    """A future that belongs to a loop. It can't be taken for a grant, or block that loop."""

    def __init__(
        self, call_soon: Callable[[Callback], object], is_on_loop: Callable[[], bool]
    ) -> None:
        super().__init__()
        self._call_soon = call_soon
        self._is_on_loop = is_on_loop

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "this is a future, which is neither a grant nor a denial: use add_done_callback(), "
            "and test future.result() there"
        )

    def add_done_callback(self, fn: Callable[[Future[_Result]], object]) -> None:
        add = super().add_done_callback

        def call_on_loop(_: object) -> None:
            if self.cancelled() and not self._is_on_loop():
                self._call_soon(partial(add, fn))  # which calls it at once, and logs its errors
            else:
                fn(self)

        add(call_on_loop)

    def result(self, timeout: float | None = None) -> _Result:
        self._refuse_to_block(timeout)
        return super().result(timeout)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._refuse_to_block(timeout)
        return super().exception(timeout)

    def _refuse_to_block(self, timeout: float | None) -> None:
        if timeout != 0 and not self.done() and self._is_on_loop():
            raise RuntimeError(
                "waiting here would block the loop that has to complete this future: use "
                "add_done_callback()"
            )


class CallbackTask(Generic[_Result]):
    """Runs a coroutine that awaits only `Wakeup`s. Cancelling `future` closes the coroutine.

    The future never counts as running, as it could then not be cancelled. It is completed in a
    callback of its own, so a user's code never runs in the middle of the library's work.
    """

    def __init__(
        self,
        coroutine: Coroutine[Wakeup, Any, _Result],
        call_soon: Callable[[Callback], object],
        is_on_loop: Callable[[], bool],
    ) -> None:
        self.future: Future[_Result] = _LoopFuture(call_soon, is_on_loop)
        self._coroutine = coroutine
        self._call_soon = call_soon
        self._has_ended = False
        # On the thread that cancels, so the call is withdrawn before a user's callback runs.
        Future.add_done_callback(self.future, self._notice_cancellation)

    def start_now(self) -> None:
        """Run to the first wait. A mistake in the arguments is raised here, where it was made."""
        try:
            self._advance()
        except (StopIteration, Denied, NoDecision) as outcome:
            self._call_soon(partial(self._end, outcome))

    def resume_soon(self) -> None:
        self._call_soon(self._resume)

    def _notice_cancellation(self, future: Future[_Result]) -> None:
        if future.cancelled():
            self.resume_soon()

    def _advance(self) -> None:
        self._coroutine.send(None).when_set(self.resume_soon)

    def _resume(self) -> None:
        if self.future.cancelled():
            self._coroutine.close()
            self._end(StopIteration())
            return
        try:
            self._advance()
        except BaseException as outcome:
            self._end(outcome)
            if not isinstance(outcome, Exception):  # such as Ctrl-C, which is for the loop too
                raise

    def _end(self, outcome: BaseException) -> None:
        had_ended, self._has_ended = self._has_ended, True
        if had_ended or not self.future.set_running_or_notify_cancel():
            return
        if isinstance(outcome, StopIteration):
            self.future.set_result(outcome.value)
        else:
            self.future.set_exception(outcome)
