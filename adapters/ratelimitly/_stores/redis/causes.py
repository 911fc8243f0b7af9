"""What each of redis-py's errors means to a user, and what to do about it."""

import redis

from .location import Location

_UNREACHABLE = "can't be reached", "check the URL, and that the server is running"
_ADVICE: dict[type[Exception], tuple[str, str]] = {
    redis.AuthenticationError: ("wants another password", "correct the URL's user and password"),
    redis.BusyLoadingError: ("is still loading its data", "wait for it"),
    redis.TimeoutError: ("did not answer in time", "check its load and the network"),
    redis.OutOfMemoryError: ("is full", "raise its maxmemory"),
    redis.ReadOnlyError: ("is read-only", "name the primary in the URL, or use Sentinel"),
    redis.exceptions.NoPermissionError: (
        "denies this user a command or a key",
        "allow EVAL, EVALSHA, TIME, GET, SET and DEL for the key prefix",
    ),
    redis.exceptions.AskError: ("is part of a cluster", "use a redis+cluster:// URL"),
    redis.exceptions.ClusterCrossSlotError: ("is part of a cluster", "use a redis+cluster:// URL"),
    redis.ResponseError: (
        "refused the request",
        "check that it allows scripts, and matches the URL's scheme",
    ),
}


def explain(location: Location, name: str, error: Exception) -> tuple[str, str]:
    """The cause and the fix."""
    cause, fix = next(
        (advice for kind, advice in _ADVICE.items() if isinstance(error, kind)), _UNREACHABLE
    )
    said = location.without_password(str(error))[:300].rstrip(". ")
    return f"{name} {cause}{said and f' ({said})'}", fix
