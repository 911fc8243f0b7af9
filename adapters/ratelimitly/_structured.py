"""The life cycle of clients whose work belongs to a task: trio's and anyio's."""

from typing import Generic, TypeVar

from ._async import AsyncBase
from ._driver import AsyncDriver
from ._session import Session

_Driver = TypeVar("_Driver", bound=AsyncDriver)


class StructuredBase(AsyncBase, Generic[_Driver]):
    def _new_driver(self, session: Session) -> _Driver:
        raise NotImplementedError

    def _make_driver(self, session: Session) -> _Driver:
        if not session.closed:
            raise RuntimeError(
                "this client has not been started in this process: use `async with client:` or "
                "`await nursery.start(client.serve)`"
            )
        return self._new_driver(session)

    def _start(self) -> _Driver:
        session = self._session
        if session.closed:
            raise RuntimeError("this client is closed and can't start again: make a new one")
        if session.driver is not None and session.driver.is_current():
            raise RuntimeError("this client has been started already: start it only once")
        return session.bind(self._new_driver)
