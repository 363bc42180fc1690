"""Finds a few rows that a statement changes, by running it once more inside a savepoint."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from fanfold.rehearsal.report import Example, Values, Verb
from fanfold_shared.db.faults import is_transient
from fanfold_shared.model import limits
from fanfold_shared.model.hiding import HIDDEN, is_secret_name
from fanfold_workers.sql import statements
from fanfold_workers.sql.connection import BatchConnection
from fanfold_workers.unit_of_work import Write

MOST = 3
_VALUE_CHARACTERS = 200
_Row = Mapping[str, Any]


class Target(NamedTuple):
    """What the outermost part of a statement writes."""

    verb: Verb
    schema: str | None
    table: str

    @property
    def name(self) -> str:
        return f"{self.schema}.{self.table}" if self.schema else self.table


def target_of(sql: str, dialect: str) -> Target | None:
    if not (found := statements.outermost_write(sql, dialect)):
        return None
    word, (*schemas, table) = found
    verbs: dict[str, Verb] = {"insert": "inserted", "update": "updated", "delete": "deleted"}
    return Target(verbs.get(word, "upserted"), schemas[-1] if schemas else None, table)


def find(
    connection: BatchConnection, target: Target, write: Write, hide: Callable[[str], str]
) -> list[Example]:
    """None are found where the statement fails, which the handler's own try then reports."""
    connection.exec_driver_sql("SAVEPOINT fanfold_example")
    try:
        trial = _Trial(connection, target, write.sql)
        pairs = [pair for each in write.parameter_sets[:MOST] for pair in trial.pairs(each)]
        return [_example(target.verb, trial.key, *pair, hide) for pair in pairs[:MOST]]
    except sa.exc.SQLAlchemyError as error:
        if is_transient(error):
            connection.undone_by = error
            raise
        return []
    finally:
        if not connection.undone_by:
            _undo(connection)
            connection.exec_driver_sql("RELEASE SAVEPOINT fanfold_example")


def _undo(connection: sa.Connection) -> None:
    connection.exec_driver_sql("ROLLBACK TO SAVEPOINT fanfold_example")


class _Trial:
    def __init__(self, connection: sa.Connection, target: Target, sql: str) -> None:
        self._connection, self._target = connection, target
        self._dialect = connection.dialect.name
        self._sql = statements.without_returning(sql, self._dialect)
        found = sa.inspect(connection).get_pk_constraint(target.table, target.schema)
        self.key: list[str] = found["constrained_columns"]

    def pairs(self, parameters: Any) -> list[tuple[_Row | None, _Row | None]]:
        verb = self._target.verb
        if verb == "updated" and self._dialect not in ("postgresql", "sqlite"):
            return self._without_returning(parameters)
        sql = f"{self._sql}\nRETURNING *"
        if self._dialect == "postgresql":  # which would send every row
            sql = f"WITH fanfold_rows AS ({sql}) SELECT * FROM fanfold_rows LIMIT {MOST}"
        rows = self._first_rows(sql, parameters)
        if verb != "deleted":  # read as the row before will be, so that equal values look equal
            rows = [self._now(row) or row for row in rows]
        _undo(self._connection)
        if verb == "deleted":
            return [(row, None) for row in rows]
        return [(None if verb == "inserted" else self._now(row), row) for row in rows]

    def _without_returning(self, parameters: Any) -> list[tuple[_Row | None, _Row | None]]:
        if not (self.key and (read := statements.as_locking_read(self._sql, self._dialect, "*"))):
            return []
        sql, left_out = read
        is_named = isinstance(parameters, Mapping)
        rows = self._first_rows(sql, parameters if is_named else parameters[left_out:])
        self._connection.exec_driver_sql(self._sql, parameters)
        pairs = [(row, after) for row in rows if (after := self._now(row))]
        _undo(self._connection)
        return [*pairs]

    def _first_rows(self, sql: str, parameters: Any) -> list[_Row]:
        options = {"stream_results": self._dialect != "postgresql"}
        with self._connection.exec_driver_sql(sql, parameters, options) as result:
            names, rows = list(result.keys()), result.fetchmany(MOST)
        # With UPDATE ... FROM, other tables' columns follow, perhaps under the same names.
        return [{name: row[names.index(name)] for name in names} for row in rows]

    def _now(self, row: _Row) -> _Row | None:
        if not self.key:
            return None
        table = sa.table(self._target.table, schema=self._target.schema)
        # Bound as the driver gave them.
        bound = {name: sa.bindparam(None, row[name], sa.types.NullType()) for name in self.key}
        same = [sa.column(name) == value for name, value in bound.items()]
        query = sa.select(sa.text("*")).select_from(table).where(*same)
        found: Any = self._connection.execute(query).mappings().first()
        return dict(found) if found else None


def _example(
    verb: Verb,
    key: Sequence[str],
    before: _Row | None,
    after: _Row | None,
    hide: Callable[[str], str],
) -> Example:
    def shown(row: _Row, names: Sequence[str]) -> Values:
        return {name: None if row[name] is None else text(name, row[name]) for name in names}

    def text(name: str, value: object) -> str:
        said = HIDDEN if is_secret_name(name) else hide(str(value))
        return limits.storable(said, _VALUE_CHARACTERS)

    row = before or after or {}
    names = [name for name in row if name not in key]
    if before and after:
        names = [name for name in names if name in after and before[name] != after[name]]
    return Example(
        verb=verb,
        key=shown(row, key),
        before=shown(before, names) if before else None,
        after=shown(after, names) if after else None,
    )
