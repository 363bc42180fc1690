"""What spares a large batch a read: of its rows for the guard, or of rows that nobody looks at."""

from contextlib import suppress
from datetime import date, datetime
from decimal import Decimal

import pytest
import sqlalchemy as sa
from sqlalchemy import orm

from fanfold import Permanent, Retry, Rows
from fanfold_shared.sources.sql import unchanged

on_servers = pytest.mark.parametrize("kind", ["postgres", "mariadb"])
ONCE = Retry(attempts=1)
NOON = datetime.fromisoformat("2030-01-01 12:00")


class Base(orm.DeclarativeBase):
    pass


class Account(Base):
    __tablename__ = "accounts"
    id = sa.Column(sa.Integer, primary_key=True, autoincrement=False)
    tier = sa.Column(sa.Integer, default=0)
    cents = sa.Column(sa.Integer, default=0)
    rate = sa.Column(sa.Numeric(9, 4), default=Decimal("1.5"))
    weight = sa.Column(sa.Double, default=0.1)
    name = sa.Column(sa.String(20), default="name")
    note = sa.Column(sa.String(20))
    day = sa.Column(sa.Date, default=NOON.date())
    at = sa.Column(sa.DateTime, default=NOON)
    is_open = sa.Column(sa.Boolean, default=True)
    __mapper_args__ = {"polymorphic_on": tier, "polymorphic_identity": 0}  # noqa: RUF012


class Savings(Account):
    __mapper_args__ = {"polymorphic_identity": 1}  # noqa: RUF012


accounts = Account.__table__
CHANGES = [
    {"cents": 50},
    {"rate": Decimal("1.5001")},
    {"weight": 0.1 + 2**-56},
    {"name": "Name"},
    {"name": "name "},
    {"name": "name\0"},
    {"name": None},
    {"note": ""},
    {"day": date(2030, 1, 2)},
    {"at": NOON.replace(second=1)},
    {"is_open": False},
]


@pytest.fixture
def statements(app, sql):
    """Those that the app sends, once it has 300 accounts."""
    Base.metadata.create_all(app.engine())
    with app.engine().begin() as db:
        db.execute(accounts.insert(), [{"id": n, "tier": n % 2} for n in range(300)])
    seen = []
    sa.event.listen(app.engine(), "before_cursor_execute", lambda *it: seen.append(it[2]))
    return seen


def whole_reads(statements):
    return [
        each
        for each in statements
        if each.startswith("SELECT")
        and "accounts.note" in each.split("FROM")[0]
        and "group_concat" not in each
    ]


@on_servers
def test_the_guard_sees_each_kind_of_change_without_reading_rows_again(
    kind, app, sql, statements, monkeypatch
):
    monkeypatch.setattr(unchanged, "MANY_ROWS", 2)
    changes = [each for each in CHANGES if kind == "mariadb" or each.get("name") != "name\0"]
    change, stale, calls = {}, [], []

    @app.job(over=Rows(accounts, where=accounts.c.id < 40), batch_size=10, retry=ONCE)
    def pay(batch, ctx):
        rows = [{"id": row.id, "cents": row.cents + 1} for row in batch]
        calls.append(len(rows))
        if change and len(rows) > 1 and sum(size > 1 for size in calls) > 1:
            stale.append(rows[-1]["id"])
            sql(accounts.update().where(accounts.c.id == stale[-1]).values(change.copy()))
            change.clear()
            ctx.add("stale")
        ctx.update(accounts, rows)

    assert app.run(pay, threads=1).state == "succeeded"
    again = [each for each in whole_reads(statements) if "LIMIT" not in each]
    assert len(again) <= sum(size < 2 for size in calls) + 1 < len(calls)
    for each in changes:
        fresh = sql(accounts.select().where(accounts.c.id == 299))[0]
        sql(accounts.update().values({name: fresh[accounts.c.keys().index(name)] for name in each}))
        change.update(each), calls.clear()
        # A job of its own, since one that has met conflicts locks as it reads.
        job = app.job(name=f"pay{len(stale)}", over=pay.options.over, batch_size=10)(pay.handler)
        run = app.run(job, threads=1)
        assert (run.state, change, dict(run.counters)) == ("succeeded", {}, {}), each


@pytest.mark.parametrize("source", [accounts, Savings])
def test_rows_that_the_handler_never_looks_at_are_not_read(app, sql, statements, source):
    @app.job(over=Rows(source, where=accounts.c.id >= 100), batch_size=20)
    def charge(batch, ctx):
        ctx.db.execute(accounts.update().where(batch.where).values(cents=accounts.c.cents + 1))

    assert app.run(charge, threads=1).state == "succeeded"
    assert 1 <= len(whole_reads(statements)) <= 2
    expected = [(int(n >= 100 and (source is accounts or n % 2 == 1)),) for n in range(300)]
    assert sql("SELECT cents FROM accounts ORDER BY id") == expected


@pytest.mark.parametrize("kind", ["sqlite"])
@pytest.mark.parametrize("swallowed", [(), (BaseException,)])
def test_a_handler_that_looks_only_later_gets_its_rows(app, sql, statements, swallowed):
    @app.job(over=Rows(accounts), batch_size=20, retry=ONCE)
    def charge(batch, ctx):
        ctx.db.execute(accounts.update().where(batch.where).values(cents=accounts.c.cents + 1))
        if ctx.db.scalar(sa.select(sa.func.max(accounts.c.id)).where(batch.where)) >= 200:
            with suppress(*swallowed):
                ctx.add("named", sum(row.name == "name" for row in batch if row.id >= 200))

    run = app.run(charge, threads=1)
    assert (run.state, run.counters["named"]) == ("succeeded", 100)
    assert sql("SELECT DISTINCT cents FROM accounts") == [(1,)]


@pytest.mark.parametrize("kind", ["sqlite"])
def test_a_late_look_fails_no_row_even_if_the_handler_wraps_every_error(app, sql, statements):
    @app.job(over=Rows(accounts, where=accounts.c.id < 6), batch_size=1)
    def look(batch, ctx):
        try:
            if ctx.db.scalar(sa.select(accounts.c.id).where(batch.where)) == 4:
                ctx.add(batch[0].name)
        except BaseException as error:
            raise Permanent("wrapped") from error

    run = app.run(look, threads=1)
    assert (run.state, run.counters["name"]) == ("succeeded", 1)


@pytest.mark.parametrize("kind", ["postgres"])
def test_whole_rows_are_written_back_with_no_query_for_each(app, sql, statements):
    @app.job(over=Rows(accounts, by=["tier"]), retry=ONCE)
    def pay(batch, ctx):
        ctx.update(accounts, [row._asdict() | {"cents": 5} for row in batch])

    assert app.run(pay, threads=1).state == "succeeded"
    assert sql("SELECT DISTINCT cents FROM accounts") == [(5,)]
    assert not [each for each in statements if "FROM accounts" in each and "FOR UPDATE" in each]
