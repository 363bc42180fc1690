"""The rows that handlers get: named tuples that also answer to SQLAlchemy's `_mapping`.

Reading an attribute of SQLAlchemy's own Row takes longer than fetching the whole row.
"""

from collections import namedtuple
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import repeat
from typing import Any

import sqlalchemy as sa


@lru_cache(256)
def _named_tuple(fields: tuple[str, ...]) -> Any:
    make: Any = namedtuple
    base = make("Row", fields, rename=True, module=__name__)
    for name, safe_name in zip(fields, base._fields, strict=True):
        # A keyword, or a name with a space, can still be reached by getattr.
        if not hasattr(base, name):
            setattr(base, name, getattr(base, safe_name))
    base._fields = fields
    return base


def record_type(fields: Sequence[str], columns: Sequence[Any]) -> type[tuple[Any, ...]]:
    by_column = [(column,) for column in columns] if len(columns) == len(fields) else None
    as_row = sa.result_tuple(fields, by_column)
    members = {
        "__slots__": (),
        "__module__": __name__,
        "_mapping": property(lambda record: as_row(record)._mapping),
        "__reduce__": lambda record: as_row(record).__reduce__(),
    }
    return type("Row", (_named_tuple(tuple(fields)),), members)


def records(kind: type[tuple[Any, ...]], values: Iterable[tuple[Any, ...]]) -> list[Any]:
    return list(map(tuple.__new__, repeat(kind), values))
