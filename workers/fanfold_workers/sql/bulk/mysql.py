"""On MariaDB and MySQL the rows travel as a list of VALUES, written by the driver's own escapes.

LOAD DATA LOCAL would turn errors into warnings, and most servers forbid it.
"""

from decimal import Decimal
from typing import Any

import sqlalchemy as sa

from fanfold_workers.sql.bulk.carrier import (
    Carrier,
    Packed,
    are_exact_as_floats,
    is_constant,
    kinds_of,
)
from fanfold_workers.sql.bulk.template import Template

_BYTES_A_CHARACTER = 4  # at most
_TABLE = "table_schema = coalesce(:schema, database()) AND table_name = :name"
_IS_PLAIN = sa.text(f"""
SELECT table_type = 'BASE TABLE' AND NOT EXISTS (
  SELECT 1 FROM information_schema.triggers WHERE event_manipulation = 'UPDATE'
  AND event_object_schema = coalesce(:schema, database()) AND event_object_table = :name
) FROM information_schema.tables WHERE {_TABLE}
""")
_COLUMNS = sa.text(f"""
SELECT lower(column_name) AS name, character_set_name AS charset, collation_name AS collation,
  CASE WHEN data_type REGEXP 'text|blob' THEN character_octet_length END AS most_bytes,
  is_generated <> 'NEVER' AS is_generated, column_name IN (
    SELECT column_name FROM information_schema.statistics WHERE {_TABLE} AND NOT non_unique
  ) AS is_unique
FROM information_schema.columns WHERE {_TABLE}
""")


def carrier_for(template: Template, connection: sa.Connection) -> Carrier | None:
    if not template.is_update:
        return Inserts(template)
    names = {"schema": template.schema, "name": template.table.name}
    if not (getattr(connection.dialect, "is_mariadb", 0) and connection.scalar(_IS_PLAIN, names)):
        return None
    columns = connection.execute(_COLUMNS, names).all()
    unique = [None if each.is_generated else each.name for each in columns if each.is_unique]
    # Only an UPDATE of one table promises that an assignment sees those to its left.
    if template.depends_on_order(unique) or template.reads_what_it_sets:
        return None
    collated = "CONVERT({{}} USING {0.charset}) COLLATE {0.collation}".format
    collations = {each.name: collated(each) for each in columns if each.collation}
    return Updates(template, collations, {each.name: each.most_bytes for each in columns})


class Inserts:
    def __init__(self, template: Template) -> None:
        self._head, _, row = template.sql.partition(") VALUES (")
        self._row = f"({row}"

    def pack(self, values: list[list[Any]], driver: Any) -> Packed:
        return Packed([_literals(each, driver) for each in values], [])

    def send(self, cursor: Any, packed: Packed, values: list[list[Any]]) -> None:
        rows = map(self._row.__mod__, zip(*packed.texts, strict=True))
        cursor.execute(f"{self._head % ()}) VALUES {','.join(rows)}")


class Updates:
    """Joins the table to the values. Each column of those has one type, so none may be mixed."""

    def __init__(
        self, template: Template, collations: dict[str, str], most_bytes: dict[str, int | None]
    ) -> None:
        self._template, self._collations, self._most_bytes = template, collations, most_bytes

    def pack(self, values: list[list[Any]], driver: Any) -> Packed | None:
        packed = Packed([], [])
        for slot, each in zip(self._template.slots, values, strict=True):
            kinds = kinds_of(each)
            is_numeric = isinstance(slot.bind.type, sa.Numeric | sa.Float | sa.Integer)
            if Decimal in kinds:  # all get the longest one's fraction, which only a number hides
                is_alike = kinds <= {int, Decimal} and is_numeric and _fit_one_decimal(each)
            else:
                is_alike = len(kinds) <= 1 or (kinds == {int, float} and are_exact_as_floats(each))
            if not is_alike:
                return None
            name = "" if slot.column is None else slot.column.name.lower()
            packed.texts.append(texts := _literals(each, driver))
            # From one column to another, MariaDB cuts a TEXT or BLOB that is too long, silently.
            most_bytes = self._most_bytes.get(name)
            if most_bytes and max(map(len, texts)) * _BYTES_A_CHARACTER > most_bytes:
                return None
            # A literal takes on the collation of the key that it is compared with. These do not.
            is_text_key = slot.is_key and kinds == {str}
            packed.types.append(self._collations.get(name, "{}") if is_text_key else "{}")
        return packed

    def send(self, cursor: Any, packed: Packed, values: list[list[Any]]) -> None:
        names = [f"fanfold_{place}" for place in range(len(values))]
        sql = self._template.filled(list(map(str.format, packed.types, names)))
        rows = "),(".join(map(",".join, zip(*packed.texts, strict=True)))
        header = ", ".join(f"NULL AS {name}" for name in names)
        given = f"(SELECT {header} UNION ALL VALUES ({rows})) AS fanfold_rows"
        # In this order it finds each row by its key, and never scans and locks the others.
        cursor.execute(f"UPDATE {given} STRAIGHT_JOIN {sql.removeprefix('UPDATE ')}")


def _literals(values: list[Any], driver: Any) -> list[str]:
    if is_constant(values):
        return [driver.escape(values[0])] * len(values)
    return list(map(str if set(map(type, values)) == {int} else driver.escape, values))


def _fit_one_decimal(values: list[Any]) -> bool:
    """A DECIMAL has 65 digits, of which 30 may follow the point."""
    parts = (format(Decimal(each), "f").partition(".") for each in values if each is not None)
    return all(len(whole) <= 35 and len(fraction) <= 30 for whole, _, fraction in parts)
