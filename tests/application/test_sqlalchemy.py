"""Inside a SQLAlchemy application: its sessions, its engines, its URLs and its Alembic."""

import asyncio
import socket

import pymysql
import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import orm
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine

from fanfold import App, RetryAfter, Rows, UsageError
from fanfold.alembic import include_name
from fanfold_dispatcher.sweeper import Sweeper
from fanfold_shared.db import faults, servers
from fanfold_shared.db.urls import parse_url
from fanfold_shared.store import leases

ASYNC = {
    "sqlite": "sqlite+aiosqlite",
    "postgres": "postgresql+asyncpg",
    "mariadb": "mysql+aiomysql",
}


class Base(orm.DeclarativeBase):
    pass


class Account(Base):
    __tablename__ = "accounts"
    id: orm.Mapped[int] = orm.mapped_column(primary_key=True)
    cents: orm.Mapped[int] = orm.mapped_column(default=0)
    is_deleted: orm.Mapped[bool] = orm.mapped_column(default=False)


def fill(engine):
    Base.metadata.create_all(engine)
    with engine.begin() as connection:
        rows = [{"id": n, "is_deleted": n == 2} for n in (1, 2, 3)]
        connection.execute(sa.insert(Account), rows)


def balances(engine):
    with engine.connect() as connection:
        return connection.scalars(sa.select(Account.cents).order_by(Account.id)).all()


@pytest.fixture
def make_engine():
    made = []
    yield lambda *args, **options: made.append(sa.create_engine(*args, **options)) or made[-1]
    for engine in made:
        engine.dispose()


def hide_deleted(state):
    if state.is_select:
        criteria = orm.with_loader_criteria(Account, ~Account.is_deleted)
        state.statement = state.statement.options(criteria)


@pytest.mark.parametrize(
    "source",
    [
        Rows(Account),
        Rows(sa.select(Account.id)),
        Rows(Account).then(lambda it: Rows("accounts", where=sa.column("id") == it.id)),
    ],
    ids=["objects", "columns", "parents"],
)
def test_the_sessions_listeners_hide_a_deleted_account(make_app, make_engine, new_database, source):
    engine, elsewhere = (make_engine(new_database("sqlite")) for _ in range(2))

    class Routing(orm.Session):
        def get_bind(self, *_, **__):
            return elsewhere

    factory = orm.sessionmaker(engine, class_=Routing, info={"actor": "job"})
    sa.event.listen(factory, "do_orm_execute", hide_deleted)
    fill(engine)
    app, committed = make_app(session_factory=orm.scoped_session(factory)), []
    sa.event.listen(factory, "after_commit", lambda it: committed.append(sum(balances(engine))))

    @app.job(over=source)
    def charge(batch, ctx):
        assert isinstance(ctx.session, Routing) and ctx.session.info == {"actor": "job"}
        for row in batch:
            ctx.session.get(Account, row.id).cents -= 5
        ctx.session.commit()

    assert app.run(charge, threads=1).state == "succeeded"
    assert balances(engine) == [-5, 0, -5]
    assert 0 not in committed and committed[-1] == -10


def charge_all(batch, ctx):
    ctx.db.execute(sa.update(Account).where(batch.where).values(cents=Account.cents - 5))


@pytest.mark.parametrize("source", [Account, sa.select(Account.id)], ids=["objects", "columns"])
def test_a_listener_on_every_session_hides_it_from_set_based_batches(
    make_app, new_database, request, source
):
    sa.event.listen(orm.Session, "do_orm_execute", hide_deleted)
    request.addfinalizer(lambda: sa.event.remove(orm.Session, "do_orm_execute", hide_deleted))
    app = make_app(new_database("sqlite", migrated=True))
    fill(app.engine())
    assert app.run(app.job(over=Rows(source), batch_size=1)(charge_all), threads=1).error is None
    totals = sa.select(Account.cents, sa.func.count()).group_by(Account.cents)
    assert "listeners" in app.run(app.job(name="totals", over=Rows(totals))(charge_all)).error
    assert balances(app.engine()) == [-5, 0, -5]


@pytest.mark.parametrize("kind", ["postgres"])
@pytest.mark.parametrize("looks", [False, True])
@pytest.mark.parametrize("source", [Account, sa.select(Account.id)], ids=["objects", "columns"])
def test_an_account_that_is_deleted_during_its_batch_is_not_charged(
    make_app, make_engine, database_url, source, looks
):
    factory = orm.sessionmaker(engine := make_engine(database_url))
    sa.event.listen(factory, "do_orm_execute", hide_deleted)
    fill(engine)
    app, deleting = make_app(session_factory=factory), [1]

    @app.job(over=Rows(source))
    def charge(batch, ctx):
        if deleting:
            with engine.begin() as other:
                other.execute(sa.update(Account).filter_by(id=deleting.pop()), {"is_deleted": True})
        assert not looks or list(batch)
        charge_all(batch, ctx)

    assert app.run(charge, threads=1).error is None
    assert balances(engine) == [0, 0, -5]


def test_a_scoped_session_is_the_batchs_inside_a_handler(make_app, make_engine, new_database):
    scoped = orm.scoped_session(orm.sessionmaker(engine := make_engine(new_database("sqlite"))))
    fill(engine)
    app, failing, own = make_app(session_factory=scoped), [True], scoped()

    @app.job(over=Rows("accounts"))
    def charge(batch, ctx):
        for row in batch:
            scoped.get(Account, row.id).cents -= 5
        if failing and failing.pop():
            scoped.commit()
            scoped.remove()
            raise RetryAfter(0)

    assert app.run(charge, threads=1).error is None
    assert balances(engine) == [-5] * 3
    assert scoped() is own


def test_an_engine_keeps_its_settings_and_the_batch_its_checks(
    make_app, make_engine, database_url, kind
):
    engine, statements = make_engine(database_url, isolation_level="AUTOCOMMIT"), []
    setting, reading = {
        "sqlite": ("PRAGMA foreign_keys = 1", "PRAGMA foreign_keys"),
        "postgres": ("SET app.mark = 1", "SELECT current_setting('app.mark')::int"),
        "mariadb": ("SET @mark = 1", "SELECT @mark"),
    }[kind]
    sa.event.listen(engine, "connect", lambda it, _: it.cursor().execute(setting))
    sa.event.listen(engine, "before_cursor_execute", lambda *it: statements.append(it[2]))
    fill(engine)
    app, deposits = make_app(engine), [100] * (kind != "sqlite")
    deposit = sa.update(Account).filter_by(id=1).values(cents=100)

    @app.job(over=Rows(Account))
    def pay(batch, ctx):
        assert ctx.db.exec_driver_sql(reading).scalar() == 1
        if deposits and deposits.pop():
            with engine.connect() as other:
                other.execute(deposit)
        for account in batch:
            account.cents += 1

    @app.job
    def commits(ctx):
        ctx.db.execute(sa.update(Account).values(cents=-1))
        ctx.db.commit()

    assert app.run(pay, threads=1).state == "succeeded"
    assert "would end the batch's transaction" in app.run(commits).error
    assert balances(engine) == [1 + 100 * (kind != "sqlite"), 1, 1]
    assert reading in statements
    with engine.connect() as connection:  # the application's own connections are as they were
        connection.execute(deposit)
        connection.rollback()
    assert balances(engine)[0] == 100


def test_an_async_session_triggers_in_its_transaction(make_app, database_url, kind):
    engine = create_async_engine(sa.make_url(database_url).set(drivername=ASYNC[kind]))
    sessions = async_sessionmaker(engine)
    app = make_app(session_factory=sessions)
    app.job(name="job")(lambda ctx: None)

    async def request(commits):
        async with sessions() as session:
            run = await app.trigger("job", db=session, key=f"key {commits}")
            await (session.commit() if commits else session.rollback())
        await engine.dispose()
        return run

    with pytest.raises(UsageError, match="rolled back"):
        asyncio.run(request(False)).refresh()
    assert app.finish_here(asyncio.run(request(True)).id).state == "succeeded"


@pytest.mark.parametrize(
    ("given", "used"),
    [
        ("postgresql+asyncpg://h/d?ssl=true", "postgresql+psycopg://h/d?sslmode=require"),
        ("postgresql+asyncpg://h/d?prepared_statement_cache_size=0", "postgresql+psycopg://h/d"),
        ("postgresql+psycopg_async://h/d", "postgresql+psycopg://h/d"),
        ("mariadb+asyncmy://h/d?charset=utf8mb4", "mysql+pymysql://h/d?charset=utf8mb4"),
    ],
)
def test_an_async_url_gets_the_matching_driver(given, used):
    assert str(parse_url(given)) == used


def test_what_cannot_be_honoured_is_refused_with_its_cure(tmp_path):
    for driver in ("postgresql+psycopg2", "postgresql+pg8000", "mysql+mysqldb", "mysql+pyodbc"):
        with pytest.raises(UsageError, match=r"URL \w+\+(psycopg|pymysql)://me:\*\*\*@h/d"):
            App(f"{driver}://me:secret@h/d")
    settings = {"server_settings": {"search_path": "shop"}}
    translated = {"schema_translate_map": {None: "shop"}}
    for words, given in {
        "server_settings": create_async_engine("postgresql+asyncpg://h/d", connect_args=settings),
        "search_path": sa.create_engine(f"sqlite:///{tmp_path}/a", execution_options=translated),
        "URL or an Engine": 5,
    }.items():
        with pytest.raises(UsageError, match=words):
            App(databases={"shop": given})
    with pytest.raises(UsageError, match="takes a sessionmaker"):
        App(session_factory=lambda: None)


def test_alembic_leaves_its_tables_alone_and_no_row_is_blamed_for_one(
    make_app, new_database, database_url
):
    app = make_app(new_database("sqlite", migrated=True), databases={"shop": database_url})
    shop, drops = app.engine("shop"), []
    fill(shop)

    @app.job(over=Rows("accounts", db="shop"))
    def job(batch, ctx):
        if drops and drops.pop():
            with sa.create_engine(shop.url, poolclass=sa.NullPool).begin() as other:
                other.exec_driver_sql("DROP TABLE fanfold_receipts")

    app.run(job)
    with shop.connect() as connection:
        for options, would_drop in (({}, True), ({"include_name": include_name}, False)):
            context = MigrationContext.configure(connection, opts=options)
            assert bool(compare_metadata(context, Base.metadata)) is would_drop
    drops.append(True)
    run = app.run(job, threads=1)
    assert (run.items_failed, "fanfold_receipts is missing" in run.error) == (0, True)
    assert app.run(job).state == "succeeded"
    with app.engine().begin() as connection:
        connection.exec_driver_sql("DROP TABLE fanfold_runs")
    with pytest.raises(UsageError, match="fanfold_runs is missing"):
        app.trigger(job)


@pytest.mark.parametrize(
    ("facts", "objection"),
    [
        ({"version": "PostgreSQL 18beta1 on aarch64"}, None),
        ({"version": "8.4.3", "group_replication_single_primary_mode": "ON"}, None),
        ({"version": "11.4.2-MariaDB", "wsrep_on": "OFF"}, None),
        ({"version": "PostgreSQL 13.9 on x86_64"}, "is PostgreSQL 13.9"),
        ({"version": "10.5.27-MariaDB"}, "is MariaDB 10.5"),
        ({"version": "5.7.44-log"}, "is MySQL 5.7"),
        ({"version": "8.0.11-TiDB-v8.5.0"}, "takes no lock"),
        ({"version": "8.0.36-28.1", "wsrep_on": "ON"}, "several nodes"),
        ({"version": "CockroachDB CCL v24.3.1"}, "pg_locks"),
    ],
)
def test_which_servers_are_refused(facts, objection):
    found = servers.objection(facts)
    assert objection in found if objection else found is None


def test_an_old_server_is_refused_at_the_first_connection(app, monkeypatch):
    app.job(name="job")(lambda ctx: None)
    with monkeypatch.context() as patch, pytest.raises(UsageError, match="cannot keep its prom"):
        patch.setattr(servers, "OLDEST", dict.fromkeys(servers.OLDEST, (99,)))
        app.run("job")
    assert app.run("job").id == 1


def test_error_1290_is_a_failover_only_if_it_says_so():
    def error(option):
        return pymysql.OperationalError(1290, f"The server is running with the {option} option")

    assert faults.is_from_demoted_server(error("--super-read-only"))
    assert not faults.is_from_demoted_server(error("--secure-file-priv"))


@pytest.mark.parametrize("kind", ["postgres", "mariadb"])
def test_a_connection_notices_a_host_that_has_vanished(app):
    with app.engine().connect() as connection:
        driver = connection.connection.driver_connection
        number = getattr(driver, "_sock", driver).fileno()
        with socket.fromfd(number, socket.AF_INET, socket.SOCK_STREAM) as line:
            assert line.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
            assert line.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL) == 5


@pytest.mark.parametrize("kind", ["postgres"])
def test_a_worker_whose_sessions_are_renamed_keeps_its_whole_lease(app, start_fleet):
    @sa.event.listens_for(app.engine(), "connect")
    def rename(connection, record):
        connection.execute("SET application_name = 'Supavisor'")
        connection.commit()

    node = start_fleet(app, threads=1, ticker=False, planner=False).node
    [member] = leases.silences(app.store)

    class Silent:
        tag, silence = member.tag, 5

    assert not Sweeper(node)._is_dead(Silent)
    Silent.silence = 21
    assert Sweeper(node)._is_dead(Silent)
