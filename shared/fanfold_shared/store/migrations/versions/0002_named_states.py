"""Gives columns of their own to states that were special values of other columns, and adds a few.

MySQL commits each change of a table at once, so this can be run again after a stop halfway.
"""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

MYSQL_OPTIONS: dict[str, Any] = {"engine": "InnoDB", "charset": "utf8mb4", "collate": "utf8mb4_bin"}


def _flag(name: str) -> sa.Column[Any]:
    return sa.Column(name, sa.Boolean(), server_default=sa.false(), nullable=False)


def _seconds(name: str) -> sa.Column[Any]:
    return sa.Column(name, sa.Double(), server_default="0", nullable=False)


def _add(table: str, *columns: sa.Column[Any]) -> None:
    present = {column["name"] for column in sa.inspect(op.get_bind()).get_columns(table)}
    for column in columns:
        if column.name not in present:
            op.add_column(table, column)


def upgrade() -> None:
    op.create_table(
        "fanfold_evictions",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), primary_key=True),
        sa.Column("namespace", sa.String(length=64), nullable=False),
        sa.Column("tag", sa.String(length=32), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        if_not_exists=True,
        sqlite_autoincrement=True,
        **{
            f"{dialect}_{option}": value
            for dialect in ("mysql", "mariadb")
            for option, value in MYSQL_OPTIONS.items()
        },
    )
    _add("fanfold_jobs", _seconds("booked_rate"))
    _add(
        "fanfold_runs",
        sa.Column("waits_for", sa.String(length=16), nullable=True),
        _seconds("rate_at"),
        _seconds("booked_rate"),
        _flag("is_pruning"),
        sa.Column("failures", sa.BigInteger(), server_default="0", nullable=False),
    )
    _add(
        "fanfold_shards",
        _flag("is_deferred"),
        sa.Column("receipt_checkpoints", sa.BigInteger(), server_default="0", nullable=False),
        sa.Column("waits_for", sa.String(length=16), nullable=True),
    )
    if not sa.inspect(op.get_bind()).has_index("fanfold_runs", "fanfold_runs_pruning"):
        op.create_index(
            "fanfold_runs_pruning", "fanfold_runs", ["namespace", "is_pruning", "ended_at"]
        )

    op.execute(
        "UPDATE fanfold_runs SET is_pruning = TRUE, pruned_at = ended_at WHERE pruned_at < 0"
    )
    op.execute("UPDATE fanfold_runs SET failures = 1 WHERE state = 'failed'")
    undone = "state IN ('ready', 'queued', 'running', 'failed', 'cancelled')"
    for change, which in (
        ("is_deferred = TRUE, not_before = 0", "not_before >= 1e12"),
        ("waits_for = 'other_code'", "error LIKE 'Left by %'"),
        # The run's allowance now decides how long to wait for a rate.
        ("not_before = 0, error = NULL", "error = 'It waits for its rate.'"),
    ):
        op.execute(f"UPDATE fanfold_shards SET {change} WHERE {undone} AND {which}")
    op.execute(
        "UPDATE fanfold_runs SET waits_for = 'ticker', start_at = created_at "
        "WHERE state IN ('waiting', 'paused', 'cancelled') AND reason LIKE 'Waits for a ticker%'"
    )
