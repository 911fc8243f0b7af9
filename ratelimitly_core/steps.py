"""How logic that waits is written once, for blocking callers and for coroutines.

Such logic is a generator. It yields a function of no arguments, such as "ask the store" or
"sleep", and never calls that itself. A runner makes the call, awaits the result if its callers are
coroutines, and sends the value or throws the exception back in.
"""

from collections.abc import Callable, Generator
from typing import Any, Protocol, TypeAlias, TypeVar

_Result = TypeVar("_Result")

Steps: TypeAlias = Generator[Callable[[], Any], Any, _Result]


class Signal(Protocol):
    """An event that is set once, such as `asyncio.Event`. Setting it again must do no harm."""

    def set(self) -> object: ...


class SectionLock(Protocol):
    """Guards state that threads share. `ratelimitly._lock` has the real one."""

    def run(self, work: Callable[..., _Result], /, *arguments: Any) -> _Result: ...

    def soon(self, work: Callable[..., object], /, *arguments: Any) -> None: ...

    def now_or_after(self, job: Callable[[], object], /) -> None: ...
