"""A fleet-wide quota for a sink writer."""

from __future__ import annotations

import sys
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Literal

from ratelimitly_core import Decision, Limit

if TYPE_CHECKING:
    from ratelimitly import AsyncClient, SyncClient

_MAX_COST = 65_535


@dataclass(frozen=True, slots=True)
class Quota:
    """Makes a writer get a grant from `limit` before each attempt, retries included.

    The limit's cost is charged `per` "record" or per "request". On a denial the writer shrinks
    the batch to what is left, or waits. `on_no_decision` says what it does when RateLimitly
    can't be reached: "wait" and ask again, "send" without a grant, or "fail" with `SinkError`.

    The writer neither opens nor closes `client`.
    """

    client: SyncClient | AsyncClient
    limit: Limit
    _: KW_ONLY
    on_no_decision: Literal["wait", "send", "fail"]
    per: Literal["record", "request"] = "record"

    def __post_init__(self) -> None:
        if not callable(getattr(self.client, "check", None)):
            raise TypeError(
                f"client must be a RateLimitly client, not {type(self.client).__name__}"
            )
        if not isinstance(self.limit, Limit):
            raise TypeError(f"limit must be a Limit, not {type(self.limit).__name__}")
        if self.on_no_decision not in ("wait", "send", "fail"):
            raise ValueError(
                f"on_no_decision must be 'wait', 'send' or 'fail', not {self.on_no_decision!r}"
            )
        if self.per not in ("record", "request"):
            raise ValueError(f"per must be 'record' or 'request', not {self.per!r}")
        if not 1 <= self.limit.tokens_requested <= self.limit.rate_limit:
            raise ValueError(
                f"limit must cost from 1 to its rate ({self.limit.rate_limit}), "
                f"not {self.limit.tokens_requested}"
            )


def max_records(quota: Quota) -> int:
    """The largest batch that one grant can cover."""
    if quota.per == "request":
        return sys.maxsize
    return min(quota.limit.rate_limit, _MAX_COST) // quota.limit.tokens_requested


def charge_for(quota: Quota, records: int) -> Limit:
    if quota.per == "request":
        return quota.limit
    return quota.limit.cost(records * quota.limit.tokens_requested)


def records_that_fit(quota: Quota, records: int, denial: Decision) -> int:
    if quota.per == "request" or not denial.limits:
        return 0
    cost = quota.limit.tokens_requested
    return (records * cost - denial.limits[0].deficit) // cost
