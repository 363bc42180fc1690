"""Rows for an ORM model: they name attributes, and the session's objects follow an update."""

from collections.abc import Callable, Iterator
from typing import Any
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy.orm import Mapper, Session, class_mapper
from sqlalchemy.orm.attributes import set_committed_value

from fanfold_shared.model.errors import UsageError, unknown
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
    for columns in runs_of(rows):
        _check_names(mapper, columns, is_update)
        session.flush()  # only now, since a generator of rows may change objects
        if not (isinstance(table, sa.Table) and _is_its_table(mapper, columns, is_update)):
            session.execute((sa.update if is_update else sa.insert)(model), dicts_of(columns))
            count += length_of(columns)
            continue
        for run in [columns] if is_update else _without_nones_that_have_defaults(mapper, columns):
            count += write_run(table, {mapper.columns[name].key: run[name] for name in run})
        if is_update and session.identity_map:
            _update_objects(mapper, columns, session)
    return count


def _check_names(mapper: Mapper[Any], columns: Columns, is_update: bool) -> None:
    """SQLAlchemy's bulk statements would drop a relationship or a synonym, with no error."""
    model = mapper.class_.__name__
    stored = [name for name, column in mapper.columns.items() if isinstance(column, sa.Column)]
    for name in columns.keys() - {*stored, *mapper.composites.keys()}:
        if name in mapper.all_orm_descriptors:
            raise UsageError(
                f"ctx.insert and ctx.update write columns, and {model}.{name} is not one. Give "
                "the attribute that stores it, such as a relationship's foreign key."
            )
        raise unknown(f"attribute of {model}", name, stored)
    if is_update and mapper.version_id_col is not None:
        version = mapper.get_property_by_column(mapper.version_id_col).key
        if version not in columns:
            raise UsageError(f"{model} has a version. Give {version} in every row, as it was read.")


def _is_its_table(mapper: Mapper[Any], columns: Columns, is_update: bool) -> bool:
    """False where the ORM has more to do, as for inheritance, a version or a composite."""
    table = mapper.local_table
    return (
        len(mapper.tables) == 1
        and mapper.version_id_col is None
        and (is_update or mapper.polymorphic_on is None)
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
    given = [name for name in columns if name not in key]
    computed = _computed(mapper) - {*given}
    met, may_have_missed = set(), False
    for row in dicts_of(columns):
        values = tuple(row[name] for name in key)
        identity = mapper.identity_key_from_primary_key(values)
        if (found := session.identity_map.get(identity)) is None:
            may_have_missed |= not all(type(each) in (int, UUID) for each in values)
            continue
        met.add(id(found))
        for name in given:
            set_committed_value(found, name, row[name])
        if computed:
            session.expire(found, computed)
    # The database may take "7" for 7, or "A" for "a", so any other object could be one of the rows.
    for other in session.identity_map.values() if may_have_missed and given else ():
        if id(other) not in met and isinstance(other, mapper.class_):
            session.expire(other, [*given, *computed])


def _computed(mapper: Mapper[Any]) -> set[str]:
    return {
        name
        for name, column in mapper.columns.items()
        if not isinstance(column, sa.Column) or column.onupdate or column.server_onupdate
    }
