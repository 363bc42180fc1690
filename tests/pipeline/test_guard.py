"""A batch overwrites nobody, meets none of its own rows, and cannot be starved."""

import threading
import time
import uuid
from contextlib import contextmanager, suppress

import pytest
import sqlalchemy as sa
from sqlalchemy import orm

from fanfold import Range, Retry, Rows
from fanfold_workers.sql import statements
from tests.waiting import wait_until

on_servers = pytest.mark.parametrize("kind", ["postgres", "mariadb"])
on_postgres = pytest.mark.parametrize("kind", ["postgres"])
ONCE = Retry(attempts=1)


class Base(orm.DeclarativeBase):
    pass


class Owner(Base):
    __tablename__ = "owners"
    id = sa.Column(sa.Integer, primary_key=True, autoincrement=False)
    cents = sa.Column(sa.Integer, nullable=False, default=0)


class Wallet(Base):
    __tablename__ = "wallets"
    id = sa.Column(sa.Integer, primary_key=True)
    owner_id = sa.Column(sa.ForeignKey("owners.id"), index=True)
    cents = sa.Column(sa.Integer, nullable=False, default=0)
    owner = orm.relationship(Owner)


owners, wallets = Owner.__table__, Wallet.__table__
log = sa.Table("log", Base.metadata, sa.Column("id", sa.Integer), sa.Column("cents", sa.Integer))


class Outside:
    """The application, on connections of its own."""

    def __init__(self, url):
        self.engine = sa.create_engine(url)
        self._done = set()

    def execute(self, statement, *parameters):
        with self.engine.begin() as connection:
            statement = sa.text(statement) if isinstance(statement, str) else statement
            result = connection.execute(statement, *parameters)
            return result.all() if result.returns_rows else None

    def fill(self, count):
        Base.metadata.create_all(self.engine)
        self.execute(owners.insert(), [{"id": n} for n in range(1, count + 1)])
        self.execute(wallets.insert(), [{"owner_id": n} for n in range(1, count + 1)])

    def once(self, statement):
        if str(statement) not in self._done:
            self._done.add(str(statement))
            self.execute(statement)

    def cents(self, table):
        return [cents for (cents,) in self.execute(sa.select(table.c.cents).order_by(table.c.id))]

    @contextmanager
    def depositing(self, table):
        """Into row 1, as fast as it can. Yields a list with an entry for each deposit."""
        deposits, is_over = [], threading.Event()

        def deposit():
            while not is_over.wait(0.002):
                self.execute(deposit_to(table))
                deposits.append(100)

        thread = threading.Thread(target=deposit)
        thread.start()
        try:
            yield deposits
        finally:
            is_over.set()
            thread.join()


def deposit_to(table):
    return table.update().where(table.c.id == 1).values(cents=table.c.cents + 100)


@pytest.fixture(params=["direct", "pooled"])
def each_way(request, kind, monkeypatch):
    """Behind a pooler the guard compares under locks, which works on the others too."""
    if request.param == "pooled" and kind != "sqlite":
        monkeypatch.setattr("fanfold_workers.sql.guard.is_pooled", lambda connection: True)


@pytest.fixture
def outside(database_url):
    outside = Outside(database_url)
    outside.fill(3)
    yield outside
    outside.engine.dispose()


def add_to_own_row(wallet, ctx, think):
    think()
    wallet.cents += 1


def add_to_loaded_owner(wallet, ctx, think):
    owner = wallet.owner
    think()
    owner.cents += 1


def add_to_what_sql_gave(sql):
    def add(wallet, ctx, think):
        cents = ctx.db.scalar(sa.text(sql), {"id": wallet.owner_id})
        think()
        write = sa.text("UPDATE owners SET cents = :cents WHERE id = :id")
        ctx.db.execute(write, {"cents": cents + 1, "id": wallet.owner_id})

    return add


JOINED = sa.select(Wallet).options(orm.joinedload(Wallet.owner))
HOT_ROWS = {
    "own row": (Rows(Wallet), add_to_own_row, wallets),
    "lazy": (Rows(Wallet), add_to_loaded_owner, owners),
    "joinedload": (Rows(JOINED, lock=True), add_to_loaded_owner, owners),
    "text": (
        Rows(wallets),
        add_to_what_sql_gave("SELECT cents FROM owners WHERE id = :id"),
        owners,
    ),
    "sum": (
        Rows(wallets),
        add_to_what_sql_gave("SELECT max(cents) FROM owners WHERE id = :id"),
        owners,
    ),
}


@pytest.mark.usefixtures("each_way")
@pytest.mark.parametrize("case", HOT_ROWS)
def test_a_row_that_is_written_all_the_time_loses_nothing_and_starves_nobody(app, outside, case):
    source, add, table = HOT_ROWS[case]

    @app.job(over=source, retry=ONCE)
    def pay(batch, ctx):
        for wallet in batch:
            add(wallet, ctx, lambda: time.sleep(0.03))

    with outside.depositing(table) as deposits:
        assert app.run("pay", threads=1).state == "succeeded"
    assert outside.cents(table) == [sum(deposits) + 1, 1, 1]


@on_servers
def test_a_handler_that_has_not_written_holds_no_lock(app, outside):
    @app.job(over=Rows(Wallet), retry=ONCE)
    def pay(batch, ctx):
        for wallet in batch:
            outside.execute(wallets.select().with_for_update(nowait=True).filter_by(id=wallet.id))
            wallet.cents += 1

    assert app.run("pay", threads=1).state == "succeeded"
    assert outside.cents(wallets) == [1, 1, 1]


@on_servers
def test_with_no_other_writer_no_batch_is_done_twice(app, outside, each_way):
    calls = []

    @app.job(over=Rows(JOINED), retry=ONCE)
    def pay(batch, ctx):
        for wallet in batch:
            calls.append(wallet.id)
            wallet.cents = wallet.owner.cents = 1
            ctx.session.flush()
            ctx.db.execute(log.insert(), {"cents": ctx.db.scalar(sa.func.sum(wallets.c.cents))})

    assert app.run("pay", threads=1).state == "succeeded"
    assert calls == [1, 2, 3]


@on_servers
def test_a_plain_job_is_guarded_too(app, outside):
    @app.job(retry=ONCE)
    def double(ctx):
        read = ctx.db.execute(wallets.select()).all()
        outside.once(deposit_to(wallets))
        for wallet in read:
            ctx.db.execute(wallets.update().filter_by(id=wallet.id).values(cents=wallet.cents * 2))

    assert app.run("double").state == "succeeded"
    assert outside.cents(wallets) == [200, 0, 0]


@on_servers
def test_a_count_that_keeps_changing_does_not_keep_a_job_from_its_end(app, outside):
    @app.job(retry=ONCE)
    def tidy(ctx):
        ctx.db.scalar(sa.func.sum(wallets.c.cents))
        outside.execute(deposit_to(wallets))
        ctx.db.execute(wallets.delete().where(wallets.c.id > 2))

    assert app.run("tidy").state == "succeeded"
    assert outside.cents(wallets)[1:] == [0]


def test_a_row_that_joins_a_group_after_its_sum_is_not_marked_unseen(app, outside):
    total = sa.func.sum(wallets.c.cents).label("cents")

    @app.job(over=Rows(sa.select(wallets.c.owner_id, total).group_by(wallets.c.owner_id)))
    def settle(batch, ctx):
        ctx.add("settled", sum(int(group.cents) for group in batch))
        outside.once(wallets.insert().values(owner_id=1, cents=100))
        ctx.db.execute(wallets.delete().where(batch.where))

    assert app.run("settle", threads=1).counters == {"settled": 100}
    assert outside.cents(wallets) == []


def test_a_parent_is_written_as_it_was_seen(app, outside, each_way):
    @app.job(over=Rows(owners).then(lambda owner: Range(0, 3)), batch_size=1, retry=ONCE)
    def count(batch, ctx):
        [owner] = ctx.parents
        outside.once(deposit_to(owners))
        ctx.db.execute(owners.update().filter_by(id=owner.id).values(cents=owner.cents + 1))

    assert app.run("count").state == "succeeded"
    assert outside.cents(owners) == [103, 3, 3]


SET_BALANCE = "UPDATE wallets SET cents = NEW.cents WHERE id = NEW.id"


def test_a_write_by_a_trigger_is_guarded(app, kind, outside):
    trigger = "CREATE TRIGGER post AFTER INSERT ON log FOR EACH ROW"
    if kind == "postgres":
        body = f"BEGIN {SET_BALANCE}; RETURN NULL; END"
        outside.execute(f"CREATE FUNCTION post() RETURNS trigger LANGUAGE plpgsql AS '{body}'")
    run = "EXECUTE FUNCTION post()" if kind == "postgres" else f"BEGIN {SET_BALANCE}; END"
    outside.execute(f"{trigger} {run}")

    @app.job(over=Rows(wallets), retry=ONCE)
    def pay(batch, ctx):
        outside.once(deposit_to(wallets))
        ctx.db.execute(log.insert(), [{"id": each.id, "cents": each.cents + 1} for each in batch])

    assert app.run("pay", threads=1).state == "succeeded"
    assert outside.cents(wallets) == [101, 1, 1]


@on_servers
@pytest.mark.parametrize("way", ["view", "driver", "replica"])
def test_a_write_back_is_guarded_however_the_row_is_named(database_url, make_app, outside, way):
    other_url = sa.make_url(database_url).update_query_dict({"connect_timeout": "9"})
    app = make_app(database_url, databases={"primary": database_url, "replica": other_url})
    outside.execute("CREATE VIEW purses AS SELECT * FROM wallets")
    source = Rows(wallets, db="replica" if way == "replica" else None)

    @app.job(over=source, writes_to="primary", retry=ONCE)
    def pay(batch, ctx):
        outside.once(deposit_to(wallets))
        run = ctx.db.connection.cursor().execute if way == "driver" else ctx.db.exec_driver_sql
        for each in batch:
            table = "purses" if way == "view" else "wallets"
            run(f"UPDATE {table} SET cents = {each.cents + 1} WHERE id = {each.id}")

    assert app.run("pay", threads=1).state == "succeeded"
    assert outside.cents(wallets) == [101, 1, 1]


def test_an_object_that_was_deleted_meanwhile_is_not_blamed(app, kind, outside):
    @app.job(over=Rows(Wallet), retry=ONCE)
    def pay(batch, ctx):
        if kind != "sqlite":  # where the batch has been the one writer since its read
            outside.once(wallets.delete().filter_by(id=1))
        for wallet in batch:
            wallet.cents += 1

    assert app.run("pay", threads=1).state == "succeeded"
    assert set(outside.cents(wallets)) == {1}


@on_postgres
def test_a_migration_that_waits_for_the_batch_does_not_hang_its_check(app, outside, monkeypatch):
    monkeypatch.setattr("fanfold_workers.sql.comparing._PATIENCE_SECONDS", 0.2)
    migration = threading.Thread(target=outside.execute, args=["LOCK TABLE wallets"])
    waiting = "SELECT 1 FROM pg_locks WHERE NOT granted AND relation = 'wallets'::regclass"

    @app.job(over=Rows(wallets), retry=ONCE)
    def pay(batch, ctx):
        for each in batch:
            ctx.db.execute(wallets.update().filter_by(id=each.id).values(cents=each.cents + 1))
        if not migration.ident:
            migration.start()
            wait_until(lambda: outside.execute(waiting))

    assert app.run("pay", threads=1).state == "succeeded"
    assert outside.cents(wallets) == [1, 1, 1]


def test_a_change_to_an_object_from_another_database_is_refused(new_database, make_app, outside):
    own = new_database("sqlite")
    app = make_app(own, databases={"far": outside.engine.url, "own": own})

    @app.job(over=Rows(JOINED, db="far"), writes_to="own")
    def pay(batch, ctx):
        for wallet in batch:
            wallet.owner.cents += 1

    assert "was read from another database" in app.run("pay").error


@pytest.mark.parametrize("leaves_source", [False, True])
def test_a_handler_that_moves_its_rows_along_the_walk(app, outside, leaves_source):
    @app.job(over=Rows(wallets, by="cents", where=wallets.c.cents < (1 if leaves_source else 99)))
    def promote(batch, ctx):
        ctx.db.execute(wallets.update().where(batch.where).values(cents=wallets.c.cents + 1))

    run = app.run("promote")
    assert outside.cents(wallets) == [int(leaves_source)] * 3
    assert leaves_source or "Take it out of by=" in run.error


@pytest.mark.parametrize("where", [lambda n: wallets.c.owner_id == n, lambda n: f"owner_id = {n}"])
@pytest.mark.parametrize("heir", [2, 3])
def test_rows_may_go_only_to_a_parent_that_is_not_in_the_source(app, outside, where, heir):
    leaving = Rows(owners, where=owners.c.id < 3)

    @app.job(over=leaving.then(lambda owner: Rows(wallets, where=where(owner.id))))
    def hand_over(batch, ctx):
        moved = wallets.update().where(batch.where, wallets.c.owner_id != heir)
        ctx.db.execute(moved.values(owner_id=heir, cents=wallets.c.cents + 1))

    run = app.run("hand_over")
    assert outside.cents(wallets) == ([0, 0, 0] if heir == 2 else [1, 1, 0])
    assert heir == 3 or "another parent" in run.error


def test_a_handler_may_not_move_rows_outside_its_batch_either(app, outside):
    @app.job(over=Rows(wallets, by="cents"), batch_size=1)
    def reward_next(batch, ctx):
        next_one = wallets.update().filter_by(id=batch[0].id % 3 + 1)
        ctx.db.execute(next_one.values(cents=wallets.c.cents + 1))

    assert "Take it out of by=" in app.run("reward_next").error
    assert outside.cents(wallets) == [0, 0, 0]


@on_servers
def test_what_follows_a_copy_and_its_delete_happens_once(app, outside):
    mails = []

    @app.job(retry=ONCE)
    def archive(ctx):
        ctx.db.exec_driver_sql("INSERT INTO log SELECT id, cents FROM wallets")
        ctx.db.execute(wallets.delete())
        mails.append("archived")

    assert app.run("archive").state == "succeeded"
    assert (mails, outside.cents(log)) == (["archived"], [0, 0, 0])


def test_a_whole_row_may_be_written_back(app, outside):
    @app.job(over=Rows(wallets, by="owner_id"))
    def pay(batch, ctx):
        for each in batch:
            ctx.db.execute(wallets.update().filter_by(id=each.id), each._asdict() | {"cents": 1})

    assert app.run("pay").state == "succeeded"


@pytest.mark.parametrize("where", [None, "NOT is_copy"])
def test_rows_that_a_handler_adds_to_its_source_are_never_met(app, where):
    key, is_copy = (
        sa.Column("id", sa.String(36), primary_key=True),
        sa.Column("is_copy", sa.Boolean),
    )
    tickets = sa.Table("tickets", sa.MetaData(), key, is_copy)
    tickets.create(app.engine())
    with app.engine().begin() as connection:
        connection.execute(tickets.insert(), [{"id": f"z{n}", "is_copy": False} for n in range(9)])

    @app.job(over=Rows(tickets, where=where))
    def copy(batch, ctx):
        copies = [{"id": str(uuid.uuid4()), "is_copy": True} for _ in batch]
        ctx.db.execute(tickets.insert(), copies)

    run = app.run("copy")
    with app.engine().connect() as connection:
        assert len(connection.execute(tickets.select()).all()) == (18 if where else 9)
    assert where or "Leave them out with where=" in run.error


def test_a_row_may_be_added_to_the_batchs_own_group(app, outside):
    groups = sa.select(wallets.c.owner_id, sa.func.count()).group_by(wallets.c.owner_id)

    @app.job(over=Rows(groups))
    def accrue(batch, ctx):
        ctx.db.execute(wallets.insert(), [{"owner_id": each[0], "cents": 1} for each in batch])

    assert app.run("accrue").state == "succeeded"
    assert outside.cents(wallets) == [0, 0, 0, 1, 1, 1]


@pytest.mark.parametrize(
    ("sql", "changes", "inserts"),
    [
        ('UPDATE ONLY bank."Wallets" AS w SET cents = 1', {"wallets"}, set()),
        ("WITH gone AS (DELETE FROM a RETURNING *) INSERT INTO b SELECT * FROM gone", {"a"}, {"b"}),
        ("INSERT INTO a (n) VALUES (1) ON CONFLICT (n) DO UPDATE SET n = 2", {"a"}, {"a"}),
        ("INSERT INTO a (n) VALUES (replace('update b', 'x', 'y'))", set(), {"a"}),
        ("MERGE INTO a USING b ON true WHEN MATCHED THEN DELETE", {"a"}, {"a"}),
        ("REPLACE INTO a VALUES (1)", {"a"}, {"a"}),
        ("SELECT * FROM a FOR UPDATE -- delete from b", set(), set()),
    ],
)
def test_the_tables_that_a_statement_writes(sql, changes, inserts):
    statement = statements.parse(sql, "postgresql")
    tables = {"a", "b", "wallets"}
    assert (statement.changes & tables, statement.inserts & tables) == (changes, inserts)


@on_servers
def test_a_counter_goes_back_with_a_savepoint_of_the_session(app, outside):
    @app.job(over=Range(0, 20))
    def pay(batch, ctx):
        for n in batch:
            with suppress(LookupError), (ctx.db if n % 2 else ctx.session).begin_nested():
                ctx.add("paid")
                ctx.db.execute(log.insert(), {"id": n, "cents": 1})
                if n % 5 == 0:
                    raise LookupError

    assert app.run("pay").counters == {"paid": 16}
    assert outside.cents(log) == [1] * 16


def test_an_empty_list_of_rows_writes_nothing(app, outside):
    @app.job
    def pay(ctx):
        ctx.db.execute(log.insert(), [])
        ctx.session.execute(sa.insert(Wallet), [])
        ctx.db.execute(sa.text("INSERT INTO log (id) VALUES (:id)"), [])

    assert app.run("pay").state == "succeeded"
    assert (outside.cents(log), outside.cents(wallets)) == ([], [0, 0, 0])


@pytest.mark.parametrize("kind", ["mariadb"])
def test_a_table_that_cannot_roll_back_is_refused(app, outside):
    outside.execute("ALTER TABLE log ENGINE=MyISAM")
    app.job(name="pay")(lambda ctx: ctx.db.execute(log.insert(), {"cents": 1}) and None)
    assert "ALTER TABLE log ENGINE=InnoDB" in app.run("pay").error
    assert outside.cents(log) == []


@on_servers
def test_a_commit_that_cannot_be_refused_fails_the_run(app, kind, outside):
    if kind == "mariadb":
        outside.execute("CREATE PROCEDURE save() COMMIT")

    @app.job
    def pay(ctx):
        ctx.db.execute(log.insert(), {"cents": 1})
        ctx.db.exec_driver_sql("CALL save()") if kind == "mariadb" else ctx.db.connection.commit()

    assert "take the COMMIT out" in app.run("pay").error
    assert outside.cents(log) == [1]


@on_postgres
def test_a_handler_may_take_a_tenants_role(app, outside):
    @app.job(over=Rows(wallets), retry=ONCE)
    def pay(batch, ctx):
        ctx.db.exec_driver_sql("SET LOCAL ROLE pg_read_all_data")
        ctx.add("seen", ctx.db.scalar(sa.select(sa.func.count()).where(batch.where)))

    assert app.run("pay").counters == {"seen": 3}


def run_all(ctx, script):
    """Returns the last statement's result."""
    return [ctx.db.execute(sa.text(sql)) for sql in script.split(";")][-1]


SELECT = "SELECT cents FROM wallets WHERE id = 1"
WRITE = "UPDATE wallets SET cents = {} + 1 WHERE id = 1"
TEMPORARY = "CREATE TEMPORARY TABLE IF NOT EXISTS chosen"
UPSERT = "INSERT INTO wallets (id, cents) VALUES (1, {} + 1)"
# What runs before the deposit, and then what writes back the value that came last.
WRITE_BACKS = {
    "after a temporary table": (f"{TEMPORARY} (id int, cents int); {SELECT}", WRITE),
    "joined to a temporary table": (
        f"{TEMPORARY} AS SELECT 1 AS id; SELECT cents FROM wallets JOIN chosen USING (id)",
        WRITE,
    ),
    "copied": (
        "INSERT INTO log SELECT id, cents FROM wallets WHERE id = 1; SELECT 0",
        WRITE.format("(SELECT cents FROM log)"),
    ),
    "in a savepoint": (
        f"UPDATE wallets SET cents = 0 WHERE id = 2; SAVEPOINT a; {SELECT}",
        f"ROLLBACK TO SAVEPOINT a; {WRITE}",
    ),
    "postgres with the time": (
        "SELECT cents, now() FROM wallets WHERE id = 1",
        f"{UPSERT} ON CONFLICT (id) DO UPDATE SET cents = excluded.cents",
    ),
    "postgres locking another table": (
        "SELECT w.cents FROM wallets w JOIN owners o USING (id) WHERE id = 1 FOR UPDATE OF o",
        WRITE,
    ),
    "postgres truncated": (SELECT, f"TRUNCATE wallets; {UPSERT}"),
    "mariadb without INTO": (SELECT, "REPLACE wallets (id, cents) VALUES (1, {} + 1)"),
    "mariadb variable": (f"{SELECT} INTO @cents; SELECT 0", WRITE.format("@cents")),
}


@pytest.mark.parametrize(
    ("kind", "case"),
    [
        (kind, case)
        for kind, other in [("postgres", "mariadb"), ("mariadb", "postgres")]
        for case in WRITE_BACKS
        if not case.startswith(other)
    ],
)
def test_a_write_back_is_guarded_however_the_value_was_read(app, outside, case):
    read, write = WRITE_BACKS[case]
    deposit = threading.Thread(target=outside.execute, args=[deposit_to(wallets)])

    @app.job(retry=ONCE)
    def pay(ctx):
        cents = run_all(ctx, read).scalar()
        if not deposit.ident:
            deposit.start()
            deposit.join(0.2)  # it may have to wait for this batch's lock
        run_all(ctx, write.format(cents))

    assert app.run("pay").state == "succeeded"
    deposit.join()
    assert outside.cents(wallets)[0] == 101


@on_servers
def test_locks_that_go_with_a_savepoint_are_not_relied_on(app, outside, each_way):
    @app.job(over=Rows(wallets, where=wallets.c.id == 1), retry=ONCE)
    def pay(batch, ctx):
        [wallet] = batch
        with ctx.db.begin_nested() as savepoint:
            run_all(ctx, "UPDATE wallets SET cents = 0")
            savepoint.rollback()
        if not deposit.ident:
            deposit.start()
            deposit.join(0.2)  # it may have to wait for this batch's lock
        run_all(ctx, WRITE.format(wallet.cents))

    deposit = threading.Thread(target=outside.execute, args=[deposit_to(wallets)])
    assert app.run("pay").state == "succeeded"
    deposit.join()
    assert outside.cents(wallets) == [101, 0, 0]


@on_servers
def test_a_value_that_a_function_gave_is_guarded(app, kind, outside):
    body = f"STABLE LANGUAGE sql AS '{SELECT}'" if kind == "postgres" else f"RETURN ({SELECT})"
    outside.execute(f"CREATE FUNCTION balance() RETURNS int {body}")

    @app.job(retry=ONCE)
    def pay(ctx):
        cents = ctx.db.scalar(sa.func.balance())
        outside.once(deposit_to(wallets))
        run_all(ctx, WRITE.format(cents))

    assert app.run("pay").state == "succeeded"
    assert outside.cents(wallets) == [101, 0, 0]


@on_servers
def test_a_job_that_changes_nothing_that_it_read_is_not_done_again(app, outside):
    calls = []

    @app.job(retry=ONCE)
    def tidy(ctx):
        calls.append(ctx.db.scalar(sa.func.sum(owners.c.cents)))
        run_all(ctx, "INSERT INTO log SELECT id, cents FROM owners; DELETE FROM wallets")
        ctx.db.execute(owners.select()).all()
        outside.execute(owners.select().with_for_update(nowait=True))
        outside.once(deposit_to(owners))

    assert (app.run("tidy").state, calls) == ("succeeded", [0])


@on_servers
def test_a_streamed_answer_arrives_whole(app, outside):
    @app.job
    def count(ctx):
        query = sa.select(sa.func.abs(wallets.c.cents)).execution_options(yield_per=2)
        ctx.add("rows", len(ctx.db.execute(query).all()))

    assert app.run("count").counters == {"rows": 3}


@pytest.mark.parametrize("leaves_filter", [False, True])
def test_groups_cannot_be_matched_after_their_rows_left_the_filter(app, outside, leaves_filter):
    groups = sa.select(wallets.c.owner_id).where(wallets.c.cents < 10).group_by(wallets.c.owner_id)

    @app.job(over=Rows(groups))
    def bill(batch, ctx):
        for cents in (10 if leaves_filter else 1, 20):
            ctx.db.execute(wallets.update().where(batch.where).values(cents=cents))

    run = app.run("bill")
    assert outside.cents(wallets) == [0 if leaves_filter else 20] * 3
    assert not leaves_filter or "in the last statement" in run.error
