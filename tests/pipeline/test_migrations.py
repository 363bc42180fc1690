"""The migrations give the tables that the code describes, on every database."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import sqlalchemy as sa
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.config import Config
from alembic.migration import MigrationContext

from fanfold import UsageError
from fanfold_shared.store import migrate, reconciling
from tests.waiting import wait_until

pytestmark = pytest.mark.unmigrated


def test_the_migrations_match_the_schema(app):
    app.store.ensure_tables()
    with app.engine().connect() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": "fanfold_version"})
        assert compare_metadata(context, reconciling.metadata) == []


def test_apps_that_start_together_set_up_once(database_url, make_app):
    databases = [make_app(database_url).store.database for _ in range(3)]
    with ThreadPoolExecutor(3) as threads:
        found = list(threads.map(migrate.upgrade, databases))
    assert sorted(found, key=str) == [migrate.HEAD, migrate.HEAD, None]


@pytest.mark.parametrize("kind", ["mariadb"])  # where each revision commits by itself
def test_a_set_up_that_is_under_way_is_waited_for(app):
    database = app.store.database
    migrate.upgrade(database)
    waiting = (
        "SELECT 1 FROM information_schema.processlist WHERE db = DATABASE() AND state = 'User lock'"
    )
    with ThreadPoolExecutor(1) as threads, migrate.changing_schema(database, "") as connection:
        connection.exec_driver_sql("UPDATE fanfold_version SET version_num = '0001'")
        connection.exec_driver_sql("COMMIT")
        starting = threads.submit(migrate.ensure, database)
        wait_until(lambda: starting.done() or connection.exec_driver_sql(waiting).first())
        connection.exec_driver_sql(f"UPDATE fanfold_version SET version_num = '{migrate.HEAD}'")
    assert starting.exception() is None


def test_a_set_up_that_stopped_halfway_is_finished(app):
    migrate.upgrade(app.store.database)
    with app.engine().begin() as connection:
        connection.exec_driver_sql("DELETE FROM fanfold_version")
        connection.exec_driver_sql("DROP TABLE fanfold_shards")
    app.job(name="job")(lambda ctx: None)
    assert app.run("job").state == "succeeded"


def test_newer_tables_are_refused(app):
    migrate.upgrade(app.store.database)
    with app.engine().begin() as connection:
        connection.exec_driver_sql("UPDATE fanfold_version SET version_num = '9999'")
    with pytest.raises(UsageError, match="Upgrade Fanfold"):
        app.store.ensure_tables()


def at_first_version(database):
    """Tables at 0001, with a row in each state that hid in another column."""
    with database.transaction() as connection:
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", str(migrate._SCRIPTS))
        command.upgrade(config, "0001")
        tables = sa.MetaData()
        tables.reflect(connection)
        run = {"namespace": "n", "job_id": 1, "token": "t", "origin": "manual", "zone": "UTC"}
        run |= {"params": "{}", "queue": "default", "created_at": 5, "start_at": 5}
        run |= {"scheduled_for": 0, "window_start": 0, "window_end": 0}
        held = "Waits for a ticker, and for a process that has the job's code."
        for values in (
            {"state": "waiting", "reason": held, "start_at": 5 + 365 * 86_400},
            {"state": "failed", "ended_at": 9, "pruned_at": -1},
            {"state": "waiting", "start_at": 99},
        ):
            connection.execute(tables.tables["fanfold_runs"].insert(), run | values)
        shard = {"namespace": "n", "run_id": 1, "kind": "work", "origin": "plan", "lane": "plan"}
        for values in (
            {"not_before": 1e12},
            {"not_before": 7, "error": "Left by host:1: its code has no job"},
            {"not_before": 2e9, "error": "It waits for its rate."},
        ):
            row = shard | values | {"state": "ready"}
            connection.execute(tables.tables["fanfold_shards"].insert(), row)


def test_hidden_states_get_their_names_even_after_a_stop_halfway(app):
    database = app.store.database
    at_first_version(database)
    with database.transaction() as connection:
        connection.exec_driver_sql("ALTER TABLE fanfold_runs ADD COLUMN waits_for VARCHAR(16)")
    if not database.is_sqlite:
        with pytest.raises(UsageError, match="fanfold migrate"):
            app.store.ensure_tables()
        assert migrate.upgrade(database) == "0001"
    with app.store.reading() as connection:
        runs = "SELECT waits_for, start_at, is_pruning, pruned_at, failures FROM fanfold_runs"
        assert connection.exec_driver_sql(f"{runs} ORDER BY id").all() == [
            ("ticker", 5, False, None, 0),
            (None, 5, True, 9, 1),
            (None, 99, False, None, 0),
        ]
        shards = "SELECT is_deferred, waits_for, not_before FROM fanfold_shards ORDER BY id"
        assert connection.exec_driver_sql(shards).all() == [
            (True, None, 0),
            (False, "other_code", 7),
            (False, None, 0),
        ]


def test_tables_are_not_upgraded_under_a_live_older_process(app, monkeypatch):
    database = app.store.database
    at_first_version(database)

    def write(sql):
        with database.transaction() as connection:
            connection.exec_driver_sql(sql)

    for node in ("killed", "alive"):
        write(
            "INSERT INTO fanfold_nodes (id, namespace, host, pid, tag, roles, lanes, jobs, "
            f"activity, started_at, seen_at) VALUES ('{node}', 'n', 'h', 1, 't', '[]', '{{}}', "
            "'[]', '[]', 0, 0)"
        )
    renewal = "UPDATE fanfold_nodes SET seen_at = seen_at + 1 WHERE id = 'alive'"
    monkeypatch.setattr(migrate, "time", SimpleNamespace(sleep=lambda _: write(renewal)))
    with pytest.raises(UsageError, match=r"still running: alive\. Stop"):
        migrate.upgrade(database)
    write("DELETE FROM fanfold_nodes WHERE id = 'alive'")
    assert migrate.upgrade(database) == "0001"
