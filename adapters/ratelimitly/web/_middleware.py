"""What the two middlewares share: a judge, and the limits that it is given."""

from typing import Any, Generic, TypeVar, Unpack

from ratelimitly_core.web.check import ChargeIf, Check, Limits, as_check
from ratelimitly_core.web.judging import ChooseLimits

from .._client.asynchronous import AsyncClient
from .._client.sync import SyncClient
from ._arguments import refuse_async
from ._judge import BaseJudge, MiddlewareStatistics, Options

_App = TypeVar("_App")
_Client = TypeVar("_Client", bound=SyncClient | AsyncClient)
_Judge = TypeVar("_Judge", bound=BaseJudge[Any])


class Middleware(Generic[_App, _Client, _Judge]):
    _new_judge: type[_Judge]

    def __init__(
        self,
        app: _App,
        *,
        limits: Limits | ChooseLimits,
        client: _Client | None = None,
        charge_if: ChargeIf | None = None,
        **settings: Unpack[Options],
    ) -> None:
        """Check the settings. The client is not used until the server starts.

        Args:
            app: The application to limit.
            limits: A list or a `Check` that all callers share, or a function from the `Request`
                to one of those or to "exempt".
            client: Required, unless `enabled` is false.
            charge_if: As that of `Check`, for every check that has none.
            settings: The other arguments of `ratelimitly.web.Judge`. `on_unavailable` is required
                with a client.
        """
        if not callable(app):
            raise TypeError(f"app must be an application, not {type(app).__name__}")
        self.app = app
        self._judge = self._new_judge(client=client, charge_if=charge_if, **settings)
        if not self._judge._judging.is_async:
            refuse_async(limits)
        self._limits = limits if callable(limits) else as_check(limits)
        if isinstance(self._limits, Check):
            if not self._limits.limits:
                raise ValueError("limits is empty: give at least one Limit or Guard")
            self._judge._require_possible(self._limits.limits, self._limits.charge_if)

    @property
    def enabled(self) -> bool:
        """Whether limits apply in this process. It can be set at any time."""
        return self._judge.enabled

    @enabled.setter
    def enabled(self, enabled: bool) -> None:
        self._judge.enabled = enabled

    def statistics(self) -> MiddlewareStatistics:
        """An immutable snapshot of the counters."""
        return self._judge.statistics()
