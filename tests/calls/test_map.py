"""`.map` on each kind of source, and what becomes of a call that fails."""

import asyncio
import itertools
import logging
import threading
from collections import Counter
from contextvars import ContextVar
from unittest.mock import Mock

import pytest
import sqlalchemy as sa
from sqlalchemy.orm import registry

from fanfold import Items, Permanent, Range, Retry, RetryAfter, Rows, UsageError, status, testing
from fanfold_shared.store.work import saved_results as result_store
from tests.calls.service import OpaqueService, Service, done, save, saved_results, until
from tests.pipeline import bank
from tests.pipeline.bank import holdings
from tests.waiting import wait_until

on_sqlite = pytest.mark.parametrize("kind", ["sqlite"])
on_postgres = pytest.mark.parametrize("kind", ["postgres"])
QUICK = Retry(backoff=0.01)


class Holding:
    pass


registry().map_imperatively(Holding, holdings)


def ids(count):
    return range(1, count + 1)


def test_no_call_is_repeated_for_a_neighbour_or_a_rollback(app):
    bank.fill(app.engine(), 300)

    async def before(number):
        await asyncio.sleep(0.002)
        if number == 40 or (number % 50 == 0 and service.tried[number] == 1):
            raise OSError("no score")
        if number == 41:
            raise Permanent("unknown")

    service, is_broken = Service(before), True

    @app.job(over=Rows(holdings).map(service), retry=QUICK)
    def score(batch, ctx):
        save(batch, ctx)
        if is_broken and any(row.id == 77 for row, _ in batch):
            raise ValueError("cannot save")

    run = app.run(score, threads=2)
    assert (run.state, run.items_done, run.items_failed) == ("failed", 297, 3)
    assert service.was_paid_once_for(set(ids(300)) - {40, 41})
    assert (service.tried[40], service.tried[41], service.tried[50]) == (3, 1, 2)
    failed = {row.key: row.attempts for row in status.failed_rows(app.store, run.id).items}
    assert failed == {"id=40": 3, "id=41": 1, "id=77": 3}
    is_broken = False
    assert run.retry().items_done == 298
    assert service.paid[77] == 1
    assert bank.touches(app.engine()) == {0: 2, 1: 298}
    assert saved_results(app) == 0


def under(account):
    return Rows(holdings, where=holdings.c.account == account)


ACCOUNTS = Items([0, 3, 10, 20, 30, 40, 50, 60])
SOURCES = {
    "after then": lambda call: ACCOUNTS.then(under).map(call),
    "inside then": lambda call: ACCOUNTS.then(lambda account: under(account).map(call)),
    "locked": lambda call: Rows(holdings, lock=True).map(call),
    "groups": lambda call: Rows(holdings, keep_together="account").map(call),
    "objects": lambda call: Rows(Holding, by=["account"]).map(call),
    "from ctx": lambda call: lambda ctx: Rows(holdings).map(call),
}


@on_postgres
@pytest.mark.parametrize("source", SOURCES)
def test_each_source_of_rows(app, source):
    bank.fill(app.engine(), 200)
    service, keys = Service(), {}

    async def call(row, ctx):
        keys[row.id] = ctx.idempotency_key(row), ctx.parents
        return await service(row, ctx)

    @app.job(over=SOURCES[source](call))
    def score(batch, ctx):
        for pair in batch:
            assert keys[pair[0].id] == (ctx.idempotency_key(pair[0]), ctx.parents)
            assert ctx.idempotency_key(pair) == ctx.idempotency_key(pair[0])
        if source == "groups":
            assert all(len(group) > 1 for group in batch.groups())
        save(batch, ctx)

    assert app.run(score, threads=2).state == "succeeded"
    assert bank.touches(app.engine()) == {1: 200}
    assert service.was_paid_once_for(ids(200))


@on_sqlite
def test_plain_functions_run_side_by_side_and_equal_items_each_get_a_call(app):
    together, seen = threading.Barrier(4, timeout=30), []

    def call(item, ctx):
        together.wait()
        return item * 2

    app.job(name="job", over=Items(["a", "a", "b", "a"]).map(call))(lambda b, _: seen.extend(b))
    assert app.run("job", threads=1).state == "succeeded"
    assert sorted(seen) == [("a", "aa")] * 3 + [("b", "bb")]


@on_sqlite
def test_async_calls_share_one_loop_across_runs(app):
    loops = set()

    async def call(item, ctx):
        loops.add(asyncio.get_running_loop())

    app.job(name="a", over=Range(0, 5).map(call))(lambda batch, ctx: None)
    app.job(name="b", over=Range(0, 5).map(lambda n, ctx: call(n, ctx)))(lambda batch, ctx: None)
    assert [app.run(name).items_done for name in "ab"] == [5, 5]
    assert len(loops) == 1


@on_sqlite
@pytest.mark.parametrize("is_async", [False, True])
def test_a_call_logs_with_its_job_and_sees_nothing_that_another_set(app, caplog, is_async):
    tenant = ContextVar("tenant", default="none")

    def call(number, ctx):
        logging.getLogger("shop").warning(tenant.get())
        tenant.set(str(number))

    async def call_async(number, ctx):
        call(number, ctx)

    over = Range(0, 20).map(call_async if is_async else call, concurrency=2)
    app.run(app.job(name="job", over=over)(lambda batch, ctx: None))
    said = [(each.job, each.message) for each in caplog.records if each.name == "shop"]
    assert said == [("job", "none")] * 20


@on_sqlite
@pytest.mark.parametrize("service_class", [Service, OpaqueService])
def test_in_testing_each_batch_rolls_back_and_no_call_is_repeated(app, service_class):
    async def before(number):
        if number == 3 and service.tried[3] == 1:
            raise RetryAfter(3600)

    service = service_class(before)
    job = app.job(name="job", over=Range(0, 12).map(service))(lambda b, ctx: ctx.add("n", len(b)))
    assert testing.run(job).counters["n"] == 12
    assert service.was_paid_once_for(range(12))


@on_sqlite
def test_a_batch_that_rolls_back_does_not_spoil_its_results(app):
    @app.job(over=Range(0, 4).map(lambda n, ctx: {"n": n}))
    def job(batch, ctx):
        ctx.add("sum", sum(result.pop("n") for _, result in batch))

    assert testing.run(job).counters["sum"] == 6


@on_postgres
@pytest.mark.parametrize("source", [holdings, Holding])
def test_only_a_row_that_changed_is_called_again(app, source):
    bank.fill(app.engine(), 60)
    calls = Counter()

    def call(row, ctx):
        calls[row.id] += 1
        with app.engine().begin() as connection:
            if row.id == 30 and calls[30] == 1:
                connection.execute(holdings.update().filter_by(id=30).values(touched=100))
            if row.id == 45:
                connection.execute(holdings.delete().filter_by(id=45))
        return row.touched + 1

    @app.job(over=Rows(source).map(call))
    def job(batch, ctx):
        ctx.update(holdings, [{"id": row.id, "touched": result} for row, result in batch])

    assert app.run(job, threads=1).state == "succeeded"
    assert bank.touches(app.engine()) == {1: 58, 101: 1}
    assert calls == Counter([*ids(60), 30])


@on_sqlite
@pytest.mark.parametrize("step", [1, -1])
def test_a_changed_rows_old_result_does_not_hide_its_new_one(app, monkeypatch, step):
    """Saved results are read back in no particular order."""
    read, numbers = result_store.read, itertools.count(2**30, step)
    monkeypatch.setattr(result_store, "secrets", Mock(randbits=lambda _: next(numbers)))
    monkeypatch.setattr(result_store, "read", lambda *where: sorted(read(*where)))
    bank.fill(app.engine(), 12)
    calls = Counter()

    def call(row, ctx):
        calls[row.id] += 1
        return row.touched

    @app.job(over=Rows(holdings).map(call))
    def job(batch, ctx):
        if any(row.id == 5 for row, _ in batch):
            ctx.update(holdings, {"id": 12, "touched": 100})
        ctx.add("sum", sum(result for _, result in batch))

    assert testing.run(job, databases=app.engine()).counters["sum"] == 100
    assert calls == Counter([*ids(12), 12])


@on_sqlite
def test_a_row_that_changes_during_every_call_is_set_aside(app):
    bank.fill(app.engine(), 5)

    def call(row, ctx):
        if row.id == 3:
            with app.engine().begin() as connection:
                connection.execute(
                    holdings.update().filter_by(id=3).values(account=row.account + 1)
                )
        return 2 * row.id

    run = app.run(app.job(over=Rows(holdings).map(call), retry=Retry(1))(save), threads=1)
    assert (run.items_done, run.items_failed) == (4, 1)
    assert "changed during each of its calls" in run.error


@on_sqlite
def test_rows_that_differ_at_every_read_are_refused_before_any_call(app):
    bank.fill(app.engine(), 5)
    service = Service()
    over = Rows(sa.select(holdings, sa.func.random().label("luck"))).map(service)
    assert "differ each time" in app.run(app.job(over=over)(save)).error
    assert not service.tried


@on_sqlite
def test_timeout_cancels_a_call_and_sets_only_its_row_aside(app):
    bank.fill(app.engine(), 20)
    service = Service(lambda number: asyncio.sleep(3600 if number == 7 else 0))
    job = app.job(over=Rows(holdings).map(service), timeout=0.5, retry=Retry(1))(save)
    run = app.run(job)
    assert (run.items_done, run.items_failed, service.in_flight) == (19, 1, 0)
    assert "timeout of 0.5 s" in run.error


@on_postgres
def test_rows_behind_a_slow_call_commit_and_no_transaction_waits_for_it(app, start_fleet):
    bank.fill(app.engine(), 200)
    released = threading.Event()
    service = Service(lambda number: until(lambda: number != 2 or released.is_set()))
    app.job(over=Rows(holdings).map(service))(save)
    start_fleet(app, threads=1)
    run = app.trigger("save")
    waiting = sa.text(
        "SELECT count(*) FROM pg_stat_activity "
        "WHERE datname = current_database() AND state = 'idle in transaction'"
    )
    try:
        wait_until(lambda: done(app) == 199)
        with app.engine().connect() as connection:
            wait_until(lambda: connection.rollback() or not connection.scalar(waiting))
        wait_until(lambda: status.run(app.store, run.id).calls.in_flight == 1)
    finally:
        released.set()
    assert run.wait(60).state == "succeeded"
    assert bank.touches(app.engine()) == {1: 200}
    assert service.was_paid_once_for(ids(200))


@on_sqlite
def test_results_in_hand_are_bounded_in_bytes(app, monkeypatch):
    monkeypatch.setattr("fanfold_workers.calls.caller.MOST_BYTES", 3_000_000)
    counts, ahead = Counter(), []

    async def call(number, ctx):
        counts["called"] += 1
        return bytes(100_000)

    @app.job(over=Range(0, 400).map(call), batch_size=10)
    def job(batch, ctx):
        ahead.append(counts["called"] - counts["handled"])
        counts["handled"] += len(batch)

    monkeypatch.setattr("fanfold_workers.calls.feeder.Feeder._rows_ahead", lambda _: 400)
    assert app.run(job, threads=1).items_done == 400
    assert max(ahead) <= 32


@on_sqlite
def test_a_canary_pays_for_no_more_rows_than_its_limit(app, start_fleet):
    bank.fill(app.engine(), 100)
    service = Service()
    app.job(over=Rows(holdings).map(service))(save)
    start_fleet(app)
    run = app.trigger("save", limit=10)
    wait_until(lambda: run.refresh().state == "paused")
    assert (run.items_done, service.paid.total()) == (10, 10)
    assert run.resume().wait(60).state == "succeeded"
    assert service.was_paid_once_for(ids(100))


@on_postgres
@pytest.mark.parametrize("retry", [QUICK, Retry(2, backoff=0)])
def test_an_outage_holds_the_run_back_and_sets_no_row_aside(app, start_fleet, retry):
    bank.fill(app.engine(), 400)
    is_up = threading.Event()

    async def before(number):
        if service.paid.total() >= 30 and not is_up.is_set():
            raise ConnectionError("down")

    service = Service(before)
    app.job(over=Rows(holdings).map(service), retry=retry)(save)
    start_fleet(app, threads=2)
    run = app.trigger("save")
    wait_until(lambda: "held" in [reason.code for reason in status.why(app.store, run.id)])
    assert service.tried.total() < 200
    is_up.set()
    assert run.wait(60).state == "succeeded"
    assert service.was_paid_once_for(ids(400))


@on_postgres
def test_the_first_failures_of_an_outage_are_not_set_aside_before_earlier_answers(app, caplog):
    caplog.set_level("INFO", "fanfold")
    bank.fill(app.engine(), 3)

    def first_verdict():
        return next((line for line in caplog.messages if line.startswith("Row id=1 failed")), None)

    async def before(number):
        if number < 3 and not first_verdict():
            await until(lambda: service.paid[3] and (number == 2 or service.tried[2] > 1))
            raise ConnectionError("down")

    service = Service(before)
    job = app.job(over=Rows(holdings).map(service), retry=Retry(2, backoff=0), concurrency=1)(save)
    app.run(job)
    assert "will be tried again" in first_verdict()
    assert service.paid[1] == 1


@on_sqlite
def test_a_call_that_asks_for_the_database_fails_the_run_with_the_cure(app):
    job = app.job(name="job", over=Range(0, 3).map(lambda n, ctx: ctx.db))(lambda batch, ctx: None)
    assert "write it in the handler" in app.run(job).error


@on_sqlite
@pytest.mark.parametrize("is_refused", [False, True])
def test_a_call_that_changes_its_object_fails_the_run_with_the_cure(app, is_refused):
    bank.fill(app.engine(), 1)
    sent = []

    def call(holding, ctx):
        holding.touched += 1
        sent.append(holding.touched)
        if is_refused and len(sent) == 1:
            raise RetryAfter(0)

    job = app.job(name="job", over=Rows(Holding).map(call))(lambda batch, ctx: None)
    assert "set it in the handler" in app.run(job).error
    assert sent == [1]


def generator(item, ctx):
    yield item


@pytest.mark.parametrize(
    ("write", "said"),
    [
        (lambda: Range(0, 1).map(3), "takes a function"),
        (lambda: Range(0, 1).map(lambda item: 1), r"fn\(item, ctx\)"),
        (lambda: Range(0, 1).map(generator), "not yield"),
        (lambda: Range(0, 1).map(Service(), concurrency=0), "from 1"),
        (lambda: Range(0, 1).map(Service()).map(Service()), "one map"),
        (lambda: Range(0, 1).map(Service()).then(Items), "after then"),
    ],
)
def test_mistakes_are_refused_when_they_are_written(write, said):
    with pytest.raises(UsageError, match=said):
        write()


@on_sqlite
def test_the_error_for_an_async_handler_points_to_map(app):
    async def handler(batch, ctx):
        pass

    with pytest.raises(UsageError, match=r"\.map\(fn\)"):
        app.job(over=Range(0, 1))(handler)
