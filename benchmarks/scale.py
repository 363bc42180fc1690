"""Measure what must hold at scale: a prompt start, flat memory, few shards, cheap checkpoints."""

import time
from contextlib import suppress
from statistics import median

import sqlalchemy as sa

from benchmarks import rig
from benchmarks import scale_jobs as jobs
from benchmarks.fleets import FanfoldFleet
from benchmarks.race.workloads import WARM
from benchmarks.work import results
from fanfold_shared.model.errors import UsageError
from fanfold_shared.store.schema import runs, shards

CUTOFF_SECONDS = 600
FIRST_ROW_LAPS = 7


def say(is_met, words):
    print(f"{'MET   ' if is_met else 'MISSED'} {words}", flush=True)


def loaded(engine, shape, options):
    shape.load(engine, options.shrink)
    return shape.facts(engine)


def timed(fleet, job, facts, options):
    seconds = fleet.lap(job, facts, CUTOFF_SECONDS, options.explain)
    if seconds is None:
        raise SystemExit(f"The job {job} had not ended after {CUTOFF_SECONDS} s.")
    return seconds


def first_row(engine, options):
    facts, laps = loaded(engine, jobs.GREATER, options), []
    earliest = sa.select(sa.func.min(results.c.at))
    busy = sa.select(shards.c.id).where(shards.c.state == "running").limit(1)
    with FanfoldFleet(engine, jobs.__name__) as fleet:
        for _ in range(FIRST_ROW_LAPS):
            rig.Lap(engine, facts)
            began = time.time()  # the handler's clock too: the fleet is on this machine
            run = fleet.app.trigger("first_row")
            time.sleep(0.5)  # so that no polling competes with the start
            fleet.wait_for(lambda: rig.read(engine, earliest)[0][0])
            laps.append((rig.read(engine, earliest)[0][0] - began) * 1000)
            with suppress(UsageError):  # it has ended already
                run.cancel()
            fleet.wait_for(lambda: not rig.read(engine, busy))
            time.sleep(1)  # batches in hand roll back
    say(
        max(laps) <= 250,
        f"The first of {facts.rows:,} rows reaches a handler within 250 ms: "
        f"median {median(laps):.0f} ms (laps: {' '.join(f'{lap:.0f}' for lap in laps)})",
    )


def bulk(engine, options):
    seconds, peaks = [], []
    for shape, laps in ((jobs.LESSER, 3), (jobs.GREATER, 1)):
        facts = loaded(engine, shape, options)
        with FanfoldFleet(engine, jobs.__name__) as fleet:
            seconds.append(median(timed(fleet, shape.name, facts, options) for _ in range(laps)))
            memory = fleet.peak_megabytes()
        peaks.append(max(memory.values()))
        each = ", ".join(f"{name} {size:.0f}" for name, size in memory.items())
        print(f"       {facts.rows:,} rows: {seconds[-1]:.2f} s; peak MB: {each}", flush=True)
    growth = seconds[1] / seconds[0]
    say(growth <= 11, f"Ten times the rows take at most 11 times as long: {growth:.1f}")
    say(max(peaks) <= 150, f"No process passes 150 MB: {peaks[0]:.0f}, then {peaks[1]:.0f}")


def families(engine, options):
    parents = loaded(engine, jobs.PARENTS, options).rows
    facts = loaded(engine, jobs.CHILDREN, options)
    with FanfoldFleet(engine, jobs.__name__) as fleet:
        seconds = timed(fleet, "families", facts, options)
    latest = sa.select(sa.func.max(runs.c.id)).scalar_subquery()
    ((count,),) = rig.read(engine, sa.select(sa.func.count()).where(shards.c.run_id == latest))
    say(
        count < 1000,
        f"{parents:,} parents with three children each make under 1,000 shards: "
        f"{count:,}, in {seconds:.1f} s",
    )


def checkpoint(engine, options):
    """With batch_size=1. The processor time is that of PostgreSQL's sessions, claims included."""
    rows = loaded(engine, jobs.SINGLES, options).rows
    cases = {"bare": ("alone", {"rows": rows}), "read-write": ("with a read and a write", None)}
    with FanfoldFleet(engine, jobs.__name__) as fleet:
        for job, (words, params) in cases.items():
            before = fleet.processor_seconds()
            run = fleet.finish(fleet.app.trigger(job, params))
            spent = fleet.processor_seconds() - before
            query = sa.select(sa.func.sum(shards.c.checkpoints)).where(shards.c.run_id == run.id)
            count = int(rig.read(engine, query)[0][0])
            query = sa.select(runs.c.ended_at - runs.c.created_at).where(runs.c.id == run.id)
            seconds = rig.read(engine, query)[0][0]
            server = spent.pop("postgres", None)
            cost = f"{server / count * 1000:.2f} ms" if server else "unknown (it is not local)"
            print(
                f"       A checkpoint {words}: {count / seconds:,.0f} a second over {count:,}; "
                f"processor time in the database {cost}, "
                f"and in the fleet {spent.total() / count * 1000:.2f} ms",
                flush=True,
            )


PARTS = {"first-row": first_row, "bulk": bulk, "families": families, "checkpoint": checkpoint}


def main():
    parser = rig.parser_for(__doc__)
    parser.add_argument(
        "--only", type=rig.names_from(PARTS), default=list(PARTS), help=", ".join(PARTS)
    )
    options = parser.parse_args()
    with rig.database("postgres", "scale", options.keep) as engine:
        WARM.load(engine)
        for name in options.only:
            PARTS[name](engine, options)


if __name__ == "__main__":
    main()
