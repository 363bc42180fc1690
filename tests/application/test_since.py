"""`Rows(since=)`: each change reaches the handler once, whenever it commits and whatever fails."""

import itertools
from collections import Counter
from datetime import UTC, datetime, timedelta

import pytest
import sqlalchemy as sa
from pydantic import BaseModel
from sqlalchemy import orm

from fanfold import Items, Permanent, Rows, UsageError
from fanfold.status import run_views
from fanfold_shared.runtime.window import Closing, WindowNotClosed
from fanfold_shared.store import retention
from fanfold_shared.store.schema import own_changes
from tests.waiting import wait_until

_seconds = itertools.count()


def stamp():
    """Ever later, and long enough ago that no run has to wait for it."""
    return datetime(2020, 1, 1, tzinfo=UTC).replace(tzinfo=None) + timedelta(seconds=next(_seconds))


@pytest.fixture(autouse=True)
def no_grace(monkeypatch):
    monkeypatch.setattr("fanfold_dispatcher.since.least_age", lambda stamp, now: None)


metadata = sa.MetaData()
orders = sa.Table(
    "orders",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("cents", sa.Integer, default=0),
    sa.Column("points", sa.Integer, default=0),
    sa.Column("updated_at", sa.DateTime, default=stamp, onupdate=stamp, index=True),
)
seen = sa.Table("seen", metadata, sa.Column("id", sa.Integer), sa.Column("cents", sa.Integer))


@orm.registry().mapped
class Order:
    __table__ = orders


class Shop:
    def __init__(self, engine, rows=60):
        self.engine = engine
        metadata.create_all(engine)
        self.run(orders.insert(), [{"id": n} for n in range(1, rows + 1)])

    def run(self, statement, *rows):
        with self.engine.begin() as connection:
            result = connection.execute(statement, *rows)
            return result.all() if result.returns_rows else None

    def change(self, *ids, **values):
        changed = orders.update().where(orders.c.id.in_(ids))
        self.run(changed.values(cents=orders.c.cents + 1, **values))

    def take_seen(self):
        ids = sorted(row.id for row in self.run(seen.select()))
        self.run(seen.delete())
        return ids


def copy(batch, ctx):
    ctx.db.execute(seen.insert(), [{"id": row.id, "cents": row.cents} for row in batch])


@pytest.fixture
def lite(make_app, new_database):
    return make_app(new_database("sqlite", migrated=True))


def test_a_run_does_what_changed_after_the_last(app):
    shop = Shop(app.engine())
    shop.change(7, updated_at=None)
    app.job(over=Rows(orders, where=orders.c.id != 9, since="updated_at"))(copy)
    app.run("copy")
    assert shop.take_seen() == [n for n in range(1, 61) if n != 9]
    assert (app.run("copy").state, shop.take_seen()) == ("succeeded", [])
    shop.change(3, 9, 50)
    shop.change(4, updated_at=stamp().replace(year=2037))  # which must not become the mark
    app.run("copy")
    assert shop.take_seen() == [3, 50]
    shop.change(3)
    shop.run(orders.insert().values(id=61))
    app.run("copy")
    assert shop.take_seen() == [3, 61]


@pytest.mark.parametrize("kind", ["postgres", "mariadb"])
@pytest.mark.parametrize("column", ["updated_at", "id"])
def test_it_waits_for_a_change_that_commits_late(app, start_fleet, column):
    shop = Shop(app.engine(), rows=3)
    app.job(over=Rows(orders, since=column))(copy)
    start_fleet(app, threads=1)
    with app.engine().connect() as slow:
        slow.execute(orders.insert().values(id=4))
        shop.run(orders.insert().values(id=5))
        run = app.trigger("copy")
        wait_until(lambda: "waits for transactions" in str(run_views.run(app.store, run.id)))
        slow.commit()
    assert run.wait().state == "succeeded"
    assert shop.take_seen() == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("kind", ["postgres"])
def test_a_stamp_made_just_before_its_transaction_is_not_missed(app, start_fleet, monkeypatch):
    monkeypatch.undo()
    shop, early = Shop(app.engine(), rows=1), datetime.now(UTC)
    shop.run(orders.insert().values(id=3, updated_at=sa.func.now()))
    app.job(over=Rows(orders, since="updated_at"))(copy)
    looked, late = [], orders.insert().values(id=2, updated_at=early)

    def require(closing, words, real=Closing.require):
        try:
            real(closing, words)
        except WindowNotClosed:
            looked.append(looked or shop.run(late))
            raise

    monkeypatch.setattr(Closing, "require", require)
    app.run("copy")
    assert shop.take_seen() == [1, 2, 3]


@pytest.mark.parametrize(
    ("kind", "db"), [("sqlite", None), ("postgres", None), ("mariadb", "shop")]
)
def test_the_handlers_own_stamps_are_not_changes(make_app, new_database, kind, db):
    url = new_database(kind)
    app = make_app(
        new_database("sqlite", migrated=True) if db else url, databases={"shop": url} if db else {}
    )
    shop = Shop(app.engine(db))

    @app.job(over=Rows(Order, since=Order.updated_at, db=db), batch_size=25)
    def reward(batch, ctx):
        for order in batch:
            order.points += 1

    assert app.run(reward).items_done == 60
    shop.change(5, 40)
    assert app.run(reward).items_done == 2
    # In the very second of the handler's own change, so with the same stamp.
    shop.change(5, updated_at=orders.c.updated_at)
    assert [app.run(reward).items_done for _ in range(3)] == [1, 0, 0]
    points = Counter(row.points for row in shop.run(orders.select()))
    assert points == {1: 58, 2: 1, 3: 1}
    with app.engine().connect() as connection:
        assert connection.scalar(sa.select(sa.func.count()).select_from(own_changes)) <= 1


@pytest.mark.parametrize("kind", ["postgres"])
def test_anothers_change_during_a_batch_is_not_taken_for_its_own(app):
    shop, outside = Shop(app.engine(), rows=2), [2]

    @app.job(over=Rows(orders, since="updated_at"))
    def reward(batch, ctx):
        copy(batch, ctx)
        if 2 in [row.id for row in batch] and outside:
            shop.change(outside.pop())
        ctx.db.execute(orders.update().where(batch.where, orders.c.id == 1).values(points=1))

    for _ in range(2):
        app.run(reward)
    assert sorted(shop.run(seen.select())) == [(1, 0), (2, 1)]


@pytest.mark.parametrize("db", [None, "shop"])
def test_the_next_run_does_what_a_failed_or_cancelled_one_left(
    make_app, new_database, start_fleet, db
):
    app = make_app(
        new_database("postgres", migrated=True), databases={"shop": new_database("sqlite")}
    )
    shop, bad, keys = Shop(app.engine(db)), {20}, []

    @app.job(over=Rows(orders, since="updated_at", db=db), batch_size=5)
    def careful(batch, ctx):
        keys.extend(ctx.idempotency_key(row) for row in batch if row.id == 20)
        if bad & {row.id for row in batch}:
            raise Permanent("no")
        copy(batch, ctx)

    start_fleet(app, threads=2)
    first = app.trigger(careful).wait()
    assert (first.state, len(shop.take_seen())) == ("failed", 59)
    assert retention.mark(app.store, cutoff=1e12) == 0
    shop.change(*range(30, 61))
    second = app.trigger(careful, limit=10)
    wait_until(lambda: second.refresh().state == "paused")
    second.cancel()
    bad.clear()
    shop.change(1)
    third = app.trigger(careful).wait()
    assert (third.state, shop.take_seen()) == ("succeeded", [1, 20, *range(30, 61)])
    with pytest.raises(UsageError, match=f"Run {third.id} has taken over"):
        second.retry()
    assert len(set(keys)) == 1
    shop.change(20)
    assert (app.trigger(careful).wait().items_done, len(set(keys))) == (1, 2)


def test_a_table_that_was_empty_and_has_no_index(lite):
    shop = Shop(lite.engine(), rows=1)
    shop.run(orders.delete())
    lite.job(over=Rows("orders", since="cents"))(copy)
    lite.run("copy")
    for number in (2, 1):
        shop.run(orders.insert().values(id=number, cents=10 - number))
        lite.run("copy")
        assert shop.take_seen() == [number]


class Tenant(BaseModel):
    number: int = 1


def test_what_would_miss_changes_is_refused(lite, make_app):
    shop = Shop(lite.engine(), rows=1)
    shop.run(sa.text("CREATE TABLE days (id INTEGER PRIMARY KEY, day DATE)"))
    totals = sa.select(orders.c.cents, sa.func.count()).group_by(orders.c.cents)
    sources = {
        "needs a date with a time": Rows("days", since="day"),
        "GROUP BY": Rows(totals, since="cents"),
        "one level": Items([1]).then(lambda _: Rows(orders, since="id")),
        "reads ctx.params": lambda ctx: Rows(
            orders, where=orders.c.id == ctx.params.number, since="id"
        ),
    }
    for number, (words, source) in enumerate(sources.items()):
        job = lite.job(name=f"job{number}", over=source, params=Tenant)(copy)
        assert words in lite.run(job).error
    with pytest.raises(UsageError, match="one level"):
        Rows(orders, since="id").then(Items)
    for column in ("id", "updated_at"):
        deployed = make_app(lite.engine().url)
        run = deployed.run(deployed.job(over=Rows(orders, since=column))(copy))
    assert "give it a new name" in run.error
