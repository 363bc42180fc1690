import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from fanfold import App, Permanent, Range, UsageError
from fanfold_shared.store import alerts as stored_alerts
from tests.waiting import wait_until


@pytest.fixture
def webhook(monkeypatch):
    """Refuses its first post, and keeps every body."""
    posts = []

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200 if len(posts) > 1 else 503)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Receiver) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/hooks/s3cret"
        monkeypatch.setenv("FANFOLD_ALERT_WEBHOOK", url)
        yield posts
        server.shutdown()


def define_broken(app):
    heard = []
    app.on_alert(heard.append)
    password = "s3cret"  # away from the line that a traceback quotes

    @app.job
    def broken(ctx):
        raise Permanent(f"no such <rate> at https://me:{password}@localhost/")

    return heard


def test_a_failure_reaches_each_receiver_once(webhook, new_database, make_app, start_fleet, caplog):
    caplog.set_level("INFO")
    app = make_app(new_database("sqlite", migrated=True))
    heard = define_broken(app)
    start_fleet(app)
    run = app.trigger("broken")
    wait_until(lambda: len(webhook) == 2)
    assert [(alert.kind, alert.job, alert.run_id) for alert in heard] == [
        ("failed", "broken", run.id)
    ]
    assert webhook[0] == webhook[1]
    assert "no such <rate>" in webhook[1]["message"] and "<" not in webhook[1]["text"]
    assert "status 503" in caplog.text and "s3cret" not in caplog.text + str(webhook)


def test_a_flood_becomes_one_digest(app, start_fleet):
    heard = define_broken(app)
    runs = [app.run("broken") for _ in range(7)]
    assert [alert.run_id for alert in heard] == [run.id for run in runs[: stored_alerts.BURST]]
    with app.engine().begin() as connection:
        connection.exec_driver_sql("UPDATE fanfold_alerts SET send_at = 0 WHERE send_at > 0")
    start_fleet(app)
    wait_until(lambda: len(heard) == 4)
    assert (heard[3].run_id, heard[3].repeats) == (runs[-1].id, 3)


def test_an_async_hook_is_refused():
    async def page(alert): ...

    with pytest.raises(UsageError, match="on_alert needs an ordinary function"):
        App().on_alert(page)


def test_a_hook_that_hangs_silences_no_other(new_database, make_app, start_fleet, monkeypatch):
    monkeypatch.setattr("fanfold_dispatcher.alerter._RECEIVER_SECONDS", 0.5)
    app, thaw = make_app(new_database("sqlite", migrated=True)), threading.Event()
    app.on_alert(lambda alert: thaw.wait())
    heard = define_broken(app)
    start_fleet(app)
    try:
        runs = [app.trigger("broken") for _ in range(2)]
        wait_until(lambda: {alert.run_id for alert in heard} == {run.id for run in runs})
    finally:
        thaw.set()


def test_new_alerts_are_not_folded_into_one_that_was_heard(new_database, make_app, start_fleet):
    app = make_app(new_database("sqlite", migrated=True))
    heard = define_broken(app)
    with app.store.change() as change:
        for number in range(12):
            stored_alerts.record(change, "failed", f"job {number}", None, "It failed.")
    stored_alerts.note_reached(
        app.store, stored_alerts.due(app.store)[0], ["hook 1"], is_over=False
    )
    start_fleet(app)
    assert [(alert.job, alert.repeats) for alert in wait_until(lambda: heard)] == [("job 1", 10)]


def test_a_run_that_cannot_move_says_why(database_url, make_app, start_fleet, monkeypatch):
    monkeypatch.setenv("FANFOLD_STALL_SECONDS", "0.5")
    app = make_app(database_url)
    heard = []
    app.on_alert(heard.append)
    app.job(name="pinned", over=Range(0, 9), queue="gpu")(lambda batch, ctx: None)
    start_fleet(app)
    app.trigger("pinned")
    wait_until(lambda: any("No process serves work.gpu" in alert.message for alert in heard))
    assert {alert.kind for alert in heard} == {"stalled"}
