"""The shards that planners make."""

import threading
import time

import pytest
from pydantic import BaseModel

from fanfold import Range
from fanfold_dispatcher.planner import SHARD_ROWS
from fanfold_shared.model import lanes
from fanfold_shared.store.work import claiming, shards
from fanfold_shared.store.work.shards import Owner
from tests.pipeline import bank

THREADS = 8
pytestmark = pytest.mark.usefixtures("steady_planner")


def planned(app, source, **options):
    app.job(name="job", over=source, **options)(lambda batch, ctx: None)
    run = app.run("job", threads=THREADS)
    assert run.state == "succeeded"
    return run, [shard for shard in bank.shards_of(app, run) if shard.origin in ("run", "plan")]


@pytest.mark.parametrize("kind", ["sqlite"])
@pytest.mark.parametrize("is_quick", [True, False])
@pytest.mark.parametrize("rows", [320, 3_000, 100_000, 200_000, 1_000_000])
def test_every_thread_gets_a_shard_and_few_get_many(app, monkeypatch, rows, is_quick):
    monkeypatch.setattr("fanfold_dispatcher.planner._QUICK_SECONDS", 60 if is_quick else -1)
    run, made = planned(app, Range(0, rows))
    work = [shard for shard in made if shard.kind == "work"]
    assert run.items_done == rows
    assert THREADS - 1 <= len(work) <= THREADS * (2 - is_quick) + rows // SHARD_ROWS


@pytest.mark.parametrize("kind", ["sqlite"])
def test_rows_that_are_slow_to_find_are_handed_out_a_read_at_a_time(app, monkeypatch):
    monkeypatch.setattr("fanfold_dispatcher.planner._QUICK_SECONDS", -1)
    monkeypatch.setattr("fanfold_dispatcher.planner._SPARSE_ROW_SECONDS", -1)
    run, [plan, *work] = planned(app, Range(0, 50_000))
    assert (run.items_done, plan.checkpoints) == (50_000, 4)
    assert max(shard.size for shard in work) <= 1_024


@pytest.mark.parametrize("kind", ["sqlite"])
def test_a_plan_that_is_taken_up_again_goes_on_a_read_at_a_time(app, monkeypatch):
    monkeypatch.setattr("fanfold_dispatcher.planner._QUICK_SECONDS", -1)
    monkeypatch.setattr("fanfold_dispatcher.planner._SPARSE_ROW_SECONDS", -1)
    monkeypatch.setattr("fanfold_dispatcher.planner._TURN_SECONDS", 0)
    run, [plan, *work] = planned(app, Range(0, 50_000))
    assert (run.items_done, plan.epoch) == (50_000, 4)
    assert max(shard.size for shard in work) <= 1_024


@pytest.mark.parametrize("kind", ["sqlite"])
def test_many_small_parents_are_shared_evenly_from_the_start(app, monkeypatch):
    monkeypatch.setattr("fanfold_dispatcher.planner.SHARD_ROWS", 1_000)
    _, made = planned(app, Range(0, 280).then(lambda parent: Range(0, 25)))
    assert sum(shard.kind == "work" for shard in made) == THREADS


@pytest.mark.parametrize("kind", ["sqlite"])
def test_a_few_tiny_parents_are_not_cut_into_single_rows(app):
    run, made = planned(app, Range(0, THREADS).then(lambda parent: Range(0, 20)))
    assert run.items_done == 20 * THREADS
    assert sum(shard.kind == "work" for shard in made) == THREADS


@pytest.mark.parametrize(("concurrency", "kinds"), [(None, ["work"]), (1, ["plan", "work"])])
def test_a_range_that_needs_no_cutting_is_its_own_shard(app, concurrency, kinds):
    run, made = planned(app, Range(0, 1), concurrency=concurrency)
    assert (run.items_done, [shard.kind for shard in made]) == (1, kinds)


@pytest.fixture
def plan(app):
    app.job(name="job", over=Range(0, 1))(lambda batch, ctx: None)
    [root] = bank.shards_of(app, app.trigger("job"))
    return claiming.claim(app.store, lanes.PLAN, root.id, Owner("planner", 0))


def test_a_plan_does_not_queue_its_range_in_a_paused_run(app, plan):
    run = app.get_run(plan.row.run_id)
    run.pause()
    assert not shards.turn_to_work(app.store, plan, 1)
    assert [(each.kind, each.state) for each in bank.shards_of(app, run)] == [("plan", "running")]


def test_a_late_message_gives_a_planner_no_work_shard(app, plan):
    assert shards.turn_to_work(app.store, plan, 1)
    assert claiming.claim(app.store, lanes.PLAN, plan.id, Owner("planner", 0)) is None
    work = claiming.claim(app.store, lanes.for_queue("default"), plan.id, Owner("worker", 0))
    assert (work.row.kind, work.size) == ("work", 1)


@pytest.mark.parametrize("kind", ["postgres"])
def test_a_large_run_in_a_crowd_of_tiny_ones_is_not_planned_and_still_spreads(
    app, start_fleet, monkeypatch
):
    monkeypatch.setattr("fanfold_dispatcher.planner.traffic.has_queued", lambda *_: True)

    class Size(BaseModel):
        rows: int

    threads = set()

    @app.job(params=Size, over=lambda ctx: Range(0, ctx.params.rows))
    def job(batch, ctx):
        for _ in batch:
            threads.add(threading.get_ident())
            if ctx.params.rows > 3 and len(threads) < 3:
                time.sleep(0.005)  # the row's work

    start_fleet(app)
    assert app.trigger(job, {"rows": 3}).wait(60).items_done == 3
    large = app.trigger(job, {"rows": 100_000}).wait(60)
    assert (large.state, large.items_done) == ("succeeded", 100_000)
    assert {shard.origin for shard in bank.shards_of(app, large)} - {"rest"} == {"run", "split"}
