"""A call's result while it waits for its batch."""

import gc
import sys
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from fanfold_shared.model import codec
from fanfold_shared.model.errors import UsageError

_MOST_STORED_BYTES = 4 * 1024 * 1024
_MOST_OBJECTS_WEIGHED = 10_000


class Result(NamedTuple):
    fingerprint: str  # of the row that it is for
    size: int  # in bytes
    text: str | None = None
    value: Any = None  # in place of the text, if JSON cannot hold it

    @classmethod
    def of(cls, value: Any, fingerprint: str) -> "Result":
        try:
            text = codec.dumps(value)
        except UsageError:
            return cls(fingerprint, _weight_of(value), value=value)
        return cls(fingerprint, len(text), text)

    def for_handler(self) -> Any:
        """A copy where one can be made, since a batch that changes it may roll back."""
        return self.value if self.text is None else codec.loads(self.text)

    @property
    def is_storable(self) -> bool:
        return self.text is not None and self.size <= _MOST_STORED_BYTES


def _weight_of(value: object) -> int:
    """Roughly. It may lead to much that it shares, as a response does to its client."""
    seen, level, size = {id(value)}, [value], 0
    while level and len(seen) < _MOST_OBJECTS_WEIGHED:
        size += sum(map(sys.getsizeof, level))
        below = {id(each): each for each in gc.get_referents(*level) if id(each) not in seen}
        seen.update(below)
        level = [e for e in below.values() if not isinstance(e, type | ModuleType | FunctionType)]
    return size + sum(map(sys.getsizeof, level))
