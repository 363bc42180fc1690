"""Makes the recordings, by driving release 0.1.0 into each state and killing it there.

It needs that release (commit 92eae64), and not this code, to be the one that is imported. With its
four packages in the folder OLD, run:

    PYTHONSAFEPATH=1 PYTHONPATH=OLD:. python -m tests.upgrade.record
"""

import os
import tempfile
import threading
import time
from contextlib import ExitStack, closing
from pathlib import Path

import sqlalchemy as sa

from fanfold import Permanent, RetryAfter
from fanfold_shared.store import migrate, retention
from tests import servers
from tests.processes import Processes
from tests.upgrade import jobs, recording
from tests.waiting import wait_until

_AFTER_THE_REST = "SELECT 1 FROM fanfold_shards WHERE not_before >= 1e12"


def hang(*_):
    threading.Event().wait()


def trouble(job, account):
    match job:
        case "paused" | "paused_in_levels":
            time.sleep(0.05)
        case "set_aside" if account.id in (7, 33):
            raise Permanent("no such customer")
        case "pruned" | "half_pruned" if account.id == 7:
            raise Permanent("no such customer")
        case "owner_dead" if account.id % 20 == 15:
            hang()
        case "receipt_ahead" if account.id % 20 == 15:
            # The connection comes back after the ledger's commit, and before the checkpoint.
            _doomed_threads.add(threading.get_ident())
        case "held_back":
            raise ConnectionError("the service is down")
        case "after_the_rest":
            if account.id > 6:
                raise RetryAfter(20)
            raise ValueError("a bad row, or the start of an outage")


def drive(app, fleet):
    def has(query, database=None):
        with app.engine(database).connect() as db:
            return db.execute(sa.text(query)).all()

    for role in (("planner",), ("worker", "--threads", 12)):
        fleet.start(*role)
    fleet.wait_until_joined()
    app.trigger("pruned", key="kept for its key").wait(60)
    ticker = fleet.start("ticker", env={"FANFOLD_RETENTION_DAYS": 1e-6})
    wait_until(
        lambda: not has("SELECT 1 FROM fanfold_runs WHERE pruned_at IS NULL OR pruned_at < 0")
    )
    ticker.stop()
    app.trigger("half_pruned", key="kept for its key").wait(60)
    retention.mark(app.store, time.time())

    for job in ("reconciled", "followed", "set_aside"):
        app.trigger(job).wait(60)
    for job in ("paused", "paused_in_levels"):
        run = app.trigger(job)
        wait_until(lambda run=run: run.refresh().items_done >= 10)
        run.pause()
    app.trigger("paused")  # which waits for its turn
    wait_until(lambda: not has("SELECT 1 FROM fanfold_shards WHERE state = 'running'"))
    for job in ("owner_dead", "receipt_ahead", "held_back", "after_the_rest"):
        app.trigger(job)
    wait_until(lambda: has("SELECT 1 FROM fanfold_runs WHERE held_since IS NOT NULL"))
    wait_until(lambda: has(_AFTER_THE_REST), 10)
    wait_until(lambda: has("SELECT 1 FROM accounts WHERE id = 15 AND receipt_ahead = 1", "ledger"))


def record(kind):
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        own, ledger = (stack.enter_context(servers.empty_database(kind, folder)) for _ in range(2))
        app = stack.enter_context(closing(jobs.make_app(own, ledger)))
        engines = {"own": app.engine(), "ledger": app.engine("ledger")}
        for engine in engines.values():
            jobs.metadata.create_all(engine)
            rows = [{"id": n, "region": jobs.REGIONS[n % 2]} for n in range(1, jobs.ACCOUNTS + 1)]
            with engine.begin() as db:
                db.execute(jobs.accounts.insert(), rows)
        path = os.pathsep.join(map(os.path.abspath, os.environ["PYTHONPATH"].split(os.pathsep)))
        env = {"PYTHONPATH": path, "RECORD_LEDGER_URL": ledger}
        with Processes("tests.upgrade.record:app", folder, own, None, jobs.NAMESPACE, env) as fleet:
            drive(app, fleet)
        recording.save(kind, engines)


if "RECORD_LEDGER_URL" in os.environ:  # in the fleet's processes
    app = jobs.make_app(None, os.environ["RECORD_LEDGER_URL"], trouble)
    _doomed_threads = set()
    sa.event.listen(
        app.engine("ledger"),
        "checkin",
        lambda *_: threading.get_ident() in _doomed_threads and hang(),
    )
elif __name__ == "__main__":
    assert migrate.HEAD == "0001", "this is not release 0.1.0"
    for kind in ("sqlite", "postgres", "mariadb"):
        record(kind)
