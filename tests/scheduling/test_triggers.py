"""Runs that applications and operators ask for: key=, db=, slot=, rerun= and backfills."""

from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime, timedelta

import pytest
import sqlalchemy as sa
from sqlalchemy import orm

from fanfold import After, Cron, Every, Permanent, Range, RetryAfter, UsageError
from fanfold.testing import Clock
from fanfold_shared.store import registry, schema
from fanfold_shared.store.scheduling import backfill, overrides, triggers
from tests.scheduling.helpers import DAY, START, define, rows, times

NIGHTLY = Cron("0 2 * * *", tz="Asia/Shanghai")
SLOT = datetime(2020, 2, 29, 18, tzinfo=UTC)


@pytest.fixture
def lite(make_app, new_database):
    return make_app(new_database("sqlite", migrated=True))


def test_a_key_gives_one_run_and_a_transaction_decides_whether_it_exists(app, start_fleet):
    define(app, None)
    with ThreadPoolExecutor(4) as pool:
        (raced,) = set(pool.map(lambda _: app.trigger("job", key="raced").id, range(4)))
    define(app, None, "unseen")
    with app.engine().connect() as connection:
        app.trigger("job", key="lost", db=connection)
        lost = app.trigger("unseen", db=connection)
        assert (lost.job, lost.refresh().state) == ("unseen", "waiting")
        with pytest.raises(UsageError, match="only once the transaction"):
            lost.cancel()
        connection.rollback()
    with orm.Session(app.engine()) as session:
        assert app.trigger("job", key="raced", db=session).id == raced
        kept = app.trigger("job", key="kept", db=session)
        assert app.trigger("job", key="kept", db=session).id == kept.id
        app.trigger("job", key="Kept", db=session)
        with pytest.raises(TimeoutError):
            kept.wait(0)
        session.commit()
    with pytest.raises(UsageError, match="rolled back"):
        lost.wait()

    tries = []

    @app.job
    def parent(ctx):
        tries.append(app.trigger("job", key=f"child {len(tries)}", db=ctx.db))
        if len(tries) == 1:
            raise RetryAfter(0)

    start_fleet(app)
    assert app.trigger(parent).wait(60).state == "succeeded"
    assert kept.wait(60).state == tries[1].wait(60).state == "succeeded"
    keys = [run.key for run in rows(app.engine(), schema.runs) if run.key]
    assert keys == ["raced", "kept", "Kept", "child 1"]


@pytest.mark.parametrize("kind", ["postgres", "mariadb"])
def test_an_open_transaction_holds_up_only_a_caller_with_its_key(app, start_fleet):
    define(app, None)
    start_fleet(app)

    def rival():
        with app.engine().begin() as connection:
            run = app.trigger("job", key="k", db=connection)
            assert connection.scalar(sa.select(1)) == 1  # its transaction is still good
            return run.id

    with ThreadPoolExecutor(2) as pool, app.engine().connect() as connection:
        first = app.trigger("job", key="k", db=connection)
        rivals = [pool.submit(rival), pool.submit(lambda: app.trigger("job", key="k").id)]
        assert app.trigger("job").wait(60).state == "succeeded"
        connection.commit()
        assert [each.result() for each in rivals] == [first.id] * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"key": "k" * 201}, "1 to 200"),
        ({"key": "a\0"}, "printable"),
        ({"key": 7}, "key="),
        ({"at": datetime(2030, 1, 1)}, "needs a time zone"),  # noqa: DTZ001
        ({"at": 5}, "must be a datetime"),
        ({"at": timedelta.max}, "100 years"),
        ({"slot": datetime(2030, 1, 1)}, "needs a time zone"),  # noqa: DTZ001
        ({"slot": "yesterday"}, "must look like"),
        ({"slot": date(2030, 1, 5)}, "no slot on 2030-01-05"),
        ({"rerun": True}, "needs the slot"),
        ({"limit": 0}, "limit="),
        ({"db": "main"}, "Connection or Session"),
    ],
)
def test_bad_arguments_name_their_cure(lite, options, message):
    define(lite, Cron("0 9 * * MON-FRI"))
    with pytest.raises(UsageError, match=message):
        lite.trigger("job", **options)


def test_a_transaction_on_another_database_is_refused(lite, new_database):
    define(lite, None)
    other = sa.create_engine(new_database("sqlite"), poolclass=sa.NullPool)
    with other.connect() as connection, pytest.raises(UsageError, match="cannot hold a run"):
        lite.trigger("job", db=connection)


def test_a_used_slot_needs_rerun_which_keeps_its_window_and_keys(app):
    seen = []

    @app.job(schedule=NIGHTLY, over=Range(0, 1))
    def job(batch, ctx):
        seen.append((ctx.scheduled_for.isoformat(), ctx.window, ctx.idempotency_key(batch[0])))

    first = app.run(job, slot=date(2020, 3, 1))
    with pytest.raises(UsageError, match=f"has run {first.id}.*rerun=True"):
        app.trigger(job, slot=SLOT)
    app.run(job, slot="2020-03-01T02:00", rerun=True)
    assert seen[0] == seen[1]
    assert seen[0][:2] == ("2020-03-01T02:00:00+08:00", (SLOT - timedelta(days=1), SLOT))


@pytest.mark.parametrize("rerun", [False, True])
def test_a_time_that_is_no_slot_is_refused_with_the_nearest_slots(lite, rerun):
    define(lite, NIGHTLY)
    nearest = r"is not a slot of job 'job'.*03-01T02:00:00\+08:00 and 2020-03-02T02:00:00\+08:00"
    with pytest.raises(UsageError, match=nearest):
        lite.trigger("job", slot=SLOT + timedelta(hours=1), rerun=rerun)
    assert rows(lite.engine(), schema.runs) == []


def plan(app, name, first, last, **options):
    return backfill.plan(app.store, app.job_row(name), first, last, **options)


def test_a_backfill_leaves_out_what_succeeded_and_retries_what_failed(toy):
    broken = {2}

    @toy.job(schedule=NIGHTLY)
    def job(ctx):
        if ctx.scheduled_for.day in broken:
            raise Permanent("no")

    define(toy, After(job), "follower")
    with Clock(toy, START) as clock:
        clock.advance(2 * DAY)
        steps = plan(toy, "job", "2029-12-31", "2030-01-09")
        assert [step.action for step in steps] == ["run", "run", "retry", "leave"]
        broken.clear()
        backfill.carry_out(toy.store, toy.job_row(job), steps, triggers.Request())
        assert {step.action for step in plan(toy, "job", "2029-12-31", "2030-01-09")} == {"leave"}
        clock.advance(0)
        assert [run.state for run in clock.runs(job)] == ["succeeded"] * 4
        followed = plan(toy, "follower", "2029-12-31", "2030-01-09")
        assert [step.why.split()[-1] for step in followed] == ["succeeded"] * 4


def test_a_backfill_of_a_fixed_rate_keeps_its_phase_and_has_a_limit(toy):
    define(toy, Every(8 * 3600, initial_delay=60))
    with Clock(toy, START) as clock:
        steps = plan(toy, "job", "2029-12-31", "2029-12-31")
        backfill.carry_out(toy.store, toy.job_row("job"), steps, triggers.Request())
        assert times(clock.advance(0)) == ["00:01", "08:01", "16:01"]
        with pytest.raises(UsageError, match="more than 10,000 slots"):
            plan(toy, "job", "1990-01-01", "2029-12-31")


def test_a_slot_older_than_the_history_needs_rerun(lite):
    define(lite, NIGHTLY)
    job_id = lite.job_row("job").id
    with lite.store.change() as change:
        registry.write(change, job_id, forgotten_upto=SLOT)
    with pytest.raises(UsageError, match="older than the job's history"):
        lite.trigger("job", slot=SLOT)
    old, new = plan(lite, "job", "2020-03-01", "2020-03-02")
    assert (old.action, new.action) == ("leave", "run")
    assert "older than the job's history" in old.why
    assert plan(lite, "job", "2020-03-01", "2020-03-01", rerun=True)[0].action == "rerun"


@pytest.mark.parametrize(("old", "new"), [("0 2", "30 3"), ("30 3", "0 2"), ("0 2", "0 22")])
def test_a_day_that_succeeded_under_another_schedule_is_not_run_again(toy, old, new):
    define(toy, Cron(f"{old} * * *"))
    with Clock(toy, START) as clock:
        clock.advance(2 * DAY)
        overrides.set_schedule(toy.store, "job", Cron(f"{new} * * *"))
        overrides.pause(toy.store, "job")
        clock.advance(DAY)
        steps = plan(toy, "job", "2029-12-31", "2030-01-03")
        assert [step.action for step in steps] == ["run", "leave", "leave", "run"]
        with pytest.raises(UsageError, match=r"succeeded.*rerun=True"):
            toy.trigger("job", slot=date(2030, 1, 2))
        toy.trigger("job", slot=date(2030, 1, 2), rerun=True)
        toy.trigger("job", slot=date(2030, 1, 3))


def test_a_slot_whose_rerun_is_going_is_not_queued_again(app):
    define(app, NIGHTLY)
    app.run("job", slot=SLOT)
    again = app.trigger("job", slot=SLOT, rerun=True)
    (step,) = plan(app, "job", SLOT, SLOT, rerun=True)
    assert (step.action, step.run_id) == ("leave", again.id)
