"""A replica's recent answers, which it repeats instead of charging again."""

from collections import deque


class Answers:
    """Reply PDUs by request id, each for its request's dedup TTL."""

    def __init__(self) -> None:
        self._by_id: dict[bytes, tuple[float, bytes]] = {}
        # In order of arrival: an expired answer waits behind the others for at most one TTL.
        self._arrivals: deque[tuple[float, bytes]] = deque()

    def __len__(self) -> int:
        return len(self._by_id)

    def recall(self, request_id: bytes, now_ms: float) -> bytes | None:
        answer = self._by_id.get(request_id)
        return answer[1] if answer is not None and now_ms < answer[0] else None

    def remember(self, request_id: bytes, pdu: bytes, expires_ms: float) -> None:
        self._by_id[request_id] = expires_ms, pdu
        self._arrivals.append((expires_ms, request_id))

    def expire(self, now_ms: float) -> None:
        arrivals = self._arrivals
        while arrivals and arrivals[0][0] <= now_ms:
            request_id = arrivals.popleft()[1]
            if self.recall(request_id, now_ms) is None:  # else the id has been used again
                self._by_id.pop(request_id, None)
