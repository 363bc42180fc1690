import time
from datetime import UTC, datetime
from decimal import Decimal

import pytest
import sqlalchemy as sa

from fanfold import Cron, Every, Items, Permanent, Range, metrics, status
from fanfold.hosting.process import Process
from fanfold_dispatcher.cleaner import Cleaner
from fanfold_shared.model.errors import UsageError
from fanfold_shared.store import reconciling, registry, retention
from tests.status import history
from tests.waiting import wait_until


def cleaner_of(app):
    return Cleaner(Process(app.deployment).node)


def clean(app):
    cleaner = cleaner_of(app)
    while cleaner.clean_some():
        pass


def run_ids(app, job):
    return sorted(run.id for run in status.runs(app.store, job=job).items)


def fields(run):
    run.refresh()
    return run.state, run.items_done, run.items_failed, run.counters, run.error


def test_totals_stay_right_after_every_batch_and_live_runs_are_left_alone(app, monkeypatch):
    @app.job(over=Items(range(60)))
    def pay(batch, ctx):
        for n in batch:
            if n in (7, 40):
                raise Permanent("no such account")
            ctx.add("paid", Decimal("0.10"))

    app.job(name="live", over=Range(0, 5))(lambda batch, ctx: None)
    old = app.run("pay")
    with app.engine().begin() as connection:
        connection.execute(
            sa.text(
                "UPDATE fanfold_runs SET "
                + app.engine().dialect.identifier_preparer.quote("key")
                + " = 'once'"
            )
        )
    live = app.trigger("live").pause()
    history.age(app, 31)
    before = fields(old)
    assert before[:4] == ("failed", 58, 2, {"paid": Decimal("5.80")})

    monkeypatch.setattr(retention, "ROWS_PER_BATCH", 3)
    while cleaner_of(app).clean_some():  # a new one each time, as after a crash
        assert fields(old) == before
        with pytest.raises(UsageError, match="too old"):
            old.retry()
    left = [history.count(app.engine(), table) for table in ("shards", "items", "alerts")]
    assert left == [1, 0, 0]
    assert status.run(app.store, old.id).is_pruned
    assert status.tree(app.store, live.id).items
    assert app.trigger("pay", key="once").id == old.id


def test_no_slot_can_fire_again_unnoticed(app):
    app.job(name="daily", schedule=Cron("@daily"))(lambda ctx: None)
    app.job(name="fast", schedule=Every(60))(lambda ctx: None)
    history.register(app)
    start = (time.time() // history.DAY - 40) * history.DAY
    daily = history.add_runs(app, "daily", [start + n * history.DAY for n in range(3)])
    history.add_runs(app, "fast", [start + n * 60 for n in range(retention.RUNS_PER_BATCH + 1)])
    history.add_runs(app, "fast", [start], scheduled=False)
    early = history.add_runs(
        app, "fast", [start + 400 * history.DAY + n for n in (0, 60)], ended_at=start
    )
    recent = history.add_runs(app, "fast", [time.time() - 100])
    clean(app)
    assert (run_ids(app, "daily"), run_ids(app, "fast")) == (daily, early + recent)
    slot = datetime.fromtimestamp(start, UTC)
    for job in ("daily", "fast"):
        with pytest.raises(UsageError, match="rerun"):
            app.trigger(job, slot=slot)
        assert app.trigger(job, slot=slot, rerun=True).scheduled_for == slot


def test_the_last_success_outlives_retention(one_app):
    one_app.job(name="rare")(lambda ctx: None)
    history.register(one_app)
    ids = history.add_runs(one_app, "rare", [history.DAY, 2 * history.DAY], scheduled=False)
    clean(one_app)
    assert run_ids(one_app, "rare") == ids[1:]


def test_receipts_go_with_their_run_and_wait_out_an_outage(make_app, new_database, closed_port):
    own, ledger = new_database("postgres"), new_database("mariadb")

    def deployment(url, ledger_url):
        app = make_app(url, databases={"ledger": ledger_url})
        app.job(name="pay", over=Range(0, 9), writes_to="ledger")(
            lambda batch, ctx: ctx.db.execute(sa.select(1)) and None
        )
        return app

    app, neighbour = deployment(own, ledger), deployment(new_database("sqlite"), ledger)
    neighbour.run("pay")
    theirs = history.count(app.engine("ledger"), "receipts")
    app.run("pay")
    history.age(app, 31)
    clean(deployment(own, f"mariadb+pymysql://me@127.0.0.1:{closed_port}/db"))
    assert history.count(app.engine("ledger"), "receipts") > theirs > 0
    clean(app)
    assert history.count(app.engine("ledger"), "receipts") == theirs
    assert history.count(app.engine(), "shards") == 0


def test_an_idle_cleaner_that_is_woken_asks_nothing(one_app):
    cleaner = cleaner_of(one_app)
    assert cleaner.one_pass() > 500
    statements = []
    sa.event.listen(
        one_app.engine(), "before_cursor_execute", lambda *call: statements.append(call)
    )
    assert cleaner.one_pass() > 500
    assert statements == []


def test_the_leader_cleans_unasked(one_app, start_fleet):
    one_app.job(name="job")(lambda ctx: None)
    history.register(one_app)
    old = history.add_runs(one_app, "job", [history.DAY, history.DAY + 60])
    history.add_shards(one_app, old, retention.ROWS_PER_BATCH)
    start_fleet(one_app)
    wait_until(lambda: run_ids(one_app, "job") == old[1:])
    wait_until(lambda: not history.count(one_app.engine(), "shards"))


def test_differences_go_in_batches_and_so_does_the_job_of_a_command(app, monkeypatch):
    once = reconciling.one_off_name()
    for name in ("daily", once):
        app.job(name=name)(lambda ctx: None)
    kept = app.run("daily")
    app.run(once)
    with app.store.change() as change:
        found = [(number, "different", "{}") for number in range(5)]
        reconciling.add_differences(change.connection, kept.id, found)
    scraped = metrics.exposition(app.store).decode()
    assert ('"daily"' in scraped, once in scraped) == (True, False)
    history.age(app, 31)
    monkeypatch.setattr(retention, "ROWS_PER_BATCH", 3)
    cleaner_of(app).clean_some()
    assert history.count(app.engine(), "differences") == 2
    clean(app)
    assert history.count(app.engine(), "differences") == 0
    assert (run_ids(app, "daily"), registry.find(app.store, once)) == ([kept.id], None)
