"""API keys, where the official client has them."""

from ratelimitly_core import AuthKeyInfo, parse_auth_key

__all__ = ["AuthKeyInfo", "parse_auth_key"]
