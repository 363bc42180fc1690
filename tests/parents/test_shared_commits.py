"""Small parents share a commit, and every promise about a batch still holds."""

import threading
from collections import Counter

import pytest
import sqlalchemy as sa

from fanfold import Items, Permanent, Range, Retry, Rows
from fanfold_shared.store.work import allowance
from fanfold_workers import attempt, giving_way, pacing, shared_commits, sizing
from fanfold_workers.shared_commits import Handled
from fanfold_workers.sizing import Timing
from tests.pipeline.bank import shards_of
from tests.pipeline.test_guard import Outside, Owner, Wallet, log, owners, wallets
from tests.waiting import wait_until

on_postgres = pytest.mark.parametrize("kind", ["postgres"])
on_servers = pytest.mark.parametrize("kind", ["postgres", "mariadb"])
ONCE = Retry(attempts=1)
OWNERS = 60
EVERYONE = list(range(1, OWNERS + 1))
FAMILIES = Rows(owners).then(lambda owner: Rows(wallets, where=wallets.c.owner_id == owner.id))


@pytest.fixture(autouse=True)
def whatever_the_clock_says(monkeypatch, steady_planner):
    monkeypatch.setattr(shared_commits, "_COMMITS_A_CALL", 1e9)
    monkeypatch.setattr(shared_commits, "_LONGEST_SECONDS", 1e9)
    monkeypatch.setattr(sizing, "batch_rows", lambda *_: 1000)
    # On a busy machine these would divide a parent, or send a shard's rest to the back of the line.
    monkeypatch.setattr(giving_way, "HOLD_SECONDS", 60)
    monkeypatch.setattr(pacing.Pacing, "after_batch", lambda *_: True)


@pytest.fixture
def outside(database_url):
    """Each owner has three wallets."""
    outside = Outside(database_url)
    outside.fill(OWNERS)
    outside.execute(wallets.insert(), [{"owner_id": n} for n in EVERYONE * 2])
    yield outside
    outside.engine.dispose()


class Calls(list):
    """The transaction and the owner of each call, whether or not it committed."""

    def note(self, batch, ctx):
        owner = ctx.parents[-1]
        assert {wallet.owner_id for wallet in batch} == {owner.id}
        self.append((ctx.db, owner.id))
        ctx.db.execute(log.insert(), [{"id": wallet.id, "cents": owner.id} for wallet in batch])
        ctx.add("wallets", len(batch))

    @property
    def most_shared(self):
        return max(Counter(transaction for transaction, _ in self).values())

    def came_after_others(self, ctx):
        return sum(transaction is ctx.db for transaction, _ in self) > 1


@pytest.fixture
def calls():
    return Calls()


def logged(outside):
    return sorted(id for (id,) in outside.execute(sa.select(log.c.id)))


def assert_all_done_once(run, outside):
    assert (run.state, run.error) == ("succeeded", None)
    assert (run.items_done, run.counters["wallets"]) == (3 * OWNERS, 3 * OWNERS)
    assert logged(outside) == list(range(1, 3 * OWNERS + 1))


def test_each_parent_gets_one_call_and_few_get_a_commit(app, outside, calls):
    app.job(name="job", over=FAMILIES, concurrency=1)(calls.note)
    run = app.run("job")
    assert_all_done_once(run, outside)
    assert [owner for _, owner in calls] == EVERYONE
    assert sum(shard.checkpoints for shard in shards_of(app, run)) < 10


@on_postgres
def test_parents_under_different_grandparents_share_too(app, outside, calls):
    numbers = Range(1, OWNERS + 1)
    over = numbers.then(lambda n: Rows(owners, where=owners.c.id == n)).then(FAMILIES.below[0])
    app.job(name="job", over=over, concurrency=1)(calls.note)
    assert_all_done_once(app.run("job"), outside)
    assert calls.most_shared > 2


@on_postgres
def test_receipts_count_every_parent_and_no_commit_spans_two_databases(
    database_url, new_database, make_app, outside, calls
):
    west = Outside(new_database("mariadb"))
    west.fill(OWNERS)
    app = make_app(
        new_database("sqlite", migrated=True),
        databases={"east": database_url, "west": west.engine.url},
    )

    def wallets_of(owner):
        where = wallets.c.owner_id == owner.id
        return Rows(wallets, where=where, db="west" if owner.id % 10 == 0 else "east")

    app.job(name="job", over=Rows(owners, db="east").then(wallets_of), concurrency=1)(calls.note)
    run = app.run("job")
    assert (run.state, run.items_done, run.counters["wallets"]) == ("succeeded", 168, 168)
    assert logged(west) == EVERYONE[9::10]
    assert len(set(logged(outside))) == len(logged(outside)) == 162
    assert calls.most_shared > 2
    west.engine.dispose()


@on_postgres
@pytest.mark.parametrize("fault", ["handler", "database", "commit", "source"])
def test_a_bad_row_is_set_aside_alone(app, outside, calls, fault):
    outside.execute("CREATE TABLE taken (id integer PRIMARY KEY DEFERRABLE INITIALLY DEFERRED)")
    outside.execute("INSERT INTO taken VALUES (1)")

    def wallets_of(owner):
        if fault == "source" and owner.id == 40:
            raise ValueError("no such owner")
        return FAMILIES.below[0](owner)

    @app.job(over=Rows(owners).then(wallets_of), concurrency=1, retry=ONCE)
    def job(batch, ctx):
        calls.note(batch, ctx)
        if 100 in [wallet.id for wallet in batch]:
            if fault == "handler":
                raise Permanent("no such wallet")
            ctx.db.execute(
                sa.text("INSERT INTO taken VALUES (1)" if fault == "commit" else "SELECT 1/0")
            )

    run = app.run("job")
    left_out = {40, 100, 160} if fault == "source" else {100}
    assert (run.state, run.items_failed) == ("failed", 1)
    assert logged(outside) == sorted(set(range(1, 181)) - left_out)
    assert run.items_done == run.counters["wallets"] == 180 - len(left_out)
    assert calls.most_shared > 2


@on_servers
@pytest.mark.parametrize("table", [wallets, owners], ids=["children", "parent"])
def test_a_later_batch_overwrites_nobody(app, outside, calls, table):
    """The other writer gets in after the row was read, with the parents before it."""

    @app.job(over=FAMILIES, concurrency=1)
    def job(batch, ctx):
        calls.note(batch, ctx)
        if ctx.parents[0].id == 39:
            outside.once(table.update().where(table.c.id == 40).values(cents=table.c.cents + 100))
        for row in batch if table is wallets else ctx.parents:
            if ctx.parents[0].id > 38:
                ctx.db.execute(table.update().filter_by(id=row.id).values(cents=row.cents + 1))

    assert_all_done_once(app.run("job"), outside)
    assert outside.cents(table)[37:41] == [0, 1, 101, 1]
    assert calls.most_shared > 2


@pytest.mark.parametrize("source", [wallets, Wallet], ids=["table", "model"])
def test_a_later_batch_sees_what_an_earlier_one_wrote_to_its_rows(app, outside, calls, source):
    """Ten owners in a row have the same three wallets."""
    over = Rows(owners).then(lambda it: Rows(source, where=wallets.c.owner_id == 1 + it.id // 10))

    @app.job(over=over, concurrency=1)
    def job(batch, ctx):
        calls.append((ctx.db, None))
        for row in batch:
            if source is Wallet:
                row.cents += 1
            else:
                ctx.db.execute(wallets.update().filter_by(id=row.id).values(cents=row.cents + 1))

    assert app.run("job").state == "succeeded"
    assert outside.cents(wallets)[:8] == [9, 10, 10, 10, 10, 10, 1, 0]
    assert len(calls) == OWNERS and calls.most_shared > 2


@pytest.mark.parametrize("source", [owners, Owner], ids=["table", "model"])
def test_a_later_batch_sees_what_an_earlier_one_wrote_to_its_parent(app, outside, calls, source):
    @app.job(over=Rows(source).then(FAMILIES.below[0]), concurrency=1)
    def job(batch, ctx):
        calls.note(batch, ctx)
        [owner] = ctx.parents
        ctx.db.execute(owners.update().filter_by(id=owner.id).values(cents=owner.cents + 1))
        if owner.id % 5 == 0:
            ctx.db.execute(owners.update().filter_by(id=owner.id + 1).values(cents=100))

    assert_all_done_once(app.run("job"), outside)
    assert outside.cents(owners) == [101 if n % 5 == 1 and n > 1 else 1 for n in EVERYONE]
    assert calls.most_shared > 2


@pytest.mark.parametrize("change", ["leaves", "gains children", "past childless", "in a view"])
def test_a_parent_is_met_as_an_earlier_batch_left_it(app, outside, calls, change):
    source, children_of = Rows(owners), FAMILIES.below[0]
    changed, expected = 21, EVERYONE
    if change == "leaves":
        source = Rows(sa.select(owners.c.id), where=owners.c.cents == 0)
        expected = [n for n in EVERYONE if n != changed]
    elif change == "past childless":
        changed, expected = 58, [*range(1, 21), 58, 59, 60]
        outside.execute(wallets.delete().where(wallets.c.owner_id.between(21, 57)))
    else:

        def children_of(owner):
            has_some = owner.id != changed or owner.cents
            return Rows(wallets, where=wallets.c.owner_id == (owner.id if has_some else 0))

    if change == "in a view":
        outside.execute("CREATE VIEW shown AS SELECT id, cents FROM owners")
        key, cents = sa.Column("id", sa.Integer, primary_key=True), sa.Column("cents", sa.Integer)
        source = Rows(sa.Table("shown", sa.MetaData(), key, cents))

    @app.job(over=source.then(children_of), concurrency=1)
    def job(batch, ctx):
        calls.note(batch, ctx)
        [owner] = ctx.parents
        if owner.id == 20:
            ctx.update(owners, {"id": changed, "cents": 100})
        if owner.id == changed:
            ctx.add("seen", owner.cents)

    run = app.run("job")
    assert [owner for _, owner in calls] == expected
    assert run.counters["seen"] == (0 if change == "leaves" else 100)
    assert calls.most_shared > 2


def test_a_later_filter_sees_what_an_earlier_batch_inserted(app, outside, calls):
    def unless_logged(owner):
        is_logged = sa.exists().where(log.c.cents == wallets.c.owner_id - 1)
        return Rows(wallets, where=(wallets.c.owner_id == owner.id) & ~is_logged)

    app.job(name="job", over=Rows(owners).then(unless_logged), concurrency=1)(calls.note)
    assert app.run("job").state == "succeeded"
    assert [owner for _, owner in calls] == EVERYONE[::2]
    assert calls.most_shared > 2


@on_postgres
@pytest.mark.parametrize(
    "sql",
    [
        "SET LOCAL lock_timeout = '1min'",
        "SELECT set_config('app.tenant', 'x', true)",
        "SELECT pg_advisory_xact_lock(7)",
        "CREATE TEMPORARY TABLE IF NOT EXISTS stage (id integer) ON COMMIT DELETE ROWS",
    ],
)
def test_what_lasts_until_the_commit_is_not_passed_on(app, outside, calls, sql):
    @app.job(over=FAMILIES, concurrency=1)
    def job(batch, ctx):
        ctx.db.execute(sa.text(sql))
        calls.note(batch, ctx)

    assert_all_done_once(app.run("job"), outside)
    assert calls.most_shared == 1


@pytest.mark.parametrize("kind", ["sqlite"])
def test_children_that_must_be_stored_wait_for_the_commit(app, outside):
    @app.job(over=Rows(owners).then(lambda owner: Items([owner.id])), retry=ONCE)
    def job(batch, ctx):
        ctx.db.execute(log.insert(), {"id": batch[0]})

    assert app.run("job").state == "succeeded"
    assert logged(outside) == EVERYONE


@on_postgres
def test_a_canary_stops_at_its_limit(app, outside, calls, start_fleet):
    app.job(name="job", over=FAMILIES)(calls.note)
    start_fleet(app)
    run = app.trigger("job", limit=31)
    wait_until(lambda: run.refresh().state == "paused")
    assert run.items_done == len(logged(outside)) == 31
    assert calls.most_shared > 2
    assert_all_done_once(run.resume().wait(60), outside)


@on_postgres
def test_no_row_is_handled_before_it_is_booked_on_the_rate(app, outside, calls, monkeypatch):
    booked, book = [], allowance.book_rate

    def note_booking(store, claim, rows, patience):
        booking = book(store, claim, rows, patience)
        booked.append(rows * booking.is_granted)
        return booking

    monkeypatch.setattr(allowance, "book_rate", note_booking)

    @app.job(over=FAMILIES, rate=400, concurrency=1, retry=ONCE)
    def job(batch, ctx):
        calls.note(batch, ctx)
        assert ctx.db.scalar(sa.select(sa.func.count()).select_from(log)) <= sum(booked)

    assert_all_done_once(app.run("job"), outside)
    assert calls.most_shared > 2


@on_postgres
def test_a_timeout_is_for_one_call_and_costs_only_its_rows(app, outside, calls):
    ended = threading.Event()

    @app.job(over=FAMILIES, timeout=0.5, retry=ONCE, concurrency=1)
    def job(batch, ctx):
        calls.note(batch, ctx)
        if 40 in [wallet.id for wallet in batch]:
            ended.wait(60)

    run = app.run("job")
    ended.set()
    assert (run.state, run.items_done, run.items_failed) == ("failed", 179, 1)
    assert logged(outside) == [n for n in range(1, 181) if n != 40]


@on_postgres
def test_a_call_that_waits_for_an_earlier_ones_lock_is_freed(app, outside, calls, monkeypatch):
    monkeypatch.setattr(attempt, "PATIENCE_SECONDS", 0.1)
    add = owners.update().filter_by(id=1).values(cents=owners.c.cents + 1)

    @app.job(
        over=Range(1, OWNERS + 1).then(lambda n: Rows(wallets, where=wallets.c.owner_id == n)),
        concurrency=1,
        retry=ONCE,
    )
    def job(batch, ctx):
        calls.append((ctx.db, None))
        outside.execute(add.values(cents=owners.c.cents))  # on a connection of its own
        ctx.db.execute(add)

    assert app.run("job").state == "succeeded"
    assert outside.cents(owners)[0] == OWNERS
    assert len(calls) == OWNERS + 2


@on_postgres
def test_a_live_split_keeps_the_earlier_parents_and_gives_the_later_away(
    app, outside, calls, monkeypatch
):
    has_stopped = threading.Event()
    monkeypatch.setattr(sizing, "threads_worth_filling", lambda *_: has_stopped.is_set())

    @app.job(over=FAMILIES, retry=ONCE)
    def job(batch, ctx):
        calls.note(batch, ctx)
        if ctx.parents[0].id == 5:
            assert calls.came_after_others(ctx)
            wait_until(lambda: len(calls) == OWNERS - 10)  # all but the rest of this shard
            has_stopped.set()
            wait_until(lambda: len(calls) == OWNERS)

    run = app.run("job", threads=4)
    assert_all_done_once(run, outside)
    assert sorted(owner for _, owner in calls) == EVERYONE
    assert all(each.done == each.size for each in shards_of(app, run) if each.kind == "work")


@pytest.mark.parametrize(
    ("batches", "offered", "room"),
    [
        ([Timing(3, 0.002, 0.001)], 100, 97),
        ([Timing(3, 0.006, 0.001)], 100, 0),  # the call took five commits' time
        ([Timing(3, 0.1, 0.099)], 100, 97),  # a slow read holds no locks
        ([Timing(3, 0.003)] * 84, 1000, 0),  # the time is up
        ([Timing(40, 0.001), Timing(30, 0.001)], 100, 0),  # the next might not fit
    ],
)
def test_when_there_is_room_for_another_batch(monkeypatch, batches, offered, room):
    monkeypatch.undo()
    handled = Handled()
    for batch in batches:
        handled = handled.plus(batch)
    assert handled.room(offered, commit_seconds=0.001) == room
