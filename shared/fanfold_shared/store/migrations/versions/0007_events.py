"""Adds events, who triggered a run and why, and the dashboard's sessions that have been ended.

MySQL commits each change of a table at once, so this can be run again after a stop halfway.
"""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"

MYSQL_OPTIONS = {"engine": "InnoDB", "charset": "utf8mb4", "collate": "utf8mb4_bin"}
OPTIONS: dict[str, Any] = {
    f"{dialect}_{option}": value
    for dialect in ("mysql", "mariadb")
    for option, value in MYSQL_OPTIONS.items()
}
INDEXES = {
    ("fanfold_events", "run"): ["run_id", "id"],
    ("fanfold_events", "job"): ["job_id", "id"],
    ("fanfold_events", "request"): ["request"],
    ("fanfold_runs", "origin"): ["job_id", "origin", "id"],
}


def upgrade() -> None:
    op.create_table(
        "fanfold_events",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), primary_key=True),
        sa.Column("namespace", sa.String(64), nullable=False),
        sa.Column("job_id", sa.BigInteger()),
        sa.Column("run_id", sa.BigInteger()),
        sa.Column("kind", sa.String(16), nullable=False),
        sa.Column("message", sa.Text(), nullable=False),
        sa.Column("actor", sa.String(200)),
        sa.Column("via", sa.String(200)),
        sa.Column("note", sa.Text()),
        sa.Column("request", sa.String(64)),
        sa.Column("created_at", sa.Double(), nullable=False),
        if_not_exists=True,
        sqlite_autoincrement=True,
        **OPTIONS,
    )
    op.create_table(
        "fanfold_sign_outs",
        sa.Column("session", sa.String(64), primary_key=True),
        sa.Column("expires_at", sa.Double(), nullable=False),
        if_not_exists=True,
        **OPTIONS,
    )
    present = {column["name"] for column in sa.inspect(op.get_bind()).get_columns("fanfold_runs")}
    columns: dict[str, Any] = {
        "triggered_by": sa.String(200),
        "triggered_via": sa.String(200),
        "note": sa.Text(),
        "holds": sa.JSON(),
    }
    for name, kind in columns.items():
        if name not in present:
            op.add_column("fanfold_runs", sa.Column(name, kind))
    for (table, name), indexed in INDEXES.items():
        if not sa.inspect(op.get_bind()).has_index(table, f"{table}_{name}"):
            op.create_index(f"{table}_{name}", table, indexed)
