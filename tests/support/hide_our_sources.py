"""Runs as the official client's interpreter starts, and takes our sources off its path.

With them on PYTHONPATH, a test would compare our client with itself.
"""

import os
import sys

_OURS = ("ratelimitly_core", os.path.join("ratelimitly", "blocking.py"))

sys.path[:] = [
    folder
    for folder in sys.path
    if not any(os.path.exists(os.path.join(folder, name)) for name in _OURS)
]
