"""The one seam for code that runs before each request and after its outcome.

Metrics and flow control are both interceptors. A client with none pays for one `if`.
"""

from collections.abc import Callable, Sequence
from typing import Literal, Protocol

from ratelimitly_core import Complete

from .._io.calls import Request

Outcome = Complete | BaseException
Purpose = Literal["decide", "peek", "spend"]


class Interceptor(Protocol):
    def before(self, passage: "Passage") -> Complete | None:
        """Return an outcome to end the request with, or `None` to let it go on."""

    def after(self, passage: "Passage", outcome: Outcome) -> None:
        """It follows every `before`, even one that raised. An interrupt can make it repeat."""


class Passage:
    """One request's way in through some interceptors, and out again in reverse."""

    def __init__(
        self,
        interceptors: Sequence[Interceptor],
        now_ms: Callable[[], float],
        needs_server: bool,
        request: Request,
        purpose: Purpose,
    ) -> None:
        self.request = request
        self.purpose = purpose
        self.now_ms = now_ms
        self.started_ms = now_ms()
        self.needs_server = needs_server
        self._interceptors = interceptors
        self._entered: list[Interceptor] = []

    def enter(self) -> Complete | None:
        for interceptor in self._interceptors:
            self._entered.append(interceptor)
            if (outcome := interceptor.before(self)) is not None:
                return outcome
        return None

    def leave(self, outcome: Outcome) -> None:
        while self._entered:
            self._entered[-1].after(self, outcome)
            self._entered.pop()
