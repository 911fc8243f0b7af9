"""The runners."""

from .._runners import run, run_async

__all__ = ["run", "run_async"]
