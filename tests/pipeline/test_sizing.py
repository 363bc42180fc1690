"""The model of cost, and the batches and splits that follow from it."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fanfold_workers import sizing
from fanfold_workers.estimates import Estimates
from fanfold_workers.sizing import Ceiling, Cost, Timing, batch_rows

LONG_SHARD = 1_000_000


def settled_rows(seconds_for, timeout=None, batches=30):
    cost = Cost()
    for _ in range(batches):
        rows = batch_rows(cost, LONG_SHARD, timeout)
        cost = cost.after(Timing(rows, seconds_for(rows)))
    return batch_rows(cost, LONG_SHARD, timeout)


def test_two_batches_tell_the_fixed_cost_from_that_of_a_row():
    cost = Cost().after(Timing(1, 0.301)).after(Timing(100, 0.4))
    assert (cost.fixed, cost.per_row) == pytest.approx((0.3, 0.001))


def test_the_offer_follows_the_pace():
    assert settled_rows(lambda rows: rows / 128) == 64
    assert settled_rows(lambda rows: 0.001) == 10_000
    assert settled_rows(lambda rows: rows * 600) == 1
    assert settled_rows(lambda rows: rows / 128, timeout=0.25) == 16


def test_a_handler_that_is_slow_to_start_still_gets_real_batches():
    assert 500 < settled_rows(lambda rows: 1 + rows / 1_000) < 1_100


def test_a_fixed_cost_for_each_call_does_not_keep_batches_small_for_long():
    assert 450 < settled_rows(lambda rows: 0.3 + rows / 1_000, batches=4) < 550


def test_a_call_that_becomes_slow_is_fitted_again():
    calls = iter(range(100))
    assert 500 < settled_rows(lambda rows: (next(calls) > 3) + rows / 1_000, batches=40) < 1_100


def test_a_slow_first_read_does_not_hold_the_offer_back():
    assert batch_rows(Cost().after(Timing(1, 0.05, read_seconds=0.049)), LONG_SHARD) == 32
    assert batch_rows(Cost().after(Timing(1, 0.25, read_seconds=0.249)), LONG_SHARD) == 2


def test_a_later_run_starts_at_the_pace_of_the_quick_rows():
    earlier = Estimates(None)
    earlier.cost = Cost().after(Timing(1, 0.001)).after(Timing(5_000, 0.1)).after(Timing(5, 0.5))
    costs = earlier.cost, Estimates(earlier).cost
    assert [batch_rows(cost, LONG_SHARD) for cost in costs] == [5, 5_000]
    earlier.back_off(8)
    assert Estimates(earlier).ceiling.rows == 2


def test_a_siblings_success_does_not_undo_a_back_off():
    estimates = Estimates(None)
    estimates.back_off(400)
    estimates.after_success(Cost().after(Timing(10_000, 0.1)), had_locks=False)
    assert estimates.ceiling == Ceiling(100).recovered() < Ceiling(120)


def sealed_rows(shard_rows, call, row, is_sealed=True):
    """The batch that a handler ends up with, whose reads take 2 ms."""
    cost = Cost()
    for _ in range(30):
        rows = batch_rows(cost, shard_rows)
        timing = Timing(rows, 0.002 + call + rows * row, 0.002, call + rows * row * is_sealed)
        cost = cost.after(timing)
    return rows


def test_a_sealed_batch_takes_a_small_part_of_a_short_shard():
    assert sealed_rows(1_600, call=0.001, row=0.0005) == 100
    after_a_slow_start = Cost().after(Timing(1, 0.04, 0.035, 0.005))
    assert batch_rows(after_a_slow_start.after(Timing(32, 0.03, 0.01, 0.02)), 1_600) < 400
    assert sealed_rows(12, call=0.1, row=0.0005) > 12
    assert 40 < sealed_rows(160, call=0.001, row=0.0005) < 80


@pytest.mark.parametrize(
    "handler",
    [
        {"shard_rows": 30_000, "call": 0.001},
        {"shard_rows": 1_600, "call": 0.001, "is_sealed": False},
        {"shard_rows": 1_600, "call": 0.1},
    ],
    ids=["long shard", "can be cut", "costly call"],
)
def test_other_batches_last_about_half_a_second(handler):
    assert 700 < sealed_rows(**handler, row=0.0005) < 1_100


@settings(derandomize=True, database=None)
@given(st.integers(1, 10**6), st.floats(1e-6, 100), st.integers(1, 300), st.integers(1, 300))
def test_a_split_has_a_piece_for_each_idle_thread_and_few_more(rows_left, row_seconds, idle, more):
    waves = sizing.waves(rows_left, row_seconds, idle, idle + more)
    pieces = sum(count for _, count in waves)
    assert min(idle + 1, rows_left) <= pieces <= 2 * (idle + more)
    assert 1 <= waves[0][0] <= waves[-1][0]


def test_an_overloaded_fleet_leaves_short_remainders_alone():
    assert sizing.threads_worth_filling(3, 0.1, round_trip=0.001) >= 3
    assert sizing.threads_worth_filling(3, 0.1, round_trip=0.05) == 0
