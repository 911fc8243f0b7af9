"""Which store a client's first argument names. Only that store is imported."""

from typing import Any

from ratelimitly_core import AuthKeyInfo, parse_auth_key

from .._environment import names_memory, url_in
from .._extras import needs_extra
from .base import Store
from .settings import NO_KEY


def choose_store(key: str) -> tuple[type[Store], AuthKeyInfo, Any]:
    """The store's class, the key's quotas, and where the store is if no key says so."""
    try:
        if names_memory(key):
            from .memory import MemoryStore

            return MemoryStore, NO_KEY, None
        if url_in(key):
            with needs_extra("redis"), needs_extra("redis", "hiredis"):
                from .redis.location import read_location
                from .redis.store import RedisStore

            return RedisStore, NO_KEY, read_location(url_in(key))
        from .service.store import ServiceStore

        return ServiceStore, parse_auth_key(key), None
    finally:
        del key  # out of the reach of tools that print a traceback's locals
