"""Runs that release 0.1.0 left in each state finish exactly after `fanfold migrate`."""

from contextlib import closing

import pytest
import sqlalchemy as sa
from typer.testing import CliRunner

from fanfold import UsageError
from fanfold.cli import cli
from fanfold.reconcile import differences
from tests.upgrade import jobs, recording
from tests.upgrade.jobs import ACCOUNTS

PRUNED = ("pruned", "half_pruned")  # each failed on account 7, which can no longer be retried
RUNS = "SELECT r.id, j.name FROM fanfold_runs r JOIN fanfold_jobs j ON j.id = r.job_id ORDER BY 1"


def read(engine, query):
    with engine.connect() as db:
        return db.execute(sa.text(query) if isinstance(query, str) else query).all()


@pytest.fixture
def app(kind, new_database):
    with closing(jobs.make_app(new_database(kind), new_database(kind))) as app:
        recording.restore(kind, {"own": app.engine(), "ledger": app.engine("ledger")})
        yield app


def assert_left_in_each_state(own, ledger):
    """So that a new recording cannot quietly leave one out."""
    assert read(own, "SELECT version_num FROM fanfold_version") == [("0001",)]
    assert read(own, "SELECT 1 FROM fanfold_shards WHERE not_before = 1e12")
    for state in ("held_since > 0", "pruned_at > 0", "pruned_at = -1", "reason LIKE '%a ticker%'"):
        assert read(own, f"SELECT 1 FROM fanfold_runs WHERE {state}"), state
    running = dict(read(own, "SELECT id, checkpoints FROM fanfold_shards WHERE state = 'running'"))
    receipts = read(ledger, "SELECT shard_id, checkpoints FROM fanfold_receipts")
    assert any(shard in running and ahead > running[shard] for shard, ahead in receipts)


def test_the_runs_of_the_first_release_finish_exactly(app, start_fleet, monkeypatch):
    own, ledger = app.engine(), app.engine("ledger")
    assert_left_in_each_state(own, ledger)
    monkeypatch.setattr("fanfold_shared.store.migrate._WATCH_SECONDS", 0)  # for live old processes
    settings = {"FANFOLD_DATABASE_URL": own.url.render_as_string(hide_password=False)}
    migrated = CliRunner().invoke(cli, ["migrate"], env=settings, catch_exceptions=False)
    assert "are now at version" in migrated.output

    runs = [app.get_run(run_id) for run_id, _ in read(own, RUNS)]
    first = {run.job: run for run in reversed(runs)}
    assert [(run.job, run.state) for run in runs] == [
        *((job, "failed") for job in PRUNED),
        *[("reconciled", "succeeded"), ("followed", "succeeded"), ("follower", "waiting")],
        *[("set_aside", "failed"), ("paused", "paused"), ("paused_in_levels", "paused")],
        ("paused", "waiting"),
        *((job, "running") for job in ("owner_dead", "receipt_ahead", "held_back")),
        ("after_the_rest", "running"),
    ]
    assert (first["set_aside"].items_done, first["set_aside"].items_failed) == (ACCOUNTS - 2, 2)
    assert "no such customer" in first["set_aside"].error

    start_fleet(app)
    first["set_aside"].retry()
    first["paused"].resume()
    first["paused_in_levels"].resume()
    paying = [run for run in runs if run.job not in (*PRUNED, "reconciled")]
    for run in paying:
        run.wait(60)
        totals = run.state, run.items_done, run.items_failed, run.counters["paid"]
        assert totals == ("succeeded", ACCOUNTS, 0, ACCOUNTS), (run, run.error)
    for job in PRUNED:
        run = app.trigger(job, key="kept for its key")
        assert (run.id, run.items_done, run.items_failed) == (first[job].id, ACCOUNTS - 1, 1)
        with pytest.raises(UsageError, match=r"too old|pruned|retention"):
            run.retry()

    for job in jobs.PAYING:
        query = sa.select(jobs.accounts.c.id, jobs.accounts.c[job])
        owed = dict.fromkeys(range(1, ACCOUNTS + 1), 2 if job == "paused" else 1)
        owed |= {7: 0} if job in PRUNED else {}
        assert dict(read(ledger if job == "receipt_ahead" else own, query)) == owed, job
    closed = [*read(own, jobs.closings.select()), *read(ledger, jobs.closings.select())]
    assert sorted(closed) == [(run.id, ACCOUNTS) for run in paying]
    assert len(read(own, RUNS)) == len(runs)

    stored = first["reconciled"].id
    assert differences.summary(app.store, stored).verdict == "different"
    found = differences.page(app.store, stored).items
    assert sorted(each.kind for each in found) == ["only_left", "only_right", "only_right"]
    assert len(list(differences.csv_lines(app.store, stored))) > 1
