import time
from decimal import Decimal

import pytest
import sqlalchemy as sa
from prometheus_client.parser import text_string_to_metric_families

from fanfold import Cron, Permanent, Range, metrics, scale, status
from fanfold.status import run_views
from fanfold_shared.model.error_text import without_passwords
from fanfold_shared.model.errors import UsageError
from tests.status import history
from tests.waiting import wait_until


def scraped(app):
    families = text_string_to_metric_families(metrics.exposition(app.store).decode())
    samples = (sample for family in families for sample in family.samples)
    return {
        (each.name.removeprefix("fanfold_"), *each.labels.values()): each.value for each in samples
    }


def walk_tree(store, run_id, parent_id=None, after=None):
    page = status.tree(store, run_id, parent_id, after, limit=2)
    for shard in page.items:
        yield shard
        if shard.children:
            yield from walk_tree(store, run_id, shard.id)
    if page.next:
        yield from walk_tree(store, run_id, parent_id, page.next)


def test_every_view_agrees_with_the_run(app):
    @app.job(over=Range(0, 300))
    def pay(batch, ctx):
        for n in batch:
            if n in (7, 70, 170):
                raise Permanent(f"cannot reach mysql://bank:s3cret@db/{n}")
            ctx.add("paid", Decimal("0.10"))

    run, store = app.run("pay"), app.store
    seen = status.run(store, run.id)
    for field in ("id", "state", "items_done", "items_failed", "counters"):
        assert getattr(seen, field) == getattr(run, field)
    assert (seen.items_done, seen.items_failed, seen.progress, seen.why) == (297, 3, 0.99, [])
    assert sum(level.items_done for level in seen.levels) == 297
    assert "s3cret" not in seen.model_dump_json() + status.overview(store).model_dump_json()

    first = status.failed_rows(store, run.id, limit=2)
    rest = status.failed_rows(store, run.id, first.next)
    assert sorted(row.key for row in first.items + rest.items) == ["170", "7", "70"]
    assert rest.next is None
    assert "raise Permanent" in rest.items[0].traceback

    tree = list(walk_tree(store, run.id))
    assert len(tree) == sum(level.shards for level in seen.levels)
    assert sum(shard.items_done for shard in tree) == 297
    timeline = status.timeline(store, run.id)
    assert sum(track.items_done for track in timeline.tracks) == 297
    assert 0 < timeline.utilization <= timeline.evenness <= 1

    overview = status.overview(store)
    assert [each.id for each in overview.recent] == [run.id]
    assert [alert.kind for alert in overview.alerts] == ["failed"]
    assert status.runs(store, job="pay", state="failed").items[0].items_failed == 3
    assert scraped(app)["runs_ended_last_hour", "pay", "failed"] == 1


def test_jobs_and_runs_come_in_pages(app):
    for name in ("a_b", "aXb", "close"):
        app.job(name=name, schedule=Cron("0 2 * * *"))(lambda ctx: None)
    history.register(app)
    ids = history.add_runs(app, "close", [n * history.DAY for n in range(1, 26)])
    history.add_runs(app, "close", [26 * history.DAY], state="failed")
    store = app.store

    first = status.jobs(store, limit=2)
    (close,) = status.jobs(store, after=first.next).items
    assert close.schedule == "at 02:00 every day (UTC)"
    assert close.last_success_at.timestamp() == 25 * history.DAY + 60
    assert [(run.state, run.seconds) for run in close.history[:2]] == [
        ("failed", 60),
        ("succeeded", 60),
    ]
    assert (len(close.history), len(status.job(store, "close").history)) == (20, 26)
    assert [job.name for job in status.jobs(store, search="A_").items] == ["a_b"]

    page = status.runs(store, state="succeeded", limit=20)
    more = status.runs(store, state="succeeded", after=page.next)
    assert [run.id for run in page.items + more.items] == ids[::-1]
    assert scraped(app)["last_success_timestamp_seconds", "close"] == 25 * history.DAY + 60


def test_a_big_runs_timeline_is_merged_and_loses_nothing(app):
    app.job(name="big", over=Range(0, 1))(lambda batch, ctx: None)
    history.register(app)
    (run_id,) = history.add_runs(app, "big", [history.DAY])
    history.add_shards(app, [run_id], 4_000)
    timeline = status.timeline(app.store, run_id)
    spans = [span for track in timeline.tracks for span in track.spans]
    assert timeline.is_merged and len(spans) <= run_views.MOST_SPANS + timeline.slots
    assert sum(span.shards for span in spans) == timeline.shards == 4_000
    assert timeline.evenness == pytest.approx(1)


def test_a_live_run_shows_its_pace_its_slots_and_its_splits(one_app, start_fleet):
    app, store = one_app, one_app.store

    @app.job(over=Range(0, 100_000))
    def slow(batch, ctx):
        for n in batch:
            time.sleep(0.01 if n < 1_500 and n % 512 < 400 else 0.05)

    fleet = start_fleet(app, threads=2)
    run = app.trigger("slow")
    seen = wait_until(
        lambda: (now := status.run(store, run.id)).seconds_left and now.slowest and now
    )
    assert 0 < seen.rate <= 200 and seen.seconds_left >= 400
    assert seen.slowest[0].host == fleet.node.host
    (worker,) = status.workers(store).items
    assert worker.queues == {"default": 2}
    wait_until(lambda: scraped(app)["busy_slots", "default"] == 2 and scraped(app)["leader",])
    # At 10 ms a row, 100,000 rows are 1,000 s of work, although only two shards are in the window.
    assert scale.replicas(store) >= 45
    assert scale.replicas(store, queue="other") == 0
    run.pause()
    assert scale.replicas(store) == 0


@pytest.mark.parametrize(
    "view",
    [
        lambda store: status.run(store, 5),
        lambda store: status.timeline(store, 2**70),
        lambda store: status.runs(store, state="sucess"),
        lambda store: status.runs(store, after=2**70),
        lambda store: status.runs(store, job="nope"),
        lambda store: status.jobs(store, limit=0),
        lambda store: scale.replicas(store, threads_per_replica=0),
    ],
)
def test_bad_input_is_a_usage_error(make_app, new_database, view):
    with pytest.raises(UsageError):
        view(make_app(new_database("sqlite", migrated=True)).store)


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("amqp://me:p@ss@mq/ and more", "amqp://me:***@mq/ and more"),
        ("redis://:pw@cache", "redis://:***@cache"),
        ("postgresql://db/x?password=pw&a=1", "postgresql://db/x?password=***&a=1"),
        ("http://shop:8080/u/ann@example.com", "http://shop:8080/u/ann@example.com"),
    ],
)
def test_passwords_in_urls_are_hidden(text, shown):
    assert without_passwords({"urls": [text]}) == {"urls": [shown]}


def test_no_view_reads_old_shards_or_runs(one_app):
    """PostgreSQL counts the rows that each table gave up, which no load on the machine changes."""
    app, store = one_app, one_app.store
    for name in ("old", "new"):
        app.job(name=name, over=Range(0, 10))(lambda batch, ctx: None)
    history.register(app)
    first = history.add_runs(app, "new", [history.DAY])
    old = history.add_runs(app, "old", range(history.DAY, history.DAY + 2_000))
    history.add_shards(app, first + old, 10)
    run = app.trigger("new")
    with app.engine().begin() as connection:
        connection.execute(sa.text("ANALYZE"))

    def rows_read():
        with app.engine().connect() as connection:
            connection.execute(sa.text("SELECT pg_stat_force_next_flush()"))
            connection.commit()
            return connection.scalar(
                sa.text(
                    "SELECT sum(seq_tup_read + idx_tup_fetch) FROM pg_stat_user_tables "
                    "WHERE relname IN ('fanfold_shards', 'fanfold_runs')"
                )
            )

    app.engine().dispose()  # so that one connection does all that follows
    before = wait_until(lambda: rows_read())
    for view in (status.overview, status.jobs, status.runs, metrics.exposition, scale.replicas):
        view(store)
    for view in (status.run, status.tree, status.timeline, status.failed_rows):
        view(store, run.id)
        view(store, first[0])
    assert 0 < rows_read() - before < 1_000
