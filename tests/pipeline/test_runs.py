"""A run from trigger to end: every row once, and one ending."""

import threading
from decimal import Decimal
from time import sleep

import pytest
import sqlalchemy as sa
from pydantic import BaseModel, SecretStr
from sqlalchemy import orm

from fanfold import Items, Range, Rows, UsageError
from fanfold_shared.sources import Walk
from fanfold_shared.store.work import claiming
from fanfold_shared.store.work.shards import Owner
from tests.pipeline import bank
from tests.pipeline.bank import holdings
from tests.waiting import wait_until


def define_accrue(app, **options):
    @app.job(**{"over": Rows(holdings, by=["account"]), **options})
    def accrue(batch, ctx):
        bank.touch(batch, ctx)

    @accrue.on_success
    def close(ctx):
        bank.note(ctx, f"closed {ctx.counters['rows']}")


def test_a_skewed_table_is_done_once_in_this_process(app):
    bank.fill(app.engine(), 30_000)
    define_accrue(app)
    run = app.run("accrue")
    assert (run.state, run.items_done, run.items_failed) == ("succeeded", 30_000, 0)
    assert run.counters == {"rows": 30_000}
    assert bank.touches(app.engine()) == {1: 30_000}
    assert bank.noted(app.engine()) == ["closed 30000"]


def test_a_fleet_does_it_over_rabbitmq(database_url, broker_url, make_app, start_fleet):
    app = make_app(database_url, broker_url)
    bank.fill(app.engine(), 5_000)
    define_accrue(app)
    start_fleet(app)
    start_fleet(app)
    run = app.trigger("accrue").wait(60)
    assert (run.state, run.items_done) == ("succeeded", 5_000)
    assert bank.touches(app.engine()) == {1: 5_000}

    before = bank.shards_of(app, run)
    app.store.transport.publish("work.default", [shard.id for shard in before] + [10**15])
    app.trigger("accrue").wait(60)  # its messages come after those
    assert bank.shards_of(app, run) == before
    assert bank.noted(app.engine()) == ["closed 5000"] * 2


@pytest.mark.parametrize("rows, where", [(0, None), (50, holdings.c.id < 0)])
def test_no_rows_is_a_success(app, rows, where):
    bank.fill(app.engine(), rows)
    define_accrue(app, over=Rows(holdings, where=where))
    assert app.run("accrue").state == "succeeded"
    assert bank.noted(app.engine()) == ["closed 0"]


def test_a_handler_may_change_what_where_selects_on(app):
    bank.fill(app.engine(), 1_000)
    define_accrue(app, over=Rows(holdings, where=holdings.c.touched == 0), batch_size=30)
    assert app.run("accrue").items_done == 1_000
    assert bank.touches(app.engine()) == {1: 1_000}


def test_a_table_that_grows_and_shrinks_does_not_keep_the_run_alive(app):
    bank.fill(app.engine(), 600)

    @app.job(over=Rows(holdings, by="account"), batch_size=20, concurrency=1)
    def breed(batch, ctx):
        bank.touch(batch, ctx)
        born = [{"id": row.id + 10_000, "account": row.account} for row in batch]
        ctx.db.execute(holdings.insert(), born)
        ctx.db.execute(holdings.delete().where(holdings.c.id == 599))

    assert app.run("breed").state == "succeeded"
    assert bank.touches(app.engine()) == {1: 599, 0: 599}


def test_sparse_ids_make_few_shards(app, steady_planner):
    bank.metadata.create_all(app.engine())
    ids = [*range(1, 5_001), *range(6 * 10**17, 6 * 10**17 + 5_000)]
    with app.engine().begin() as connection:
        connection.execute(holdings.insert(), [{"id": each} for each in ids])

    @app.job(over=Rows("holdings"), concurrency=1)
    def add_ids(batch, ctx):
        ctx.add("ids", sum(row.id for row in batch))

    run = app.run("add_ids")
    assert run.counters["ids"] == sum(ids)
    assert len(bank.shards_of(app, run)) < 30


def test_a_big_account_goes_to_another_planner(app, monkeypatch, steady_planner):
    monkeypatch.setattr("fanfold_dispatcher.planner.SHARD_ROWS", 5_000)
    bank.fill(app.engine(), 30_000)
    with app.engine().begin() as connection:
        connection.execute(holdings.update().where(holdings.c.id % 10 == 0).values(account=5))
    define_accrue(app)
    run = app.run("accrue", threads=16)
    assert {shard.depth for shard in bank.shards_of(app, run) if shard.kind == "plan"} == {0, 1}
    assert bank.touches(app.engine()) == {1: 30_000}


def test_the_run_stays_open_while_planning_stalls(app, start_fleet, monkeypatch):
    bank.fill(app.engine(), 5_000)
    define_accrue(app)
    go_on, cut = threading.Event(), Walk.cut

    def stalling(self, after, *args, delegate=False):
        if delegate and after is not None:
            go_on.wait()
        return cut(self, after, *args, delegate=delegate)

    monkeypatch.setattr(Walk, "cut", stalling)
    monkeypatch.setattr("fanfold_dispatcher.planner.SHARD_ROWS", 500)
    start_fleet(app)
    run = app.trigger("accrue")
    try:
        # Only the sweeper marks shards done, so by then it has settled the run too.
        wait_until(lambda: {s.state for s in bank.shards_of(app, run)[1:]} == {"done"})
        assert run.refresh().state == "running"
    finally:
        go_on.set()
    assert run.wait(60).items_done == 5_000


def test_shards_that_finish_together_end_the_run_once(app, start_fleet):
    bank.fill(app.engine(), 0)
    together = threading.Barrier(4, timeout=30)

    @app.job(over=Range(0, 4))
    def meet(batch, ctx):
        together.wait()

    meet.on_success(lambda ctx: bank.note(ctx, str(ctx.run_id)))
    start_fleet(app, threads=4)
    runs = [app.trigger("meet").wait(60) for _ in range(5)]
    assert bank.noted(app.engine()) == [str(run.id) for run in runs]


def test_levels_over_other_databases_commit_with_receipts(kind, new_database, make_app):
    others = {"eu": new_database(kind), "us": new_database("sqlite")}
    app = make_app(new_database("sqlite", migrated=True), databases=others)
    for name in others:
        bank.fill(app.engine(name), 700)
    bank.fill(app.engine(), 0)
    source = Items(["eu", "us"]).then(
        lambda db: Range(0, 70).then(lambda account: account_rows(db, account))
    )

    def account_rows(db, account):
        return Rows(holdings, where=holdings.c.account == account, db=db)

    @app.job(over=source)
    def accrue(batch, ctx):
        db, account = ctx.parents
        assert {row.account for row in batch} == {account}
        bank.touch(batch, ctx)
        ctx.add(db, Decimal("0.01") * len(batch))

    accrue.on_success(lambda ctx: bank.note(ctx, "closed"))
    run = app.run("accrue")
    assert run.counters == {"rows": 1_400, "eu": Decimal(7), "us": Decimal(7)}
    assert [bank.touches(app.engine(name)) for name in others] == [{1: 700}] * 2
    assert bank.noted(app.engine()) == ["closed"]


def test_writes_to_moves_ctx_db(kind, new_database, make_app):
    app = make_app(new_database(kind, migrated=True), databases={"ledger": new_database(kind)})
    bank.fill(app.engine("ledger"), 0)

    @app.job(over=Items(["a", "b", "c"]), writes_to="ledger")
    def copy(batch, ctx):
        for letter in batch:
            bank.note(ctx, letter)

    copy.on_success(lambda ctx: bank.note(ctx, "done"))
    assert app.run("copy").state == "succeeded"
    assert bank.noted(app.engine("ledger")) == ["a", "b", "c", "done"]


def test_orm_objects_are_saved_with_the_batch(app):
    bank.fill(app.engine(), 500)

    class Holding:
        pass

    orm.registry().map_imperatively(Holding, holdings)

    @app.job(over=Rows(Holding, lock=True))
    def accrue(batch, ctx):
        for holding in batch:
            holding.touched += 1
        ctx.session.commit()

    assert app.run("accrue").state == "succeeded"
    assert bank.touches(app.engine()) == {1: 500}


def test_groups_stay_whole(app):
    bank.fill(app.engine(), 700)
    sizes = []

    @app.job(over=Rows(holdings, keep_together="account"), batch_size=5)
    def per_account(batch, ctx):
        sizes.extend(len(rows) for rows in batch.groups())

    assert app.run("per_account").items_done == 700
    assert sorted(sizes) == [10] * 6 + [640]


class Rates(BaseModel):
    rate: Decimal
    upto: int = 3


def test_params_are_typed_and_can_shape_the_source(app):
    @app.job(params=Rates, over=lambda ctx: Range(0, ctx.params.upto))
    def pay(batch, ctx):
        ctx.add("paid", ctx.params.rate * len(batch))

    assert app.run("pay", {"rate": "0.1"}).counters == {"paid": Decimal("0.3")}
    with pytest.raises(UsageError, match="rate: Input should be a valid decimal"):
        app.run("pay", {"rate": "much"})
    with pytest.raises(UsageError, match="Did you mean 'upto'"):
        app.run("pay", {"rate": 1, "uptoo": 2})
    with pytest.raises(UsageError, match="Did you mean 'pay'"):
        app.trigger("pya")


def test_a_secret_param_is_refused_rather_than_stored_masked(make_app, new_database):
    app = make_app(new_database("sqlite", migrated=True))

    class Login(BaseModel):
        password: SecretStr

    app.job(name="login", params=Login)(lambda ctx: None)
    with pytest.raises(UsageError, match="Keep secrets in the environment"):
        app.run("login", {"password": "hunter2"})


def test_one_key_gives_one_run(app, start_fleet):
    bank.fill(app.engine(), 0)
    app.job(name="once")(lambda ctx: bank.note(ctx, "ran"))
    start_fleet(app)
    first, second = app.trigger("once", key="a"), app.trigger("once", key="a")
    assert first.id == second.id != app.trigger("once", key="A").wait(60).id
    assert bank.noted(app.engine()) == ["ran", "ran"]


@pytest.mark.parametrize(
    "over, message",
    [(Rows("holdngs"), "holdings"), (Rows("holdings", by="acount"), "Did you mean 'account'")],
)
def test_a_missing_table_or_column_fails_the_run_at_once(app, over, message):
    bank.fill(app.engine(), 1)
    job = app.job(name="lost", over=over)(lambda batch, ctx: None)
    job.on_failure(lambda ctx: bank.note(ctx, "failed"))
    run = app.run("lost")
    assert run.state == "failed"
    assert message in run.error
    assert bank.noted(app.engine()) == ["failed"]


def test_namespaces_keep_deployments_apart(database_url, make_app, start_fleet):
    apps = {name: make_app(database_url, namespace=name) for name in ("blue", "Blue")}
    for name, app in apps.items():
        app.job(name="who")(lambda ctx, name=name: ctx.add(name))
    waiting = apps["Blue"].trigger("who")
    start_fleet(apps["blue"])
    assert apps["blue"].trigger("who").wait(60).counters == {"blue": 1}
    assert waiting.refresh().items_done == 0


def test_an_engine_is_an_ordinary_one(app):
    bank.fill(app.engine(), 3)
    with app.engine().connect() as connection:
        connection.execute(holdings.delete())
        connection.rollback()
        assert connection.scalar(sa.select(sa.func.count()).select_from(holdings)) == 3


def test_a_hook_runs_though_older_code_started_last(new_database, make_app, start_fleet):
    url = new_database("sqlite")
    new, old = make_app(url), make_app(url)
    bank.fill(new.engine(), 10)
    define_accrue(new)
    old.job(name="accrue", over=Rows(holdings))(bank.touch)
    start_fleet(new)
    start_fleet(old, threads=0, planner=False)
    assert new.trigger("accrue").wait(60).state == "succeeded"
    assert bank.noted(new.engine()) == ["closed 10"]


def test_older_code_leaves_a_hook_that_only_the_run_knows_of(new_database, make_app, start_fleet):
    url = new_database("sqlite")
    new, old = make_app(url), make_app(url)
    bank.fill(new.engine(), 10)
    define_accrue(new)
    old.job(name="accrue", over=Rows(holdings))(bank.touch)
    start_fleet(new, threads=0)
    start_fleet(old, planner=False, ticker=False)
    run = old.trigger("accrue")
    wait_until(
        lambda: any(each.kind == "success" and each.error for each in bank.shards_of(old, run))
    )
    start_fleet(new)
    assert run.wait(60).state == "succeeded"
    assert bank.noted(new.engine()) == ["closed 10"]


def test_a_run_here_finishes_one_whose_fleet_died_with_a_shard_in_hand(app):
    app.job(name="job")(lambda ctx: None)
    orphan = app.trigger("job")
    [shard] = bank.shards_of(app, orphan)
    assert claiming.claim(app.store, shard.lane, shard.id, Owner("long dead", 0))
    assert (app.run("job").state, orphan.refresh().state) == ("succeeded", "succeeded")


def test_a_traceback_in_the_users_own_log_holds_no_password(new_database, make_app, caplog):
    app, secret = make_app(new_database("sqlite", migrated=True)), "s3cret"

    def source(ctx):
        raise OSError(f"postgresql://me:{secret}@db/x?sslpassword={secret} is away")

    app.job(name="job", over=source, retry=None)(lambda batch, ctx: None)
    assert app.run("job").state == "failed"
    assert "Traceback" in caplog.text and secret not in caplog.text


def test_what_would_wait_for_ever_is_refused(new_database, make_app):
    app = make_app(new_database("sqlite", migrated=True))
    bank.fill(app.engine(), 1)
    app.job(name="job")(lambda ctx: None)
    paused = app.trigger("job").pause()
    with pytest.raises(UsageError, match=f"fanfold resume {paused.id}"):
        app.run("job")
    with app.engine().begin() as connection, pytest.raises(UsageError, match="as db="):
        connection.execute(holdings.delete())
        app.trigger("job")


def test_threads_that_the_broker_has_lost_subscribe_again(
    new_database, broker_url, make_app, start_fleet
):
    app = make_app(new_database("postgres", migrated=True), broker_url)
    app.job(name="job")(lambda ctx: None)
    consumer = start_fleet(app, threads=1).node.store.transport._consumer
    (inbox,) = (each for each in consumer._inboxes if each.lane == "work.default")
    app.trigger("job").wait(30)
    wait_until(lambda: inbox.waiting)
    lost = wait_until(lambda: inbox.consumer_tag)
    consumer._channel.basic_cancel(lost)  # and the inbox is not told
    assert app.trigger("job").wait(30).state == "succeeded"
    wait_until(lambda: inbox.consumer_tag not in (None, lost))


def test_a_lost_message_gets_its_turn_in_a_fleet_that_is_never_idle(
    new_database, broker_url, make_app, start_fleet
):
    url = new_database("postgres")
    app = make_app(url, broker_url)
    app.job(name="long", over=Range(0, 100_000))(lambda batch, ctx: [sleep(0.01) for _ in batch])
    app.job(name="short")(lambda ctx: None)
    start_fleet(app, threads=1)
    long = app.trigger("long")
    wait_until(lambda: long.refresh().items_done)
    with_no_broker = make_app(url)
    assert with_no_broker.trigger("short").wait(30).state == "succeeded"
    assert long.refresh().state == "running"
