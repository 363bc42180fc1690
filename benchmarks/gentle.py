"""What a job does to the application beside it, with no options and tuned by hand.

Every lap is the job's first run, on a new fleet that has learned nothing about its pace.
"""

import random
import threading
import time
from collections import defaultdict
from contextlib import contextmanager, nullcontext
from itertools import groupby
from statistics import median, quantiles

import psutil
import sqlalchemy as sa

from benchmarks import application, gentle_jobs, rig
from benchmarks.fleets import FanfoldFleet
from benchmarks.gentle_jobs import SETTINGS, SLOW_ROWS, entries, name_of, totals
from benchmarks.race.workloads import WARM
from tests import own_servers
from tests.waiting import wait_until

DATABASES = ("postgres", "mariadb")
SCALE, ENTRIES, TOTALS = 20, 6_000, 200
_BURST_SECONDS = 3
_QUIET_SECONDS = 1.1  # after which the set-up no longer looks like an application
_JOBS = sa.table(
    "fanfold_jobs", sa.column("namespace"), sa.column("name"), sa.column("overrides", sa.JSON)
)


def load(engine, scale):
    WARM.load(engine)
    application.load(engine, scale)
    chance = random.Random(0)
    with engine.begin() as connection:
        for table in (entries, totals):
            table.drop(connection, checkfirst=True)
            table.create(connection)
        rows = [
            {"id": n, "total_id": chance.randrange(TOTALS), "amount": 0} for n in range(ENTRIES)
        ]
        connection.execute(entries.insert(), rows)
        connection.execute(totals.insert(), [{"id": n, "amount": 0} for n in range(TOTALS)])


def lap(fleet, handler, setting, beside):
    """Returns the run's seconds, the latencies beside it, and its threads as time went by."""
    engine, job = fleet.engine, name_of(handler, setting)
    with engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
        if engine.dialect.name == "postgresql" and handler is gentle_jobs.bulk_update:
            connection.exec_driver_sql("VACUUM pgbench_accounts")
            connection.exec_driver_sql("CHECKPOINT")
    time.sleep(0 if beside is not nullcontext else _QUIET_SECONDS)
    paces = []
    with beside() as latencies:
        run = fleet.app.trigger(job)
        while run.refresh().state in ("waiting", "running"):
            query = sa.select(_JOBS.c.overrides).filter_by(name=job, namespace=fleet.namespace)
            ((overrides,),) = rig.read(fleet.app.engine(), query)  # so that it is no outsider
            paces.append(overrides.get("pace", ["all"])[0])
            time.sleep(0.1)
    fleet.finish(run)
    taken = sa.text("SELECT ended_at - created_at FROM fanfold_runs WHERE id = :id")
    return rig.read(engine, taken.bindparams(id=run.id))[0][0], latencies or [], paces


def compare(engine, title, handler, beside, settings, options):
    seconds, latencies = defaultdict(list), defaultdict(list)
    settings = [each for each in settings if options.settings is None or each in options.settings]
    for turn in range(options.laps):
        for setting in settings[::-1] if turn % 2 else settings:
            with FanfoldFleet(engine, gentle_jobs.__name__) as fleet:
                taken, met, paces = lap(fleet, handler, setting, beside)
            seconds[setting].append(taken)
            latencies[setting] += met
            if options.explain:
                spans = (f"{pace} for {len(list(n)) / 10:g} s" for pace, n in groupby(paces))
                print(f"  {setting}, {taken:.2f} s{_spread(met)}. Threads: {', '.join(spans)}")
    for setting in settings:
        name = f"{engine.dialect.name}, {title}, {setting}"
        print(f"{name}: {median(seconds[setting]):.2f} s{_spread(latencies[setting])}", flush=True)


def _spread(latencies):
    if len(latencies) < 2:
        return ""
    p99 = quantiles(latencies, n=100, method="inclusive")[-1]
    figures = {"median": median(latencies), "99th percentile": p99, "longest": max(latencies)}
    return "".join(f", {name} {seconds * 1000:.1f} ms" for name, seconds in figures.items())


@contextmanager
def in_bursts(beside):
    """The application runs and rests in turn."""
    latencies, stop = [], threading.Event()

    def come_and_go():
        while not stop.wait(_BURST_SECONDS / 2):
            with beside() as burst:
                stop.wait(_BURST_SECONDS / 2)
            latencies.extend(burst)

    thread = threading.Thread(target=come_and_go)
    thread.start()
    try:
        yield latencies
    finally:
        stop.set()
        thread.join()


def wanting_slow_rows(engine):
    def transact(cursor, chance):
        row = chance.randrange(SLOW_ROWS.start - 5, SLOW_ROWS.stop)
        cursor.execute(f"UPDATE entries SET total_id = total_id WHERE id = {row}")

    return application.clients(engine, transact, count=8, rate=16)


@contextmanager
def replay_lags(engine):
    """Yields the seconds by which the replica is behind, ten times a second."""
    lags = []
    behind = "SELECT coalesce(extract(epoch FROM max(replay_lag)), 0) FROM pg_stat_replication"

    def look(cursor, chance):
        lags.append(float(cursor.execute(behind).fetchone()[0]))

    with application.clients(engine, look, count=1, rate=10):
        yield lags


@contextmanager
def slowed(standby):
    """Its replay stands still for nine tenths of the time, as on a much weaker host."""
    children = psutil.Process(standby.process.pid).children()
    [replay] = [each for each in children if "startup" in " ".join(each.cmdline())]
    stop = threading.Event()

    def stop_and_go():
        while not stop.wait(0.01):
            replay.suspend()
            stop.wait(0.09)
            replay.resume()

    thread = threading.Thread(target=stop_and_go)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def with_a_replica(options):
    with own_servers.Postgres() as primary, own_servers.Standby(primary) as standby:
        engine = sa.create_engine(primary.url)
        rig.results.create(engine)
        load(engine, max(SCALE // options.shrink // 2, 1))
        caught_up = sa.text("SELECT replay_lsn = pg_current_wal_lsn() FROM pg_stat_replication")

        def has_caught_up():
            return rig.read(engine, caught_up)[0][0]

        @contextmanager
        def beside():
            wait_until(has_caught_up)
            with slowed(standby), replay_lags(engine) as lags:
                yield lags
                # A quick job has ended long before its lag is at its worst.
                wait_until(has_caught_up, timeout=120)

        settings = ("no options", "gentle=False")
        compare(engine, "the replica's lag", gentle_jobs.bulk_update, beside, settings, options)
        engine.dispose()


def cases_on(engine, scale):
    def traffic():
        return application.running(engine, scale)

    def slow_rows():
        return wanting_slow_rows(engine)

    against_none = ("no options", "gentle=False")
    return {
        "bulk": (gentle_jobs.bulk_update, traffic, SETTINGS),
        "bursts": (gentle_jobs.bulk_update, lambda: in_bursts(traffic), SETTINGS),
        "read": (gentle_jobs.heavy_read, traffic, SETTINGS),
        "alone": (gentle_jobs.bulk_update, nullcontext, SETTINGS),
        "hot-rows": (gentle_jobs.hot_rows, nullcontext, ("no options", "concurrency=1")),
        "write-in-loop": (gentle_jobs.write_in_loop, slow_rows, against_none),
        "write-then-loop": (gentle_jobs.write_then_loop, slow_rows, against_none),
        "waits-elsewhere": (gentle_jobs.waits_elsewhere, nullcontext, against_none),
        "waits-in-database": (gentle_jobs.waits_in_database, nullcontext, against_none),
    }


def main():
    parts = (*cases_on(None, 0), "replica")
    parser = rig.parser_for(__doc__)
    add = parser.add_argument
    add("--database", choices=DATABASES, help="default: both")
    add("--only", type=rig.names_from(parts), default=parts, help=", ".join(parts))
    add("--settings", type=rig.names_from(SETTINGS), help=", ".join(SETTINGS))
    add("--laps", type=rig.positive(int), default=3, help="default: %(default)s")
    options = parser.parse_args()
    scale = max(SCALE // options.shrink, 1)
    if wanted := [part for part in options.only if part != "replica"]:
        for kind in [options.database] if options.database else DATABASES:
            with rig.database(kind, "gentle", options.keep) as engine:
                load(engine, scale)
                for part in wanted:
                    compare(engine, part, *cases_on(engine, scale)[part], options)
    if "replica" in options.only and options.database != "mariadb":
        with_a_replica(options)


if __name__ == "__main__":
    main()
