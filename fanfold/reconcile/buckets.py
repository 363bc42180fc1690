"""Narrows down two PostgreSQL tables whose key has no order in common, such as text.

Each server adds up a hash of its rows for each bucket of keys. Only unequal buckets are fetched.
"""

import secrets
from concurrent.futures import ThreadPoolExecutor

import sqlalchemy as sa
from sqlalchemy import func

from fanfold.reconcile import sql_lines
from fanfold.reconcile.plan import Plan, Tally
from fanfold.reconcile.sql_lines import Expression
from fanfold.reconcile.tables import TableReader

BUCKETS = 2**16
_MOST_NESTED = 20  # SQLAlchemy compiles an expression by recursion


def lay_out(plan: Plan, tables: list[TableReader]) -> None:
    # Without a unique index, equal buckets could hide the same duplicate.
    if not (any(plan.is_unique) and all(table.database.is_postgres for table in tables)):
        return
    seed = secrets.randbits(63)  # so that no pair of rows can collide in every run
    with ThreadPoolExecutor(2) as threads:
        left, right = threads.map(lambda table: _checksums(plan, table, seed), tables)
    bits = bytearray(BUCKETS // 8)
    for bucket, *_ in left[0] ^ right[0]:
        bits[bucket // 8] |= 1 << bucket % 8
    plan.unequal_buckets, plan.tallies = bits.hex(), [left[1], right[1]]


def unequal(plan: Plan, table: TableReader) -> list[Expression]:
    """The condition for the rows that must be fetched."""
    if plan.unequal_buckets is None:
        return []
    if not any(bits := bytes.fromhex(plan.unequal_buckets)):
        return [sa.false()]
    return [func.get_bit(sa.literal(bits, sa.LargeBinary), _bucket(plan, table)) == 1]


def _bucket(plan: Plan, table: TableReader) -> Expression:
    key = func.concat(*(sql_lines.value_of(field.column(table.place)) for field in plan.key))
    return func.hashtext(key.collate("C")).bitwise_and(sa.literal_column(str(BUCKETS - 1)))


def _checksum(plan: Plan, table: TableReader, seed: int) -> Expression:
    """Each text is hashed as it is, seeded with the hash so far. Quoting it would take longer."""
    columns = plan.sources(table.place)
    texts = [column for column in columns if column.holds in ("text", "json")][:_MOST_NESTED]
    rest = table.line(plan, [column for column in columns if column not in texts])
    checksum = func.hashtextextended(rest.collate("C"), sa.literal(seed, sa.BigInteger))
    for column in texts:
        text = sql_lines.exact_text(column, is_postgres=True)
        is_null = sa.cast(sql_lines.value_of(column).is_(None), sa.Integer)
        checksum = func.hashtextextended(func.coalesce(text, ""), checksum.bitwise_xor(is_null))
    return checksum


def _checksums(
    plan: Plan, table: TableReader, seed: int
) -> tuple[set[tuple[int, int, int]], Tally]:
    checksum = _checksum(plan, table, seed)
    parts = [_bucket(plan, table), table.currency(plan), checksum, *table.amounts(plan)]
    rows = table.select(*(it.label(f"fanfold_{n}") for n, it in enumerate(parts))).subquery()
    # Grouping twice is quicker, since only the few groups then go into both grouping sets.
    groups = sa.select(*rows.c[:2], func.count(), *map(sql_lines.total, rows.c[2:])).group_by(
        *rows.c[:2]
    )
    bucket, currency, *summed = groups.subquery().c
    count, total, *amounts = map(sql_lines.total, summed)
    query = sa.select(
        bucket, total, currency, sa.cast(count, sa.BigInteger),
        *(sa.case((bucket.is_(None), each)) for each in amounts),
    ).group_by(func.grouping_sets(bucket, currency))  # fmt: skip
    with table.connect() as connection:
        # The planner cannot tell that the groups are few, and would sort the whole table.
        connection.exec_driver_sql("SET LOCAL work_mem = '64MB'; SET LOCAL enable_sort = off")
        found = connection.execute(query).all()
    checksums = {(row[0], row[1], row[3]) for row in found if row[0] is not None}
    return checksums, Tally.of(plan, (row[2:] for row in found if row[0] is None))
