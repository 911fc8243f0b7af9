"""The records that a sink writer holds, and how a destination's answer is matched to them."""

import heapq
import itertools
import math
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence, Set, ValuesView
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Literal, TypeGuard

# Slots are counted in fractions, and integers add up exactly.
_PARTS_PER_SLOT = 1 << 20


@dataclass(slots=True, eq=False)
class BufferedRecord:
    """A record, from `write` on. A writer offers it to its machine, and it is then "taken".

    One that had to wait for room is "invited" when its turn comes. That holds its place in the
    order until its caller, who may have been cancelled meanwhile, accepts or withdraws.
    """

    record: Any
    size: int
    written_ms: float
    state: Literal["waiting", "invited", "withdrawn", "accepted", "taken"] = "accepted"
    sequence: int = 0
    attempts: int = 0


by_sequence = attrgetter("sequence")


class Buffer:
    """Records that are ready to go, in the order written, and those that are backing off."""

    def __init__(self) -> None:
        self.ready: deque[BufferedRecord] = deque()
        self.ready_bytes = 0
        self.count = 0
        self._backing_off: list[tuple[float, int, int, list[BufferedRecord]]] = []
        self._slot_parts = 0

    def __iter__(self) -> Iterator[BufferedRecord]:
        return itertools.chain(self.ready, *(entries for *_, entries in self._backing_off))

    @property
    def next_retry_ms(self) -> float:
        return self._backing_off[0][0] if self._backing_off else math.inf

    @property
    def slots_held(self) -> int:
        """The request slots that retries occupy: each the share of its batch that failed.

        So a failing destination gets a real pause, nothing overtakes a retry when there is one
        slot, and a stray failed record doesn't idle a whole slot when there are many.
        """
        return -(-self._slot_parts // _PARTS_PER_SLOT)

    def oldest_sequences(self) -> Iterator[int]:
        if self.ready:
            yield self.ready[0].sequence
        yield from (sequence for _, sequence, *_ in self._backing_off)

    def append(self, entry: BufferedRecord) -> None:
        self.ready.append(entry)
        self.ready_bytes += entry.size
        self.count += 1

    def fitting(self, max_records: int, max_bytes: float) -> int:
        """How many records from the head make a batch."""
        if self.ready_bytes > max_bytes:
            for count, entry in enumerate(itertools.islice(self.ready, max_records)):
                max_bytes -= entry.size
                if max_bytes < 0:
                    return count
        return min(max_records, len(self.ready))

    def drop_head(self, count: int) -> None:
        for _ in range(count):
            self.ready_bytes -= self.ready.popleft().size
        self.count -= count

    def back_off(self, entries: list[BufferedRecord], batch_size: int, until_ms: float) -> None:
        parts = -(-len(entries) * _PARTS_PER_SLOT // batch_size)
        heapq.heappush(self._backing_off, (until_ms, entries[0].sequence, parts, entries))
        self._slot_parts += parts
        self.count += len(entries)

    def release_retries(self, now_ms: float) -> None:
        while self.next_retry_ms <= now_ms:
            *_, parts, entries = self._backing_off[0]
            self._slot_parts -= parts
            self.ready_bytes += sum(entry.size for entry in entries)
            newest = entries[-1].sequence
            while self.ready and self.ready[0].sequence < newest:  # earlier retries
                entries.append(self.ready[0])
                self.ready.popleft()
            self.ready.extendleft(sorted(entries, key=by_sequence, reverse=True))
            # Last, so that a KeyboardInterrupt finds each record in at least one place.
            heapq.heappop(self._backing_off)


def holds_records(answer: object) -> TypeGuard[Iterable[Any]]:
    """Whether it is a collection, a generator, or one of Python's own iterators, such as `filter`.

    Being iterable is not enough: a failed HTTP response with no body would mean "retry nothing".
    """
    if isinstance(answer, Sequence | Set | ValuesView | Generator):
        return not isinstance(answer, str | bytes | bytearray | memoryview)
    return isinstance(answer, Iterator) and type(answer).__module__ in ("builtins", "itertools")


def entries_to_retry(batch: list[BufferedRecord], returned: object) -> list[BufferedRecord]:
    """The entries of `batch` that `returned` names, as the same objects or as equal ones."""
    if returned is None:
        return []
    if not holds_records(returned):
        raise TypeError(
            "send must return None or a list of the records to retry, "
            f"not {type(returned).__name__}: have it raise on a failure, as "
            "response.raise_for_status() does, and otherwise return nothing"
        )
    records = list(itertools.islice(returned, len(batch) + 1))
    if not records:
        return []

    unclaimed: dict[int, deque[BufferedRecord]] = {}
    for entry in batch:
        unclaimed.setdefault(id(entry.record), deque()).append(entry)
    retries, copies = [], []
    # Of several identical records, take the last: destinations tend to accept a prefix.
    for record in records:
        if same := unclaimed.get(id(record)):
            retries.append(same.pop())
        else:
            copies.append(record)
    candidates = deque(sorted(itertools.chain(*unclaimed.values()), key=by_sequence))
    for record in reversed(copies):
        retries.append(_claim_equal(candidates, record))
    return sorted(retries, key=by_sequence)


def _claim_equal(candidates: deque[BufferedRecord], record: object) -> BufferedRecord:
    # Each search goes on from the last match, so copies in batch order cost one pass in all.
    for _ in range(len(candidates)):
        if candidates[-1].record == record:
            return candidates.pop()
        candidates.rotate()
    raise ValueError(
        f"send returned a record (of type {type(record).__name__}) that was not in its batch, or "
        "more copies of one than it was given: return only those of its records that failed"
    )
