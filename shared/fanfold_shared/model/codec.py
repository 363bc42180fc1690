"""JSON that gives back exactly the value it was given, types included."""

import json
import math
from base64 import b64decode, b64encode
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

from fanfold_shared.model.errors import UsageError

# A value that JSON lacks is an object whose only key is its tag.
_READERS: dict[str, Callable[[Any], Any]] = {
    "$bytes": b64decode,
    "$date": date.fromisoformat,
    "$datetime": datetime.fromisoformat,
    "$decimal": Decimal,
    "$dict": dict,
    "$float": float,
    "$time": time.fromisoformat,
    "$timedelta": lambda parts: timedelta(*parts),
    "$tuple": tuple,
    "$uuid": UUID,
}


def dumps(value: Any) -> str:
    """One line of ASCII. A time zone is kept as its offset at that moment."""
    try:
        return _ENCODER.encode(_tagged(value))
    except RecursionError:
        raise UsageError("Cannot store a value that holds itself or is nested this deep.") from None


def loads(text: str) -> Any:
    return _DECODER.decode(text)


def _tagged(value: Any) -> Any:
    # Exact types only: a subclass, such as an enum or a named tuple, would come back as its base.
    kind = type(value)
    if value is None or kind in (str, int, bool):
        return value
    if kind is float:
        return value if math.isfinite(value) else {"$float": repr(value)}
    if kind is list:
        return [_tagged(each) for each in value]
    if kind is tuple:
        return {"$tuple": [_tagged(each) for each in value]}
    if kind is dict:
        if all(type(key) is str and key not in _READERS for key in value):
            return {key: _tagged(each) for key, each in value.items()}
        return {"$dict": [[_tagged(key), _tagged(each)] for key, each in value.items()]}
    if kind in (Decimal, UUID):
        return {f"${kind.__name__.lower()}": str(value)}
    if kind in (datetime, date, time):
        return {f"${kind.__name__}": value.isoformat()}
    if kind is timedelta:
        return {"$timedelta": [value.days, value.seconds, value.microseconds]}
    if kind is bytes:
        return {"$bytes": b64encode(value).decode()}
    raise UsageError(
        f"Cannot store a value of type {kind.__name__}. Convert it to one of JSON's types, "
        "or to a tuple, Decimal, date, time, datetime, timedelta, UUID or bytes."
    )


def _untagged(mapping: dict[str, Any]) -> Any:
    if len(mapping) == 1:
        [(tag, content)] = mapping.items()
        if tag in _READERS:
            return _READERS[tag](content)
    return mapping


_ENCODER = json.JSONEncoder(separators=(",", ":"), check_circular=False)
_DECODER = json.JSONDecoder(object_hook=_untagged)
