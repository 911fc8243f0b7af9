"""The record of a run, and the errors that carry it."""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

_ENTRIES_KEPT = 10_000
_ENTRIES_IN_A_NOTE = 60
_NOTE_TITLE = "Timeline:\n"


class InvariantViolation(AssertionError):
    """The engine, a driver or a replica broke a rule. `invariant` is the rule's name."""

    def __init__(self, invariant: str, detail: str) -> None:
        super().__init__(invariant, detail)
        self.invariant = invariant

    def __str__(self) -> str:
        return ": ".join(self.args)


class StepLimitExceeded(AssertionError):
    """A simulation took more than `max_steps` steps, as an endless loop would."""


class Entry(NamedTuple):
    at_ms: float
    actor: str
    text: str

    def __str__(self) -> str:
        return f"{self.at_ms:10.3f} ms  {self.actor:<10} {self.text}"


class Timeline:
    """The newest 10,000 things that happened, each an `(at_ms, actor, text)`. Print it."""

    def __init__(self) -> None:
        self._entries: deque[tuple[float, str, str, bool]] = deque(maxlen=_ENTRIES_KEPT)
        self._total = 0
        self._request_names: dict[bytes, str] = {}

    def add(self, at_ms: float, actor: str, text: str, *, routine: bool = False) -> None:
        """Record something. A brief note leaves out what is `routine`."""
        self._entries.append((at_ms, actor, text, routine))
        self._total += 1

    def __iter__(self) -> Iterator[Entry]:
        return (Entry(*entry[:3]) for entry in self._entries)

    def __str__(self) -> str:
        return self._tail(_ENTRIES_KEPT)

    def _tail(self, count: int, brief: bool = False) -> str:
        entries = [entry for entry in self._entries if not (brief and entry[3])]
        lines = [str(Entry(*entry[:3])) for entry in entries[-count:]]
        if earlier := self._total - len(self._entries) + len(entries) - len(lines):
            lines.insert(0, f"({earlier:,} earlier entries are left out)")
        return "\n".join(lines)

    def attach(self, error: BaseException, *, brief: bool = False) -> BaseException:
        """Have the last 60 entries printed under `error`'s traceback, once.

        A `brief` note leaves out the datagrams that arrive unharmed, and repeated grants.
        """
        if not any(note.startswith(_NOTE_TITLE) for note in getattr(error, "__notes__", ())):
            error.add_note(_NOTE_TITLE + self._tail(_ENTRIES_IN_A_NOTE, brief))
        return error

    def _violation(self, invariant: str, detail: str) -> BaseException:
        return self.attach(InvariantViolation(invariant, detail))
