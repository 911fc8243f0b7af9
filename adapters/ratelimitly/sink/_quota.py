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

    On a denial the writer shrinks the batch to what is left, or waits, which uses up no attempts.
    It asks for one grant at a time, so it starts at most one batch for each round trip.

    Attributes:
        client: A client of the writer's own runtime, on any store. The writer neither opens nor
            closes it.
        limit: The limit that all the writers share.
        on_no_decision: What to do while the store can't be reached: "wait" and ask again for as
            long as it takes, "send" without a grant, or "fail" with `SinkError`.
        per: Whether the limit's cost is charged for each "record" or for each "request".
    """

    client: SyncClient | AsyncClient
    limit: Limit
    _: KW_ONLY
    on_no_decision: Literal["wait", "send", "fail"]
    per: Literal["record", "request"] = "record"

    def __post_init__(self) -> None:
        if not isinstance(self.client, SyncClient | AsyncClient):
            raise TypeError(
                f"client must be a RateLimitly client, not {type(self.client).__name__}"
            )
        policy_for(self)  # checks the other fields


def policy_for(quota: Quota) -> QuotaPolicy:
    """A policy has state, so each writer that shares a quota needs its own."""
    return QuotaPolicy(quota.limit, on_no_decision=quota.on_no_decision, per=quota.per)
