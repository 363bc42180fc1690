"""What a dry run shows, for each way to write and each kind of source."""

import logging
import threading
import time
from datetime import UTC, date, datetime

import pytest
import sqlalchemy as sa
from sqlalchemy.orm import DeclarativeBase

from fanfold import After, Cron, Items, Range, Rows, UsageError
from fanfold.reconcile import Side, reconcile
from fanfold.rehearsal.forecast import Capacity, Measured, Spent, estimate
from tests.rehearsal.conftest import ROWS, accounts, contents, ledger

on_postgres = pytest.mark.parametrize("kind", ["postgres"])
on_sqlite = pytest.mark.parametrize("kind", ["sqlite"])


class Base(DeclarativeBase):
    pass


class Account(Base):
    __table__ = accounts


class Entry(Base):
    __table__ = ledger


def by_statements(batch, ctx):
    ctx.db.execute(ledger.insert(), [{"account": row.id, "api_token": "abc"} for row in batch])
    ctx.db.execute(accounts.update().where(batch.where).values(cents=accounts.c.cents + 1))


def by_text(batch, ctx):
    for row in batch:
        this = {"id": row.id}
        ctx.db.execute(sa.text("INSERT INTO ledger (account, api_token) VALUES (:id, 'a')"), this)
        ctx.db.execute(sa.text("UPDATE accounts SET cents = cents + 1 WHERE id = :id"), this)


def in_bulk(batch, ctx):
    ctx.insert(ledger, [{"account": row.id, "api_token": "abc"} for row in batch])
    ctx.update(accounts, [{"id": row.id, "cents": row.cents + 1} for row in batch])


def by_objects(batch, ctx):
    for account in batch:
        account.cents += 1
        ctx.session.add(Entry(account=account.id, api_token="abc"))


def test_every_way_to_write_shows_its_rows_before_and_after(rehearse):
    for handler in (by_statements, by_text, in_bulk, by_objects):
        report = rehearse(handler, 40, over=Rows(Account if handler is by_objects else accounts))
        assert (report.error, report.errors) == (None, []), handler
        assert (report.items_total, report.items_done) == (ROWS, 40)
        changed = {each.table: each for each in report.tables}
        words = {name: each.in_words() for name, each in changed.items()}
        assert words == {"accounts": "40 updated", "ledger": "40 inserted"}, handler
        assert [(e.key, e.before, e.after) for e in changed["accounts"].examples] == [
            ({"id": f"{n}"}, {"cents": f"{10 * n}"}, {"cents": f"{10 * n + 1}"}) for n in range(3)
        ]
        assert [(each.before, each.after) for each in changed["ledger"].examples] == [
            (None, {"account": f"{n}", "api_token": "***"}) for n in range(3)
        ]
        verbs = {each.sql.split()[0] for each in report.statements}
        assert verbs == {"INSERT", "UPDATE"} and len(report.statements) <= 4, report.statements


def test_a_savepoint_takes_its_rows_out_of_the_counts(rehearse):
    def purge(batch, ctx):
        for row in batch:
            savepoint = ctx.db.begin_nested()
            ctx.db.execute(accounts.delete().where(accounts.c.id == row.id))
            ctx.add("purged")
            savepoint.commit() if row.id % 2 else savepoint.rollback()

    report = rehearse(purge, 16, over=Rows(accounts))
    [table] = report.tables
    assert (table.in_words(), report.counters) == ("8 deleted", {"purged": 8})
    assert table.examples[0].heading() == "deleted, id=1"
    assert table.examples[0].columns() == ["cents: 10", "api_token: NULL"]


@on_sqlite
def test_the_sample_is_spread_and_has_the_size_asked_for(rehearse):
    seen = []
    report = rehearse(lambda batch, ctx: seen.extend(batch), 16, over=Range(0, 800_000))
    assert seen == [start + n for start in range(0, 800_000, 100_000) for n in range(2)]
    assert report.items_total == 800_000
    seen.clear()
    assert rehearse(lambda batch, ctx: seen.extend(batch), over=Items([*"abcde"])).items_done == 5
    assert seen == list("abcde")
    empty = rehearse(lambda batch, ctx: 1 / 0, over=Rows(ledger))
    assert (empty.items_total, empty.has_failed, empty.estimate) == (0, False, None)


def test_bad_rows_are_named_and_the_others_go_on(rehearse):
    def pay(batch, ctx):
        for account in batch:
            logging.getLogger("shop").info("paying %d", account.id)
            ctx.session.add(Entry(account=None if account.id == 103 else account.id))
            if account.id == 252:
                raise ValueError("declined by https://bank:hunter2@localhost")

    report = rehearse(pay, 80, over=Rows(Account))
    assert (report.items_done, report.items_failed, report.tables[0].inserted) == (78, 2, 78)
    first, second = report.errors
    assert (first.key, second.key) == ("id=103", "id=252")
    assert "IntegrityError" in first.error.partition("\n")[0]
    assert "declined by https://bank:***@" in second.error
    assert report.logs[0].message == "paying 0"


@on_postgres
def test_a_deferred_constraint_is_checked_as_the_commit_would(app, rehearse):
    with app.engine().begin() as connection:
        connection.exec_driver_sql(
            "ALTER TABLE ledger ADD FOREIGN KEY (account) REFERENCES accounts INITIALLY DEFERRED"
        )
    report = rehearse(lambda ctx: ctx.insert(ledger, [{"account": -1}]))
    assert "ForeignKeyViolation" in report.errors[0].error and not report.tables


@on_postgres
def test_parents_and_their_children(rehearse):
    def children(start):
        return Rows(accounts, where=accounts.c.id.between(start, start + 3))

    parents = set()

    def pay(batch, ctx):
        parents.update(ctx.parents)
        in_bulk(batch, ctx)

    report = rehearse(pay, 96, over=Items(range(0, ROWS, 4)).then(children))
    assert (report.items_done, report.items_total, report.tables[0].inserted) == (96, ROWS, 96)
    assert min(parents) == 0 and max(parents) > 0.85 * ROWS and report.estimate


@on_postgres
@pytest.mark.parametrize("is_async", [False, True])
def test_calls_are_made_once_for_the_sample_alone(rehearse, is_async):
    called = []

    def score(row, ctx):
        called.append(row.id)
        assert ctx.dry_run
        return 1 // (row.id != 52) + row.id

    async def awaited(row, ctx):
        return score(row, ctx)

    def save(batch, ctx):
        ctx.update(accounts, [{"id": row.id, "cents": result} for row, result in batch])

    report = rehearse(save, 40, over=Rows(accounts).map(awaited if is_async else score))
    assert sorted(called) == [start + n for start in range(0, ROWS, 50) for n in range(5)]
    assert (report.items_done, [each.key for each in report.errors]) == (39, ["id=52"])
    assert report.tables[0].examples[0].after == {"cents": "1"}
    assert "calls a second" in report.forecast()


@on_sqlite
def test_a_slot_gives_its_window_and_stays_free_and_nothing_follows(app, rehearse):
    seen = []
    nightly = app.job(name="nightly", schedule=Cron("0 2 * * *"))(lambda c: seen.append(c.window))
    nightly.on_success(lambda ctx: seen.append("hook"))
    app.job(name="follower", schedule=After("nightly"))(lambda ctx: seen.append("follower"))
    window = tuple(datetime(2024, 3, day, 2, tzinfo=UTC) for day in (4, 5))

    assert rehearse(nightly, slot=date(2024, 3, 5)).notes == ["Its hooks were not called."]
    assert seen == [window]
    assert "--slot" in rehearse(nightly).error
    assert app.run(nightly, slot=date(2024, 3, 5)).state == "succeeded"
    assert rehearse(nightly, slot=date(2024, 3, 5)).items_done == 1
    assert seen == [window, window, "hook", window]


@on_postgres
def test_since_has_the_next_runs_rows_and_leaves_its_mark(app, make_app, new_database, rehearse):
    # In another database, a job's own changes are recorded outside the batch's transaction.
    other = make_app(new_database("sqlite", migrated=True), databases={"bank": app.engine().url})
    seen = []

    @other.job(over=Rows(accounts, since="cents", db="bank"))
    def follow(batch, ctx):
        seen.extend(row.id for row in batch)
        if ctx.dry_run:
            ctx.db.execute(accounts.update().where(batch.where).values(cents=10**6))

    follow.waits_for_writers = False
    other.run(follow)
    with app.engine().begin() as connection:
        connection.execute(accounts.update().where(accounts.c.id == 7).values(cents=9_000))
    seen.clear()
    before = contents(other.engine()), contents(app.engine())
    assert other.run(follow, dry_run=True).tables[0].updated == 1
    assert (contents(other.engine()), contents(app.engine())) == before
    other.run(follow)
    assert seen == [7, 7]


@on_sqlite
def test_a_reconciliation_is_refused(app, rehearse):
    job = reconcile(app, "books", left=Side(accounts), right=Side(accounts), key="id")
    with pytest.raises(UsageError, match="is a reconciliation"):
        rehearse(job)


@on_sqlite
def test_it_keeps_to_the_rate_and_the_timeout_and_stops_at_many_errors(rehearse):
    times = []
    report = rehearse(
        lambda batch, ctx: times.extend(time.monotonic() for _ in batch),
        8,
        over=Range(0, 5_000),
        rate=50,
    )
    assert times[-1] - times[0] > 6 / 50
    assert report.forecast().endswith("about 1 min 40 s, at its rate of 50 rows a second.")

    released = threading.Event()
    report = rehearse(lambda ctx: released.wait(30), timeout=0.1)
    released.set()
    assert report.errors[0].error.startswith("TimeoutError")

    report = rehearse(lambda batch, ctx: 1 / 0, over=Range(0, 5_000))
    assert (report.items_failed, report.notes) == (20, ["It stopped at 20 errors."])


@on_sqlite
def test_a_real_run_pauses_at_its_limit(app):
    job = app.job(name="count", over=Range(0, 100))(lambda batch, ctx: ctx.add("n", len(batch)))
    run = app.run(job, limit=10)
    assert (run.state, run.counters) == ("paused", {"n": 10})
    assert run.resume().counters == {"n": 100}


@pytest.mark.parametrize(
    ("fixed", "per_row", "seconds"),
    [
        (Spent(cpu=0.003), Spent(cpu=1e-5), 10),  # a batch's own cost is not the rows'
        (Spent(cpu=0.003), Spent(waiting=0.008), 1_000),  # waits are shared among 8 threads
        (Spent(cpu=0.003), Spent(database=1e-4, alone=1e-4), 100),  # SQLite has one writer
        (Spent(waiting=0.4), Spent(waiting=8e-6), 6),  # 100 batches of 10,000 rows
    ],
)
def test_the_estimate_of_a_million_rows(fixed, per_row, seconds):
    stretch = [Measured(rows, fixed.plus(per_row, rows), False) for rows in (1, 124)]
    hiccup = [stretch[0], stretch[1]._replace(spent=stretch[1].spent.plus(Spent(cpu=0.02)))]
    found = estimate(10**6, [*[stretch] * 7, hiccup], Capacity(8, 1, None, 0, "here"), None)
    assert found.seconds == pytest.approx(seconds, rel=0.15)
