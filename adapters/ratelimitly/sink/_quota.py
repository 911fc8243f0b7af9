"""A fleet-wide quota for a sink writer."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import Literal

from ratelimitly_core import Limit
from ratelimitly_core.flow import QuotaPolicy

from .._client.asynchronous import AsyncClient
from .._client.sync import SyncClient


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
        policy_for(self)  # checks the other fields


def policy_for(quota: Quota) -> QuotaPolicy:
    """A policy has state, so each writer that shares a quota needs its own."""
    return QuotaPolicy(quota.limit, on_no_decision=quota.on_no_decision, per=quota.per)
