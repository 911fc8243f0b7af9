"""What each of redis-py's errors means to a user, and what to do about it."""

import re

import redis

from .location import Location

_UNREACHABLE = "can't be reached", "check the URL, its scheme for TLS, and that the server runs"
_ADVICE: dict[type[Exception], tuple[str, str]] = {
    redis.AuthenticationError: ("wants another password", "correct the URL's user and password"),
    redis.sentinel.MasterNotFoundError: (
        "has no primary that its sentinels know of",
        "check the primary's name in the URL, and that the sentinels are running",
    ),
    redis.BusyLoadingError: ("is still loading its data", "wait for it"),
    redis.TimeoutError: ("did not answer in time", "check its load and the network"),
    redis.OutOfMemoryError: ("is full", "raise its maxmemory"),
    redis.ReadOnlyError: ("is read-only", "name the primary in the URL, or use Sentinel"),
    redis.exceptions.NoPermissionError: (
        "denies this user a command or a key",
        "allow what it names; the store needs PING, SELECT, EVAL, EVALSHA and TIME, and GET, SET "
        "and DEL on its prefix",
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
    advice = (advice for kind, advice in _ADVICE.items() if isinstance(error, kind))
    cause, fix = next(advice, _UNREACHABLE)
    if re.search("user executing the script|ACL failure", str(error)):  # it has no code of its own
        cause, fix = _ADVICE[redis.exceptions.NoPermissionError]
    elif isinstance(error, redis.TimeoutError) and location.uses_tls:
        fix += ", and that this port speaks TLS"
    said = location.without_password(str(error))[:300].rstrip(". ")
    return f"{name} {cause}{said and f' ({said})'}", fix
