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
    state = getattr(value, "_sa_instance_state", None)
    if state is None:
        return getattr(value, "__dict__", None) or repr(value)
    loaded, mapper = state.dict, state.mapper
    parts = [loaded[each.key] for each in mapper.column_attrs if each.key in loaded]
    for each in mapper.relationships if depth else ():
        if (related := loaded.get(each.key)) is not None:
            objects = related.values() if isinstance(related, Mapping) else related
            objects = objects if each.uselist else [related]
            parts.append(sorted(contents(_parts(one, depth - 1)).hex() for one in objects))
    return parts
