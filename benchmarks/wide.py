"""Time Fanfold beyond the race: other databases, keys, sources, handlers and fleets.

Rows that sleep are set against their limit, and free rows against one plain loop.
"""

import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from statistics import median
from typing import NamedTuple

import sqlalchemy as sa

from benchmarks import loops, rig
from benchmarks import wide_jobs as jobs
from benchmarks.fleets import HOSTS, THREADS, FanfoldFleet, environment
from benchmarks.race.workloads import WARM
from benchmarks.shapes import Shape
from benchmarks.wide_jobs import EVEN, FREE, HIDDEN, NESTED, SMALL
from benchmarks.work import results
from fanfold.cli.service import collect_less_often
from fanfold.hosting.process import WORKER_THREADS

CUTOFF_SECONDS = 40
MOST_CONNECTIONS = 100  # PostgreSQL's default
GROWN_FROM = 4

# Each is a command that runs the job named last, with no URLs set, in a folder of its own.
_RUN = f"import sys, time; from {jobs.__name__} import app; {{}}; app.run(sys.argv[1])"
EMBEDDED = ("-c", _RUN.format("print(time.time())"))
PYTHON = ("-c", _RUN.format("pass"))
CLI = ("-m", "fanfold", "run", "--app", f"{jobs.__name__}:app")


class Bench:
    """Opens databases and fleets as cases need them. One fleet is up at a time."""

    def __init__(self, options, stack):
        self.options = options
        self._stack = stack
        self._engines = {}
        self._running = stack.enter_context(ExitStack())
        self._fleet = self._fleet_options = None
        self.folder = None

    def engine(self, name):
        if name not in self._engines:
            if name == "sqlite":
                self.folder = self._stack.enter_context(tempfile.TemporaryDirectory())
                engine = sa.create_engine(f"sqlite:///{self.folder}/fanfold.db")
                results.create(engine)
            else:
                kind = "postgres" if name == "other" else name
                opening = rig.database(kind, f"wide_{name}", self.options.keep)
                engine = self._stack.enter_context(opening)
            WARM.load(engine)
            self._engines[name] = engine
        return self._engines[name]

    def forget(self, name):
        del self._engines[name]

    def fleet(self, database="postgres", hosts=HOSTS, threads=THREADS, **options):
        options |= {"hosts": hosts, "threads": threads}
        if (database, options) != self._fleet_options:
            self.stop_fleet()
            fleet = FanfoldFleet(self.engine(database), jobs.__name__, **options)
            self._fleet = self._running.enter_context(fleet)
            self._fleet_options = database, options
        return self._fleet

    def stop_fleet(self):
        self._running.close()
        self._fleet_options = None

    def time(self, fleet, case, facts, runs=1, meanwhile=lambda: None):
        """The lap, and its seconds unless it was stopped. Connections are counted as it goes."""
        spent = fleet.processor_seconds() if self.options.explain else None
        lap = rig.Lap(self.engine(case.database), facts)
        started = [fleet.app.trigger(case.job or case.shape.name) for _ in range(runs)]
        meanwhile()
        sessions = [0]
        seconds = fleet.see_through(
            lap, started, CUTOFF_SECONDS, spent, lambda: sessions.append(len(fleet.sessions()))
        )
        if max(sessions) > MOST_CONNECTIONS:
            print(f"    It used {max(sessions)} connections, over {MOST_CONNECTIONS}.")
        if seconds is None:
            self.stop_fleet()
        return lap, seconds


# Each way to run a case returns its seconds and its limit.


def on_fleet(hosts=HOSTS, threads=THREADS, **options):
    def run(bench, case, facts):
        fleet = bench.fleet(case.database, hosts, threads, **options)
        return bench.time(fleet, case, facts)[1], facts.limit(hosts * threads)

    return run


def with_receipts(bench, case, facts):
    fleet = bench.fleet(BENCH_OTHER_URL=rig.url_of(bench.engine(case.database)))
    return bench.time(fleet, case, facts)[1], facts.limit(HOSTS * THREADS)


def at_its_rate(bench, case, facts):
    seconds, limit = on_fleet()(bench, case, facts)
    return seconds, max(limit, facts.rows / jobs.RATE)


def with_one_call(bench, case, facts):
    """The limit has each thread pay for a single call."""
    seconds, limit = on_fleet()(bench, case, facts)
    return seconds, limit + jobs.CALL_SECONDS


def growing(bench, case, facts):
    """A second worker is started at the trigger. The limit counts it from when it has joined."""
    fleet, threads = bench.fleet(hosts=1, threads=GROWN_FROM), HOSTS * THREADS
    lap, seconds = bench.time(
        fleet, case, facts, meanwhile=lambda: fleet.add_worker(1, threads - GROWN_FROM)
    )
    alone = facts.limit(GROWN_FROM)
    if len(joined := fleet.joined_at()) > 3:
        alone = min(alone, max(joined) - lap.began)
    bench.stop_fleet()
    return seconds, alone + (facts.sleeping() - alone * GROWN_FROM) / threads


def many_runs(bench, case, facts):
    """The time includes the triggers, which one thread makes in turn."""
    runs = jobs.MANY_RUNS // bench.options.shrink
    facts = facts.times(runs)
    return bench.time(bench.fleet(), case, facts, runs)[1], facts.limit(HOSTS * THREADS)


def by_command(command):
    """Timed from the start of the process, or else from the moment that it prints."""

    def run(bench, case, facts):
        bench.stop_fleet()
        lap, limit = rig.Lap(bench.engine(case.database), facts), facts.limit(WORKER_THREADS)
        try:
            ended = subprocess.run(
                [sys.executable, *command, case.shape.name],
                cwd=bench.folder,
                env=environment(),
                capture_output=True,
                text=True,
                timeout=CUTOFF_SECONDS,
            )
        except subprocess.TimeoutExpired:
            bench.forget("sqlite")  # or the next case would finish this run first
            return None, limit
        if ended.returncode:
            raise SystemExit(ended.stdout + ended.stderr)
        if command is EMBEDDED:
            lap.began = float(ended.stdout)
        return lap.seconds(), limit

    return run


class Case(NamedTuple):
    shape: Shape
    job: str | None = None  # by default, the plain one that is named after the shape
    run: Callable = on_fleet()
    database: str = "postgres"
    loop: Callable = loops.plain
    where: sa.ColumnElement | None = None


CASES = {
    "plain": Case(HIDDEN),
    "plain-free": Case(FREE),
    "text-key": Case(jobs.TEXT),
    "uuid-key": Case(jobs.UUID),
    "nullable-key": Case(jobs.NULLABLE),
    "where": Case(FREE, "where", loop=loops.selective, where=jobs.selective(FREE.table)),
    "where-large": Case(
        jobs.LARGE, "where-large", loop=loops.selective, where=jobs.selective(jobs.LARGE.table)
    ),
    "orm": Case(FREE, "orm", loop=loops.orm),
    "together": Case(EVEN, "together"),
    "together-free": Case(FREE, "together-free"),
    "then": Case(NESTED, "then", loop=loops.nested),
    "huge-parent": Case(jobs.UNEVEN, "huge-parent"),
    "rate": Case(HIDDEN, "rate", at_its_rate),
    "costly-call": Case(EVEN, "costly-call", with_one_call),
    "list": Case(HIDDEN, "list"),
    "list-free": Case(FREE, "list-free"),
    "set-based": Case(FREE, "set-based", loop=loops.set_based),
    "set-update": Case(jobs.UPDATED, "set-update", loop=loops.set_update),
    "1000-runs": Case(jobs.FEW, "many", many_runs),
    "receipts": Case(HIDDEN, "receipts", with_receipts, "other"),
    "receipts-free": Case(FREE, "receipts-free", with_receipts, "other"),
    "compute-1": Case(NESTED, "compute", on_fleet(1), loop=loops.computing),
    "compute-2": Case(NESTED, "compute", on_fleet(1, processes=2), loop=loops.computing),
    "growing": Case(EVEN, run=growing),
    "256-threads": Case(jobs.LONG_CALLS, run=on_fleet(4, 64, FANFOLD_POOL_SIZE="20")),
    "mariadb": Case(HIDDEN, database="mariadb"),
    "mariadb-free": Case(FREE, database="mariadb"),
    "embedded": Case(EVEN, run=by_command(EMBEDDED), database="sqlite"),
    "embedded-free": Case(FREE, run=by_command(EMBEDDED), database="sqlite"),
    "python-small": Case(SMALL, run=by_command(PYTHON), database="sqlite"),
    "cli-small": Case(SMALL, run=by_command(CLI), database="sqlite"),
    "python-large": Case(FREE, run=by_command(PYTHON), database="sqlite"),
    "cli-large": Case(FREE, run=by_command(CLI), database="sqlite"),
}


def time_loop(engine, case, facts):
    lap = rig.Lap(engine, facts)
    case.loop(engine, case.shape.table)
    return lap.seconds()


def measure(bench, name):
    case = CASES[name]
    engine = bench.engine(case.database)
    case.shape.load(engine, bench.options.shrink)
    facts = case.shape.facts(engine, case.where)
    laps, yardsticks = [], []
    for _ in range(bench.options.laps):
        seconds, limit = case.run(bench, case, facts)
        laps.append(seconds or CUTOFF_SECONDS)
        yardsticks.append(limit or time_loop(engine, case, facts))
    seconds, against = median(laps), median(yardsticks)
    over = ">" if seconds >= CUTOFF_SECONDS else ""
    taken, ratio = f"{over}{seconds:.2f}", f"{over}{seconds / against:.2f}x"
    return name, f"{facts.rows:,}", taken, "limit" if limit else "loop", f"{against:.2f}", ratio


def main():
    parser = rig.parser_for(__doc__)
    parser.add_argument(
        "--only", type=rig.names_from(CASES), default=list(CASES), help=", ".join(CASES)
    )
    parser.add_argument("--laps", type=rig.positive(int), default=3, help="default: %(default)s")
    options = parser.parse_args()
    collect_less_often()  # the loops get what the workers have
    line = "| {:<13} | {:>7} | {:>7} | {:<7} | {:>7} | {:>7} |".format
    print(line("case", "rows", "seconds", "against", "seconds", "ratio"))
    print(line(*["---"] * 6))
    with ExitStack() as stack:
        bench = Bench(options, stack)
        try:
            for name in options.only:
                print(line(*measure(bench, name)), flush=True)
        finally:
            bench.stop_fleet()  # before its database is dropped


if __name__ == "__main__":
    main()
