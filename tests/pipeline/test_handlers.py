"""Ordinary handler code that must neither lose a write nor make one twice."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import sqlalchemy as sa
from sqlalchemy import orm

from fanfold import Range, Retry, Rows
from fanfold_workers.sql import statements
from tests.pipeline import bank
from tests.pipeline.bank import holdings, notes

on_sqlite = pytest.mark.parametrize("kind", ["sqlite"])


@pytest.fixture
def holding(app):
    class Holding:
        pass

    orm.registry().map_imperatively(Holding, holdings)
    bank.fill(app.engine(), 20)
    return Holding


def test_threads_of_one_handler_share_its_transaction(app):
    bank.fill(app.engine(), 0)
    together = threading.Barrier(6, timeout=30)

    @sa.event.listens_for(app.engine(), "checkout")
    def connect_slowly(*_):
        if threading.current_thread().name.startswith("helper"):
            time.sleep(0.1)

    @app.job(retry=Retry(attempts=1), timeout=20)
    def fan_out(ctx):
        def note(number):
            together.wait()
            bank.note(ctx, str(number))
            ctx.add("notes")

        with ThreadPoolExecutor(6, "helper") as pool:
            list(pool.map(note, range(60)))

    assert app.run("fan_out").counters == {"notes": 60}
    assert bank.noted(app.engine()) == sorted(map(str, range(60)))


@pytest.mark.parametrize(
    ("kind", "sql"),
    [
        ("postgres", "BEGIN; SELECT ';'; COMMIT;"),
        ("postgres", "SELECT 1; rollback"),
        ("mariadb", "ANALYZE TABLE holdings"),
        ("mariadb", "# tidy\nTRUNCATE holdings"),
        ("mariadb", "SET STATEMENT max_statement_time = 9 FOR TRUNCATE holdings"),
        ("mariadb", "EXECUTE IMMEDIATE 'TRUNCATE holdings'"),
        ("mariadb", "SET SESSION autocommit = 1"),
        ("sqlite", "COMMIT"),
    ],
)
def test_sql_that_would_end_the_transaction_is_refused(app, sql):
    bank.fill(app.engine(), 0)

    @app.job
    def job(ctx):
        bank.note(ctx, "written")
        ctx.session.scalar(sa.text(sql))

    assert "would end the batch's transaction" in app.run("job").error
    assert bank.noted(app.engine()) == []


@pytest.mark.parametrize(
    ("dialect", "sql"),
    [
        ("postgresql", "SELECT 'a; commit', E'\\'; end', 1 AS \"; end\" -- ; commit"),
        ("postgresql", "DO $x$ BEGIN PERFORM 1; END $x$; ROLLBACK TO SAVEPOINT a"),
        ("postgresql", "CREATE PROCEDURE p() BEGIN ATOMIC SELECT 1; END"),
        ("sqlite", "CREATE TRIGGER t AFTER DELETE ON a BEGIN SELECT 1; END"),
        ("mysql", "ANALYZE SELECT 1"),
        ("mysql", "CREATE TEMPORARY TABLE t (n int)"),
    ],
)
def test_sql_that_only_looks_like_it_is_let_through(dialect, sql):
    assert not any(statements.ending_of(each, dialect) for each in statements.each_of(sql, dialect))


@pytest.mark.parametrize(
    ("kind", "enter"),
    [
        ("postgres", "SET LOCAL search_path TO {}"),
        ("postgres", "SET search_path TO {}"),
        ("postgres", "SELECT SET_CONFIG ('search_path', '{}', false)"),
        ("postgres", None),
        ("mariadb", "USE {}"),
    ],
)
def test_a_handler_may_work_in_a_tenants_schema(app, kind, new_database, enter):
    tenant, failures = "tenant", [ValueError("once")]
    with app.engine().begin() as connection:
        if kind == "postgres":
            connection.exec_driver_sql("CREATE SCHEMA tenant")
        else:
            tenant = sa.make_url(new_database(kind)).database
        connection.exec_driver_sql(f"CREATE TABLE {tenant}.notes (note varchar(200))")

    @app.job(over=Range(0, 20), retry=Retry(backoff=0))
    def job(batch, ctx):
        if enter:
            ctx.db.exec_driver_sql(enter.format(tenant))
        else:
            ctx.db.execution_options(schema_translate_map={None: tenant})
        ctx.db.execute(notes.insert(), [{"note": str(n)} for n in batch])
        if failures:
            raise failures.pop()

    assert app.run("job", threads=1).state == "succeeded"
    with app.engine().connect() as connection:
        assert connection.exec_driver_sql(f"SELECT count(*) FROM {tenant}.notes").scalar() == 20


@pytest.mark.parametrize("kind", ["postgres"])
def test_a_deferred_trigger_fires_in_the_tenants_schema(app):
    bank.fill(app.engine(), 1)
    with app.engine().begin() as connection:
        connection.exec_driver_sql(
            "CREATE SCHEMA tenant; CREATE TABLE tenant.notes (note text);"
            "CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql AS "
            "$$ BEGIN INSERT INTO notes VALUES ('seen'); RETURN NULL; END $$;"
            "CREATE CONSTRAINT TRIGGER audit AFTER UPDATE ON holdings "
            "INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION audit()"
        )

    @app.job
    def job(ctx):
        ctx.db.exec_driver_sql("SET LOCAL search_path TO tenant, public")
        ctx.db.execute(holdings.update().values(touched=1))

    assert app.run("job").state == "succeeded"
    with app.engine().connect() as connection:
        assert connection.exec_driver_sql("SELECT note FROM tenant.notes").all() == [("seen",)]


@on_sqlite
def test_half_of_a_with_block_is_never_saved(app, holding):
    @app.job(over=Rows(holding), retry=Retry(attempts=1))
    def job(batch, ctx):
        for row in batch:
            with suppress(LookupError), ctx.session:
                row.touched += 1
                if row.id == 7:
                    raise LookupError
                row.touched += 1

    assert app.run("job").items_failed == 1
    assert bank.touches(app.engine()) == {2: 19, 0: 1}


def test_a_flush_may_fail_in_a_savepoint_of_the_connection(app, holding):
    @app.job(retry=Retry(attempts=1))
    def job(ctx):
        bank.note(ctx, "kept")
        twin = holding()
        twin.id = 1
        with suppress(sa.exc.IntegrityError), ctx.db.begin_nested():
            ctx.session.add(twin)
            ctx.session.flush()

    assert (app.run("job").state, bank.noted(app.engine())) == ("succeeded", ["kept"])


@on_sqlite
def test_what_a_failed_batch_did_to_its_parent_is_forgotten(app, holding):
    failures = [ValueError("once")]

    @app.job(over=Rows(holding).then(lambda parent: Range(0, 2)), retry=Retry(backoff=0))
    def job(batch, ctx):
        if failures:
            ctx.parents[0].touched += 1
            raise failures.pop()

    assert app.run("job", threads=1).state == "succeeded"


@on_sqlite
def test_what_a_sessions_listeners_add_is_saved(app, holding):
    @app.job(over=Rows(holding))
    def job(batch, ctx):
        def audit(session, _):
            for changed in session.dirty:
                copy = holding()
                copy.id, copy.touched = 100 + changed.id, 2
                session.add(copy)

        sa.event.listen(ctx.session, "after_flush", audit)
        for row in batch:
            row.touched += 1

    assert app.run("job").state == "succeeded"
    assert bank.touches(app.engine()) == {1: 20, 2: 20}


def close_each_time(ctx, row):
    with ctx.session as session:
        row.touched += 1
        session.commit()


def try_a_savepoint(ctx, row):
    with suppress(LookupError), ctx.db.begin_nested():
        ctx.session.flush()  # as any query of the session does
        raise LookupError
    row.touched += 1


@pytest.mark.parametrize("change", [close_each_time, try_a_savepoint])
def test_changes_to_the_batchs_objects_are_saved(app, holding, change):
    app.job(name="job", over=Rows(holding))(lambda batch, ctx: [change(ctx, row) for row in batch])
    assert app.run("job", threads=1).state == "succeeded"
    assert bank.touches(app.engine()) == {1: 20}


@on_sqlite
def test_a_change_to_a_parent_is_refused_and_not_dropped(app, holding):
    @app.job(over=Rows(holding).then(lambda parent: Range(0, 2)))
    def job(batch, ctx):
        ctx.parents[0].touched += 1

    assert "changed a Holding of ctx.parents" in app.run("job").error


@on_sqlite
def test_a_generator_behind_a_decorator_does_not_count_as_done(app):
    def lazy(batch, ctx):
        yield

    app.job(name="job", over=Range(0, 5))(lambda batch, ctx: lazy(batch, ctx))
    run = app.run("job")
    assert run.items_done == 0 and "returned a generator" in run.error
