import json
import re
import sys
import types
from pathlib import Path

import pytest
import sqlalchemy as sa
from pydantic import BaseModel
from typer.testing import CliRunner

from fanfold import Cron, Items, Permanent, Rows, metrics
from fanfold.cli import cli
from tests.pipeline import bank
from tests.status import history
from tests.waiting import wait_until

NASTY = "\x1b]0;owned\x07\x9b2J[bold]<b>=1+1"


@pytest.fixture
def fanfold(monkeypatch):
    def call(app, *arguments, code=0):
        monkeypatch.setitem(sys.modules, "the_jobs", types.SimpleNamespace(app=app))
        monkeypatch.setattr(sys, "path", list(sys.path))
        arguments = [*map(str, arguments), "--app", "the_jobs:app"]
        result = CliRunner().invoke(cli, arguments, catch_exceptions=False)
        assert result.exit_code == code, result.output
        return json.loads(result.stdout) if "--json" in arguments else result.stdout

    return call


def test_users_text_shows_as_text_and_passwords_do_not(one_app, fanfold):
    class Params(BaseModel):
        note: str

    @one_app.job(over=Items([NASTY, "fine"]), params=Params)
    def send(batch, ctx):
        for item in batch:
            if item == NASTY:
                raise Permanent(f"{item} at amqp://me:{ctx.params.note[-11:-5]}@mq")
            ctx.add(NASTY, 1)

    run = one_app.run("send", params={"note": NASTY + " ftp://me:s3cret@host"})
    for arguments in (["status"], ["status", run.id], ["status", run.id, "--watch"]):
        shown = fanfold(one_app, *arguments)
        assert r"\x1b]0;owned\x07\x9b2J[bold]<b>=1+1" in shown
        assert not {"\x1b", "\x07", "\x9b"} & set(shown) and "s3cret" not in shown
    seen = fanfold(one_app, "status", run.id, "--json")
    fields = [seen[name] for name in ("id", "state", "items_done", "items_failed", "counters")]
    assert fields == [run.id, "failed", 1, 1, {NASTY: 1}]


def test_jobs_and_workers_before_and_after_a_fleet_starts(one_app, fanfold, start_fleet):
    one_app.job(name="close", schedule=Cron("0 2 * * *", tz="Asia/Shanghai"))(lambda ctx: None)
    assert "No process is running" in fanfold(one_app, "workers")
    assert "at 02:00 every day (Asia/Shanghai)" in fanfold(one_app, "jobs")
    (before,) = fanfold(one_app, "jobs", "--json")
    assert before["next_at"].endswith("18:00:00Z")
    fleet = start_fleet(one_app)
    wait_until(lambda: "(leader)" in fanfold(one_app, "workers"))
    wait_until(lambda: fanfold(one_app, "jobs", "--json") == [before])
    assert [each["id"] for each in fanfold(one_app, "workers", "--json")] == [fleet.node.id]


@pytest.mark.unmigrated
def test_plan_shows_the_skew_and_stores_nothing(app, fanfold):
    class Params(BaseModel):
        upto: int = 1_000

    def source(ctx):
        return Rows(bank.holdings, by=["account"], where=bank.holdings.c.id <= ctx.params.upto)

    bank.fill(app.engine(), 200)
    app.job(name="accrue", over=source, params=Params)(bank.touch)
    plan = fanfold(app, "plan", "accrue", "--param", "upto=100", "--json")
    assert (plan["rows"], plan["levels"]) == (100, ["account", "id"])
    assert plan["heaviest"][0] == {"key": "account=0", "rows": 91}
    assert "holdings_by_account" in fanfold(app, "plan", "accrue")
    assert sorted(sa.inspect(app.engine()).get_table_names()) == ["holdings", "notes"]


def test_doctor_gives_each_cure_until_all_is_well(
    make_app, new_database, broker_url, fanfold, start_fleet
):
    app = make_app(new_database("postgres"), broker_url)
    app.job(name="accrue", over=Rows("holdings", by=["touched"]))(bank.touch)

    def troubles(code):
        checks = fanfold(app, "doctor", "--json", code=code)["checks"]
        return {check["name"]: check["cure"] for check in checks if check["outcome"] != "ok"}

    assert list(troubles(1)) == ["schema", "job accrue"]
    bank.fill(app.engine(), 10)
    history.register(app)
    assert list(troubles(1)) == ["leader", "planners", "queue default", "job accrue"]
    start_fleet(app)
    wait_until(lambda: b"fanfold_leader 1.0" in metrics.exposition(app.store))
    assert troubles(0)["job accrue"].startswith("CREATE INDEX")


def test_doctor_names_servers_that_are_down_without_their_passwords(make_app, closed_port, fanfold):
    at = f"me:s3cret@127.0.0.1:{closed_port}"
    shown = fanfold(make_app(f"postgresql+psycopg://{at}/db", f"amqp://{at}/"), "doctor", code=1)
    assert "fault   database:" in shown and "fault   broker:" in shown
    assert "s3cret" not in shown


def test_the_example_alert_rules_use_only_metrics_that_exist():
    rules = (Path(__file__).parents[2] / "examples/prometheus/alerts.yml").read_text()
    used = set(re.findall(r"\bfanfold_(\w+)", rules))
    assert used and used <= metrics.GAUGES.keys()


def test_a_slot_shows_in_its_runs_zone(one_app, fanfold):
    one_app.job(name="job", schedule=Cron("0 2 * * *", tz="Asia/Shanghai"))(lambda ctx: None)
    run = one_app.run("job", slot="2020-03-01")
    assert "2020-03-01 02:00:00 Asia/Shanghai" in fanfold(one_app, "status", run.id)
