"""Which runtime the caller is on. Nothing is imported to find out."""

import sys


def trio_is_in_use() -> bool:
    trio = sys.modules.get("trio")
    return trio is not None and bool(trio.lowlevel.in_trio_task())


def gevent_is_in_use() -> bool:
    monkey, gevent = sys.modules.get("gevent.monkey"), sys.modules.get("gevent")
    if monkey is not None and monkey.is_module_patched("threading"):
        return True
    return gevent is not None and isinstance(gevent.getcurrent(), gevent.Greenlet)
