"""Time many small parents through `.then`, against a plain loop on one connection."""

from statistics import median

import sqlalchemy as sa

from benchmarks import parents_jobs as jobs
from benchmarks import rig
from benchmarks.fleets import FanfoldFleet
from benchmarks.race.workloads import WARM
from benchmarks.work import RECORD, tally
from fanfold.cli.service import collect_less_often

CUTOFF_SECONDS = 120
DATABASES = ("postgres", "mariadb")
JOBS = ("insert", "update")


def time_loop(engine, job, facts):
    """The job's reads and writes, with statements that are built once, and a commit a parent."""
    children = sa.select(jobs.children).where(jobs.children.c.account == sa.bindparam("parent"))
    lap = rig.Lap(engine, facts)
    with engine.connect() as connection:
        for parent in connection.execute(sa.select(jobs.parents)).all():
            rows = connection.execute(children, {"parent": parent.id}).all()
            if job == "update":
                connection.execute(jobs.MARK, {"parent": parent.id})
            connection.execute(RECORD, tally(rows))
            connection.commit()
    return lap.seconds()


def measure(database, options):
    with rig.database(database, "parents", options.keep) as engine:
        WARM.load(engine)
        for shape in (jobs.PARENTS, jobs.CHILDREN):
            shape.load(engine, options.shrink)
        facts = jobs.CHILDREN.facts(engine)
        with FanfoldFleet(engine, jobs.__name__) as fleet:
            for job in options.jobs:
                laps, loops = [], []
                for _ in range(options.laps):
                    if (seconds := fleet.lap(job, facts, CUTOFF_SECONDS, options.explain)) is None:
                        raise SystemExit(f"The job {job} took over {CUTOFF_SECONDS} s.")
                    laps.append(seconds)
                    loops.append(time_loop(engine, job, facts))
                yield job, median(laps), median(loops)


def main():
    parser = rig.parser_for(__doc__)
    parser.add_argument("--databases", type=rig.names_from(DATABASES), default=DATABASES)
    parser.add_argument("--jobs", type=rig.names_from(JOBS), default=JOBS)
    parser.add_argument("--laps", type=rig.positive(int), default=3, help="default: %(default)s")
    options = parser.parse_args()
    collect_less_often()  # the loop gets what the workers have
    line = "| {:<8} | {:<6} | {:>7} | {:>7} | {:>5} |".format
    print(line("database", "job", "seconds", "loop", "ratio"))
    print(line(*["---"] * 5))
    for database in options.databases:
        for job, seconds, loop in measure(database, options):
            figures = f"{seconds:.2f}", f"{loop:.2f}", f"{seconds / loop:.2f}x"
            print(line(database, job, *figures), flush=True)


if __name__ == "__main__":
    main()
