"""The client for blocking I/O."""

from ._client.base import OwnClient
from ._client.sync import SyncClient
from ._runtimes.threads import ThreadRuntime

__all__ = ["Client"]


class Client(OwnClient, SyncClient):
    """A client that threads can share. Every runtime's `Client` takes these arguments.

    It opens nothing until its first call, so it can be made at import, before a loop or a `fork`.
    An argument overrides its environment variable, and an empty variable counts as unset. Only the
    first three may be positional, and only the first and `key_prefix` matter away from the service.

    Args:
        auth_key: `memory://`, a Redis URL or an API key. The default is `RATELIMITLY_AUTH_KEY`.
        dns_srv: The domain whose SRV records name the servers. The default is
            `RATELIMITLY_DNS_SRV`, or else `c-<key id>.p0.ratelimitly.com`.
        policy: When to resend and to give up. The default is `default_request_policy()`, with the
            unit in `RATELIMITLY_UNIT_MS` if that is set.
        key_prefix: What each key in Redis starts with. The default is the URL's `key_prefix`
            option, or else `ratelimitly:`.
        resolver: A blocking function from `dns_srv` to a list of `ServerEndpoint`, in place of the
            SRV lookup. It runs in a worker thread. Give it a timeout, as no other lookup starts
            until it returns.
        dns_server: `host`, `host:port` or `[v6]:port`. The default is `RCLIENT_DNS_SERVER`, or else
            the system's.
        dns_refresh_interval_ms: The longest time between lookups.
        dns_wait_ms: How long a call waits for the first lookup, which may ask twice in a row.
        max_in_flight: The most requests that await a reply. Further ones queue.
        max_queued: How many requests may queue. One more ends in `Shed`.
        max_queue_ms: How long each may queue, before it ends in `Shed`.
        report_delay_ms: Above 0, up to 34 latency samples share a datagram, which leaves when it is
            full, after this delay, or on closing. `report` then says only that it took the sample.
        steering: Whether to move to another source port in 49152-65535, at most once a second, when
            a server asks. Pass `False` if a firewall needs the port to stay.
        clock_ms: A function that returns Unix time in ms, for the wire's timestamp only.
        socket_factory: Called as `(family, type)` for each UDP socket.

    Raises:
        InvalidKey: The first argument is missing or can't be read.
    """

    def _new_runtime(self) -> ThreadRuntime:
        return ThreadRuntime()
