"""The pure decisions on a run, as tables."""

import math
from types import SimpleNamespace

import pytest

from fanfold_shared.model.allowance import Allowance
from fanfold_shared.model.job_settings import JobSettings
from fanfold_shared.model.next_action import Action, ShardCount, next_action
from fanfold_shared.store.work.outages import Verdict, judge
from fanfold_shared.store.work.totals import Totals

NOW = 1_000
BOTH = ("success", "failure")


def settings(**given):
    return JobSettings(**dict.fromkeys(JobSettings._fields))._replace(
        **{"hooks": (), "hold_for": 300, "max_runs": 1, **given}
    )


def run(state="running", **given):
    unset = ("error", "held_since", "row_limit", "hook", "hooks", "concurrency", "rate")
    return SimpleNamespace(state=state, **dict.fromkeys(unset) | given)


def shards(state, count=1, kind="work", deferred=0):
    return ShardCount(kind, "lane", state, count, count - deferred, deferred, None)


@pytest.mark.parametrize(
    "the_run, counts, hooks, action",
    [
        (run("waiting"), [], (), Action.WAIT_FOR_TURN),
        (run("paused"), [shards("ready")], (), Action.REST),
        (run("succeeded"), [], BOTH, Action.REST),
        (run(), [shards("ready"), shards("failed")], (), Action.REFILL),
        # Endings
        (run(), [], (), Action.SUCCEED),
        (run(), [], BOTH, Action.CALL_ON_SUCCESS),
        (run(hooks=["success"]), [], (), Action.CALL_ON_SUCCESS),
        (run(hook="success"), [], BOTH, Action.SUCCEED),
        (run(hook="success"), [shards("failed", kind="success")], BOTH, Action.CALL_ON_FAILURE),
        (run(), [shards("failed")], (), Action.FAIL),
        (run(), [shards("cancelled")], (), Action.FAIL),
        (run(), [shards("failed")], BOTH, Action.CALL_ON_FAILURE),
        (run(hook="failure"), [shards("failed")], BOTH, Action.FAIL),
        # Failing as a whole
        (run(error="no"), [], (), Action.FAIL),
        (run(error="no"), [shards("running")], (), Action.CANCEL_SHARDS),
        (run(error="no"), [shards("queued", kind="failure")], BOTH, Action.REFILL),
        (run(), [shards("ready"), shards("failed", 9_999)], (), Action.REFILL),
        (run(), [shards("ready"), shards("failed", 10_000)], (), Action.ABORT_FOR_FAILED_ROWS),
        (run(held_since=NOW - 299), [shards("ready")], (), Action.REFILL),
        (run(held_since=NOW - 301), [shards("ready")], (), Action.ABORT_FOR_OUTAGE),
        # A canary, which has tried 100 rows
        (run(row_limit=101), [shards("ready")], (), Action.REFILL),
        (run(row_limit=100), [shards("ready")], (), Action.PAUSE_CANARY),
        (run(row_limit=100), [], (), Action.SUCCEED),
        # Rows that wait for all the others
        (run(), [shards("ready", 3, deferred=2)], (), Action.REFILL),
        (run(), [shards("ready", deferred=1), shards("running")], (), Action.REFILL),
        (run(), [shards("ready", deferred=1), shards("failed")], (), Action.RELEASE_DEFERRED),
    ],
)
def test_the_next_action(the_run, counts, hooks, action):
    assert next_action(the_run, counts, settings(hooks=hooks), NOW, rows_tried=100) is action


def test_stranded_shards_are_moved_before_any_is_queued():
    action = next_action(run(), [shards("ready")], settings(), NOW, has_stranded=True)
    assert action is Action.MOVE_STRANDED


@pytest.mark.parametrize(
    "of_job, the_run, situation, free",
    [
        ({}, run(), {"active": 50}, math.inf),
        ({"concurrency": 4}, run(), {"active": 1}, 3),
        ({"concurrency": 4}, run(concurrency=9), {"active": 1}, 8),
        ({"concurrency": 4}, run(), {"active": 6}, 0),
        ({"concurrency": 4}, run(row_limit=10), {"active": 0}, 1),
        ({}, run(held_since=1), {"active": 0, "probe_wait": 2}, 0),
        ({}, run(held_since=1), {"active": 0, "probe_wait": -1}, 1),
        ({"rate": 5}, run(), {"active": 2, "rate_wait": 0.01}, math.inf),
        ({"rate": 5}, run(), {"active": 0, "rate_wait": 0.5}, 1),
        ({"rate": 5}, run(), {"active": 0, "rate_wait": 2}, 0),
    ],
)
def test_free_threads(of_job, the_run, situation, free):
    assert Allowance.of(settings(**of_job), the_run).free_threads(**situation) == free


@pytest.mark.parametrize("rate, wait", [(0.001, 1_000), (100, 0.01), (0.0001, 1_000), (None, 0)])
def test_a_booking_is_paid_off_at_a_raised_rate(rate, wait):
    one_row = SimpleNamespace(rate_at=NOW + 1_000, booked_rate=0.001)
    assert Allowance.of(settings(rate=rate), run()).rate_wait(one_row, NOW) == pytest.approx(wait)


@pytest.mark.parametrize(
    "failures, seconds, done, left, is_from_network, verdict",
    [
        (4, 60, 0, 5_000, True, Verdict.BAD_ROWS),
        (19, 60, 0, 5_000, True, Verdict.DOUBTFUL),
        (20, 1, 0, 5_000, False, Verdict.OUTAGE),
        (20, 1, 10_000, 5_000, False, Verdict.DOUBTFUL),
        (200, 1, 10_000, 5_000, False, Verdict.OUTAGE),
        (20, 16, 10_000, 5_000, False, Verdict.OUTAGE),
        (20, 16, 10_000, 500, False, Verdict.DOUBTFUL),
        (20, 16, 10_000, 500, True, Verdict.OUTAGE),
    ],
)
def test_an_outage_is_told_from_bad_rows(failures, seconds, done, left, is_from_network, verdict):
    assert judge(failures, seconds, Totals(done, 0, left, {}), is_from_network) is verdict
