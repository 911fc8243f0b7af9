"""Which store a client's first argument names. Only that store is imported."""

from ratelimitly_core import AuthKeyInfo, parse_auth_key

from .._environment import names_memory
from .base import Store


def choose_store(key: str) -> tuple[type[Store], AuthKeyInfo]:
    try:
        if names_memory(key):
            from .memory import MemoryStore

            return MemoryStore, MemoryStore.quotas
        from .service.store import ServiceStore

        return ServiceStore, parse_auth_key(key)
    finally:
        del key  # out of the reach of tools that print a traceback's locals
