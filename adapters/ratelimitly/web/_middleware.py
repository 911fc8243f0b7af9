"""What the two middlewares share: a judge, and the limits that it is given."""

from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

from ratelimitly_core.web.check import Check, Limits, as_check
from ratelimitly_core.web.judging import ChooseLimits, OnUnavailable, Respond
from ratelimitly_core.web.verdict import Verdict

from .._client.asynchronous import AsyncClient
from .._client.sync import SyncClient
from ._judge import BaseJudge, MiddlewareStatistics

_App = TypeVar("_App")
_Client = TypeVar("_Client", bound=SyncClient | AsyncClient)
_Judge = TypeVar("_Judge", bound=BaseJudge[Any])


class Middleware(Generic[_App, _Client, _Judge]):
    _new_judge: type[_Judge]

    def __init__(
        self,
        app: _App,
        *,
        client: _Client,
        limits: Limits | ChooseLimits,
        on_unavailable: OnUnavailable,
        timeout: float | None = None,
        rate_headers: bool = False,
        respond: Respond | None = None,
        shadow: bool = False,
        max_local_buckets: int = 100_000,
        reset_headers: str | Iterable[str] = (),
        on_verdict: Callable[[Verdict], object] | None = None,
    ) -> None:
        """Check the settings. The client is not used until the server starts.

        `limits` is fixed, or a function from the request to a list, a `Check` or "exempt". The
        other arguments are those of a `Judge`.
        """
        if not callable(app):
            raise TypeError(f"app must be an application, not {type(app).__name__}")
        self.app = app
        self._client = client
        self._judge = self._new_judge(
            client=client,
            on_unavailable=on_unavailable,
            timeout=timeout,
            rate_headers=rate_headers,
            reset_headers=reset_headers,
            respond=respond,
            shadow=shadow,
            max_local_buckets=max_local_buckets,
            on_verdict=on_verdict,
        )
        self._judge._require_callbacks(limits)
        self._limits = limits if callable(limits) else as_check(limits)
        if isinstance(self._limits, Check):
            if not self._limits.limits:
                raise ValueError("limits is empty: give at least one Limit or Guard")
            self._judge._require_sendable(self._limits.limits)
        self._has_headers = bool(rate_headers or reset_headers)

    def statistics(self) -> MiddlewareStatistics:
        """An immutable snapshot of the counters."""
        return self._judge.statistics()
