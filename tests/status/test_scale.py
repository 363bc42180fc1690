import time

import pytest

from fanfold import Range, metrics, scale
from fanfold_shared.model.errors import Unreachable
from fanfold_shared.store.work import control
from tests.status import history


@pytest.fixture
def long_run(one_app):
    """A run with 100,000 rows left, whose shards so far took 96 ms a row."""
    one_app.job(name="job", over=Range(0, 1))(lambda batch, ctx: None)
    history.register(one_app)
    (run_id,) = history.add_runs(one_app, "job", [time.time() - 70], state="running", ended_at=None)
    history.add_shards(one_app, [run_id], 100)
    history.add_shards(one_app, [run_id], 1_000, state="ready")
    return run_id


def test_the_figure_follows_the_work_left_and_the_runs_limits(one_app, long_run):
    store = one_app.store
    assert scale.replicas(store, threads_per_replica=100) == 10  # 9,600 s of work
    control.set_limits(store, long_run, rate=100)
    assert scale.replicas(store, threads_per_replica=1) == 10
    control.set_limits(store, long_run, concurrency=4)
    assert scale.replicas(store, threads_per_replica=1) == 4
    assert scale.replicas(store) == 1
    control.cancel(store, long_run)
    assert scale.replicas(store) == 0


def test_only_runs_that_may_go_are_counted(app):
    app.job(name="three", max_runs=3, queue="a")(lambda ctx: None)
    app.job(name="capped", max_runs=9, concurrency=2, queue="b")(lambda ctx: None)
    assert scale.replicas(app.store) == 0
    for _ in range(5):
        app.trigger("three")
        app.trigger("capped")
    assert [scale.replicas(app.store, queue, 1) for queue in ("a", "b", "c", None)] == [3, 2, 0, 5]


def test_a_due_run_counts_before_a_ticker_starts_it(one_app):
    one_app.job(name="job")(lambda ctx: None)
    history.register(one_app)
    waiting = {"state": "waiting", "started_at": None, "ended_at": None}
    history.add_runs(one_app, "job", [time.time() + 3600], **waiting)
    assert scale.replicas(one_app.store) == 0
    history.add_runs(one_app, "job", [time.time() - 5, time.time() - 6], **waiting)
    assert scale.replicas(one_app.store, threads_per_replica=1) == 1


@pytest.mark.parametrize("read", [scale.replicas, metrics.exposition])
def test_a_database_that_is_down_is_an_error_and_not_zero(make_app, closed_port, read):
    with pytest.raises(Unreachable):
        read(make_app(f"postgresql+psycopg://me@127.0.0.1:{closed_port}/db").store)
