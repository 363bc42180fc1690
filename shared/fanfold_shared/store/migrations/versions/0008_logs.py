"""Adds the table of the lines that runs have logged."""

from typing import Any

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects.mysql import LONGTEXT

revision = "0008"
down_revision = "0007"

MYSQL_OPTIONS: dict[str, Any] = {"engine": "InnoDB", "charset": "utf8mb4", "collate": "utf8mb4_bin"}


def upgrade() -> None:
    op.create_table(
        "fanfold_logs",
        sa.Column("run_id", sa.BigInteger(), primary_key=True, autoincrement=False),
        sa.Column("first", sa.BigInteger(), primary_key=True, autoincrement=False),
        sa.Column("lines", sa.Integer(), nullable=False),
        sa.Column(
            "content", sa.Text().with_variant(LONGTEXT(), "mysql", "mariadb"), nullable=False
        ),
        sa.Column("outcome", sa.String(16)),
        sa.Column("shard_id", sa.BigInteger(), nullable=False),
        sa.Column("epoch", sa.BigInteger(), nullable=False),
        sa.Column("used", sa.JSON(), nullable=False),
        if_not_exists=True,
        **{
            f"{dialect}_{option}": value
            for dialect in ("mysql", "mariadb")
            for option, value in MYSQL_OPTIONS.items()
        },
    )
