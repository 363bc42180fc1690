"""A call's result while it waits for its batch, and the fingerprint of the row that it is for."""

import gc
import sys
from collections.abc import Mapping
from hashlib import blake2b
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from pydantic_core import to_json

from fanfold_shared.model import codec
from fanfold_shared.model.errors import UsageError

_IMMUTABLE = frozenset((type(None), bool, int, float, str, bytes))
_MOST_STORED_BYTES = 4 * 1024 * 1024
_MOST_OBJECTS_WEIGHED = 10_000


class Result(NamedTuple):
    fingerprint: str
    size: int  # in bytes
    value: Any = None
    text: str | None = None  # in place of a value that a handler could change

    @classmethod
    def of(cls, value: Any, fingerprint: str) -> "Result":
        if type(value) in _IMMUTABLE:
            return cls(fingerprint, sys.getsizeof(value), value)
        try:
            text = codec.dumps(value)
        except UsageError:
            return cls(fingerprint, _weight_of(value), value)
        return cls(fingerprint, len(text), text=text)

    def for_handler(self) -> Any:
        """A copy where one can be made, since a batch that changes it may roll back."""
        return self.value if self.text is None else codec.loads(self.text)

    @property
    def is_storable(self) -> bool:
        is_plain = self.text is not None or type(self.value) in _IMMUTABLE
        return is_plain and self.size <= _MOST_STORED_BYTES

    def as_text(self) -> str:
        return self.text or codec.dumps(self.value)


def _weight_of(value: object) -> int:
    """Roughly. It may lead to much that it shares, as a response does to its client."""
    seen, level, size = {id(value)}, [value], 0
    while level and len(seen) < _MOST_OBJECTS_WEIGHED:
        size += sum(map(sys.getsizeof, level))
        below = {id(each): each for each in gc.get_referents(*level) if id(each) not in seen}
        seen.update(below)
        level = [e for e in below.values() if not isinstance(e, type | ModuleType | FunctionType)]
    return size + sum(map(sys.getsizeof, level))


def contents(item: Any) -> bytes:
    """All that a call can see of a row, the same in any process."""
    return to_json(item, bytes_mode="hex", inf_nan_mode="strings", fallback=_parts)


def fingerprint(row_contents: bytes) -> str:
    return blake2b(row_contents, digest_size=8).hexdigest()


def _parts(value: Any, depth: int = 2) -> Any:
    """An ORM object's loaded columns, with those of the objects that were loaded with it."""
    loaded: dict[str, Any] = getattr(value, "__dict__", {})
    if state := loaded.get("_sa_instance_state"):
        own = [loaded[each.key] for each in state.mapper.column_attrs if each.key in loaded]
        related = [
            loaded[each.key] if each.uselist else [loaded[each.key]]
            for each in state.mapper.relationships
            if each.key in loaded
        ]
    elif hasattr(loaded.get("_state"), "fields_cache"):  # Django's
        own = [loaded[name] for name in sorted(loaded) if not name.startswith("_")]
        related = [[each] for each in loaded["_state"].fields_cache.values()]
        related += loaded.get("_prefetched_objects_cache", {}).values()
    else:
        return loaded or repr(value)
    for objects in related if depth else ():
        listed = objects.values() if isinstance(objects, Mapping) else objects
        own.append(sorted(fingerprint(contents(_parts(each, depth - 1))) for each in listed))
    return own
