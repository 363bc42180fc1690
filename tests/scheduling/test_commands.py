"""`fanfold schedule` and `fanfold backfill`."""

import json

import pytest
from typer.testing import CliRunner

from fanfold import Cron, UsageError
from fanfold.cli import cli, schedules
from fanfold.testing import Clock
from fanfold_shared.model import actors
from tests.scheduling.helpers import DAY, START, define, times


@pytest.fixture
def clock(toy, monkeypatch):
    define(toy, Cron("0 2 * * *", tz="Asia/Shanghai", skip=["2030-01-03"]))
    define(toy, None, "manual")
    monkeypatch.setattr(schedules, "load_app_or_tables", lambda path: toy)
    with Clock(toy, START) as clock:
        yield clock


def fanfold(*arguments):
    result = CliRunner().invoke(cli, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def test_schedule_shows_sets_pauses_and_resets(clock):
    assert fanfold("schedule") == (
        "job  at 02:00 every day (Asia/Shanghai), except on 1 holiday; "
        "next Wed 2030-01-02 02:00:00+08:00\n"
    )
    changed = fanfold("schedule", "job", "--set", "30 9 * * *", "--queue", "night")
    assert "at 09:30 every day (Asia/Shanghai), except on 1 holiday (an override;" in changed
    assert "queue: night (an override; the code has default)" in changed
    assert times(clock.advance(DAY)) == ["01:30"]
    assert f"paused by {actors.current().name}" in fanfold("schedule", "job", "--pause")
    assert "Wed 2030-01-02 09:30:00+08:00" in fanfold("schedule", "job", "--resume")
    facts = json.loads(fanfold("schedule", "job", "--reset", "--json", "--next", "1"))
    assert (facts["in_code"], facts["next"]) == ({}, ["2030-01-04T02:00:00+08:00"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["jbo"], "Did you mean 'job'"),
        (["--pause"], "Name the job"),
        (["manual", "--pause"], "has no schedule"),
        (["job", "--set", "0 25 * * *"], "hour"),
        (["job", "--set", "after job"], "circle"),
        (["job", "--set", "after manaul"], "Did you mean 'manual'"),
        (["job", "--set", "@daily", "--queue", "a b"], "queue's name"),
    ],
)
def test_a_bad_change_changes_nothing(clock, toy, arguments, message):
    with pytest.raises(UsageError, match=message):
        fanfold("schedule", *arguments)
    assert toy.job_row("job").overrides == {}


def test_backfill_lists_first_and_runs_when_told_to(clock):
    clock.advance(DAY)
    span = ("backfill", "job", "--from", "2030-01-01", "--to", "2030-01-05")
    assert fanfold(*span).splitlines() == [
        "Tue 2030-01-01 02:00:00+08:00  run",
        "Wed 2030-01-02 02:00:00+08:00  leave out: run 1 succeeded",
        "1 to run, 1 left out.",
        "Nothing was started. Add --yes to run them.",
    ]
    assert clock.advance(0) == []
    fanfold(*span, "--yes")
    assert [run.state for run in clock.advance(0)] == ["succeeded"]
    assert "Nothing to run" in fanfold(*span)
