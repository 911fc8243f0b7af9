"""Runs under the official client's interpreter: evaluates one expression a line, and answers."""

import socket
import sys

import ratelimitly
from ratelimitly.discovery import ServerEndpoint


def first_datagram(key, policy, call):
    """What the client sends first to a silent server, or its status if it sends nothing."""
    # The wall clock times its rounds. One that runs fast, once it has sent, ends them unwaited.
    sent = []

    class Recorder(socket.socket):
        def sendto(self, data, *_):
            sent.append(bytes(data))
            return len(data)

    hours = iter(range(0, 2**63, 3_600_000))
    client = ratelimitly.RateLimitlyClient(
        key,
        "oracle.test",
        policy,
        resolver=lambda _: [ServerEndpoint(socket.AF_INET, ("127.0.0.1", 9), 1, "s-1.test")],
        clock_ms=lambda: 1_798_200_000_000 + (next(hours) if sent else 0),
        socket_factory=Recorder,
    )
    try:
        outcome = call(client)
    finally:
        client.close()
    return sent[0] if sent else outcome


for line in sys.stdin:
    try:
        answer = eval(line, {**vars(ratelimitly), "first_datagram": first_datagram})
    except (TypeError, ValueError) as error:
        answer = "TypeError" if isinstance(error, TypeError) else "ValueError"
    print(ascii(answer), flush=True)
