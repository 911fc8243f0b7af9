"""The rules for a server, checked against what a simulation's replicas have charged."""

from collections import defaultdict


def audit(simulation, shortest_ttl_ms):
    """A replica that restarts has a new id, and owes nothing to what it did before."""
    charged_at_ms, grants = {}, defaultdict(list)
    for replica in range(simulation.cluster.replicas):
        for charge in simulation.charges(replica):
            request = charge.server_id, charge.request_id
            if request in charged_at_ms:
                assert charge.at_ms >= charged_at_ms[request] + shortest_ttl_ms, "charged twice"
            charged_at_ms[request] = charge.at_ms
            for each in charge.resources:
                bucket = grants[charge.server_id, each.bucket_id]
                bucket.append((charge.at_ms + each.window_size_ms, each.tokens_requested))
                used = sum(tokens for returns_ms, tokens in bucket if returns_ms > charge.at_ms)
                assert used <= each.rate_limit, "over the limit"
