"""Refuses, and records, any send to or lookup of something that is not loopback."""

import ipaddress
import os
import sys

REPORT_FILE_VARIABLE = "LOOPBACK_GUARD_REPORT"
_SENDS = {"socket.sendto", "socket.sendmsg", "socket.connect"}
_LOOKUPS = {"socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr"}


class LeftLoopback(Exception):
    pass


def _is_loopback(host):
    if host == "127.0.0.1":
        return True  # parsing it would swallow a ValueError from a signal handler
    try:
        return ipaddress.ip_address(host.decode() if isinstance(host, bytes) else host).is_loopback
    except ValueError:
        return False  # a name, which the system resolver would be asked for


def _audit(event, arguments):
    if event in _SENDS and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in _LOOKUPS and arguments[0] is not None:
        host = arguments[0]
    else:
        return
    if not _is_loopback(host):
        # Written down as well as raised: the code under test may swallow the exception.
        with open(os.environ[REPORT_FILE_VARIABLE], "a") as report:
            report.write(f"{event} {host!r}\n")
        raise LeftLoopback(f"{event} {host!r}")


def install():
    sys.addaudithook(_audit)
