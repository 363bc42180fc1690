"""Live splitting, turns, fleet-wide limits, and steering a run."""

import threading
import time
from collections import Counter

import pytest

from fanfold import Broadcast, Range, Retry, Rows, UsageError
from fanfold_shared.store.work import control
from fanfold_workers.shard_loop import ShardLoop
from tests.pipeline import bank
from tests.pipeline.bank import holdings
from tests.waiting import wait_until

on_postgres = pytest.mark.parametrize("kind", ["postgres"])


class Crowd:
    """Counts the handlers that are at work at once. Rows are slow until it is told otherwise."""

    def __init__(self, row_seconds=0.02):
        self._row_seconds = row_seconds
        self.now = self.most = 0
        self.rows = Counter()
        self.hurry = threading.Event()
        self._lock = threading.Lock()

    def work(self, rows, is_slow=lambda row: True):
        self._count(1)
        for row in rows:
            self.rows[row] += 1
            if is_slow(row):
                self.hurry.wait(self._row_seconds)
        self._count(-1)

    def _count(self, change):
        with self._lock:
            self.now += change
            self.most = max(self.most, self.now)


@pytest.fixture
def crowd():
    crowd = Crowd()
    yield crowd
    crowd.hurry.set()


def test_slow_neighbours_spread_over_every_thread(app, start_fleet, crowd):
    bank.fill(app.engine(), 12_000)
    slow = Crowd(row_seconds=0.2)

    @app.job(over=Rows(holdings))
    def accrue(batch, ctx):
        for row in batch:
            if 10_000 < row.id <= 11_500:
                slow.work([row.id])
        bank.touch(batch, ctx)

    start_fleet(app, threads=8)
    run = app.trigger("accrue")
    wait_until(lambda: slow.most == 8)
    slow.hurry.set()
    assert run.wait(60).items_done == 12_000
    assert bank.touches(app.engine()) == {1: 12_000}
    assert set(slow.rows.values()) == {1}


@on_postgres
def test_a_huge_parent_among_many_is_shared(app, start_fleet, crowd):
    @app.job(over=Range(0, 200).then(lambda parent: Range(0, 50_000 if parent == 77 else 1)))
    def accrue(batch, ctx):
        if ctx.parents == (77,):
            crowd.work(batch)

    start_fleet(app, threads=6)
    run = app.trigger("accrue")
    wait_until(lambda: crowd.most == 6)
    crowd.hurry.set()
    assert run.wait(60).items_done == 50_199
    assert crowd.rows == Counter(range(50_000))


@on_postgres
def test_a_huge_parent_that_the_plan_missed_is_counted_when_it_is_shared(app, start_fleet, crowd):
    @app.job(over=Range(0, 200).then(lambda parent: Range(0, 6_000 if parent == 101 else 2)))
    def accrue(batch, ctx):
        if ctx.parents == (101,):
            crowd.work(batch)

    start_fleet(app, threads=4)
    run = app.trigger("accrue")
    wait_until(lambda: any(shard.size > 4_000 for shard in bank.shards_of(app, run)), timeout=20)
    crowd.hurry.set()
    assert run.wait(60).items_done == 6_398


@on_postgres
def test_the_children_of_a_broadcast_are_shared(app, start_fleet, crowd):
    app.job(name="job", over=Broadcast().then(lambda _: Range(0, 5_000)))(
        lambda batch, ctx: crowd.work(batch)
    )
    start_fleet(app, threads=4)
    run = app.trigger("job")
    wait_until(lambda: crowd.most >= 4)
    crowd.hurry.set()
    assert run.wait(60).items_done == 5_000
    assert crowd.rows == Counter(range(5_000))


@on_postgres
def test_a_request_to_share_that_comes_between_batches_is_heard(app, monkeypatch, start_fleet):
    learn_from, is_shared = ShardLoop._learn_from, threading.Event()

    def learn_and_be_asked(loop, timing):
        learn_from(loop, timing)
        if loop.attempt.batch.for_handler[0] == 0:
            loop._row_seconds = 1
            loop.ask_to_split(1, 0)
            loop._woken.clear()  # as the end of the batch does

    monkeypatch.setattr(ShardLoop, "_learn_from", learn_and_be_asked)
    monkeypatch.setattr(ShardLoop, "threads_worth_filling", lambda *_: 0)
    monkeypatch.setattr("fanfold_workers.shard_loop._GLANCE_SECONDS", 60)

    @app.job(over=Range(0, 40), batch_size=1)
    def accrue(batch, ctx):
        for row in batch:
            if row == 2:
                is_shared.set()
            assert row != 1 or is_shared.wait(30)

    start_fleet(app, threads=4)
    assert app.trigger("accrue").wait(20).state == "succeeded"


@on_postgres
def test_a_split_that_cannot_be_worked_out_costs_the_shard_nothing(app, monkeypatch):
    has_failed = threading.Event()

    def fail(*arguments):
        has_failed.set()
        raise OSError

    monkeypatch.setattr("fanfold_workers.splitting.pieces", fail)

    @app.job(over=Range(0, 400), retry=Retry(attempts=1))
    def slow_start(batch, ctx):
        for n in batch:
            assert n or has_failed.wait(30)

    assert app.run("slow_start", threads=2).items_done == 400


@on_postgres
def test_workers_that_join_get_work(database_url, broker_url, make_app, start_fleet, crowd):
    app = make_app(database_url, broker_url)
    app.job(name="long", over=Range(0, 2_000))(lambda batch, ctx: crowd.work(batch))
    start_fleet(app, threads=1)
    run = app.trigger("long")
    wait_until(lambda: crowd.now)
    start_fleet(app, threads=7, ticker=False, planner=False)
    wait_until(lambda: crowd.most == 8)
    crowd.hurry.set()
    assert run.wait(60).items_done == 2_000
    assert crowd.rows == Counter(range(2_000))


@on_postgres
def test_rows_past_one_that_takes_for_ever_are_given_away(app, start_fleet):
    thaw = threading.Event()

    @app.job(over=Range(0, 400))
    def stuck(batch, ctx):
        for n in batch:
            if n == 0:
                thaw.wait()

    start_fleet(app, threads=2)
    run = app.trigger("stuck")
    try:
        wait_until(lambda: run.refresh().items_done == 399)
    finally:
        thaw.set()
    assert run.wait(60).items_done == 400


@on_postgres
def test_a_shard_that_cannot_leave_its_row_still_shares(app, start_fleet):
    is_stuck, thaw = threading.Event(), threading.Event()

    @app.job(over=Range(0, 400))
    def stuck(batch, ctx):
        for n in batch:
            if n == 0:
                is_stuck.set()
                thaw.wait()

    start_fleet(app, threads=1)
    run = app.trigger("stuck")
    try:
        assert is_stuck.wait(60)
        control.set_limits(app.store, run.id, concurrency=5)  # every owner is asked to leave
        start_fleet(app, threads=1, ticker=False, planner=False)
        wait_until(lambda: run.refresh().items_done == 399, timeout=30)
    finally:
        thaw.set()
    assert run.wait(60).items_done == 400


@on_postgres
def test_a_shard_that_shared_before_its_loop_began_shares_again(app, start_fleet, monkeypatch):
    monkeypatch.setattr(ShardLoop, "_rows_to_offer", lambda loop: 50)
    thaw = threading.Event()

    @app.job(over=Range(0, 400))
    def stuck(batch, ctx):
        if batch._page.items[0] == 0:  # a look that does not seal it
            wait_until(lambda: app.get_run(ctx.run_id).items_done == 350)
        for n in batch:
            if n == 0:
                thaw.wait()

    start_fleet(app, threads=2)
    run = app.trigger("stuck")
    try:
        wait_until(lambda: run.refresh().items_done == 399, timeout=30)
    finally:
        thaw.set()
    assert run.wait(60).items_done == 400


@on_postgres
def test_a_small_run_gets_a_turn_on_a_busy_fleet_that_splits_nothing(app, start_fleet, crowd):
    app.job(name="huge", over=Range(0, 10**6))(lambda batch, ctx: crowd.work(batch))
    app.job(name="small", over=Range(0, 10))(lambda batch, ctx: None)
    start_fleet(app, threads=4)
    huge = app.trigger("huge")
    wait_until(lambda: len(crowd.rows) > 200)
    assert "split" not in {shard.origin for shard in bank.shards_of(app, huge)}
    assert app.trigger("small").wait(30).state == "succeeded"
    assert max(Counter(n // 512 for n in crowd.rows.copy()).values()) < 512  # no shard ran out
    huge.cancel()


def test_concurrency_holds_across_workers_and_runs(app, start_fleet, crowd):
    @app.job(over=Range(0, 100), concurrency=4, max_runs=2)
    def capped(batch, ctx):
        crowd.work(wait_until(lambda: crowd.most >= 4) and row for row in batch)

    start_fleet(app, threads=5)
    start_fleet(app, threads=5)
    runs = [app.trigger("capped"), app.trigger("capped")]
    assert [run.wait(60).items_done for run in runs] == [100, 100]
    assert crowd.most == 4


@on_postgres
@pytest.mark.parametrize("over", [None, Range(0, 3)])
def test_a_place_that_one_run_frees_goes_to_the_oldest_that_waits(app, start_fleet, over):
    served = []

    def serve(*arguments):
        served.append(arguments[-1].run_id)

    handler = (lambda batch, ctx: serve(ctx)) if over else (lambda ctx: serve(ctx))
    app.job(name="capped", over=over, concurrency=1, max_runs=3)(handler)
    runs = [app.trigger("capped") for _ in range(8)]
    start_fleet(app, ticker=False)  # with no sweeper, only the threads pass places on
    assert {run.wait(30).state for run in runs} == {"succeeded"}
    assert over or served == [run.id for run in runs]


@on_postgres
def test_rate_holds_for_groups_far_larger_than_a_booking(app, start_fleet):
    bank.fill(app.engine(), 1_400)
    starts = []

    @app.job(over=Rows(holdings, where=holdings.c.account > 0, keep_together="account"), rate=50)
    def paced(batch, ctx):
        starts.append((time.monotonic(), len(batch)))
        bank.touch(batch, ctx)

    start_fleet(app, threads=6)
    began = time.monotonic()
    assert app.trigger("paced").wait(60).items_done == 120
    assert [rows for _, rows in starts] == [20] * 6
    one_booking_a_thread = 6 * 2
    for earlier, (at, _) in enumerate(sorted(starts)):
        assert 20 * earlier <= (at - began) * 50 + one_booking_a_thread


@on_postgres
def test_a_long_run_does_not_shut_a_short_one_out_of_their_concurrency(app, start_fleet, crowd):
    @app.job(over=lambda ctx: Range(0, 10**6 if ctx.run_id == 1 else 5), concurrency=2, max_runs=2)
    def capped(batch, ctx):
        crowd.work(batch)

    start_fleet(app)
    long = app.trigger("capped")
    wait_until(lambda: crowd.most == 2)
    assert app.trigger("capped").wait(30).state == "succeeded"
    assert crowd.most == 2
    long.cancel()


@on_postgres
def test_a_run_that_waits_for_its_rate_leaves_the_threads_to_others(app, start_fleet):
    app.job(name="paced", over=Range(0, 10**5), rate=20)(lambda batch, ctx: None)
    start_fleet(app, threads=12)
    run = app.trigger("paced")
    wait_until(lambda: run.refresh().items_done > 20)

    def threads_held():
        return sum(shard.state in ("queued", "running") for shard in bank.shards_of(app, run))

    wait_until(lambda: threads_held() <= 8, timeout=20)
    run.cancel()


@on_postgres
def test_slow_rows_are_shared_where_they_leave_the_rate_unused(app, start_fleet):
    slow = Crowd(row_seconds=0.2)

    @app.job(over=Range(0, 2_400), rate=2_000)
    def paced(batch, ctx):
        for n in batch:
            if 700 <= n < 900:
                slow.work([n])

    start_fleet(app, threads=4)
    run = app.trigger("paced")
    wait_until(lambda: slow.most == 4, timeout=20)
    slow.hurry.set()
    assert run.wait(60).items_done == 2_400


@on_postgres
def test_slow_calls_get_larger_batches_to_use_the_rate(app):
    sizes = []

    @app.job(over=Range(0, 600), rate=400, concurrency=1)
    def paced(batch, ctx):
        sizes.append(len(batch))
        time.sleep(0.2)

    assert app.run("paced").items_done == 600
    assert 2 * 20 < max(sizes) <= 400


@on_postgres
def test_a_run_with_large_bookings_does_not_shut_another_out_of_the_rate(app, start_fleet):
    @app.job(over=lambda ctx: Range(0, 10**6 if ctx.run_id == 1 else 3), rate=100, max_runs=2)
    def paced(batch, ctx):
        sizes.append(len(batch))
        time.sleep(1 if ctx.run_id == 1 else 0)

    sizes = [0]
    start_fleet(app, threads=8)
    long = app.trigger("paced")
    wait_until(lambda: max(sizes) >= 20)
    assert app.trigger("paced").wait(30).state == "succeeded"
    long.cancel()


def test_rate_holds_across_workers(app, start_fleet):
    times = []
    app.job(name="paced", over=Range(0, 300), rate=200)(
        lambda batch, ctx: times.extend(time.monotonic() for _ in batch)
    )
    start_fleet(app, threads=4)
    start_fleet(app, threads=4)
    began = time.monotonic()
    assert app.trigger("paced").wait(60).items_done == 300
    one_booking = 10
    assert all(n <= (at - began) * 200 + one_booking + 1 for n, at in enumerate(sorted(times)))


def test_by_and_batch_size_may_change_while_a_run_is_paused(database_url, make_app, crowd):
    def define(**options):
        app = make_app(database_url)

        @app.job(**options)
        def accrue(batch, ctx):
            crowd.work(row.id for row in batch)
            bank.touch(batch, ctx)

        return app

    before = define(over=Rows(holdings, by="account"), batch_size=7)
    bank.fill(before.engine(), 5_000)

    def pause_when_under_way(run_id):
        if before.get_run(run_id).items_done > 20:
            before.get_run(run_id).pause()

    run = before.run("accrue", watch=pause_when_under_way)
    assert run.state == "paused"
    assert bank.touches(before.engine()) == {1: run.items_done, 0: 5_000 - run.items_done}
    crowd.hurry.set()
    after = define(over=Rows(holdings), batch_size=300)
    assert after.finish_here(after.get_run(run.id).resume().id).state == "succeeded"
    assert bank.touches(after.engine()) == {1: 5_000}
    assert set(crowd.rows.values()) == {1}


def test_cancel_is_final_at_once_and_retry_does_the_rest(app, start_fleet, crowd):
    bank.fill(app.engine(), 3_000)

    @app.job(over=Rows(holdings))
    def accrue(batch, ctx):
        crowd.work(row.id for row in batch)
        bank.touch(batch, ctx)

    accrue.on_failure(lambda ctx: bank.note(ctx, "failed"))
    process = start_fleet(app)
    run = app.trigger("accrue")
    wait_until(lambda: run.refresh().items_done > 20)
    done = run.cancel().items_done
    assert run.state == "cancelled"
    wait_until(lambda: not process.node.held)
    assert run.refresh().items_done == done == bank.touches(app.engine())[1]
    with pytest.raises(UsageError, match="Use `retry`"):
        run.resume()
    crowd.hurry.set()
    assert run.retry().wait(60).counters == {"rows": 3_000}
    assert (bank.touches(app.engine()), bank.noted(app.engine())) == ({1: 3_000}, [])


@on_postgres
def test_a_call_that_saw_stopping_is_made_again(app, start_fleet):
    bank.fill(app.engine(), 0)
    calls = []

    @app.job(retry=None)
    def long(ctx):
        calls.append(1)
        bank.note(ctx, f"call {len(calls)}")
        if len(calls) == 1:
            wait_until(lambda: ctx.stopping)

    process = start_fleet(app)
    run = app.trigger("long")
    wait_until(lambda: calls)
    run.pause()
    wait_until(lambda: not process.node.held)
    assert run.resume().wait(60).state == "succeeded"
    assert bank.noted(app.engine()) == ["call 2"]


@on_postgres
def test_a_canary_pauses_at_its_limit(app, start_fleet):
    app.job(name="risky", over=Range(0, 50_000))(lambda batch, ctx: None)
    start_fleet(app)
    run = app.trigger("risky", limit=700)
    wait_until(lambda: run.refresh().state == "paused")
    assert run.items_done == 700
    assert run.resume().wait(60).items_done == 50_000
