"""The ordinary INSERT or UPDATE of one row, and its parameters for many."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy.sql.compiler import SQLCompiler

from fanfold_shared.model.errors import UsageError, unknown
from fanfold_workers.bulk_rows import Columns, dicts_of, length_of
from fanfold_workers.sql import statements

_PLACEHOLDER = re.compile(r"%%|%\((.*?)\)s")
_NUMPY_NUMBER = re.compile(r"<class 'numpy\.(u?int|float|bool)")


class Slot(NamedTuple):
    """The place of one parameter."""

    bind: sa.BindParameter[Any]
    name: str  # its key in a row
    column: sa.Column[Any] | None  # None for a constant in the SQL of a default
    is_key: bool


class Template:
    """SQLAlchemy writes the SQL, so SQL defaults, casts and names are as in any statement."""

    def __init__(
        self, connection: sa.Connection, table: sa.Table, names: Sequence[str], is_update: bool
    ) -> None:
        self.table, self.is_update, dialect = table, is_update, connection.dialect
        for name in names:
            if not isinstance(name, str):
                raise UsageError(f"A row names its columns with text, and not with {name!r:.60}.")
            if name not in table.c:
                raise unknown(f"column of {table.fullname}", name, table.c.keys())
        keys = {f"fanfold_key_{n}": each for n, each in enumerate(table.primary_key) if is_update}
        if is_update and not (keys and all(key.key in names for key in keys.values())):
            raise _needs_key(table)
        matches = (key == sa.bindparam(name, type_=key.type) for name, key in keys.items())
        statement = table.update().where(*matches) if is_update else table.insert().inline()
        translations = connection.get_execution_options().get("schema_translate_map")
        self.schema = (translations or {}).get(table.schema, table.schema)
        compiled = statement.compile(
            dialect=dialect,
            column_keys=[name for name in names if table.c[name] not in set(keys.values())],
            schema_translate_map=translations,
            render_schema_translate=bool(translations),
        )
        assert isinstance(compiled, SQLCompiler)
        self.sql, order = _positional(compiled)
        self._defaults = [(each, each.default) for each in compiled.insert_prefetch]
        self._defaults += [(each, each.onupdate) for each in compiled.update_prefetch]
        given = {*names, *(column.key for column, _ in self._defaults)}
        self.slots = []
        for name in order:
            column = keys[name] if name in keys else table.c[name] if name in given else None
            key = name if column is None else column.key
            self.slots.append(Slot(compiled.binds[name], key, column, name in keys))
        types = (slot.bind.type.dialect_impl(dialect) for slot in self.slots)
        self._processors = [each.bind_processor(dialect) for each in types]

    @cached_property
    def is_row_by_row(self) -> bool:
        """Whether a row's values are its own, and not those of a query that sees earlier rows."""
        words = statements.parse(self.sql, "").names
        is_cut_right = self.sql.count(" WHERE " if self.is_update else ") VALUES (") == 1
        return bool(self.slots) and is_cut_right and not {"select", "default"} & words

    def depends_on_order(self, unique: Collection[str | None]) -> bool:
        """One row may give up a unique value for the next. None stands for any column."""
        assigned = statements.parse(self.sql, "").assigns
        return self.is_update and any(not each or each.lower() in assigned for each in unique)

    @property
    def reads_what_it_sets(self) -> bool:
        """Whether the SQL of one column's `onupdate=` names another column that is set."""
        assigned = statements.parse(self.sql, "").assigns
        return any(
            statements.parse(str(each.onupdate.arg), "").names & assigned - {each.name.lower()}
            for each in self.table.c
            if isinstance(each.onupdate, sa.ColumnDefault) and each.onupdate.is_clause_element
        )

    def filled(self, texts: Sequence[str]) -> str:
        """The SQL with these in its slots, and with no % doubled."""
        return self.sql % tuple(texts)

    def values(self, columns: Columns, connection: sa.Connection) -> list[list[Any]]:
        """For each slot, what the driver would get in each row."""
        count = length_of(columns)
        columns = columns | self._default_values(columns, connection)
        lists = (
            [slot.bind.effective_value] * count if slot.column is None else columns[slot.name]
            for slot in self.slots
        )
        pairs = zip(lists, self._processors, strict=True)
        values = (list(map(process, each)) if process else each for each, process in pairs)
        return list(map(partial(_storable, connection.dialect), self.slots, values))

    def _default_values(self, columns: Columns, connection: sa.Connection) -> Columns:
        defaults: list[tuple[Any, Any]] = self._defaults
        if all(default.is_scalar for _, default in defaults):
            return {column.key: [default.arg] * length_of(columns) for column, default in defaults}
        rows, context = dicts_of(columns), _DefaultContext(connection, connection.dialect)
        for context.current_parameters in rows:
            for context.current_column, default in defaults:
                value = default.arg if default.is_scalar else default.arg(context)
                context.current_parameters[context.current_column.key] = value
        return {column.key: [row[column.key] for row in rows] for column, _ in defaults}


@dataclass
class _DefaultContext:
    """What SQLAlchemy passes to the function of a `default=` or an `onupdate=`."""

    connection: sa.Connection
    dialect: sa.Dialect
    current_parameters: dict[str, Any] = field(default_factory=dict)
    current_column: Any = None

    def get_current_parameters(self, isolate_multiinsert_groups: bool = True) -> dict[str, Any]:
        return self.current_parameters


def _storable(dialect: sa.Dialect, slot: Slot, values: list[Any]) -> list[Any]:
    """Drivers store some objects as their text or their bytes, with no error."""
    kinds = set(map(type, values))
    if any(issubclass(kind, sa.ClauseElement | sa.ColumnOperators) for kind in kinds):
        raise UsageError(
            f"ctx.insert and ctx.update take values, and {slot.name} was given SQL. Use "
            "ctx.db.execute() for that, or None for NULL."
        )
    if dialect.name in ("mysql", "mariadb") and not kinds.isdisjoint((list, tuple, dict)):
        raise UsageError(
            f"{slot.name} was given a list or a dict. If it holds JSON, pass a Table that says "
            "so, or use json.dumps(): to MariaDB such a column is text."
        )
    if numbers := {kind for kind in kinds if _NUMPY_NUMBER.match(repr(kind))}:
        return [each.item() if type(each) in numbers else each for each in values]
    return values


def _positional(compiled: SQLCompiler) -> tuple[str, list[str]]:
    """The SQL for a tuple of parameters, and their names."""
    if compiled.positional:
        return compiled.string, list(compiled.positiontup or ())
    plain = {escaped: name for name, escaped in compiled.escaped_bind_names.items()}
    names = filter(None, _PLACEHOLDER.findall(compiled.string))
    sql = _PLACEHOLDER.sub(lambda found: "%s" if found[1] else "%%", compiled.string)
    return sql, [plain.get(name, name) for name in names]


def _needs_key(table: sa.Table) -> UsageError:
    if names := ", ".join(key.key for key in table.primary_key):
        return UsageError(f"ctx.update finds rows of {table} by {names}. Give that in every row.")
    return UsageError(
        f"ctx.update finds rows by their primary key, and {table} has none. Pass a Table that "
        "declares one, or write the UPDATE through ctx.db."
    )
