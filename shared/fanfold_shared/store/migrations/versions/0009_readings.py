"""Adds the readings of a run's progress, the time that it stood still, and an index by slot.

MySQL commits each change of a table at once, so this can be run again after a stop halfway.
"""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = "0008"

MYSQL_OPTIONS = {"engine": "InnoDB", "charset": "utf8mb4", "collate": "utf8mb4_bin"}
OPTIONS: dict[str, Any] = {
    f"{dialect}_{option}": value
    for dialect in ("mysql", "mariadb")
    for option, value in MYSQL_OPTIONS.items()
}


def upgrade() -> None:
    op.create_table(
        "fanfold_readings",
        sa.Column("run_id", sa.BigInteger(), primary_key=True, autoincrement=False),
        sa.Column("number", sa.Integer(), primary_key=True, autoincrement=False),
        sa.Column("seconds", sa.Double(), nullable=False),
        sa.Column("done", sa.BigInteger(), nullable=False),
        sa.Column("threads", sa.Integer(), nullable=False),
        sa.Column("idle_seconds", sa.Double(), nullable=False),
        sa.Column("rate", sa.Double()),
        sa.Column("concurrency", sa.Integer()),
        if_not_exists=True,
        **OPTIONS,
    )
    inspector = sa.inspect(op.get_bind())
    present = {column["name"] for column in inspector.get_columns("fanfold_runs")}
    columns: list[sa.Column[Any]] = [
        sa.Column("stopped_at", sa.Double()),
        sa.Column("idle_seconds", sa.Double(), server_default="0", nullable=False),
    ]
    for column in columns:
        if column.name not in present:
            op.add_column("fanfold_runs", column)
    if not inspector.has_index("fanfold_runs", "fanfold_runs_calendar"):
        op.create_index("fanfold_runs_calendar", "fanfold_runs", ["job_id", "scheduled_for"])
