"""A window means the same instants on every database, and waits for rows that commit late."""

import functools
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
import sqlalchemy as sa
from sqlalchemy import orm

from fanfold import Cron, Every, Range, Rows, UsageError, testing
from fanfold.reconcile import Side, reconcile
from fanfold_shared.db import writers
from fanfold_shared.runtime import window
from fanfold_shared.store import registry, schema
from tests import own_servers
from tests.scheduling.helpers import DAY, alerts, rows
from tests.waiting import wait_until

SHANGHAI = ZoneInfo("Asia/Shanghai")
orders = sa.Table(
    "orders",
    sa.MetaData(),
    sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("at", sa.DateTime),
)


class Order:
    pass


orm.registry().map_imperatively(Order, orders)


class Subclassed(datetime):
    """As pandas and pendulum have."""


@pytest.fixture(autouse=True)
def short_grace(monkeypatch):
    monkeypatch.setattr(window, "GRACE_SECONDS", 0.05)


@contextmanager
def outsider(url):
    with sa.create_engine(url, poolclass=sa.NullPool).connect() as connection:
        yield connection


def wait_of(app):
    return "".join(shard.error or "" for shard in rows(app.engine(), schema.shards))


def test_an_aware_time_is_bound_in_the_zone_that_the_database_stamps_in(app, kind):
    orders.create(app.engine())
    noon = datetime(2030, 7, 1, 12, tzinfo=SHANGHAI)
    zones = {"postgres": "SET LOCAL TIME ZONE -3", "mariadb": "SET time_zone = '-03:00'"}
    stored = (noon - timedelta(hours=11 if kind in zones else 8)).replace(tzinfo=None)
    as_text = sa.text("INSERT INTO orders VALUES (:id, :at)")
    with app.engine().begin() as db, orm.Session(db) as session:
        db.exec_driver_sql(zones.get(kind, "SELECT 1"))
        db.execute(orders.insert(), {"id": 1, "at": noon})
        db.execute(orders.insert(), [{"id": 2, "at": stored}, {"id": 3, "at": noon}])
        db.execute(as_text, {"id": 4, "at": Subclassed.fromtimestamp(noon.timestamp(), SHANGHAI)})
        db.execute(as_text, [{"id": 5, "at": stored}, {"id": 6, "at": noon}])
        session.add(Order(id=7, at=noon))
        session.flush()
        assert db.scalars(sa.select(orders.c.at)).all() == [stored] * 7
        span = {"start": noon - timedelta(seconds=1), "end": noon + timedelta(seconds=1)}
        count = "SELECT count(*) FROM orders WHERE at >= :start AND at < :end"
        assert db.scalar(sa.text(count), span) == 7
        assert session.query(Order).where(Order.at.between(*span.values())).count() == 7
        for year in (1950, 2050):
            db.execute(orders.insert(), {"id": year, "at": noon.replace(year=year)})
            assert db.scalar(sa.select(orders.c.at).filter_by(id=year)) == stored.replace(year=year)


def test_a_row_stamped_on_the_hour_is_in_the_window_that_starts_then(app):
    orders.create(app.engine())
    with app.engine().begin() as db:
        db.exec_driver_sql("INSERT INTO orders VALUES (1, '2030-07-01 04:00:00')")
        db.execute(orders.insert(), {"id": 2, "at": datetime(2030, 7, 1, 4, tzinfo=UTC)})
        for hour, count in [(11, 0), (12, 2), (13, 0)]:
            start = datetime(2030, 7, 1, hour, tzinfo=SHANGHAI)
            span = orders.c.at >= start, orders.c.at < start + timedelta(hours=1)
            assert len(db.execute(orders.select().where(*span)).all()) == count
            times = {"start": start, "end": start + timedelta(hours=1)}
            flipped = sa.literal(start) <= orders.c.at, sa.literal(times["end"]) > orders.c.at
            assert len(db.execute(orders.select().where(*flipped)).all()) == count
            text = sa.text("SELECT id FROM orders WHERE at >= :start AND at < :end AND at < :end")
            assert len(db.execute(text, times).all()) == count
            assert len(db.execute(text.bindparams(**times)).all()) == count
            named = orders.c.at >= sa.bindparam("start"), orders.c.at < sa.bindparam("end")
            assert len(db.execute(orders.select().where(*named), times).all()) == count


def test_a_side_of_a_reconciliation_is_filtered_in_the_zone_that_it_is_kept_in(app):
    orders.create(app.engine())
    with app.engine().begin() as db:
        db.exec_driver_sql("INSERT INTO orders VALUES (1, '2020-07-01 12:00:00')")
    as_text = sa.text("at >= :start AND at < :end")
    left = Side(orders, where=inside, tz="Asia/Shanghai")
    right = Side(orders, where=lambda ctx: as_text.bindparams(**ctx.window._asdict()), tz="+08:00")
    job = reconcile(app, "books", left=left, right=right, key="id", schedule=Cron("0 * * * *"))
    run = app.run(job, slot="2020-07-01T05:00", threads=1)
    assert (run.error, run.counters["left_rows"], run.counters["right_rows"]) == (None, 1, 1)


def test_a_window_in_the_hour_that_repeats_is_an_hour_long(toy):
    lengths = []
    toy.job(name="job", schedule=Cron("30 * * * *", tz="Europe/Berlin"))(
        lambda ctx: lengths.append(ctx.window.end - ctx.window.start)
    )
    with testing.Clock(toy, "2030-10-26T23:00Z") as clock:
        clock.advance(4 * 3600)
    assert lengths == [timedelta(hours=1)] * 4


def inside(ctx):
    return sa.and_(orders.c.at >= ctx.window.start, orders.c.at < ctx.window.end)


def as_source(app, seen, **options):
    over = lambda ctx: Rows(orders, db="shop", where=inside(ctx))  # noqa: E731
    return app.job(over=over, **options)(lambda batch, ctx: seen.extend(row.id for row in batch))


def as_plain_job(app, seen, **options):
    def job(ctx):
        seen.append("called")
        with app.engine("shop").connect() as db:
            seen[-1:] = db.scalars(sa.select(orders.c.id).where(inside(ctx)))

    return app.job(**options)(job)


def as_handler(app, seen, **options):
    def job(batch, ctx):
        start, end = (each.astimezone(UTC).replace(tzinfo=None) for each in ctx.window)
        seen.extend(row.id for row in batch if start <= row.at < end)

    return app.job(over=Rows(orders, db="shop"), **options)(job)


def as_hidden_use(app, seen, **options):
    def over(ctx):
        end = getattr(ctx, "WINDOW".lower()).end
        return Range(0, 1).then(lambda _: Rows(orders, db="shop", where=orders.c.at < end))

    return app.job(over=over, **options)(lambda batch, ctx: seen.extend(row.id for row in batch))


@pytest.mark.parametrize(
    ("kind", "define"),
    [
        ("sqlite", as_source),
        ("mariadb", as_source),
        ("postgres", as_source),
        ("postgres", as_plain_job),
        ("mariadb", as_handler),
        ("sqlite", as_hidden_use),
    ],
)
@pytest.mark.unmigrated
def test_a_run_waits_for_a_row_that_commits_late_and_says_for_whom(
    database_url, new_database, make_app, start_fleet, define
):
    app, seen = (
        make_app(new_database("sqlite", migrated=True), databases={"shop": database_url}),
        [],
    )
    orders.create(app.engine("shop"))
    job = define(app, seen, name="job", schedule=Every(DAY, initial_delay=DAY / 2))
    start_fleet(app, threads=2)
    with outsider(database_url) as late:
        late.execute(orders.insert(), {"id": 1, "at": datetime.now(UTC).replace(tzinfo=None)})
        run = app.trigger(job, slot=datetime.now(UTC))
        wait_until(lambda: "were open at its end" in wait_of(app))
        assert seen == []
        late.commit()
    assert (run.wait(30).state, seen) == ("succeeded", [1])
    assert registry.settings_of(app.job_row(job)).reads_window


@pytest.mark.parametrize("kind", ["postgres", "mariadb"])
def test_only_transactions_of_the_database_from_before_the_instant_count(app, kind, new_database):
    database = app.deployment.databases.own
    with outsider(new_database(kind)) as elsewhere, outsider(database.url) as here:
        for connection in (elsewhere, here):
            orders.create(connection)
            connection.commit()
        if kind == "mariadb":
            here.exec_driver_sql("SET time_zone = '+08:00'")
        elsewhere.execute(orders.insert(), {"id": 1})
        assert writers.open_since(database, writers.now_on(database)) == []
        here.execute(orders.insert(), {"id": 1})
        assert writers.open_since(database, writers.now_on(database) - 60) == []
        (owner,) = writers.open_since(database, writers.now_on(database))
        assert f"of user {database.url.username}" in owner


@pytest.mark.parametrize("kind", ["mariadb"])
def test_a_writer_counts_whatever_its_default_database(app, kind, new_database):
    database = app.deployment.databases.own
    orders.create(app.engine())
    with outsider(new_database(kind)) as visitor:
        visitor.exec_driver_sql(f"INSERT INTO {database.url.database}.orders VALUES (1, now())")
        session = visitor.scalar(sa.func.connection_id())
        assert f"session {session} " in str(writers.open_since(database, writers.now_on(database)))


@pytest.mark.parametrize("kind", ["mariadb"])
def test_a_run_waits_for_another_database_that_its_code_names(app, kind, new_database, start_fleet):
    shop, seen = new_database(kind), []
    theirs = orders.to_metadata(sa.MetaData(), schema=sa.make_url(shop).database)
    theirs.create(app.engine())
    job = app.job(
        name="job",
        over=lambda ctx: Rows(theirs, where=theirs.c.at < ctx.window.end),
        schedule=Every(DAY, initial_delay=DAY / 2),
    )(lambda batch, ctx: seen.extend(row.id for row in batch))
    start_fleet(app, threads=1)
    with outsider(shop) as late:
        late.execute(orders.insert().values(id=1, at=sa.func.now()))
        run = app.trigger(job, slot=datetime.now(UTC))
        wait_until(lambda: "were open at its end" in wait_of(app))
        late.commit()
    assert (run.wait(30).state, seen) == ("succeeded", [1])


@pytest.mark.parametrize("kind", ["mariadb"])
def test_a_statement_counts_before_innodb_knows_of_it(app):
    database = app.deployment.databases.own
    orders.create(app.engine())
    with outsider(database.url) as holder, outsider(database.url) as late:
        owner = f"session {late.scalar(sa.func.connection_id())} "
        holder.exec_driver_sql(f"DO GET_LOCK('{database.url.database}', 0)")
        insert = f"INSERT INTO orders VALUES (GET_LOCK('{database.url.database}', 20), now())"
        with ThreadPoolExecutor() as pool:
            pool.submit(late.exec_driver_sql, insert)
            end = writers.now_on(database) + 1
            wait_until(lambda: writers.now_on(database) > end + 1)
            found = writers.open_since(database, end)
            holder.exec_driver_sql(f"DO RELEASE_LOCK('{database.url.database}')")
        assert owner in str(found)
        assert owner in str(writers.open_since(database, end))


@pytest.mark.parametrize("kind", ["sqlite"])
def test_a_hidden_use_after_the_rows_were_listed_is_refused_once(app):
    orders.create(app.engine())
    with app.engine().begin() as db:
        db.execute(orders.insert(), {"id": 1})
    job = app.job(name="job", over=Rows(orders), schedule=Every(DAY))(
        lambda batch, ctx: getattr(ctx, "WINDOW".lower())
    )
    slot = datetime.now(UTC)
    assert "--rerun" in app.run(job, slot=slot, threads=1).error
    assert registry.settings_of(app.job_row(job)).reads_window
    assert app.run(job, slot=slot, rerun=True, threads=1).state == "succeeded"


@pytest.mark.parametrize(("name", "reads"), [("by_window", True), ("by_slot", False)])
def test_a_use_behind_an_import_that_has_not_run_is_found(toy, tmp_path, monkeypatch, name, reads):
    (package := tmp_path / "lazy_reports").mkdir()
    (package / "__init__.py").write_text("from .hours import by_slot, by_window")
    (package / "hours.py").write_text(
        "def by_window(run): return run.window\ndef by_slot(run): return run.scheduled_for"
    )
    monkeypatch.syspath_prepend(tmp_path)
    scope = {"__name__": __name__}
    exec(f"def job(ctx):\n from lazy_reports import {name}\n {name}(ctx)", scope)
    assert toy.job()(scope["job"]).names_window == reads
    assert "lazy_reports" not in sys.modules


def test_a_run_waits_for_a_replica_and_needs_its_primary(make_app, new_database, start_fleet):
    with own_servers.Postgres() as primary, own_servers.Standby(primary) as standby:
        own, seen = new_database("sqlite"), []
        app = make_app(own, databases={"main": primary.url, "shop": standby.url})
        job = as_source(app, seen, name="job", schedule=Every(DAY, DAY / 2), writes_to="main")
        start_fleet(app, threads=1)
        with outsider(standby.url) as reader, app.engine("main").connect() as db:
            reader.execute(sa.func.pg_wal_replay_pause())  # and its transaction stays open
            wait_until(lambda: reader.scalar(sa.func.pg_get_wal_replay_pause_state()) == "paused")
            orders.create(db)
            db.execute(orders.insert().values(id=1, at=sa.func.now()))
            db.commit()
            run = app.trigger(job, slot=datetime.now(UTC))
            wait_until(lambda: "waits for the replica" in wait_of(app))
            reader.execute(sa.func.pg_wal_replay_resume())
            assert (run.wait(30).state, seen) == ("succeeded", [1])
        alone = make_app(new_database("sqlite", migrated=True), databases={"shop": standby.url})
        job = as_source(alone, seen, name="job", schedule=Every(DAY))
        assert "Name the primary" in alone.run(job, slot=datetime.now(UTC)).error


@contextmanager
def plain_user(database_url, rights="ALL"):
    name, url = f"fanfold_{uuid.uuid4().hex[:12]}", sa.make_url(database_url)
    with outsider(url) as admin:
        admin.execution_options(isolation_level="AUTOCOMMIT")
        if admin.dialect.name == "postgresql":
            admin.exec_driver_sql(f"CREATE USER {name} PASSWORD '{name}'")
        else:
            admin.exec_driver_sql(f"CREATE USER {name} IDENTIFIED BY '{name}'")
            admin.exec_driver_sql(f"GRANT {rights} ON {url.database}.* TO {name}")
        try:
            yield url.set(username=name, password=name)
        finally:
            admin.exec_driver_sql(f"DROP USER {name}")


@pytest.mark.parametrize("kind", ["postgres"])
def test_a_plain_user_waits_for_another_users_transaction_and_not_its_next(database_url, make_app):
    with plain_user(database_url) as url, outsider(database_url) as other:
        database = make_app(url).deployment.databases.own
        other.execute(sa.select(1))  # it has written nothing yet, and its now() is fixed
        end = writers.now_on(database)
        assert len(writers.open_since(database, end)) == 1
        other.commit()
        other.execute(sa.select(1))
        assert writers.open_since(database, end) == []


@pytest.mark.parametrize("kind", ["mariadb"])
def test_a_user_who_may_not_list_transactions_waits_for_their_tables(database_url, make_app):
    with plain_user(database_url) as url, outsider(database_url) as other:
        database = make_app(url).deployment.databases.own
        orders.create(other)
        other.execute(orders.select())  # it may have made its stamp, and has written nothing yet
        end = writers.now_on(database)
        assert "orders" in str(writers.open_since(database, end))
        other.commit()
        assert writers.open_since(database, end) == []
        other.execute(orders.insert(), {"id": 1})
        assert writers.open_since(database, end) == []
        assert "orders" in str(writers.open_since(database, writers.now_on(database)))


@pytest.mark.parametrize("kind", ["mariadb"])
def test_a_user_who_may_not_list_transactions_is_told_the_grant(database_url, make_app):
    with plain_user(database_url, "SELECT, INSERT") as url, outsider(database_url) as admin:
        orders.create(admin)
        database = make_app(url).deployment.databases.own
        with pytest.raises(UsageError, match="GRANT PROCESS"):
            writers.open_since(database, 0)


@pytest.mark.parametrize("kind", ["postgres"])
def test_a_long_transaction_raises_an_alert_and_delays_no_other_job(
    database_url, make_app, start_fleet, monkeypatch
):
    monkeypatch.setenv("FANFOLD_STALL_SECONDS", "0.5")
    app, daily = make_app(database_url), Every(DAY, initial_delay=DAY)
    app.job(name="reads", schedule=daily)(lambda ctx: ctx.window)
    app.job(name="other", schedule=daily)(lambda ctx: ctx.scheduled_for)
    start_fleet(app, threads=1)
    with outsider(database_url) as long:
        session = long.scalar(sa.func.pg_backend_pid())
        run = app.trigger("reads", slot=datetime.now(UTC))
        assert app.trigger("other", slot=datetime.now(UTC)).wait(30).state == "succeeded"
        (alert,) = wait_until(lambda: alerts(app, "stalled"))
        assert f"session {session} " in alert.message
    assert run.wait(30).state == "succeeded"


@pytest.mark.parametrize("kind", ["sqlite"])
def test_a_coming_slot_waits_for_its_end_except_in_a_test(app):
    ended = []
    job = app.job(name="job", schedule=Every(DAY))(
        lambda ctx: ended.append(ctx.window.end < datetime.now(UTC))
    )
    app.job_row(job)  # sets the tables up, which takes a while
    app.run(job, slot=datetime.now(UTC) + timedelta(seconds=1))
    testing.run(job, slot=datetime.now(UTC) + timedelta(days=9))
    assert ended == [True, False, False]


@pytest.mark.parametrize("kind", ["sqlite"])
def test_a_run_by_hand_that_reads_its_window_fails_and_names_the_cure(app):
    orders.create(app.engine())
    nightly = Cron("0 2 * * *")
    app.job(name="plain", schedule=nightly)(lambda ctx: ctx.window)
    app.job(name="rows", over=lambda ctx: Rows(orders, where=inside(ctx)))(lambda batch, ctx: None)
    sides = {"left": Side(orders, where=inside), "right": Side(orders)}
    assert reconcile(app, "books", **sides, key="id", schedule=nightly, wait=DAY).names_window
    for name in app.deployment.jobs:
        run = app.run(name, threads=1)
        assert run.state == "failed"
        assert "--slot" in run.error


class Report:
    def build(self, ctx):
        return self.condition(ctx)

    def condition(self, context):
        return inside(context)


class Step:
    def __init__(self, ctx):
        self.ctx = ctx

    @property
    def end(self):
        return self.ctx.window.end


REPORT = Report()
STEPS = {"orders": [inside]}


@pytest.mark.parametrize(
    ("handler", "reads"),
    [
        (lambda ctx: REPORT.build(ctx), True),
        (lambda ctx: Report().build(ctx), True),
        (functools.partial(Report.build, REPORT), True),
        (functools.wraps(inside)(lambda ctx: None), True),
        (lambda ctx: [ctx.window for _ in "a"], True),
        (lambda ctx: ctx.db.execute(sa.select(orders), {"window": ctx.scheduled_for}), False),
        (lambda ctx: Step(ctx).end, True),
        (lambda ctx: STEPS["orders"][0](ctx), True),
        (lambda ctx, step=inside: step(ctx), True),
        (lambda ctx: getattr(ctx, "window", None), True),
        (lambda ctx: REPORT, False),
        (lambda ctx: [(params := ctx.params), params.window], False),
        (lambda ctx: ctx.params.window, False),
    ],
)
def test_a_use_of_the_window_is_found_before_the_handler_is_called(toy, handler, reads):
    assert toy.job(name="job")(handler).names_window == reads
