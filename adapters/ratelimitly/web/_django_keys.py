"""The keys that Django's `limit` takes as text."""

import json
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from django.http import QueryDict, RawPostDataException

from ratelimitly_core.web.rules import ADDRESS

from ._django_settings import user_id
from ._keys import by_header, with_key_of_value

_LONGEST_FIELD = 256


def read_key(key: str) -> tuple[str, Callable[[Any], object]]:
    """The kind of a key, and its function. One that returns `None` stands for the address."""
    source, _, field = (part.strip() for part in key.partition(":"))
    source = source.lower()
    if source in ("address", "ip") and not field:
        return ADDRESS, lambda request: None
    if source in ("user", "user_or_ip") and not field:
        return "user", user_id
    if source == "header" and field:
        return "header", by_header(field)
    if source in ("get", "post") and field:
        function = partial(_posted if source == "post" else _queried, field)
        return f"{source}:{field}", with_key_of_value(function, clean_field)
    raise ValueError(
        "key must be 'address', 'user', 'header:<name>', 'get:<name>', 'post:<name>' or a "
        f"function, not {key!r}"
    )


def clean_field(value: object) -> str:
    """Forms strip and normalize a username, and many sites ignore its case."""
    text = "" if value is None else str(value)
    return unicodedata.normalize("NFKC", text.strip()[:_LONGEST_FIELD]).casefold()


def _queried(field: str, request: Any) -> str:
    return clean_field(request.GET.get(field))


def _posted(field: str, request: Any) -> str:
    """A view may read the body as JSON whatever type it claims, so each reading is tried."""
    readings: list[Any] = []
    if hasattr(request, "parser_context"):  # REST framework's, which may have parsers of its own
        readings.append(request.data)
    else:
        if request.content_type != "multipart/form-data":
            with suppress(RawPostDataException):
                readings += _readings_of_body(request)
        readings.append(request.POST)
    values = {clean_field(each.get(field)) for each in readings if isinstance(each, dict)} - {""}
    if len(values) > 1:
        raise ValueError(f"the body has different values of {field!r} as a form and as JSON")
    return values.pop() if values else ""


def _readings_of_body(request: Any) -> list[object]:
    body, readings = request.body, []
    with suppress(ValueError, RecursionError):
        readings.append(json.loads(body))
    if request.encoding:
        with suppress(ValueError, RecursionError, LookupError):
            readings.append(json.loads(body.decode(request.encoding)))
    if request.method != "POST" and request.content_type == "application/x-www-form-urlencoded":
        readings.append(QueryDict(body, encoding=request.encoding))
    return readings
