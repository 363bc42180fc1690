"""The failure policy, as a table."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fanfold import Permanent, Retry, RetryAfter, UsageError
from fanfold_workers import failure
from fanfold_workers.failure import Failure, History, Interrupted
from fanfold_workers.unit_of_work import Conflict

BAD, CONFLICT = ValueError(), Conflict(None)
QUICK, PATIENT = Retry(attempts=3, backoff=0), Retry(attempts=3, backoff=1)
IN_DOUBT = Failure(BAD, "transient", "committing", may_have_committed=True)


@pytest.mark.parametrize(
    ("failed", "history", "action"),
    [
        (Failure(Interrupted()), History(QUICK), "hand_back"),
        (Failure(RetryAfter(5)), History(QUICK), "hand_back"),
        (Failure(UsageError()), History(QUICK), "give_up"),
        (Failure(BAD, "unreachable"), History(QUICK, setbacks=99), "give_up"),
        (Failure(BAD, units=50), History(QUICK), "narrow"),
        (Failure(BAD, stage="reading", units=50), History(QUICK), "narrow"),
        (Failure(BAD), History(QUICK), "retry"),
        (Failure(BAD), History(QUICK, attempts=2), "isolate"),
        (Failure(BAD), History(PATIENT), "isolate"),
        (Failure(BAD, seconds=1), History(QUICK), "isolate"),
        (Failure(BAD), History(QUICK, is_probe=True), "isolate"),
        (Failure(Permanent()), History(QUICK), "isolate"),
        (Failure(CONFLICT, units=50), History(PATIENT, setbacks=99), "redo"),
        (Failure(CONFLICT), History(PATIENT, setbacks=4), "redo"),
        (Failure(CONFLICT), History(PATIENT, setbacks=5), "isolate"),
        (Failure(BAD, "lost_race"), History(PATIENT, setbacks=19), "redo"),
        (Failure(BAD, "transient"), History(PATIENT, setbacks=1), "redo"),
        (Failure(BAD, "transient"), History(PATIENT, setbacks=2), "isolate"),
        (IN_DOUBT, History(QUICK, attempts=9), "give_up"),
        (IN_DOUBT._replace(fault="refusal", units=9), History(QUICK), "narrow"),
    ],
)
def test_what_follows_a_failure(failed, history, action):
    assert failure.decide(failed, history).action == action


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


@pytest.mark.parametrize(
    ("crashes", "trials", "attempts", "verdict"),
    [
        (3, 2, 0, type(None)),
        (3, 3, 0, failure.KilledItsProcess),
        (0, 0, 4, type(None)),
        (0, 0, 5, failure.NeverCommits),
    ],
)
def test_when_a_row_is_set_aside_with_no_further_call(crashes, trials, attempts, verdict):
    assert type(failure.verdict(crashes, trials, attempts, QUICK)) is verdict


def test_a_search_ends_once_the_row_in_hand_has_worked():
    search = failure.search_after(10_000, 10_000, 7).after_success(7)
    assert (search.rows, search.after_success(1)) == (1, None)


@pytest.mark.parametrize(
    ("backoff", "attempts", "seconds"),
    [(1, 1, 1), (1, 2, 2), (1, 5, 16), (1, 20, 600), (0, 5, 0), (900, 5, 900), (1, 50, None)],
)
def test_the_wait_before_a_rows_next_attempt(backoff, attempts, seconds):
    assert failure.retry_in(BAD, attempts, Retry(attempts=50, backoff=backoff)) == seconds


def test_backoff_has_a_ceiling():
    delays = [Retry(backoff=2).delay_after(attempt) for attempt in (1, 2, 3, 5_000)]
    assert delays == [2, 4, 8, 600]
