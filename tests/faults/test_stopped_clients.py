"""A client that is suspended with a job locked holds up no other job, and that one not for long."""

import pytest
import sqlalchemy as sa

from fanfold_dispatcher import sweeper
from fanfold_shared.store import core, registry

pytestmark = pytest.mark.parametrize("kind", ["postgres", "mariadb"])


def test_the_sweeper_gets_past_a_locked_job(app, start_fleet, monkeypatch):
    monkeypatch.setattr(sweeper, "_RUNS_PER_PASS", 3)
    for name in ("locked", "free"):
        app.job(name=name)(lambda ctx: None)
    start_fleet(app)
    job = registry.require(app.store, app.trigger("locked").wait(30).job)
    with app.store.change() as change:
        registry.lock(change, job.id)
        stuck = [app.trigger("locked") for _ in range(4)]
        with app.engine().begin() as connection:  # only the sweeper starts such a run
            free = app.trigger("free", db=connection)
        assert free.wait(10).state == "succeeded"
        assert {run.refresh().state for run in stuck} == {"waiting"}
    assert {run.wait(30).state for run in stuck} == {"succeeded"}


def test_the_server_ends_a_suspended_clients_transaction(app, start_fleet, monkeypatch):
    app.job(name="job")(lambda ctx: None)
    start_fleet(app)
    job = registry.require(app.store, app.trigger("job").wait(30).job)
    with monkeypatch.context() as patch:
        patch.setattr(core, "LEASE_SECONDS", 1)
        patch.setattr(registry, "_LOCK_ON_POSTGRES", registry._LOCK_ON_POSTGRES.params(idle="1s"))
        with pytest.raises(sa.exc.DBAPIError), app.store.change() as change:
            registry.lock(change, job.id)
            patch.undo()
            state = app.trigger("job").wait(15).state
    assert state == "succeeded"


def test_that_limit_is_not_left_on_the_applications_connections(app, kind):
    app.job(name="job")(lambda ctx: None)
    ask = (
        "SELECT @@wait_timeout" if kind == "mariadb" else "SHOW idle_in_transaction_session_timeout"
    )

    def limit():
        with app.engine().connect() as connection:
            return connection.exec_driver_sql(ask).scalar()

    before = limit()
    app.trigger("job").pause()
    assert limit() == before
