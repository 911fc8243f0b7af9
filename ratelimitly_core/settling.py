"""Turning a grant's estimate into its true cost."""

from collections.abc import Callable, Iterable
from typing import Literal

from .arguments import Amount, amounts_of
from .decision import Decision
from .limits import Limit
from .steps import Steps

Spent = Literal["charged", "carried", "unpaid"]
"""All of it fitted; or the store will charge the rest as tokens return; or it lacks some."""

MOST_WINDOWS_OWED = 2
"""What `spend` leaves owing is capped at this many times the limit."""


def settle(
    decision: Decision,
    limits: Iterable[Limit],
    spend: Callable[[list[Amount]], Steps[Spent]],
    refund: Callable[[Decision, list[Amount]], Steps[bool]],
) -> Steps[bool]:
    """Whether the store holds these costs. Only the first settlement of a bucket changes it."""
    if not isinstance(decision, Decision):
        raise TypeError(f"settle() takes a Decision first, not {type(decision).__name__}")
    settled, granted = decision._settled, decision._costs()
    if settled is None or not decision:
        raise ValueError(
            "this decision holds no tokens to settle: pass a grant from check(), acquire() or "
            "admit(), and not a denial, a peek or a copy. To charge without one, use spend()"
        )
    true_costs = amounts_of(limits, "settle")
    for bucket_id, (limit, _) in true_costs.items():
        if bucket_id not in granted:
            raise ValueError(
                f"{limit!r} is not among this grant's buckets: pass the limit that was checked, "
                "with the same per(), and change only its cost"
            )

    extras, refunds = [], []
    for bucket_id, (limit, cost) in true_costs.items():
        difference = cost - granted[bucket_id][1]
        if bucket_id not in settled:
            settled[bucket_id] = None if difference else cost
            if difference > 0:
                extras.append((limit, difference))
            elif difference < 0:
                refunds.append((limit, -difference))
    held = []
    if extras and (yield from spend(extras)) != "unpaid":
        held += extras
    if refunds and (yield from refund(decision, refunds)):
        held += refunds
    for limit, _ in held:
        settled[limit.bucket_id] = true_costs[limit.bucket_id][1]
    return all(settled[bucket_id] == cost for bucket_id, (_, cost) in true_costs.items())
