"""What `Rows(since=)` costs in a large table, and whether late commits are missed or repeated."""

import random
import statistics
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import sqlalchemy as sa

from benchmarks import rig
from fanfold import App, Rows
from fanfold.hosting.process import Process
from fanfold_shared.runtime.window import GRACE_SECONDS

ROWS, CHANGES, LATE_CHANGES, LATEST_SECONDS, WRITERS = 10_000_000, 1_000, 10_000, 10, 25
_ROWS_A_WRITE = 100

tables = sa.MetaData()
orders = sa.Table(
    "stamped_orders",
    tables,
    sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("version", sa.Integer, nullable=False),
    sa.Column("updated_at", sa.DateTime(timezone=True), nullable=False, onupdate=sa.func.now()),
)
seen = sa.Table("seen", tables, sa.Column("id", sa.Integer), sa.Column("version", sa.Integer))
_LOAD = {
    "postgres": "SELECT n, 0, now() - interval '1 day' - n % 86400 * interval '1 s' "
    "FROM generate_series(1, {rows}) n",
    "mariadb": "SELECT seq, 0, NOW() - INTERVAL 86400 + seq MOD 86400 SECOND FROM seq_1_to_{rows}",
}


def load(engine, kind, rows):
    tables.create_all(engine)
    with engine.begin() as connection:
        connection.execute(seen.delete())
        if connection.scalar(sa.select(sa.func.max(orders.c.id))) != rows:
            connection.execute(orders.delete())
            connection.execute(sa.text(f"INSERT INTO {orders} {_LOAD[kind].format(rows=rows)}"))
            sa.Index("ix_stamp", orders.c.updated_at).create(connection, checkfirst=True)
            connection.exec_driver_sql(f"ANALYZE {'TABLE' * (kind == 'mariadb')} {orders}")


def change(engine, ids, late=0.0):
    changed = orders.update().where(orders.c.id.in_(ids)).values(version=orders.c.version + 1)
    with engine.begin() as connection:
        connection.execute(changed)
        time.sleep(late)


def check(engine, ids):
    """The rows that were missed, and those that were repeated or had not changed."""
    with engine.begin() as connection:
        met = Counter(connection.scalars(sa.select(seen.c.id)))
        connection.execute(seen.delete())
    return (Counter(ids) - met).total(), (met - Counter(ids)).total()


def time_runs(app, engine, rows, changes, wait):
    laps = []
    for _ in range(3):
        change(engine, ids := random.sample(range(1, rows + 1), changes))
        time.sleep(wait)
        began = time.monotonic()
        app.run("copy")
        laps.append(time.monotonic() - began)
        if check(engine, ids) != (0, 0):
            raise SystemExit("A run did not do exactly the changed rows.")
    print(f"{changes:,} changes, {wait:g} s old: {statistics.median(laps):.2f} s (median of 3)")


def race_late_writers(app, engine, rows, changes, latest):
    ids, is_over, runs = random.sample(range(1, rows + 1), changes), threading.Event(), []

    def keep_running():
        while not is_over.is_set():
            runs.append(app.trigger("copy").wait())

    def write(start):
        change(engine, ids[start : start + _ROWS_A_WRITE], random.uniform(0, latest))

    process = Process(app.deployment)
    process.add_ticker(), process.add_planner(), process.add_worker(4, ["default"])
    with process, ThreadPoolExecutor(WRITERS + 1) as pool:
        running = pool.submit(keep_running)
        list(pool.map(write, range(0, changes, _ROWS_A_WRITE)))
        is_over.set()
        running.result()
        runs.append(app.trigger("copy").wait())
    missed, repeated = check(engine, ids)
    print(
        f"{changes:,} changes that commit up to {latest:g} s late, in {len(runs)} runs: "
        f"{missed} missed, {repeated} repeated"
    )
    if missed or repeated:
        raise SystemExit(1)


def main():
    parser = rig.parser_for(__doc__)
    parser.add_argument("--on", choices=list(_LOAD), default="postgres")
    parser.add_argument("--only", choices=["load", "time", "late"])
    options = parser.parse_args()
    rows = ROWS // options.shrink
    with rig.database(options.on, "since", options.keep) as engine:
        load(engine, options.on, rows)
        if options.only == "load":
            return
        writers = sa.create_engine(engine.url, pool_size=WRITERS)
        app, first = App(rig.url_of(engine)), []

        # The first run only sets the mark: what it costs to do every row is measured elsewhere.
        @app.job(
            over=lambda ctx: Rows(orders, where=sa.false() if first else None, since="updated_at")
        )
        def copy(batch, ctx):
            ctx.insert(seen, [{"id": row.id, "version": row.version} for row in batch])

        first.append(True)
        app.run(copy)
        first.clear()
        print(f"{rows:,} rows on {options.on}, with an index on the stamp alone")
        if options.only != "late":
            time_runs(app, writers, rows, CHANGES, GRACE_SECONDS + 1)
            time_runs(app, writers, rows, CHANGES, 0)
            time_runs(app, writers, rows, 30 * CHANGES, GRACE_SECONDS + 1)
        if options.only != "time":
            race_late_writers(app, writers, rows, LATE_CHANGES, LATEST_SECONDS / options.shrink)
        app.close()
        writers.dispose()


if __name__ == "__main__":
    main()
