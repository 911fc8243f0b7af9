"""Limits on the HTTP requests that a program makes: see `.httpx2`, `.httpx` and `.requests`."""

__all__: list[str] = []
