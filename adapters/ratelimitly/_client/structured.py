"""Clients whose work belongs to a task, and which must therefore be started: trio's and anyio's."""

from collections.abc import Awaitable, Callable
from typing import Any

from .._runtimes.base import AsyncRuntime, Callback
from .on_runtime import BaseAsyncClient


class StructuredClient(BaseAsyncClient):
    """Its runtime has `run(started)`, which serves until the runtime is closed."""

    def _new_runtime(self) -> AsyncRuntime:
        if not self._session.closed:
            raise RuntimeError(
                "this client has not been started in this process: use `async with client:` or "
                "`await nursery.start(client.serve)`"
            )
        return super()._new_runtime()

    def _start(self) -> tuple[Any, Callable[[Callback], Awaitable[None]]]:
        """Bind to this loop. Returns the runtime, and the function that serves the client."""
        session = self._session
        if session.closed:
            raise RuntimeError("this client is closed and can't start again: make a new one")
        store = session.notice_fork().store
        if store is not None and store.is_current():
            raise RuntimeError("this client has been started already: start it only once")
        runtime = session.bind(super()._new_runtime).runtime

        async def serve(started: Callback) -> None:
            try:
                await runtime.run(started)
            finally:
                session.close()

        runtime.protect(serve)
        return runtime, serve
