"""A whole client on Qt's event loop: it waits for tokens, cancels a call and closes.

It needs PySide6. Run it with RATELIMITLY_AUTH_KEY=memory://, or with any other store.
"""

from contextlib import suppress
from math import ceil, inf

from PySide6.QtCore import QCoreApplication, QObject, QSocketNotifier, Qt, QTimer, Signal

from ratelimitly import Limit
from ratelimitly.embedding import BaseCallbackClient, CallbackRuntime


class Mailbox(QObject):
    posted = Signal(object)


class QtRuntime(CallbackRuntime):
    def __init__(self):
        self.notifiers = {}
        self.mailbox = Mailbox()
        self.mailbox.posted.connect(lambda callback: callback(), Qt.ConnectionType.QueuedConnection)
        self.timer = QTimer(singleShot=True, timerType=Qt.TimerType.PreciseTimer)
        self.timer.timeout.connect(lambda: self.on_due())

    def watch(self, sock, on_readable):
        notifier = QSocketNotifier(sock.fileno(), QSocketNotifier.Type.Read, self.mailbox)
        notifier.activated.connect(lambda: on_readable())
        self.notifiers[sock] = notifier

    def unwatch(self, sock):
        notifier = self.notifiers.pop(sock)
        notifier.setEnabled(False)
        notifier.deleteLater()

    def set_timer(self, at_ms, on_due):
        self.on_due = on_due
        self.timer.stop()
        if at_ms < inf:
            self.timer.start(max(0, ceil(at_ms - self.now_ms())))

    def call_soon(self, callback):
        with suppress(RuntimeError):  # Qt has shut down
            self.mailbox.posted.emit(callback)


class Client(BaseCallbackClient):
    def new_runtime(self):
        return QtRuntime()


if __name__ == "__main__":
    app = QCoreApplication()  # or a QApplication
    client = Client()
    calls = [client.acquire(Limit("orders", "2/second")) for _ in range(4)]
    for call in calls:
        call.add_done_callback(
            lambda done: print("cancelled" if done.cancelled() else done.result())
        )
    calls[2].cancel()  # the fourth call takes its place in line
    calls[3].add_done_callback(lambda _: client.aclose().add_done_callback(lambda _: app.quit()))
    app.exec()
