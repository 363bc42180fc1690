"""`rehearse` compares every table before and after, so each call here is also that check."""

import threading
from contextlib import suppress

import pytest
import sqlalchemy as sa
from sqlalchemy.orm import sessionmaker

from fanfold import Range, Rows
from fanfold.rehearsal.sampling import Stopped
from tests.rehearsal.conftest import accounts, contents, fill, ledger

WRITE = "UPDATE accounts SET cents = -1 WHERE id = 5"


def through_ctx(ctx):
    ctx.db.exec_driver_sql(WRITE)
    ctx.db.commit()


def by_sql(ctx):
    ctx.db.exec_driver_sql(WRITE)
    ctx.db.exec_driver_sql("COMMIT")


def on_the_driver(ctx):
    driver = ctx.db.connection.driver_connection
    driver.cursor().execute(WRITE)
    driver.commit()


def whatever_happens(ctx):
    driver = ctx.db.connection.driver_connection
    for end in (driver.commit, lambda: driver.cursor().execute("COMMIT")) * 2:
        try:
            driver.cursor().execute(WRITE)
            end()
        except Exception:
            with suppress(Exception):
                driver.rollback()


def test_a_handler_that_commits_fails_and_the_connections_stay_fit(app, rehearse):
    for handler in (through_ctx, by_sql, on_the_driver, whatever_happens):
        assert rehearse(handler).has_failed, handler
    job = app.job(name="real")(lambda ctx: ctx.insert(ledger, [{"account": 1}]))
    assert rehearse(job).tables[0].inserted == 1
    assert app.run(job).state == "succeeded"


def test_ddl_is_undone_or_refused(kind, rehearse):
    def create(ctx):
        ctx.db.exec_driver_sql(WRITE)
        ctx.db.exec_driver_sql("CREATE TABLE made (id int)")

    def create_unseen(ctx):
        ctx.db.exec_driver_sql(WRITE)
        ctx.db.connection.cursor().execute("CREATE TABLE made (id int)")

    for handler in (create, create_unseen):
        assert rehearse(handler).has_failed == (kind == "mariadb")


@pytest.mark.parametrize("kind", ["mariadb"])
def test_procedures_and_tables_without_transactions(app, rehearse):
    def calling(sql):
        return rehearse(lambda ctx: ctx.db.exec_driver_sql(sql))

    with app.engine().begin() as connection:
        connection.exec_driver_sql(f"CREATE OR REPLACE PROCEDURE pay() BEGIN {WRITE}; COMMIT; END")
        connection.exec_driver_sql("CREATE OR REPLACE PROCEDURE note() INSERT audit VALUES (1)")
    assert calling("CALL pay()").has_failed
    with app.engine().begin() as connection:
        connection.exec_driver_sql("CREATE TABLE audit (id int) ENGINE=MyISAM")
    assert "cannot roll back" in calling("INSERT INTO audit VALUES (1)").error
    assert "cannot roll back" in calling("CALL note()").error
    unseen = rehearse(lambda ctx: ctx.db.connection.cursor().execute("INSERT audit VALUES (1)"))
    assert "no transactions" in unseen.error


@pytest.mark.parametrize("kind", ["postgres"])
def test_writes_past_the_batchs_transaction_are_refused(app, rehearse):
    own_engine = sa.create_engine(app.engine().url, poolclass=sa.NullPool)
    other = app.job(name="other")(lambda ctx: None)
    app.job_row(other)

    def write(*_):
        with own_engine.begin() as connection:
            connection.exec_driver_sql(WRITE)

    async def write_awaited(*_):
        write()

    reports = [
        rehearse(write),
        rehearse(lambda ctx: app.trigger(other)),
        rehearse(lambda batch, ctx: None, over=write),
        rehearse(lambda batch, ctx: None, over=Range(0, 3).map(write)),
        rehearse(lambda batch, ctx: None, over=Range(0, 3).map(write_awaited)),
    ]
    assert all("outside its batch's transaction" in each.error for each in reports)
    assert not rehearse(lambda ctx: app.trigger(other, db=ctx.db)).has_failed
    moving = sa.text("SELECT setval('ledger_id_seq', 1)")
    assert "setval" in rehearse(lambda ctx: ctx.db.execute(moving)).error
    write()  # which is refused only during a dry run


@pytest.mark.parametrize("kind", ["postgres", "mariadb"])
def test_a_query_that_writes_on_another_engine_is_refused(app, rehearse, kind):
    own_engine = sa.create_engine(app.engine().url, poolclass=sa.NullPool)

    def send(sql):
        with own_engine.begin() as connection:
            connection.exec_driver_sql(sql)

    def create(name, first, result):
        start = f"CREATE FUNCTION {name}() RETURNS int"
        body = f"BEGIN {first} RETURN {result}; END"
        send(f"{start} LANGUAGE plpgsql AS $$ {body} $$" if is_postgres else f"{start} {body}")

    is_postgres = kind == "postgres"
    create("pay", f"{WRITE};", "1")
    create("pay_all", "", "pay()")
    create("fee", "", "1")
    writes = ["SELECT pay()", "SELECT pay_all()"]
    writes += ["SELECT 1 AS n INTO copied", "SELECT setval('ledger_id_seq', 1)"] * is_postgres
    for sql in writes:
        assert "outside its batch's" in rehearse(lambda ctx, sql=sql: send(sql)).error
    assert not rehearse(lambda ctx: send("SELECT fee(), count(*) FROM ledger")).has_failed


@pytest.mark.parametrize("kind", ["postgres"])
def test_a_trigger_of_a_job_that_is_not_stored_says_so(app, rehearse):
    other = app.job(name="other")(lambda ctx: None)
    assert "new to the database" in rehearse(lambda ctx: app.trigger(other, db=ctx.db)).error


@pytest.mark.parametrize("kind", ["sqlite"])
def test_no_listener_hears_of_a_commit(database_url, make_app):
    sessions, heard = sessionmaker(), []
    sa.event.listen(sessions, "after_commit", heard.append)
    app = make_app(database_url, session_factory=sessions)
    fill(app.engine())

    @app.job
    def pay(ctx):
        ctx.session.execute(sa.text(WRITE))
        ctx.session.commit()

    assert app.run(pay, dry_run=True).tables[0].updated == 1
    assert not heard
    app.run(pay)
    assert heard


@pytest.mark.parametrize("kind", ["postgres", "mariadb"])
def test_it_lets_go_of_a_row_that_the_application_waits_for(app):
    fill(app.engine())
    is_locked, is_written = threading.Event(), threading.Event()

    @app.job
    def slow(ctx):
        ctx.db.exec_driver_sql(WRITE)
        is_locked.set()
        assert is_written.wait(20)

    def deposit():
        is_locked.wait(20)
        with app.engine().begin() as connection:
            connection.execute(accounts.update().filter_by(id=5).values(cents=accounts.c.cents + 1))
        is_written.set()

    threading.Thread(target=deposit).start()
    report = app.run(slow, dry_run=True)
    assert is_written.is_set() and report.seconds < 10
    assert "waited for its locks" in report.notes[0]
    assert "(5, 51, None)" in contents(app.engine())["accounts"]


def test_stopping_it_frees_its_locks_while_the_handler_hangs(app):
    fill(app.engine())
    before, is_locked, released = contents(app.engine()), threading.Event(), threading.Event()

    @app.job(over=Rows(accounts))
    def hang(batch, ctx):
        ctx.db.exec_driver_sql(WRITE)
        is_locked.set()
        released.wait(30)

    def watch(_):
        if is_locked.is_set():
            raise Stopped("Enough.")

    assert app.run(hang, dry_run=True, watch=watch).notes == ["Enough."]
    with app.engine().begin() as connection:
        connection.execute(accounts.update().filter_by(id=5, cents=50).values(cents=50))
    released.set()
    assert contents(app.engine()) == before
