"""What `admit` returns: a context manager that is also a decorator."""

from collections.abc import Callable
from typing import Any, Self

from ratelimitly_core import Decision, Denied, Guard, Limit
from ratelimitly_core.arguments import split

from .._decorating import AsyncBlock, Block, SyncBlock


class _BaseAdmission(Block):
    _made_by = "admit()"

    def __init__(
        self,
        client: Any,
        items: tuple[Limit | Guard, ...],
        label: str | None,
        timeout: float | None,
        wait: bool,
    ) -> None:
        if not isinstance(wait, bool):
            raise TypeError(
                f"wait must be True or False, not {type(wait).__name__}: give seconds as timeout="
            )
        self._client = client
        self._items = items
        self._guards = split(items)[1]
        self._label = label
        self._timeout = timeout
        self._wait = wait

    def _copy(self) -> Self:
        return type(self)(self._client, self._items, self._label, self._timeout, self._wait)

    def _ask(self) -> Any:
        self._claim()
        ask = self._client.acquire if self._wait else self._client.check
        return ask(*self._items, label=self._label, timeout=self._timeout)

    def _start(self, decision: Decision) -> Decision:
        if not decision:
            raise Denied(decision)
        self._now_ms: Callable[[], float] = self._client._store().now_ms
        self._started_ms = self._now_ms()
        return decision

    def _finish(self, failed: bool) -> None:
        if self._guards:
            self._client._report_work(self._guards, self._now_ms() - self._started_ms, failed)


class Admission(_BaseAdmission, SyncBlock):
    _other_kind = "an async client"

    def __enter__(self) -> Decision:
        return self._start(self._ask())

    def __exit__(self, error_type: object, error: object, traceback: object) -> None:
        self._finish(failed=error_type is not None)


class AsyncAdmission(_BaseAdmission, AsyncBlock):
    _other_kind = "a sync client"

    async def __aenter__(self) -> Decision:
        return self._start(await self._ask())

    async def __aexit__(self, error_type: object, error: object, traceback: object) -> None:
        self._finish(failed=error_type is not None)
