"""The error for an optional dependency that is not installed."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs_extra(extra: str, package: str | None = None) -> Iterator[None]:
    """Wrap the import of `package`, which the extra of this name installs."""
    package = package or extra
    try:
        yield
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != package:
            raise
        raise ModuleNotFoundError(
            f"{package} is not installed: install ratelimitly-core[{extra}]", name=package
        ) from None
