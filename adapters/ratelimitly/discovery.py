"""Finding servers by SRV lookup."""

from ratelimitly_core import ServerEndpoint

from ._stores.service.dns import LookupFailed, look_up, server_id_from_target

__all__ = ["ServerEndpoint", "discover_server_endpoints", "server_id_from_target"]


def discover_server_endpoints(dns_srv_domain: str) -> list[ServerEndpoint]:
    """The domain's endpoints, oldest server first. It blocks, and raises dnspython's errors."""
    try:
        return look_up(dns_srv_domain, patient=True).endpoints
    except LookupFailed as failure:
        raise failure.__cause__ or failure from None
