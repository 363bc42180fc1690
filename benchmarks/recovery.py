"""How soon a dead worker's rows move again, how much is done twice, and what bad rows cost.

Two workers of eight threads, on PostgreSQL and RabbitMQ, with every lease at its default.
"""

import argparse
import random
import signal
import statistics
import tempfile
import time
from pathlib import Path

import sqlalchemy as sa

from benchmarks import rig
from benchmarks.fleets import HOSTS, THREADS, FanfoldFleet
from benchmarks.recovery_jobs import ROW_SECONDS, amounts, batches, metadata, payouts
from fanfold_shared.store.schema import runs, shards
from tests.waiting import wait_until

BAD_ROWS = 10
HANDLERS = {
    "payouts": "raised while making a payout for each row",
    "refused": "whose payouts the database refuses",
    "sum": "raised in a loop that only adds",
    "statement": "failing one INSERT ... SELECT",
}


def lose_a_worker(fleet, calls, number, run_seconds, delay):
    """Signal a worker in mid-run. The other stays busy, and nothing replaces it until the end."""
    rows = int(run_seconds * HOSTS * THREADS / ROW_SECONDS)
    run, victim = fleet.app.trigger("steady", {"rows": rows}), fleet.processes["worker0"]
    owned = sa.select(shards.c.id, shards.c.checkpoints).where(
        shards.c.state == "running", shards.c.owner.contains(f":{victim.pid}:")
    )
    wait_until(lambda: len(rig.read(fleet.engine, owned)) == THREADS)
    time.sleep(delay)
    victim.send_signal(number)
    began = time.monotonic()
    time.sleep(0.1)  # for a commit that was on its way
    held = dict(rig.read(fleet.engine, owned))
    wait_until(lambda: not rig.read(fleet.engine, owned))
    freed = time.monotonic() - began

    def have_all_moved():
        now = rig.read(fleet.engine, shards.select().where(shards.c.id.in_(held)))
        return all(s.checkpoints > held[s.id] or s.state in ("closed", "done") for s in now)

    wait_until(have_all_moved, timeout=120)
    moved = time.monotonic() - began
    victim.kill()
    victim.wait()
    fleet.add_worker(0, THREADS)
    fleet.finish(run)
    committed = rig.read(fleet.engine, batches.select().where(batches.c.run == run.id))
    if sum(batch.n for batch in committed) != rows:
        raise SystemExit(f"{run!r} did not commit each of its {rows:,} rows once.")
    return freed, moved, (calls.read_text().split().count(str(run.id)) - len(committed)) / THREADS


def report_losses(name, laps):
    freed, moved, redone = map(max, zip(*laps, strict=True))
    print(
        f"{name} worker, worst of {len(laps)}: its shards are taken back in {freed:.1f} s, and all "
        f"have committed again in {moved:.1f} s; {redone:.2f} batches redone for each thread",
        flush=True,
    )


def seconds_with(fleet, rows, bad, handler):
    with fleet.engine.begin() as connection:
        connection.exec_driver_sql(f"TRUNCATE {payouts.name}")
    run = fleet.app.trigger("spoiled", {"bad": bad, "handler": handler}).wait(120)
    if (run.items_done, run.items_failed) != (rows - len(bad), len(bad)):
        raise SystemExit(f"{run!r} set {run.items_failed} rows aside, not {len(bad)}: {run.error}")
    took = sa.select(runs.c.ended_at - runs.c.created_at).where(runs.c.id == run.id)
    return rig.read(fleet.engine, took)[0][0]


def report_bad_rows(fleet, rows, laps, handler):
    chance = random.Random(1)
    seconds_with(fleet, rows, [], handler)  # so that every timed lap starts warm
    clean, spoiled = [], []
    for _ in range(laps):
        clean.append(seconds_with(fleet, rows, [], handler))
        bad = chance.sample(range(1, rows + 1), BAD_ROWS)
        spoiled.append(seconds_with(fleet, rows, bad, handler))
    clean, spoiled = statistics.median(clean), statistics.median(spoiled)
    print(
        f"{BAD_ROWS} bad rows among {rows:,}, {HANDLERS[handler]}, three attempts and no backoff, "
        f"median of {laps}: {spoiled:.2f} s against {clean:.2f} s with none "
        f"({spoiled / clean - 1:+.0%})",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="small, to see that it works")
    parser.add_argument("--only", choices=["killed", "frozen", "bad"])
    options = parser.parse_args()
    rows, laps = (50_000, 1) if options.quick else (1_000_000, 3)
    with (
        rig.database("postgres", "recovery", keep=False) as engine,
        tempfile.TemporaryDirectory() as folder,
    ):
        metadata.create_all(engine)
        numbers = sa.func.generate_series(1, rows).column_valued()
        with engine.begin() as connection:
            everything = sa.select(numbers, numbers % 1000)
            connection.execute(amounts.insert().from_select(["id", "amount"], everything))
            connection.exec_driver_sql(f"ANALYZE {amounts.name}")
        calls = Path(folder, "calls")
        with FanfoldFleet(engine, "benchmarks.recovery_jobs", BENCH_CALLS=str(calls)) as fleet:
            if options.only in (None, "bad"):
                for handler in HANDLERS:
                    report_bad_rows(fleet, rows, laps, handler)
            if options.only in (None, "killed"):
                delays = [2 + lap / laps for lap in range(laps)]  # across a lease's renewal
                losses = [lose_a_worker(fleet, calls, signal.SIGKILL, 12, d) for d in delays]
                report_losses("A killed", losses)
            if options.only in (None, "frozen"):
                report_losses("A frozen", [lose_a_worker(fleet, calls, signal.SIGSTOP, 24, 2)])


if __name__ == "__main__":
    main()
