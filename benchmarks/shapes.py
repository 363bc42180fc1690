"""Generated tables: what they hold, how they are loaded, and how soon they could be done."""

from dataclasses import dataclass, field
from functools import cached_property

import sqlalchemy as sa

from benchmarks.work import SLOW_HOST_FACTOR

# A sleep wakes this much late (Linux's timer slack is 50 µs), which no scheduler can win back.
OVERSLEEP_SECONDS = 60e-6
SLOW_ROWS = 400

# Columns are SQL over n, which counts from 0. {rows} and {slow} are counts of rows.
TWENTY_ROWS_EACH = "(n - n % 20) / 20"
WHALE = (
    "CASE WHEN n * 20 >= {rows} AND n * 20 < {rows} * 19 THEN {rows} / 400 "
    f"ELSE {TWENTY_ROWS_EACH} END"
)
SNOWFLAKE = "(400000000000 + n * 7) * 4194304 + CASE WHEN n % 10 = 0 THEN 1 + n % 4095 ELSE 0 END"
NUMBERS = {
    "postgresql": "generate_series(0, CAST({rows} - 1 AS bigint)) AS n",
    "mysql": "(SELECT seq - 1 AS n FROM seq_1_to_{rows}) AS numbers",
    "sqlite": "(WITH RECURSIVE up(n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM up LIMIT {rows}) "
    "SELECT n FROM up)",
}

recipes = sa.Table("recipes", sa.MetaData(), sa.Column("name", sa.Text), sa.Column("text", sa.Text))


def slow_from(first, others):
    """Neighbours at 100 ms, beginning with the row `first`."""
    return f"CASE WHEN n >= {first} AND n < {first} + {{slow}} THEN 0.1 ELSE {others} END"


def slow_inside(others):
    return slow_from("{rows} * 61 / 100", others)


@dataclass(frozen=True)
class Shape:
    name: str
    rows: int
    cost: str = "0"
    account: str = TWENTY_ROWS_EACH
    id: str = "n + 1"
    id_type: sa.types.TypeEngine = field(default_factory=sa.BigInteger)
    slow_host: bool = False

    @cached_property
    def table(self):
        return sa.Table(
            f"rows_{self.name}",
            sa.MetaData(),
            sa.Column("id", self.id_type, primary_key=True, autoincrement=False),
            sa.Column("account", sa.Integer, nullable="NULL" in self.account),
            sa.Column("amount", sa.Integer, nullable=False),
            sa.Column("cost", sa.Double, nullable=False),
            sa.Index(f"rows_{self.name}_by_account", "account", "id"),
        )

    def load(self, engine, shrink=1):
        """Fill, vacuum and analyse the table, unless it already holds just these rows."""
        table, dialect = self.table, engine.dialect.name
        rows = self.rows if self.rows < 1000 else self.rows // shrink
        fill = (
            f"INSERT INTO {table.name} SELECT {self.id}, {self.account}, 1 + n * 7919 % 1000, "
            f"{self.cost} FROM {NUMBERS[dialect]}"
        ).format(rows=rows, slow=SLOW_ROWS // shrink)
        with engine.begin() as connection:
            recipes.create(connection, checkfirst=True)
            mine = recipes.c.name == self.name
            if connection.scalar(sa.select(recipes.c.text).where(mine)) == fill:
                return
            table.drop(connection, checkfirst=True)
            table.create(connection)
            if dialect == "postgresql":
                _fill_then_index(connection, table, fill)
            else:
                connection.execute(sa.text(fill))
            connection.execute(recipes.delete().where(mine))
            connection.execute(recipes.insert(), {"name": self.name, "text": fill})
        tidy = {"postgresql": "VACUUM ANALYZE", "mysql": "ANALYZE TABLE", "sqlite": "ANALYZE"}
        with engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
            connection.exec_driver_sql(f"{tidy[dialect]} {table.name}")

    def facts(self, engine, where=None):
        columns = self.table.c
        query = sa.select(
            sa.func.count(),
            sa.func.sum(columns.amount),
            sa.func.sum(columns.cost),
            sa.func.count(sa.case((columns.cost > 0, 1))),
        )
        with engine.connect() as connection:
            found = connection.execute(query if where is None else query.where(where)).one()
        rows, total, cost, sleeps = found
        return Facts(rows, int(total), cost, sleeps)


def _fill_then_index(connection, table, fill):
    (index,) = table.indexes
    index.drop(connection)
    connection.exec_driver_sql(f"ALTER TABLE {table.name} DROP CONSTRAINT {table.name}_pkey")
    connection.execute(sa.text(fill))
    connection.exec_driver_sql("SET LOCAL maintenance_work_mem = '512MB'")
    connection.exec_driver_sql(f"ALTER TABLE {table.name} ADD PRIMARY KEY (id)")
    index.create(connection)


@dataclass(frozen=True)
class Facts:
    rows: int
    total: int
    cost: float
    sleeps: int

    def times(self, runs):
        return Facts(self.rows * runs, self.total * runs, self.cost * runs, self.sleeps * runs)

    def sleeping(self, factor=1):
        return self.cost * factor + self.sleeps * OVERSLEEP_SECONDS

    def limit(self, threads, slow_threads=0):
        """All the sleeping, spread evenly over the fleet's capacity. Free rows have no limit."""
        if not self.sleeps:
            return None
        return 1 / (threads / self.sleeping() + slow_threads / self.sleeping(SLOW_HOST_FACTOR))
