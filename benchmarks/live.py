"""What it costs to be right on a live database: the guard's time, and a worker's memory.

The guard is timed on jobs that meet no other writer, with laps taken in turn by a fleet that has it
and a fleet that does not.
"""

import time
from statistics import median

import sqlalchemy as sa

from benchmarks import live_jobs, rig
from benchmarks.fleets import FanfoldFleet
from benchmarks.live_jobs import FEW, MANY, documents
from benchmarks.race.workloads import WARM
from benchmarks.shapes import NUMBERS

DATABASES = ("postgres", "mariadb")
# Each job's table, and what it adds to a row's amount.
JOBS = {
    "set-based": (MANY, 1),
    "set-based-where": (MANY, 1),
    "bulk": (MANY, 1),
    "write-back": (FEW, 1),
    "orm": (FEW, 1),
    "other-table": (MANY, 0),
}
# The count of tiny rows, then the count of large ones and their bytes.
DOCUMENTS = {"100 KB": (0, 40_000, 100_000), "tiny, then 1 MB": (50_000, 5_000, 1_000_000)}
TINY_BYTES = 10
PARTS = (*JOBS, "memory")
_SHRINK_UNLESS_FULL = 3
_TIMED_THREADS = 4  # of each worker, so that two fleets fit in PostgreSQL's 100 connections


def lap(fleet, job):
    shape, added = JOBS[job]
    engine, before = fleet.engine, shape.facts(fleet.engine)
    if engine.dialect.name == "postgresql":  # or each lap would wade through the last one's rows
        with engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
            connection.exec_driver_sql(f"VACUUM {shape.table.name}")
    run = fleet.finish(fleet.app.trigger(job))
    if (run.items_done, shape.facts(engine).total) != (
        before.rows,
        before.total + added * before.rows,
    ):
        raise SystemExit(f"{run!r} left wrong totals.")
    taken = sa.text("SELECT ended_at - created_at FROM fanfold_runs WHERE id = :id")
    return rig.read(engine, taken.bindparams(id=run.id))[0][0]


def time_the_guard(kind, engine, jobs, options):
    def fleet(guard):
        return FanfoldFleet(engine, live_jobs.__name__, threads=_TIMED_THREADS, BENCH_GUARD=guard)

    for shape in (MANY, FEW):
        shape.load(engine, options.shrink)
    with fleet("in") as guarded, fleet("out") as bare:
        for job in jobs:
            laps = {guarded: [], bare: []}
            for turn in range(options.laps):
                for each in (bare, guarded) if turn % 2 else (guarded, bare):
                    laps[each].append(lap(each, job))
            with_it, without = median(laps[guarded]), median(laps[bare])
            print(
                f"{kind}, {job}, {JOBS[job][0].facts(engine).rows:,} rows: {with_it:.2f} s with "
                f"the guard, {without:.2f} s without, {with_it / without - 1:+.0%} "
                f"(laps {_span(laps[guarded])} and {_span(laps[bare])})",
                flush=True,
            )


def _span(laps):
    return f"{min(laps):.2f} to {max(laps):.2f}"


def load_documents(engine, tiny, large, size):
    """Both servers store the bodies compressed, which spares the disk and not the worker."""
    numbers = NUMBERS[engine.dialect.name].format(rows=tiny + large)
    body = f"repeat('x', CASE WHEN n < {tiny} THEN {TINY_BYTES} ELSE {size} END)"
    with engine.begin() as connection:
        documents.drop(connection, checkfirst=True)
        documents.create(connection)
        if engine.dialect.name == "mysql":
            connection.exec_driver_sql("ALTER TABLE documents MODIFY body LONGTEXT COMPRESSED")
        connection.exec_driver_sql(f"INSERT INTO documents SELECT n, 0, {body} FROM {numbers}")


def weigh_a_worker(kind, engine, options):
    for name, (tiny, large, size) in DOCUMENTS.items():
        tiny //= options.shrink
        large //= options.shrink**2 * (1 if options.full else _SHRINK_UNLESS_FULL)
        load_documents(engine, tiny, large, size)
        with FanfoldFleet(engine, live_jobs.__name__, hosts=1) as fleet:
            began = time.monotonic()
            run = fleet.finish(fleet.app.trigger("measure_documents"), timeout=900)
            seconds, peaks = time.monotonic() - began, fleet.peak_megabytes()
        ((total,),) = rig.read(engine, sa.select(sa.func.sum(documents.c.length)))
        if (run.items_done, total) != (tiny + large, tiny * TINY_BYTES + large * size):
            raise SystemExit(f"{run!r} left wrong totals.")
        listed = ", ".join(f"{process} {peak:.0f} MB" for process, peak in peaks.items())
        print(
            f"{kind}, {tiny + large:,} rows ({name}), {total / 1_000_000:,.0f} MB in "
            f"{seconds:.1f} s. At their peaks: {listed}",
            flush=True,
        )


def main():
    parser = rig.parser_for(__doc__)
    add = parser.add_argument
    add("--database", choices=DATABASES, help="default: both")
    add("--only", type=rig.names_from(PARTS), default=PARTS, help=", ".join(PARTS))
    add("--laps", type=rig.positive(int), default=5, help="default: %(default)s")
    add("--full", action="store_true", help="4 and 5 GB of large rows, and not a third of that")
    options = parser.parse_args()
    for kind in [options.database] if options.database else DATABASES:
        with rig.database(kind, "live", options.keep) as engine:
            WARM.load(engine)
            if jobs := [job for job in options.only if job in JOBS]:
                time_the_guard(kind, engine, jobs, options)
            if "memory" in options.only:
                weigh_a_worker(kind, engine, options)


if __name__ == "__main__":
    main()
