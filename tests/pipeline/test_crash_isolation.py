"""Suspects of killing their process, and their neighbours."""

import threading
from concurrent.futures import ThreadPoolExecutor

from fanfold_workers import crash_isolation, failure
from tests.waiting import wait_until

ORDINARY = {"is_suspect": False, "is_last_chance": False}
LAST_CHANCE = {"is_suspect": True, "is_last_chance": True}


def may_start(turns, **who):
    with turns.take(**who) as go:
        return go


def test_no_batch_starts_beside_a_last_chance(monkeypatch):
    monkeypatch.setattr(crash_isolation, "_PATIENCE", 0)
    turns = crash_isolation.Turns()
    with turns.take(is_suspect=True, is_last_chance=False):
        assert may_start(turns, **ORDINARY)
    with turns.take(**LAST_CHANCE) as go:
        assert go and not may_start(turns, **ORDINARY)
    assert may_start(turns, **ORDINARY)


def test_a_long_last_chance_lets_the_others_go_on(monkeypatch):
    monkeypatch.setattr(crash_isolation, "_LONGEST_RESERVATION", 0)
    turns = crash_isolation.Turns()
    with turns.take(**LAST_CHANCE):
        assert may_start(turns, **ORDINARY)


def test_a_last_chance_waits_for_the_batches_under_way(monkeypatch):
    monkeypatch.setattr(crash_isolation, "_PATIENCE", 60)
    turns, has_ended = crash_isolation.Turns(), threading.Event()

    def is_alone():
        with turns.take(**LAST_CHANCE):
            return has_ended.is_set()

    with ThreadPoolExecutor() as pool:
        with turns.take(**ORDINARY):
            answer = pool.submit(is_alone)
            wait_until(lambda: not turns._is_free())
            has_ended.set()
        assert answer.result()


def test_neighbours_deaths_do_not_clear_a_suspect_sooner():
    assert not any(failure.is_cleared(crashes, 23) for crashes in range(1, 9))
    assert failure.is_cleared(8, 24)
