"""Stores a reconciliation's figures with its plan, and adds explanations and carried rows.

MySQL commits each change of a table at once, so this can be run again after a stop halfway.
"""

import json
from decimal import Decimal, localcontext
from typing import Any

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects.mysql import LONGTEXT

revision = "0006"
down_revision = "0005"

ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
LONG_TEXT = sa.Text().with_variant(LONGTEXT(), "mysql", "mariadb")
OPTIONS: dict[str, Any] = {
    f"{dialect}_{option}": value
    for dialect in ("mysql", "mariadb")
    for option, value in {
        "engine": "InnoDB",
        "charset": "utf8mb4",
        "collate": "utf8mb4_bin",
    }.items()
}
FIGURES = ("left_rows", "right_rows", "open", "explained", "carried")
KINDS = ("only_left", "only_right", "different", "duplicate")


def _add(table: str, *columns: sa.Column[Any]) -> None:
    present = {column["name"] for column in sa.inspect(op.get_bind()).get_columns(table)}
    for column in columns:
        if column.name not in present:
            op.add_column(table, column)


def upgrade() -> None:
    _add(
        "fanfold_reconciliations",
        sa.Column("writer", sa.String(32)),
        sa.Column("result", LONG_TEXT),
        *(sa.Column(name, sa.BigInteger()) for name in FIGURES),
    )
    _add(
        "fanfold_differences",
        sa.Column("state", sa.String(16), nullable=False, server_default="open"),
        sa.Column("identity", sa.String(32)),
        sa.Column("since", sa.Double()),
    )
    op.create_table(
        "fanfold_explanations",
        sa.Column("job_id", ID, primary_key=True, autoincrement=False),
        sa.Column("identity", sa.String(32), primary_key=True),
        sa.Column("note", sa.Text(), nullable=False),
        sa.Column("explained_by", sa.String(200)),
        sa.Column("created_at", sa.Double(), nullable=False),
        if_not_exists=True,
        **OPTIONS,
    )
    op.create_table(
        "fanfold_carried",
        sa.Column("run_id", ID, primary_key=True, autoincrement=False),
        sa.Column("number", sa.Integer(), primary_key=True, autoincrement=False),
        sa.Column("content", LONG_TEXT, nullable=False),
        if_not_exists=True,
        **OPTIONS,
    )
    _take_figures_from_counters()


def _take_figures_from_counters() -> None:
    plans = sa.table("fanfold_reconciliations", *map(sa.column, ("run_id", "result", *FIGURES)))
    finished = sa.text(
        "SELECT p.run_id, p.plan, r.counters FROM fanfold_reconciliations p "
        "JOIN fanfold_runs r ON r.id = p.run_id WHERE r.state = 'succeeded' AND p.result IS NULL"
    )
    for run_id, plan, stored in op.get_bind().execute(finished).all():
        counters = json.loads(stored or "{}", object_hook=lambda it: it.get("$decimal", it))
        rows = {name: counters.get(name, 0) for name in ("left_rows", "right_rows")}
        counts = {kind: counters.get(kind, 0) for kind in KINDS}
        amounts = [field["name"] for field in json.loads(plan)["fields"] if field["is_amount"]]
        result = rows | {"counts": counts, "totals": [_total(it, counters) for it in amounts]}
        figures = rows | {"open": sum(counts.values()), "explained": 0, "carried": 0}
        this = plans.update().where(plans.c.run_id == run_id)
        op.get_bind().execute(this.values(result=json.dumps(result), **figures))


def _total(name: str, counters: dict[str, Any]) -> dict[str, Any]:
    left, right = (str(counters.get(f"{side}.{name}", 0)) for side in ("left", "right"))
    with localcontext(prec=3000):
        difference = str(Decimal(left) - Decimal(right))
    by_kind = {kind: str(counters.get(f"{kind}.{name}", 0)) for kind in KINDS}
    return dict(column=name, left=left, right=right, difference=difference, by_kind=by_kind)  # noqa: C408
