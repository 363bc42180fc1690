"""How near the rate that Fanfold shows is to the true one, through a pause and a worker's death.

Two workers of eight threads, on PostgreSQL and RabbitMQ. The true rate is counted in the table that
the job writes, over the last half minute or since the run last started.
"""

import statistics
import tempfile
import time
from pathlib import Path

import sqlalchemy as sa

from benchmarks import rig
from benchmarks.fleets import FanfoldFleet
from benchmarks.recovery_jobs import batches, metadata
from fanfold import status
from fanfold_shared.model.run_clock import RECENT_SECONDS
from fanfold_shared.store.work import control

SETTLING_SECONDS = 5
COMMITTED = sa.select(sa.func.coalesce(sa.func.sum(batches.c.n), 0))


def compare(name, fleet, run, counts, seconds):
    """Once a second. `counts` has the times and counts of rows since the run last started."""
    pairs = []
    for _ in range(seconds):
        time.sleep(1)
        shown = status.run(fleet.app.store, run.id).rate
        now, rows = time.monotonic(), rig.read(fleet.engine, COMMITTED)[0][0]
        counts.append((now, rows))
        then, before = next(count for count in counts if count[0] >= now - RECENT_SECONDS)
        if now - then >= SETTLING_SECONDS:
            pairs.append((shown or 0, (rows - before) / (now - then)))
    errors = [abs(shown / true - 1) for shown, true in pairs]
    print(
        f"{name}: {pairs[-1][0]:,.1f} rows/s shown and {pairs[-1][1]:,.1f} true at the end. Of "
        f"{len(errors)} readings the median is {statistics.median(errors):.1%} off, and the worst "
        f"{max(errors):.1%}.",
        flush=True,
    )


def main():
    with (
        rig.database("postgres", "shown_rate", keep=False) as engine,
        tempfile.TemporaryDirectory() as folder,
    ):
        metadata.create_all(engine)
        calls = str(Path(folder, "calls"))
        with FanfoldFleet(engine, "benchmarks.recovery_jobs", BENCH_CALLS=calls) as fleet:
            run = fleet.app.trigger("steady", {"rows": 10**6})
            compare("Steady", fleet, run, [], 20)
            run.pause()
            control.set_limits(fleet.app.store, run.id, rate=20)
            time.sleep(3)
            run.resume()
            compare("Paused, and resumed at rate=20", fleet, run, counts := [], 15)
            fleet.processes["worker0"].kill()
            compare("Then a worker is killed", fleet, run, counts, 15)
            fleet.processes.pop("worker0").wait()


if __name__ == "__main__":
    main()
