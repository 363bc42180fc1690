"""Time `ctx.insert` and `ctx.update` beside executemany and the best statements by hand."""

from statistics import median

import sqlalchemy as sa

from benchmarks import bulk_jobs, rig
from benchmarks.bulk_jobs import HOLDINGS, WORKLOADS, holdings
from benchmarks.fleets import FanfoldFleet
from benchmarks.race.workloads import WARM

DATABASES = ("postgres", "mariadb")


def lap(fleet, job, table):
    engine, before = fleet.engine, HOLDINGS.facts(fleet.engine)
    with engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
        if table is not holdings:
            connection.exec_driver_sql(f"TRUNCATE {table.name}")
        elif engine.dialect.name == "postgresql":  # or it would wade through the last lap's rows
            connection.exec_driver_sql(f"VACUUM {table.name}")
    run = fleet.finish(fleet.app.trigger(job))
    written = table.c.amount if table is holdings else table.c.cents
    expected = before.rows, before.total + before.rows * (table is holdings)
    if rig.read(engine, sa.select(sa.func.count(), sa.func.sum(written))) != [expected]:
        raise SystemExit(f"{run!r} left wrong totals.")
    taken = sa.text("SELECT ended_at - created_at FROM fanfold_runs WHERE id = :id")
    return rig.read(engine, taken.bindparams(id=run.id))[0][0]


def compare(fleet, kind, workload, laps):
    table, _, ways = WORKLOADS[workload]
    times = {way: [] for way, (_, only) in ways.items() if only in (None, kind)}
    for _ in range(laps):
        for way, seconds in times.items():
            seconds.append(lap(fleet, bulk_jobs.job_name(workload, way), table))
    rows, slow = HOLDINGS.facts(fleet.engine).rows, median(times["executemany"])
    for way, seconds in times.items():
        print(
            f"{kind}, {workload}, {rows:,} rows, {way}: {median(seconds):.2f} s, "
            f"{slow / median(seconds):.1f}x (laps {min(seconds):.2f} to {max(seconds):.2f})",
            flush=True,
        )


def main():
    parser = rig.parser_for(__doc__)
    add = parser.add_argument
    add("--database", choices=DATABASES, help="default: both")
    add("--only", type=rig.names_from(WORKLOADS), default=WORKLOADS, help=", ".join(WORKLOADS))
    add("--laps", type=rig.positive(int), default=3, help="default: %(default)s")
    options = parser.parse_args()
    for kind in [options.database] if options.database else DATABASES:
        with rig.database(kind, "bulk", options.keep) as engine:
            WARM.load(engine)
            HOLDINGS.load(engine, options.shrink)
            bulk_jobs.metadata.create_all(engine)
            with FanfoldFleet(engine, bulk_jobs.__name__) as fleet:
                for workload in options.only:
                    compare(fleet, kind, workload, options.laps)


if __name__ == "__main__":
    main()
