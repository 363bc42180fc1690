"""Writes many rows as the ordinary statement would, one after the other.

The connection and its guard are given that very statement, with a set of parameters for each row.
Only at the driver is it exchanged for one that carries them all, where that has the same effect.
"""

from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from functools import partial
from itertools import accumulate
from typing import TYPE_CHECKING, Any, TypeVar
from uuid import UUID

import sqlalchemy as sa

from fanfold_shared.db.answers import Answers
from fanfold_shared.model.errors import UsageError
from fanfold_shared.sources.sql import catalog
from fanfold_workers.bulk_rows import Columns, length_of, runs_of
from fanfold_workers.sql.bulk.carrier import Carrier, Packed
from fanfold_workers.sql.bulk.template import Template
from fanfold_workers.sql.connection import BatchConnection

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

T = TypeVar("T")

_SEND = "fanfold_send"  # the execution option that holds the exchange
_LONGEST_STATEMENT = 2_000_000  # characters of values; MariaDB takes 16 MB by default


class Writer:
    def __init__(self, connection: BatchConnection, answers: Answers, is_update: bool) -> None:
        # After SET or USE, a name may stand for another table than in the run's other batches.
        self._answers = Answers() if connection.has_settings else answers
        self._connection, self._is_update = connection, is_update

    def write(self, table: object, rows: Any, session: Callable[[], "Session"]) -> int:
        """Returns how many rows it inserted or matched."""
        if isinstance(table, type) and hasattr(table, "__mapper__"):
            from fanfold_workers.sql.bulk import models

            return models.write(table, rows, self._is_update, session(), self._write_run)
        if isinstance(table, str):
            table = self._once(table, partial(_reflected, self._connection, table))
        if not isinstance(table, sa.Table):
            raise UsageError(
                "ctx.insert and ctx.update take a Table, a model or a table's name, and were "
                f"given {table!r:.60}."
            )
        return sum(self._write_run(table, columns) for columns in runs_of(rows))

    def _write_run(self, table: sa.Table, columns: Columns) -> int:
        connection, names = self._connection, tuple(columns)
        shape = table, names, self._is_update
        template = self._once(("template", shape), partial(Template, connection, *shape))
        if self._is_update and len(names) == len(table.primary_key):
            return 0  # the rows give nothing but their keys
        values = template.values(columns, connection)
        rows = list(zip(*values, strict=True)) or [()] * length_of(columns)
        carrier = packed = None
        if len(rows) > 1 and template.is_row_by_row:
            carrier = self._once(("carrier", shape), partial(_carrier_for, template, connection))
        if carrier:
            # The ordinary statement reports a value that the driver refuses, in its usual way.
            with suppress(connection.dialect.loaded_dbapi.Error, TypeError, ValueError):
                packed = carrier.pack(values, connection.connection.driver_connection)
        if not (carrier and packed):
            return int(connection.exec_driver_sql(template.sql, rows).rowcount)
        count = 0
        for part in _parts(packed):
            some = packed._replace(texts=[each[part] for each in packed.texts])
            send = partial(_send, template, carrier, some, [each[part] for each in values])
            count += connection.exec_driver_sql(template.sql, rows[part], {_SEND: send}).rowcount
        return count

    def _once(self, question: Hashable, ask: Callable[[], T]) -> T:
        connection = self._connection
        translations = connection.get_execution_options().get("schema_translate_map") or {}
        with connection.own_statements():
            return self._answers.once((connection.engine, question, *translations.items()), ask)


def _reflected(connection: sa.Connection, name: str) -> sa.Table:
    facts = catalog.table_facts(connection, *catalog.schema_and_name(name))
    key = next((index.columns for index in facts.indexes if index.name == "PRIMARY"), ())
    columns = []
    for each in facts.table.c:
        is_json = isinstance(each.type, sa.JSON)  # where None would be stored as JSON's own null
        type_ = type(each.type)(none_as_null=True) if is_json else each.type  # type: ignore[call-arg]
        columns.append(sa.Column(each.name, type_, nullable=True))
    primary = sa.PrimaryKeyConstraint(*key)
    return sa.Table(facts.table.name, sa.MetaData(), *columns, primary, schema=facts.table.schema)


def _carrier_for(template: Template, connection: sa.Connection) -> Carrier | None:
    """SQLite needs none: its driver runs one prepared statement for each row, in C."""
    if connection.dialect.driver == "psycopg":
        from fanfold_workers.sql.bulk.postgres import carrier_for
    elif connection.dialect.driver == "pymysql":
        from fanfold_workers.sql.bulk.mysql import carrier_for  # type: ignore[assignment]
    else:
        return None
    if not sa.event.contains(connection.engine, "do_executemany", _exchange):
        sa.event.listen(connection.engine, "do_executemany", _exchange)
    return carrier_for(template, connection)


def _exchange(cursor: Any, sql: str, parameters: Any, context: Any) -> bool:
    """True tells SQLAlchemy that the statement has been run."""
    send = context.execution_options.get(_SEND)
    return bool(send and send(cursor))


def _send(
    template: Template, carrier: Carrier, packed: Packed, values: list[list[Any]], cursor: Any
) -> bool:
    """False if an UPDATE names a row twice, since one statement would change it only once."""
    keys = [each for slot, each in zip(template.slots, values, strict=True) if slot.is_key]
    if all(set(map(type, each)) in ({int}, {UUID}) for each in keys):
        if keys and len(set(zip(*keys, strict=True))) < len(keys[0]):
            return False
        carrier.send(cursor, packed, values)
        return True
    # Only the database knows which other keys are equal, as 'a' and 'A' may be.
    with cursor.connection.cursor() as other:
        other.execute("SAVEPOINT fanfold_bulk")
        carrier.send(cursor, packed, values)
        if not (has_met_all := bool(cursor.rowcount == len(keys[0]))):
            other.execute("ROLLBACK TO SAVEPOINT fanfold_bulk")
        other.execute("RELEASE SAVEPOINT fanfold_bulk")
    return has_met_all


def _parts(packed: Packed) -> Iterator[slice]:
    if sum(len("".join(each)) for each in packed.texts) <= _LONGEST_STATEMENT:
        yield slice(None)
        return
    lengths = zip(*(map(len, each) for each in packed.texts), strict=True)
    starts, first = list(accumulate(map(sum, lengths), initial=0)), 0
    while first < len(starts) - 1:
        end = max(bisect_right(starts, starts[first] + _LONGEST_STATEMENT) - 1, first + 1)
        yield slice(first, end)
        first = end
