"""Calls across several workers: rests, ceilings, splits, pauses and stops."""

import asyncio
import threading
import time

import pytest

from fanfold import Range, Retry, RetryAfter, Rows, metrics, status
from fanfold.hosting.process import Process
from tests.calls.service import OpaqueService, Service, done, save, saved_results, until
from tests.pipeline import bank
from tests.pipeline.bank import holdings
from tests.waiting import wait_until

pytestmark = pytest.mark.parametrize("kind", ["postgres"])


def running(app, run):
    return [shard for shard in bank.shards_of(app, run) if shard.state == "running"]


def is_resting(app, run):
    return "rest" in [reason.code for reason in status.why(app.store, run.id)]


@pytest.mark.parametrize("service_class", [Service, OpaqueService])
@pytest.mark.parametrize("event", ["pause", "stop"])
def test_calls_that_are_out_are_finished_and_not_repeated(app, start_fleet, event, service_class):
    bank.fill(app.engine(), 300)
    released = threading.Event()
    service = service_class(lambda n: until(lambda: n % 40 or released.is_set()))
    app.job(over=Rows(holdings).map(service), concurrency=2)(save)
    start_fleet(app, threads=0)
    with Process(app.deployment).add_worker(2) as first:
        run = app.trigger("save")
        wait_until(lambda: service.paid[41])
        run.pause() if event == "pause" else first.wind_down()
        released.set()
        wait_until(lambda: not running(app, run))
    assert done(app) == service.paid.total()
    start_fleet(app, ticker=False, planner=False)
    assert (run.resume() if event == "pause" else run).wait(60).state == "succeeded"
    assert service.was_paid_once_for(range(1, 301))


@pytest.mark.parametrize("event", ["pause", "stop"])
def test_a_row_that_is_always_refused_does_not_keep_its_worker(app, start_fleet, event):
    is_refusing = True

    async def before(number):
        if number == 3 and is_refusing:
            raise RetryAfter(0.1)

    service = Service(before)
    app.job(name="job", over=Range(0, 10).map(service), concurrency=1)(lambda batch, ctx: None)
    start_fleet(app, threads=0)
    with Process(app.deployment).add_worker(1) as first:
        run = app.trigger("job")
        try:
            wait_until(lambda: service.tried[3] > 1)
            run.pause() if event == "pause" else first.wind_down()
            wait_until(lambda: not running(app, run))
        finally:
            is_refusing = False
    start_fleet(app, ticker=False, planner=False)
    assert (run.resume() if event == "pause" else run).wait(60).items_done == 10
    assert service.was_paid_once_for(range(10))


def test_results_behind_a_slow_call_are_saved_against_a_crash(app, start_fleet):
    bank.fill(app.engine(), 50)
    released = threading.Event()
    service = Service(lambda number: until(lambda: number != 1 or released.is_set()))
    app.job(over=Rows(holdings).map(service), concurrency=1)(save)
    start_fleet(app, threads=1)
    run = app.trigger("save")
    try:
        wait_until(lambda: saved_results(app))
        assert 'fanfold_calls_in_flight{job_name="save"}' in metrics.exposition(app.store).decode()
    finally:
        released.set()
    assert run.wait(60).state == "succeeded"
    assert saved_results(app) == 0


def test_a_result_that_cannot_be_saved_keeps_its_row_in_its_process(app, start_fleet):
    bank.fill(app.engine(), 40)
    service, failed = OpaqueService(), set()

    @app.job(over=Rows(holdings).map(service), retry=Retry(backoff=0.2), batch_size=1)
    def job(batch, ctx):
        save(batch, ctx)
        if (number := batch[0][0].id) % 4 == 0 and number not in failed:
            failed.add(number)
            raise OSError

    for _ in range(2):
        start_fleet(app, threads=2)
    assert app.trigger(job).wait(60).state == "succeeded"
    assert service.was_paid_once_for(range(1, 41))


def test_a_worker_that_joins_gets_rows_and_both_keep_to_the_ceiling(app, start_fleet):
    is_slow = True
    service = Service(lambda number: asyncio.sleep(0.05 if is_slow else 0))
    app.job(name="job", over=Range(0, 3000).map(service, concurrency=6))(lambda batch, ctx: None)
    start_fleet(app, threads=1)
    run = app.trigger("job")
    wait_until(lambda: service.paid)
    start_fleet(app, threads=1, ticker=False, planner=False)
    wait_until(lambda: len({shard.owner for shard in running(app, run) if shard.done}) == 2)
    is_slow = False
    assert run.wait(60).state == "succeeded"
    assert service.peak == 6
    assert service.was_paid_once_for(range(3000))
    assert status.run(app.store, run.id).calls.answers == 3000


@pytest.mark.parametrize("raised_by", ["call", "handler"])
def test_retry_after_rests_every_worker(app, start_fleet, raised_by):
    refusals = []

    def call(number, ctx):
        if refusals:
            raise refusals.pop()
        time.sleep(0.01)

    def handle(batch, ctx):
        for number in batch if raised_by == "handler" else ():
            call(number, ctx)

    over = Range(0, 10**6)
    app.job(name="job", over=over.map(call, 8) if raised_by == "call" else over)(handle)
    for _ in range(2):
        start_fleet(app, threads=2)
    run = app.trigger("job")
    wait_until(lambda: len({shard.owner for shard in running(app, run)}) == 2)
    refusals.append(RetryAfter(3600))
    wait_until(lambda: is_resting(app, run) and not running(app, run))
    assert "queued" not in {
        shard.state for shard in bank.shards_of(app, run) if shard.kind == "work"
    }
    if raised_by == "call":
        assert status.run(app.store, run.id).calls.refusals == 1
    run.cancel()


def test_rate_counts_calls(app):
    started = []
    over = Range(0, 60).map(lambda number, ctx: started.append(time.monotonic()))
    assert app.run(app.job(name="job", over=over, rate=100)(lambda b, ctx: None)).items_done == 60
    assert len(started) == 60
    assert max(started) - min(started) > 0.4
