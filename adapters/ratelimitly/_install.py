"""Warns, on import, when the official distribution is installed beside this one."""

import os
import sys
import warnings


def _official_is_installed() -> bool:
    # A directory listing is a hundred times cheaper than importlib.metadata.
    folders = {os.path.dirname(os.path.dirname(__file__))}
    folders.update(folder for folder in sys.path if str(folder).endswith("-packages"))
    for folder in folders:
        try:
            names = os.listdir(folder)
        except OSError:
            continue
        if any(name.startswith("ratelimitly-") and name.endswith(".dist-info") for name in names):
            return True
    return False


if _official_is_installed():
    warnings.warn(
        "ratelimitly-core and the official ratelimitly package are both installed, and they "
        "overwrite each other's files. Run `pip uninstall ratelimitly ratelimitly-core`, then "
        "install only one of them.",
        RuntimeWarning,
        stacklevel=2,
    )
