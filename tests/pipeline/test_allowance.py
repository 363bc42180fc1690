"""A canary's rows and a job's rate hold, and follow a change at once."""

import pytest

from fanfold import Permanent, Range, Retry, status
from fanfold_shared.store import registry
from fanfold_shared.store.work import control
from tests.waiting import wait_until


@pytest.mark.parametrize("error", [Permanent, ValueError])
def test_a_canary_counts_the_rows_that_fail(app, start_fleet, error):
    seen = set()

    @app.job(over=Range(0, 3_000), retry=Retry(attempts=3, backoff=600))
    def risky(batch, ctx):
        for number in batch:
            seen.add(number)
            if number % 3:
                raise error("bad row")

    start_fleet(app)
    run = app.trigger("risky", limit=12)
    wait_until(lambda: run.refresh().state not in ("waiting", "running") or len(seen) > 12)
    assert (run.state, len(seen)) == ("paused", 12)


@pytest.mark.parametrize("kind", ["postgres"])
@pytest.mark.parametrize("raised_by", ["limit", "deploy"])
def test_a_raised_rate_applies_at_once(app, start_fleet, raised_by):
    app.job(name="paced", over=Range(0, 20), rate=0.001)(lambda batch, ctx: None)
    process = start_fleet(app)
    run = app.trigger("paced")
    wait_until(lambda: run.refresh().items_done and not process.node.held)
    assert [reason.code for reason in status.why(app.store, run.id)] == ["rate"]
    assert run.items_done == 1
    if raised_by == "limit":
        control.set_limits(app.store, run.id, rate=100)
    else:
        deployed = app.deployment.jobs["paced"].definition() | {"rate": 100}
        registry.register(app.store, {"paced": deployed})
    assert run.wait(15).items_done == 20
