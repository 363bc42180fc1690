"""Adds the table in which the fleet keeps its pace for each database."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"

MYSQL_OPTIONS: dict[str, Any] = {"engine": "InnoDB", "charset": "utf8mb4", "collate": "utf8mb4_bin"}


def upgrade() -> None:
    op.create_table(
        "fanfold_paces",
        sa.Column("namespace", sa.String(length=64), primary_key=True),
        sa.Column("address", sa.String(length=64), primary_key=True),
        sa.Column("state", sa.JSON(), nullable=False),
        if_not_exists=True,
        **{
            f"{dialect}_{option}": value
            for dialect in ("mysql", "mariadb")
            for option, value in MYSQL_OPTIONS.items()
        },
    )
