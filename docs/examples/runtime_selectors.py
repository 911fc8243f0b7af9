"""A whole client on a `selectors` loop: it waits for tokens, cancels a call and closes.

Run it with RATELIMITLY_AUTH_KEY=memory://, or with any other store.
"""

import selectors
import socket
from collections import deque
from contextlib import suppress
from math import inf

from ratelimitly import Limit
from ratelimitly.embedding import BaseCallbackClient, CallbackRuntime


class Loop(CallbackRuntime):
    def __init__(self):
        self.selector = selectors.DefaultSelector()
        self.due_ms, self.on_due = inf, None
        self.soon = deque()
        self.wake_reader, self.wake_writer = socket.socketpair()
        self.wake_writer.setblocking(False)
        self.watch(self.wake_reader, lambda: self.wake_reader.recv(4096))

    def watch(self, sock, on_readable):
        self.selector.register(sock, selectors.EVENT_READ, on_readable)

    def unwatch(self, sock):
        self.selector.unregister(sock)

    def set_timer(self, at_ms, on_due):
        self.due_ms, self.on_due = at_ms, on_due

    def call_soon(self, callback):
        self.soon.append(callback)
        with suppress(OSError):  # it is full, and so wakes the loop anyway, or closed
            self.wake_writer.send(b"!")

    def run_until(self, future):
        while not future.done():
            seconds = None if self.due_ms == inf else (self.due_ms - self.now_ms()) / 1000
            for key, _ in self.selector.select(seconds):
                key.data()
            if self.due_ms <= self.now_ms():
                self.on_due()  # which sets the timer anew
            for _ in range(len(self.soon)):
                self.soon.popleft()()


class Client(BaseCallbackClient):
    def new_runtime(self):
        return loop


loop = Loop()

if __name__ == "__main__":
    client = Client()
    calls = [client.acquire(Limit("orders", "2/second")) for _ in range(4)]
    for call in calls:
        call.add_done_callback(
            lambda done: print("cancelled" if done.cancelled() else done.result())
        )
    calls[2].cancel()  # the fourth call takes its place in line
    loop.run_until(calls[3])
    loop.run_until(client.aclose())
