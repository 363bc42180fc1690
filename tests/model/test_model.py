"""Set FANFOLD_TEST_MODEL_EXAMPLES for a longer search."""

import os
from collections import Counter

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis.stateful import run_state_machine_as_test

from fanfold_shared.model.errors import ClaimLost
from fanfold_shared.store.work import receipts, shards
from tests.model.machine import OneRun, define_job

EXAMPLES = int(os.environ.get("FANFOLD_TEST_MODEL_EXAMPLES", 12))
EVENTS = {
    *("split", "takeover", "zombie refused", "duplicate delivery", "lost commit reply"),
    *("hand-back", "set-aside", "pause", "resume", "cancel", "retry"),
}


@pytest.fixture(params=["own", "other"])
def writes_to(request):
    return "ledger" if request.param == "other" else None


@pytest.fixture
def search(kind, writes_to, new_database, make_app):
    app = make_app(new_database(kind, migrated=True), databases={"ledger": new_database(kind)})
    job = define_job(app, writes_to)

    def search(examples):
        seen = Counter()
        options = settings(
            max_examples=examples,
            stateful_step_count=40,
            phases=[Phase.generate],  # shrinking would take minutes
            database=None,
            deadline=None,
            report_multiple_bugs=False,
            suppress_health_check=list(HealthCheck),
        )
        # Each combination searches other orders.
        machine = seed(f"{kind} {writes_to}")(lambda: OneRun(app, job, seen))
        run_state_machine_as_test(machine, settings=options)
        return seen

    return search


def test_any_order_leaves_no_gap_no_overlap_and_one_ending(search):
    seen = search(EXAMPLES)
    assert len(EVENTS - set(+seen)) <= 2, f"the search is too shallow: {seen}"


@pytest.mark.parametrize("kind", ["sqlite"])
def test_rows_are_done_twice_without_the_fence(search, writes_to, monkeypatch):
    guard = receipts if writes_to else shards
    checkpoint = guard.checkpoint

    def unfenced(connection, claim, *progress):
        try:
            checkpoint(connection, claim, *progress)
        except ClaimLost:
            if claim.row.kind == "plan":
                raise

    monkeypatch.setattr(guard, "checkpoint", unfenced)
    # In one database the totals give it away even before a successor repeats the rows.
    with pytest.raises(AssertionError, match=r"done twice|the totals are off"):
        search(200)
