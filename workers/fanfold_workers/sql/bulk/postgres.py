"""On PostgreSQL each slot's values travel as one array.

Each value keeps the type that the driver gives it, and passes through the ordinary statement's
casts. COPY would not do that: it drops a time's zone in a column that has none, and takes no SQL
default, row-level security or UPDATE.
"""

from decimal import Decimal
from typing import Any, NamedTuple

import sqlalchemy as sa
from psycopg.adapt import PyFormat, Transformer

from fanfold_workers.sql.bulk.carrier import Packed, are_exact_as_floats, is_constant, kinds_of
from fanfold_workers.sql.bulk.template import Template

_UNTYPED = 0  # the oid with which the driver sends text and NULL, for the server to infer a type
_CONSTANT = ""  # in place of a type, for a slot that stays an ordinary parameter
_NUMBERS = ("int2", "int4", "int8", "numeric", "float8")  # each takes in those before it
_BEFORE_ROW, _ON_INSERT, _ON_UPDATE = 3, 4, 16  # bits of pg_trigger.tgtype

_FACTS = sa.text("""
WITH RECURSIVE family AS (
  SELECT to_regclass(:table)::oid AS oid
  UNION SELECT inhrelid FROM pg_inherits JOIN family ON inhparent = family.oid
), typed AS (
  SELECT attname, atttypid AS oid FROM pg_attribute
  WHERE attrelid = to_regclass(:table) AND attnum > 0 AND NOT attisdropped
  UNION SELECT attname, typbasetype FROM typed JOIN pg_type USING (oid) WHERE typtype = 'd'
)
SELECT
  (SELECT bool_and(relkind IN ('r', 'p') AND NOT relhasrules) FROM family JOIN pg_class USING (oid))
  AND NOT EXISTS (
    SELECT FROM family JOIN pg_policy p ON polrelid = family.oid
    JOIN pg_depend ON classid = 'pg_policy'::regclass AND objid = p.oid
    WHERE refclassid = 'pg_proc'::regclass
  ),
  ARRAY(SELECT tgtype FROM family JOIN pg_trigger ON tgrelid = family.oid WHERE NOT tgisinternal),
  ARRAY(
    SELECT CASE attgenerated WHEN '' THEN attname::text END
    FROM family JOIN pg_index ON indrelid = family.oid JOIN pg_attribute ON attrelid = family.oid
    WHERE (indisunique OR indisexclusion) AND (attnum = ANY(indkey) OR attnum IN (
      SELECT refobjsubid FROM pg_depend
      WHERE classid = 'pg_class'::regclass AND objid = indexrelid AND refobjid = family.oid
    ))
  ),
  ARRAY(
    SELECT ARRAY[attname::text, format_type(oid, -1)]
    FROM typed JOIN pg_type USING (oid) WHERE typtype <> 'd'
  )
""")


class Facts(NamedTuple):
    is_plain: bool  # a stored table with no rule, and no policy that calls a function
    triggers: list[int]
    unique: list[str | None]  # the columns that unique indexes look at; None for a generated one
    types: list[Any]  # each column's name and type, without a length, which a cast would cut


def carrier_for(template: Template, connection: sa.Connection) -> "Arrays | None":
    quote = connection.dialect.identifier_preparer.quote_identifier
    name = ".".join(map(quote, filter(None, (template.schema, template.table.name))))
    facts = Facts(*connection.execute(_FACTS, {"table": name.replace("%%", "%")}).one())
    if template.is_update:
        is_watched = any(kind & _ON_UPDATE for kind in facts.triggers)
    else:  # any other trigger would run once all the rows are in, and see them
        is_watched = any(k & _ON_INSERT and k & _BEFORE_ROW != _BEFORE_ROW for k in facts.triggers)
    if not facts.is_plain or is_watched or template.depends_on_order(facts.unique):
        return None
    return Arrays(template, dict(facts.types), connection.dialect)


class Arrays:
    def __init__(self, template: Template, types: dict[str, str], dialect: sa.Dialect) -> None:
        self._template = template
        self._inferred: list[str | None] = []  # the type that the server gives text in each slot
        afters = template.filled(["\0"] * len(template.slots)).split("\0")[1:]
        for slot, after in zip(template.slots, afters, strict=True):
            is_wrapped = slot.bind.type.dialect_impl(dialect).bind_expression(slot.bind) is not None
            own = None if slot.column is None or is_wrapped else types.get(slot.column.name)
            self._inferred.append("text" if after.startswith("::") else own)

    def pack(self, values: list[list[Any]], driver: Any) -> Packed | None:
        packed = Packed([], [])
        for place, each in enumerate(values):
            # One array at least has to tell how many rows there are.
            if is_constant(each) and (any(packed.types) or place < len(values) - 1):
                packed.texts.append([""] * len(each))
                packed.types.append(_CONSTANT)
                continue
            texts, names = _elements(each, driver)
            if not (name := _common_type(each, names, self._inferred[place])):
                return None
            packed.texts.append(texts)
            packed.types.append(name)
        return packed

    def send(self, cursor: Any, packed: Packed, values: list[list[Any]]) -> None:
        slots, arrays, parameters = [], [], {}
        for place, type_ in enumerate(packed.types):
            name = f"fanfold_{place}"
            if type_ == _CONSTANT:
                slots.append(f"%({name})s")
                parameters[name] = values[place][0]
                continue
            # Numbers are quicker to read as what they are. Others may be arrays, which cannot nest.
            arrays.append(f"unnest(%({name})s::{type_ if type_ in _NUMBERS else 'text'}[]) {name}")
            slots.append(f"({name}::{type_.replace('%', '%%')})")
            parameters[name] = f"{{{','.join(packed.texts[place])}}}"
        sql = self._template.sql.replace("%%", "%%%%") % tuple(slots)
        given = f"FROM (SELECT {', '.join(arrays)}) AS fanfold_rows"
        if self._template.is_update:
            head, _, matches = sql.rpartition(" WHERE ")
            sql = f"{head} {given} WHERE {matches}{self._range(matches, values)}"
        else:
            head, _, row = sql.partition(") VALUES (")
            sql = f"{head}) SELECT {row[:-1]} {given}"
        cursor.execute(sql, parameters, prepare=False)

    def _range(self, matches: str, values: list[list[Any]]) -> str:
        """Without it the planner reads the whole table for a batch that is a hundredth of it."""
        place = next(place for place, slot in enumerate(self._template.slots) if slot.is_key)
        column, is_plain, _ = matches.partition(f" = (fanfold_{place}::int")
        if not is_plain or set(map(type, keys := values[place])) != {int}:
            return ""
        return f" AND {column} BETWEEN {min(keys)} AND {max(keys)}"


def _elements(values: list[Any], driver: Any) -> tuple[list[str], set[str | None]]:
    """The values as an array's text has them, and the names of their types."""
    if set(map(type, values)) == {int} and max(max(values), -min(values)) < 2**63:
        return list(map(str, values)), {"int8"}
    present = [value for value in values if value is not None]
    if not present:
        return ["NULL"] * len(values), set()
    transformer = Transformer(driver)
    dumped: Any = transformer.dump_sequence(present, [PyFormat.TEXT] * len(present))
    # No value holds a NUL, so all of them can be quoted as one text.
    text = b"\0".join(dumped).decode(driver.info.encoding)
    text = text.replace("\\", "\\\\").replace('"', '\\"').replace("\0", '"\0"')
    texts = f'"{text}"'.split("\0")
    if len(texts) != len(present):
        return [], {None}
    if len(present) < len(values):
        unread = iter(texts)
        texts = ["NULL" if value is None else next(unread) for value in values]
    return texts, {_type_name(oid, driver) for oid in set(transformer.types or ())}


def _common_type(values: list[Any], names: set[str | None], inferred: str | None) -> str | None:
    if len(names) <= 1:
        name = next(iter(names), "unknown")
        return inferred if name == "unknown" else name
    is_exact = "float8" not in names or are_exact_as_floats(values)
    if is_exact and kinds_of(values) in ({int}, {int, Decimal}, {int, float}):
        return max(names, key=_NUMBERS.index)
    return None


def _type_name(oid: int, driver: Any) -> str | None:
    if oid == _UNTYPED:
        return "unknown"
    if not (known := driver.adapters.types.get(oid)):
        return None
    name = known.name if known.name in _NUMBERS else known.regtype
    return f"{name}[]" if oid == known.array_oid else str(name)
