"""Adds a job's rest after `RetryAfter`, and the figures of a run's calls.

MySQL commits each change of a table at once, so this can be run again after a stop halfway.
"""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    columns: list[tuple[str, sa.Column[Any]]] = [
        ("fanfold_jobs", sa.Column("rest_began", sa.Double(), server_default="0", nullable=False)),
        ("fanfold_jobs", sa.Column("rest_until", sa.Double(), server_default="0", nullable=False)),
        ("fanfold_runs", sa.Column("calls", sa.JSON(), nullable=True)),
    ]
    inspector = sa.inspect(op.get_bind())
    for table, column in columns:
        if column.name not in {present["name"] for present in inspector.get_columns(table)}:
            op.add_column(table, column)
