"""Limits on the HTTP requests that a program makes: see `.httpx`, `.httpx2` and `.requests`."""

from ._limiter import decision_of

__all__ = ["decision_of"]
