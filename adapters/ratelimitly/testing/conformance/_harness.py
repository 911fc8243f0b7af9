"""What the scenarios need to know of a runtime."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from typing import Any

from ... import AsyncClient, SyncClient
from ...embedding import BaseCallbackClient


class AsyncHarness(ABC):
    """Runs scenarios on an event loop. All methods but `run` are called on that loop."""

    @abstractmethod
    def new_client(self, *arguments: Any, **options: Any) -> AsyncClient:
        """Make a client from the arguments that every `Client` takes. Don't enter it."""

    @abstractmethod
    def run(self, coroutine: Coroutine[Any, Any, None]) -> object:
        """Run the coroutine to its end: on a fresh loop, or on one that runs in another thread."""

    @abstractmethod
    def sleep(self, seconds: float) -> Awaitable[object]:
        """Let other tasks run for that long."""

    @abstractmethod
    def start(self, coroutine: Coroutine[Any, Any, None]) -> object:
        """Run the coroutine as a task of its own, without waiting for it."""

    @abstractmethod
    async def cancel_after(self, seconds: float, coroutine: Coroutine[Any, Any, object]) -> bool:
        """Await the coroutine, and cancel it after `seconds`. Return whether it was cancelled.

        If the runtime can't cancel, raise `unittest.SkipTest`.
        """


class SyncHarness(ABC):
    """Runs scenarios on threads, greenlets, or whatever else makes calls block."""

    @abstractmethod
    def new_client(self, *arguments: Any, **options: Any) -> SyncClient:
        """Make a client from the arguments that every `Client` takes. Don't enter it."""

    def run(self, function: Callable[[], object]) -> object:
        """Call the function. Override this if the runtime has to be set up around it."""
        return function()

    @abstractmethod
    def sleep(self, seconds: float) -> object:
        """Let other tasks run for that long."""

    @abstractmethod
    def start(self, function: Callable[[], None]) -> object:
        """Call the function in a task of its own, without waiting for it."""

    @abstractmethod
    def cancel_after(self, seconds: float, function: Callable[[], object]) -> bool:
        """Call the function, and interrupt it after `seconds`. Return whether it was."""


class CallbackHarness(ABC):
    """Runs scenarios on a loop without coroutines. All methods but `run` are called on it."""

    @abstractmethod
    def new_client(self, *arguments: Any, **options: Any) -> BaseCallbackClient:
        """Make a client from the arguments that every `Client` takes."""

    @abstractmethod
    def run(self, start: Callable[[], Future[None]]) -> object:
        """Call `start()` on the loop, and return when the future that it gives is done."""

    @abstractmethod
    def call_later(self, seconds: float, callback: Callable[[], object]) -> object:
        """Have the loop call `callback()` after that long. Don't use the runtime's one timer."""


Harness = AsyncHarness | SyncHarness | CallbackHarness
