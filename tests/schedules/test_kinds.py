import json
from datetime import UTC, date, timedelta
from types import SimpleNamespace
from zoneinfo import ZoneInfo

import pytest

from fanfold_shared.model.errors import UsageError
from fanfold_shared.schedules import (
    After,
    Cron,
    Delay,
    Every,
    check,
    default_behind,
    following,
    from_spec,
    in_words,
    parse,
    to_spec,
    zone_of,
)
from tests.schedules.firings import at, firings

START = at("2030-01-01T00:00Z")


class Own:
    def __init__(self, next_after, tz=None):
        self.next_after, self.tz = next_after, tz


def test_a_fixed_rate_does_not_drift():
    assert firings(Every(0.1), START.isoformat(), 6000)[-1] == START + timedelta(minutes=10)


@pytest.mark.parametrize("kind", [Every, Delay])
def test_the_first_slot_waits_for_the_initial_delay(kind):
    assert kind(60).first(START) == START
    assert kind(60, initial_delay=timedelta(seconds=5)).first(START) == START + timedelta(seconds=5)


def test_after_takes_a_job_or_its_name():
    assert After(SimpleNamespace(name="accrue")).job == After("accrue").job == "accrue"


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Every(0), "more than zero"),
        (lambda: Every(1e-9), "at least a millisecond"),
        (lambda: Every(1e18), "at most 100 years"),
        (lambda: Every("5m"), "seconds or a timedelta"),
        (lambda: Every(5, initial_delay=-1), "zero or more"),
        (lambda: Delay(5, initialDelay=1), "Did you mean 'initial_delay'"),
        (lambda: After(print), "takes a job"),
        (lambda: check("0 2 * * *"), r"Cron\('0 2 \* \* \*'\)"),
        (lambda: check(60), r"Every\(60\)"),
        (lambda: check(START), "at="),
        (lambda: check(Every), "Call it"),
        (lambda: check(object()), "next_after"),
        (lambda: following(Own(lambda moment: moment), START), "strictly later"),
        (lambda: following(Own(lambda moment: at("2031-01-01")), START), "with a zone"),
        (lambda: following(Own(lambda moment: date(2031, 1, 1)), START), "with a zone"),
        (lambda: parse("evry 5m"), "every 5m"),
        (lambda: parse("after"), "after JOB"),
        (lambda: parse("every 5 fortnights"), "not a duration"),
        (lambda: parse("every -5m"), "not a duration"),
        (lambda: parse("every 1h30"), "not a duration"),
        (lambda: parse("every 5m", tz="UTC"), "goes with a cron"),
        (lambda: parse(""), "0 fields"),
        (lambda: from_spec({"kind": "lunar"}), "Unknown kind"),
    ],
)
def test_mistakes_name_their_cure(mistake, message):
    with pytest.raises(UsageError, match=message):
        mistake()


def test_following_passes_good_answers_on():
    assert following(Every(1), START) == START + timedelta(seconds=1)
    assert following(Own(lambda moment: None), START) is None


@pytest.mark.parametrize(
    ("text", "schedule"),
    [
        ("0 2 * * *", Cron("0 2 * * *")),
        (" @daily ", Cron("@daily")),
        ("every 5m", Every(300)),
        ("Every 1h30m", Every(5400)),
        ("every 2 days", Every(172_800)),
        ("every 90", Every(90)),
        ("delay 500ms", Delay(0.5)),
        ("after Close day", After("Close day")),
    ],
)
def test_parse(text, schedule):
    assert parse(text) == schedule


@pytest.mark.parametrize(
    ("schedule", "words"),
    [
        (Cron("0 2 * * *", tz="Asia/Shanghai"), "at 02:00 every day (Asia/Shanghai)"),
        (Cron("* * * * *"), "every minute (UTC)"),
        (Cron("@hourly"), "every hour (UTC)"),
        (Cron("30 * * * *"), "at minute 30 of every hour (UTC)"),
        (Cron("0/5 * * * * ?"), "every 5 seconds (UTC)"),
        (Cron("*/7 * * * *"), "at minutes 0, 7, ... 56 of every hour (UTC)"),
        (
            Cron("*/30 9-17 * * 1-5"),
            "every 30 minutes during hours 9 to 17 on Monday to Friday (UTC)",
        ),
        (Cron("0 9 13 * 5"), "at 09:00 on day 13 of the month and on Friday (UTC)"),
        (Cron("0 0 9 13 * 5"), "at 09:00 on day 13 of the month if it falls on Friday (UTC)"),
        (Cron("0 0 9 ? * 6L", dialect="quartz"), "at 09:00 on the last Friday of the month (UTC)"),
        (Cron("@daily", skip=["2030-01-01"]), "at 00:00 every day (UTC), except on 1 holiday"),
        (Every(3600), "every hour"),
        (Every(90, initial_delay=0.5), "every 1 minute 30 seconds, first after 0.5 seconds"),
        (Delay(30), "30 seconds after each run ends"),
        (After("accrue"), "after accrue succeeds"),
    ],
)
def test_a_stored_schedule_comes_back_and_reads_well(schedule, words):
    spec = json.loads(json.dumps(to_spec(schedule)))
    assert from_spec(spec) == schedule
    assert from_spec(spec) is from_spec(dict(spec))
    assert in_words(spec) == words


def test_a_schedule_in_code_is_stored_as_a_description():
    spec = to_spec(Own(lambda moment: None, tz="Europe/Berlin"))
    assert spec == to_spec(Own(lambda moment: None, tz=ZoneInfo("Europe/Berlin")))
    assert from_spec(spec) is None
    assert in_words(spec) == "when Own.next_after says"
    assert zone_of(spec) == ZoneInfo("Europe/Berlin")
    assert zone_of(to_spec(Every(5))) is UTC


def test_a_subclass_keeps_its_own_firings():
    class Never(Cron):
        def next_after(self, moment):
            return None

    assert to_spec(Never("@daily"))["kind"] == "custom"


@pytest.mark.parametrize(
    ("schedule", "policy"),
    [
        (Cron("@hourly", tz="Australia/Lord_Howe"), "all"),
        (Cron("0 2 * * *"), "all"),
        (Cron("0,30 9 * * *"), "merge"),
        (Cron("0/5 0 0 * * ?"), "merge"),
        (Every(3600), "all"),
        (Every(3599), "merge"),
        (Delay(5), "merge"),
        (After("accrue"), "all"),
        (Own(lambda moment: moment + timedelta(minutes=5)), "merge"),
        (Own(lambda moment: moment + timedelta(days=1)), "all"),
        (Own(lambda moment: 1 / 0), "all"),
    ],
)
def test_default_behind(schedule, policy):
    assert default_behind(schedule) == policy
