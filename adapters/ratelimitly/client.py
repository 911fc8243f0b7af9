"""The two clients under the official client's names."""

from typing import TYPE_CHECKING

from .blocking import Client as RateLimitlyClient

if TYPE_CHECKING:
    from .asyncio import Client as AsyncRateLimitlyClient
else:

    def __getattr__(name: str) -> object:
        if name != "AsyncRateLimitlyClient":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from .asyncio import Client  # on demand: importing asyncio takes longer than all of ours

        return Client


__all__ = ["AsyncRateLimitlyClient", "RateLimitlyClient"]
