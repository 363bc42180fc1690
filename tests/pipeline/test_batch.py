"""The batch's rules for sealing and cutting."""

import sys
import threading
from types import SimpleNamespace

import pytest

from fanfold import UsageError
from fanfold_workers.batch import BatchControl


def control_of(rows, group_ends=None):
    return BatchControl(SimpleNamespace(items=list(range(rows)), group_ends=group_ends, where=str))


def read_with_cut(control, units, at):
    seen = []
    for unit in units:
        seen.append(unit)
        if len(seen) == at:
            control.cut_short()
    return seen


def test_a_cut_pass_seals_the_batch_at_what_it_yielded():
    control = control_of(10)
    batch = control.for_handler
    assert read_with_cut(control, batch, 3) == [0, 1, 2]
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
    assert not control.is_left_open


def test_a_batch_yields_at_least_one_row():
    control = control_of(10)
    rows = iter(control.for_handler)
    control.cut_short()
    assert list(rows) == [0]


@pytest.mark.parametrize("look", [len, lambda batch: batch[0], lambda batch: batch.where, list])
def test_a_look_seals_it_at_all_that_was_offered(look):
    control = control_of(10)
    look(control.for_handler)
    assert len(read_with_cut(control, control.for_handler, 3)) == 10


def test_len_in_mid_pass_seals_it_too():
    control = control_of(10)
    rows = iter(control.for_handler)
    assert (next(rows), len(control.for_handler)) == (0, 10)
    control.cut_short()
    assert list(rows) == list(range(1, 10))


def test_a_peek_is_made_good_by_a_full_pass():
    control = control_of(10)
    next(iter(control.for_handler))
    assert control.is_left_open
    assert sum(control.for_handler) == 45
    assert not control.is_left_open


@pytest.mark.parametrize("look", [len, lambda batch: batch.where])
def test_a_look_does_not_make_a_break_good(look):
    control = control_of(10)
    next(iter(control.for_handler))
    look(control.for_handler)
    assert control.is_left_open


def test_a_cut_keeps_groups_whole():
    control = control_of(10, [4, 5, 10])
    assert read_with_cut(control, control.for_handler, 2) == [0, 1, 2, 3]
    control = control_of(10, [4, 5, 10])
    assert read_with_cut(control, control.for_handler.groups(), 2) == [[0, 1, 2, 3], [4]]
    assert len(control.for_handler) == 5
    with pytest.raises(UsageError, match="keep_together"):
        control_of(3).for_handler.groups()


def test_a_cut_from_another_thread_agrees_with_what_was_read():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        for _ in range(200):
            control = control_of(20_000)
            rows = iter(control.for_handler)
            cutter = threading.Thread(target=control.cut_short)
            seen = 0
            for _ in rows:
                seen += 1
                if seen == 5:
                    cutter.start()
            cutter.join()
            assert seen == control.rows == len(control.for_handler)
    finally:
        sys.setswitchinterval(interval)
