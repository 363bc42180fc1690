"""Rows for an ORM model: they name attributes, and the session's objects follow an update."""

from collections.abc import Callable, Iterator
from typing import Any

import sqlalchemy as sa
from sqlalchemy.orm import Mapper, Session, class_mapper
from sqlalchemy.orm.attributes import set_committed_value

from fanfold_shared.model.errors import unknown
from fanfold_workers.bulk_rows import Columns, dicts_of, length_of, runs_of


def write(
    model: type,
    rows: Any,
    is_update: bool,
    session: Session,
    write_run: Callable[[sa.Table, Columns], int],
) -> int:
    mapper: Mapper[Any] = class_mapper(model)
    table, count = mapper.local_table, 0
    if session.autoflush:
        session.flush()
    for columns in runs_of(rows):
        for name in columns.keys() - {*mapper.all_orm_descriptors.keys()}:
            raise unknown(f"attribute of {model.__name__}", name, mapper.columns.keys())
        if not (isinstance(table, sa.Table) and _is_its_table(mapper, columns)):
            session.execute((sa.update if is_update else sa.insert)(model), dicts_of(columns))
            count += length_of(columns)
            continue
        for run in [columns] if is_update else _without_nones_that_have_defaults(mapper, columns):
            count += write_run(table, {mapper.columns[name].key: run[name] for name in run})
        if is_update and session.identity_map:
            _update_objects(mapper, columns, session)
    return count


def _is_its_table(mapper: Mapper[Any], columns: Columns) -> bool:
    """False where the ORM has more to do, as for inheritance, a version or a composite."""
    table = mapper.local_table
    return (
        all(
            each is None for each in (mapper.inherits, mapper.polymorphic_on, mapper.version_id_col)
        )
        and set(mapper.primary_key) == set(table.primary_key)
        and all(table.c.contains_column(mapper.columns.get(name, sa.null())) for name in columns)
    )


def _without_nones_that_have_defaults(mapper: Mapper[Any], columns: Columns) -> Iterator[Columns]:
    """As for a new object, an attribute that is None gets its column's default."""

    def has_default(column: sa.Column[Any]) -> bool:
        is_filled = column.primary_key or column.default or column.server_default
        return bool(is_filled) and not column.type.should_evaluate_none

    names = {name for name in columns if has_default(mapper.columns[name])}
    if not any(value is None for name in names for value in columns[name]):
        return iter([columns])
    return runs_of(
        {name: value for name, value in row.items() if value is not None or name not in names}
        for row in dicts_of(columns)
    )


def _update_objects(mapper: Mapper[Any], columns: Columns, session: Session) -> None:
    key = [mapper.get_property_by_column(column).key for column in mapper.primary_key]
    computed = [
        name
        for name, column in mapper.columns.items()
        if name not in columns and isinstance(column, sa.Column)
        if column.onupdate or column.server_onupdate
    ]
    for row in dicts_of(columns):
        identity = mapper.identity_key_from_primary_key(tuple(map(row.pop, key)))
        if (found := session.identity_map.get(identity)) is not None:
            for name, value in row.items():
                set_committed_value(found, name, value)
            if computed:
                session.expire(found, computed)
