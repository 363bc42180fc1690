"""A run that is not moving says why."""

from datetime import UTC, datetime, timedelta

import sqlalchemy as sa

from fanfold import Items, Range, Retry, status
from tests.waiting import wait_until


def reason(app, run, code):
    def found():
        return next((each for each in status.why(app.store, run.id) if each.code == code), None)

    return wait_until(found, timeout=20)


def nothing(batch, ctx):
    list(batch)


def test_each_missing_role_is_named_until_it_starts(app, start_fleet):
    app.job(name="mail", over=Range(0, 10), queue="slow")(nothing)
    run = app.trigger("mail")
    assert [each.code for each in status.why(app.store, run.id)] == ["no_planner"]
    assert [each.code for each in status.overview(app.store).problems] == [
        "no_ticker",
        "no_planner",
    ]
    start_fleet(app)
    assert "fanfold worker --queue slow" in reason(app, run, "no_worker").cure
    start_fleet(app, queues=["slow"], ticker=False, planner=False)
    assert run.wait(30).state == "succeeded"
    assert status.why(app.store, run.id) == []


def test_waiting_behind_a_paused_run_is_a_fault(one_app):
    one_app.job(name="job")(lambda ctx: None)
    first, second = one_app.trigger("job"), one_app.trigger("job")
    assert not reason(one_app, second, "turn").is_fault
    first.pause()
    turn = reason(one_app, second, "turn")
    assert turn.is_fault and turn.run_id == first.id
    assert f"resume {first.id}" in reason(one_app, first, "paused").cure


def test_a_later_start_needs_a_ticker(one_app):
    one_app.job(name="job")(lambda ctx: None)
    run = one_app.trigger("job", at=datetime.now(UTC) + timedelta(hours=1))
    assert [each.code for each in status.why(one_app.store, run.id)] == ["no_ticker", "start_time"]


def test_workers_with_other_code(one_app, make_app, start_fleet):
    one_app.job(name="job", over=Range(0, 5))(nothing)
    start_fleet(one_app, threads=0)
    url = one_app.deployment.settings.database_url
    start_fleet(make_app(url), ticker=False, planner=False)
    run = one_app.trigger("job")
    assert "'job'" in reason(one_app, run, "unknown_job").message

    changed = make_app(url)
    changed.job(name="job", over=Items([1]))(nothing)
    start_fleet(changed, ticker=False, planner=False)
    assert "worker" in reason(one_app, run, "other_shape").message


def test_failures_and_limits(one_app, start_fleet):
    app = one_app

    def down(batch, ctx):
        raise ConnectionError("the bank is down")

    app.job(name="one", over=Range(0, 1), retry=Retry(attempts=3, backoff=600))(down)
    app.job(name="all", over=Range(0, 500), retry=Retry(attempts=3, backoff=600))(down)
    app.job(name="paced", over=Range(0, 500), rate=2)(nothing)
    start_fleet(app)
    one, every, paced = map(app.trigger, ("one", "all", "paced"))
    assert "Row 0 failed with ConnectionError: the bank" in reason(app, one, "backoff").message
    assert "the bank is down" in reason(app, every, "held").message
    assert "2 rows a second" in reason(app, paced, "rate").message


def test_a_stuck_handler_shows_its_row_host_and_stack(one_app, start_fleet, gate):
    def call_the_bank():
        gate.wait()

    @one_app.job(over=Range(0, 100))
    def pay(batch, ctx):
        for n in batch:
            if n == 97:
                call_the_bank()

    one_app.job(name="next")(lambda ctx: None)
    fleet = start_fleet(one_app, threads=1)
    run = one_app.trigger("pay")
    stuck = reason(one_app, run, "stuck")
    assert "at row 97" in stuck.message and fleet.node.id in stuck.message
    assert "call_the_bank" in stuck.stack
    assert status.run(one_app.store, run.id).slowest[0].checkpoint_age > 3
    assert not reason(one_app, one_app.trigger("next"), "busy").is_fault


def test_a_silent_process(one_app, start_fleet, gate):
    one_app.job(name="job")(lambda ctx: gate.wait())
    fleet = start_fleet(one_app, ticker=False)
    run = one_app.trigger("job")
    wait_until(lambda: status.run(one_app.store, run.id).slowest)
    fleet.node.lease.stop()
    fleet.node.lease.join(10)
    with one_app.engine().begin() as connection:
        connection.execute(sa.text("UPDATE fanfold_nodes SET seen_at = seen_at - 60"))
    assert [each.code for each in status.why(one_app.store, run.id)] == ["silent_node", "no_ticker"]
    assert status.workers(one_app.store).items[0].is_silent


def test_an_unreachable_broker(make_app, new_database, start_fleet, closed_port):
    app = make_app(
        new_database("postgres", migrated=True), f"amqp://guest:s3cret@127.0.0.1:{closed_port}/"
    )
    app.job(name="job")(lambda ctx: None)
    start_fleet(app)
    broker = reason(app, app.trigger("job"), "broker")
    assert str(closed_port) in broker.message and "s3cret" not in broker.message
