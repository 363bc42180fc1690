"""Adds what a job with `since=` remembers from one run to the next.

MySQL commits each change of a table at once, so this can be run again after a stop halfway.
"""

from typing import Any

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects.mysql import LONGTEXT

revision = "0005"
down_revision = "0004"

LONG_TEXT = sa.Text().with_variant(LONGTEXT(), "mysql", "mariadb")
MYSQL_OPTIONS = {"engine": "InnoDB", "charset": "utf8mb4", "collate": "utf8mb4_bin"}
OPTIONS: dict[str, Any] = {
    f"{dialect}_{option}": value
    for dialect in ("mysql", "mariadb")
    for option, value in MYSQL_OPTIONS.items()
}


def _create(table: str, columns: dict[str, Any], **indexes: list[str]) -> None:
    op.create_table(
        table,
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), primary_key=True),
        sa.Column("job_id", sa.BigInteger(), nullable=False),
        *(sa.Column(name, kind, nullable=False) for name, kind in columns.items()),
        if_not_exists=True,
        sqlite_autoincrement=True,
        **OPTIONS,
    )
    for name, indexed in indexes.items():
        if not sa.inspect(op.get_bind()).has_index(table, f"{table}_{name}"):
            op.create_index(f"{table}_{name}", table, indexed)


def upgrade() -> None:
    marks = {"run_id": sa.BigInteger(), "stamp": LONG_TEXT}
    _create("fanfold_marks", marks, job=["job_id", "id"], run=["run_id"])
    changes = {"low": sa.Double(), "high": sa.Double(), "digests": LONG_TEXT}
    _create("fanfold_own_changes", changes, span=["job_id", "high", "low"])
    present = sa.inspect(op.get_bind()).get_columns("fanfold_runs")
    if "taken_by" not in {column["name"] for column in present}:
        op.add_column("fanfold_runs", sa.Column("taken_by", sa.BigInteger(), nullable=True))
