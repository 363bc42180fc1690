"""The batch's sealing rules, and the arithmetic of pacing and narrowing."""

import random
import sys
import threading
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fanfold import UsageError
from fanfold_workers import failure, pacing
from fanfold_workers.batch import BatchControl


def reading_of(rows, group_ends=None):
    return BatchControl(SimpleNamespace(items=list(range(rows)), group_ends=group_ends, where=str))


def read_with_cut(reading, units, at):
    seen = []
    for unit in units:
        seen.append(unit)
        if len(seen) == at:
            reading.cut()
    return seen


def test_a_cut_pass_seals_the_batch_at_what_it_yielded():
    reading = reading_of(10)
    batch = reading.batch
    assert read_with_cut(reading, batch, 3) == [0, 1, 2]
    assert (list(batch), len(batch), batch[-1], batch[1:], batch.where) == (
        [0, 1, 2],
        3,
        2,
        [1, 2],
        "3",
    )
    assert 3 not in batch
    assert list(reversed(batch)) == [2, 1, 0]
    with pytest.raises(IndexError):
        batch[3]
    assert not reading.is_left_open


def test_a_batch_yields_at_least_one_row():
    reading = reading_of(10)
    rows = iter(reading.batch)
    reading.cut()
    assert list(rows) == [0]


@pytest.mark.parametrize("look", [len, lambda batch: batch[0], lambda batch: batch.where, list])
def test_a_look_seals_it_at_all_that_was_offered(look):
    reading = reading_of(10)
    look(reading.batch)
    assert len(read_with_cut(reading, reading.batch, 3)) == 10


def test_len_in_mid_pass_seals_it_too():
    reading = reading_of(10)
    rows = iter(reading.batch)
    assert (next(rows), len(reading.batch)) == (0, 10)
    reading.cut()
    assert list(rows) == list(range(1, 10))


def test_a_peek_is_made_good_by_a_full_pass():
    reading = reading_of(10)
    next(iter(reading.batch))
    assert reading.is_left_open
    assert sum(reading.batch) == 45
    assert not reading.is_left_open


@pytest.mark.parametrize("look", [len, lambda batch: batch.where])
def test_a_look_does_not_make_a_break_good(look):
    reading = reading_of(10)
    next(iter(reading.batch))
    look(reading.batch)
    assert reading.is_left_open


def test_a_cut_keeps_groups_whole():
    reading = reading_of(10, [4, 5, 10])
    assert read_with_cut(reading, reading.batch, 2) == [0, 1, 2, 3]
    reading = reading_of(10, [4, 5, 10])
    assert read_with_cut(reading, reading.batch.groups(), 2) == [[0, 1, 2, 3], [4]]
    assert len(reading.batch) == 5
    with pytest.raises(UsageError, match="keep_together"):
        reading_of(3).batch.groups()


def test_a_cut_from_another_thread_agrees_with_what_was_read():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        for _ in range(200):
            reading = reading_of(20_000)
            rows = iter(reading.batch)
            cutter = threading.Thread(target=reading.cut)
            seen = 0
            for _ in rows:
                seen += 1
                if seen == 5:
                    cutter.start()
            cutter.join()
            assert seen == reading.rows == len(reading.batch)
    finally:
        sys.setswitchinterval(interval)


def settled_rows(seconds_for, timeout=None):
    pace = pacing.Pace()
    for _ in range(30):
        pace = pace.after(pace.rows, seconds_for(pace.rows), timeout)
    return pace.rows


def test_the_offer_follows_the_pace():
    assert settled_rows(lambda rows: rows / 128) == 64
    assert settled_rows(lambda rows: 0.001) == 10_000
    assert settled_rows(lambda rows: rows * 600) == 1
    assert settled_rows(lambda rows: rows / 128, timeout=0.25) == 16


def test_a_handler_that_is_slow_to_start_still_gets_real_batches():
    assert 500 < settled_rows(lambda rows: 1 + rows / 1_000) < 1_100


def test_a_fixed_cost_for_each_call_does_not_keep_batches_small_for_long():
    pace = pacing.Pace()
    for _ in range(4):
        pace = pace.after(pace.rows, 0.3 + pace.rows / 1_000, None)
    assert 450 < pace.rows < 550


def test_a_slow_first_read_does_not_hold_the_offer_back():
    assert pacing.Pace().after(1, 0.05, None, read=0.049).rows == 32
    assert pacing.Pace().after(1, 0.25, None, read=0.249).rows == 2


def test_a_later_run_starts_at_the_pace_of_the_quick_rows():
    pace = pacing.Pace(5_000).after(5_000, 0.1, None).after(5, 0.5, None)
    assert (pace.rows, pace.for_another_run().rows) == (5, 5_000)
    assert pace.backed_off(8).for_another_run().rows == 2


def sealed_rows(shard_rows, call, row, is_sealed=True):
    """The batch that a handler ends up with, whose reads take 2 ms."""
    pace, sealing = pacing.Pace(), pacing.Sealing()
    for _ in range(30):
        rows = min(pace.rows, sealing.most_rows(shard_rows))
        seconds = 0.002 + call + rows * row
        pace = pace.after(rows, seconds, None)
        sealing = sealing.after(rows, seconds, call + rows * row * is_sealed)
    return rows


def test_a_sealed_batch_takes_a_small_part_of_a_short_shard():
    assert sealed_rows(1_600, call=0.001, row=0.0005) == 100
    after_a_slow_start = pacing.Sealing().after(1, 0.04, 0.005).after(32, 0.03, 0.02)
    assert after_a_slow_start.most_rows(1_600) < 400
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
def test_a_split_has_a_piece_for_each_idle_slot_and_few_more(rows_left, row_seconds, idle, more):
    waves = pacing.waves(rows_left, row_seconds, idle, idle + more)
    pieces = sum(count for _, count in waves)
    assert min(idle + 1, rows_left) <= pieces <= 2 * (idle + more)
    assert 1 <= waves[0][0] <= waves[-1][0]


def test_an_overloaded_fleet_leaves_short_remainders_alone():
    assert pacing.slots_worth_filling(3, 0.1, query_seconds=0.001) >= 3
    assert pacing.slots_worth_filling(3, 0.1, query_seconds=0.05) == 0


@settings(derandomize=True, database=None)
@given(st.integers(2, 10_000), st.booleans(), st.randoms(use_true_random=False))
def test_a_search_ends_at_the_bad_row_alone(rows, is_in_hand, chance: random.Random):
    bad, cursor, batches = chance.randrange(rows), 0, 0
    search = None
    while True:
        offered = search.rows if search else rows
        batches += 1
        if not cursor <= bad < cursor + offered:
            cursor += offered
            search = search.after_success(offered)
        elif offered == 1:
            break
        else:
            search = failure.search_after(offered, offered, bad - cursor if is_in_hand else None)
    assert cursor == bad
    assert batches <= (3 if is_in_hand else rows.bit_length() + 2)


def test_a_search_ends_once_the_row_in_hand_has_worked():
    search = failure.search_after(10_000, 10_000, 7).after_success(7)
    assert (search.rows, search.after_success(1)) == (1, None)
