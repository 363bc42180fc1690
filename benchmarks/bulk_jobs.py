"""The tables and jobs of `benchmarks.bulk`. Each reads a row, computes in Python, and writes."""

from datetime import UTC, datetime
from decimal import Decimal

import sqlalchemy as sa

from benchmarks.race.workloads import WARM
from benchmarks.shapes import Shape
from fanfold import App, Rows

HOLDINGS = Shape("holdings", 500_000)
holdings, metadata = HOLDINGS.table, sa.MetaData()
ledger = sa.Table(
    "ledger", metadata, sa.Column("holding_id", sa.BigInteger), sa.Column("cents", sa.BigInteger)
)
journal = sa.Table(
    "journal",
    metadata,
    sa.Column("id", sa.BigInteger, primary_key=True),
    sa.Column("holding_id", sa.BigInteger),
    sa.Column("cents", sa.Numeric(14, 2)),
    sa.Column("note", sa.String(60)),
    sa.Column("at", sa.DateTime(timezone=True)),
)
app = App()
app.job(name="warm", over=Rows(WARM.table))(lambda batch, ctx: None)


def payouts(batch):
    return [{"holding_id": row.id, "cents": row.amount} for row in batch]


def entries(batch):
    now = datetime.now(UTC)
    return [
        {"holding_id": row.id, "cents": Decimal(row.amount), "note": f"for {row.id}", "at": now}
        for row in batch
    ]


def balances(batch):
    return [{"id": row.id, "amount": row.amount + 1} for row in batch]


def insert_many(ctx, table, rows):
    ctx.db.execute(table.insert(), rows)


def copy(ctx, table, rows):
    statement = f"COPY {table.name} ({', '.join(rows[0])}) FROM STDIN"
    with ctx.db.connection.cursor() as cursor, cursor.copy(statement) as stream:
        for row in rows:
            stream.write_row(tuple(row.values()))


def update_many(ctx, table, rows):
    ctx.db.execute(sa.text(f"UPDATE {table.name} SET amount = :amount WHERE id = :id"), rows)


def unnest(ctx, table, rows, narrowing=""):
    ids = [row["id"] for row in rows]
    statement = f"""
        UPDATE {table.name} SET amount = given.amount
        FROM unnest(CAST(:ids AS bigint[]), CAST(:amounts AS int[])) AS given (id, amount)
        WHERE {table.name}.id = given.id {narrowing}
    """
    amounts = [row["amount"] for row in rows]
    values = {"ids": ids, "amounts": amounts, "low": min(ids), "high": max(ids)}
    ctx.db.execute(sa.text(statement), values)


def unnest_in_range(ctx, table, rows):
    unnest(ctx, table, rows, f"AND {table.name}.id BETWEEN :low AND :high")


def upsert(ctx, table, rows):
    """It would bring back a row that has been deleted, which an UPDATE does not."""
    ctx.db.exec_driver_sql(
        f"INSERT INTO {table.name} (id, account, amount, cost) VALUES (%s, %s, %s, %s) "
        "ON DUPLICATE KEY UPDATE amount = VALUES(amount)",
        [(row["id"], 0, row["amount"], 0) for row in rows],
    )


# Each way to write, and the one database that has it, if not both.
_INSERTS = {
    "executemany": (insert_many, None),
    "COPY by hand": (copy, "postgres"),
    "ctx.insert": (lambda ctx, table, rows: ctx.insert(table, rows), None),
}
_UPDATES = {
    "executemany": (update_many, None),
    "unnest by hand": (unnest, "postgres"),
    "unnest and a range by hand": (unnest_in_range, "postgres"),
    "upsert by hand": (upsert, "mariadb"),
    "ctx.update": (lambda ctx, table, rows: ctx.update(table, rows), None),
}
WORKLOADS = {
    "insert": (ledger, payouts, _INSERTS),
    "mixed-insert": (journal, entries, _INSERTS),
    "update": (holdings, balances, _UPDATES),
}


def define(name, table, compute, write):
    app.job(name=name, over=Rows(holdings))(lambda batch, ctx: write(ctx, table, compute(batch)))


def job_name(workload, way):
    return f"{workload}-{way}".replace(" ", "-")


for workload, (table, compute, ways) in WORKLOADS.items():
    for way, (write, _) in ways.items():
        define(job_name(workload, way), table, compute, write)
