import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime, timedelta, timezone
from zoneinfo import ZoneInfo

import pytest

from fanfold_shared.model.errors import UsageError
from fanfold_shared.schedules import Cron, from_spec, to_spec
from tests.schedules.firings import at, firings

# 1 January 2030 is a Tuesday.
START = "2030-01-01T00:00Z"


def days(cron, count):
    return " ".join(f"{each:%m-%d}" for each in firings(cron, START, count))


@pytest.mark.parametrize(
    ("expr", "expected"),
    [
        ("0/5 * * * * ? ", "00:00:05 00:00:10"),
        ("0 0 * * * ? *", "01:00:00 02:00:00"),
        ("\t*/20  * * * *\n", "00:20:00 00:40:00 01:00:00"),
        ("0 /25 * * * ?", "00:25:00 00:50:00 01:00:00"),
        ("0 0 9-9 * * ?", "09:00:00 09:00:00"),
        ("0 0 22-1 * * ?", "01:00:00 22:00:00 23:00:00 00:00:00"),
        ("0 0 21-4/3 * * ?", "03:00:00 21:00:00 00:00:00"),
        ("0 0/0 * * * ?", "01:00:00 02:00:00"),
        ("59/15 * * * *", "00:59:00 01:59:00"),
        ("*/60 * * * *", "01:00:00 02:00:00"),
        ("@HOURLY", "01:00:00 02:00:00"),
    ],
)
def test_times(expr, expected):
    found = firings(Cron(expr), START, len(expected.split()))
    assert " ".join(f"{each:%H:%M:%S}" for each in found) == expected


@pytest.mark.parametrize(
    ("expr", "dialect", "expected"),
    [
        ("0 0 1 L * ?", None, "01-31 02-28 03-31"),
        ("0 0 1 l-3 * ?", None, "01-28 02-25 03-28"),
        ("0 0 1 L-30 * ?", None, "01-01 03-01 05-01"),
        ("0 0 1 LW * ?", None, "01-31 02-28 03-29"),
        ("0 0 1 L-1W 3 ?", None, "03-29"),
        ("0 0 1 15W 6,9 ?", None, "06-14 09-16"),
        ("0 0 1 1W 6 ?", None, "06-03"),  # a Saturday, and W never leaves the month
        ("0 0 1 30W 6 ?", None, "06-28"),  # a Sunday, and the month's last day
        ("0 0 1 31W * ?", None, "01-31 03-29 05-31 07-31"),
        ("0 0 1 1,15,L * *", None, "01-01 01-15 01-31 02-01"),
        ("0 0 1 ? * fri#2", None, "01-11 02-08"),
        ("0 0 1 ? * TUE#5", None, "01-29 04-30"),
        ("0 0 1 ? * FRIL", None, "01-25 02-22"),
        ("0 0 1 ? * 6L", "quartz", "01-25 02-22"),
        ("0 0 1 ? * 6L", "spring", "01-26 02-23"),
        ("0 0 1 ? * L", None, "01-05 01-12"),
        ("0 0 1 ? * 1", "Quartz", "01-06"),
        ("0 0 1 ? * 1", "spring", "01-07"),
        ("0 0 1 ? * */3", "quartz", "01-02 01-05 01-06"),
        ("0 0 1 ? * */3", "spring", "01-03 01-06 01-07"),
        ("0 0 1 ? * Sat-Mon", None, "01-05 01-06 01-07 01-12"),
        ("0 0 1 * * SUN-TUE", None, "01-01 01-06 01-07 01-08"),
        ("0 0 1 1 nov-feb ?", None, "01-01 02-01 11-01 12-01"),
        ("0 1 * * 0", None, "01-06"),
        ("0 1 * * 6-7", None, "01-05 01-06 01-12"),
        ("0 1 13 * FRI", None, "01-04 01-11 01-13"),  # Unix: either day field
        ("0 1 1-31 * FRI", None, "01-01 01-02"),
        ("0 1 30 2 FRI", None, "02-01 02-08"),
        ("0 0 1 13 * FRI", None, "09-13 12-13"),  # Spring: both
        ("@daily", "spring", "01-02"),
        ("@midnight", None, "01-02"),
        ("@weekly", "quartz", "01-06"),
        ("@monthly", None, "02-01"),
        ("@yearly", None, "01-01 01-01"),
    ],
)
def test_days(expr, dialect, expected):
    assert days(Cron(expr, dialect=dialect), len(expected.split())) == expected


@pytest.mark.parametrize(
    ("expr", "dialect"),
    [
        ("0 9 * * 2", "unix"),
        ("0 0 9 * * 2", "spring"),  # Quartz needs a ?
        ("0 0 9 ? * 0", "spring"),  # Quartz has no weekday 0
        ("0 0 9 ? * 2 *", "quartz"),  # Spring has no year
    ],
)
def test_a_dialect_is_inferred_when_only_one_accepts_the_expression(expr, dialect):
    assert Cron(expr).dialect == dialect


def test_two_readings_are_both_shown():
    with pytest.raises(UsageError, match=r'"spring".* on Tuesday\..*"quartz".* on Monday\.'):
        Cron("0 0 9 ? * 2")


@pytest.mark.parametrize(
    ("expr", "message"),
    [
        ("60 * * * * ?", "second field has '60'.*0 to 59"),
        ("60 * * * *", "minute field"),
        ("0 24 * * *", "hour field"),
        ("0 0 0 * *", "day-of-month field"),
        ("0 0 0 32W * ?", "day-of-month field"),
        ("0 0 0 L-31 * ?", "day-of-month field"),
        ("0 0 * JANUARY *", "month field.*JAN to DEC"),
        ("0 12 * * ? *", "month field"),
        ("0 0 * * 8", "day-of-week field"),
        ("0 0 0 ? * MON#6", "day-of-week field.*1 to 5"),
        ("0 0 0 * * ? 1969", "year field"),
        ("0 0 0 * * ? 2031-2030", "year field"),
        ("0 0 0 1 * MON 2030", r"day-of-month field.*needs \?"),
        ("*/0 * * * *", "minute field.*step"),
        ("*/90 * * * *", "minute field.*Every"),
        ("1,,2 * * * *", "minute field"),
        ("5- * * * *", "minute field.*both ends"),
        ("\N{ARABIC-INDIC DIGIT FIVE} * * * *", "minute field"),
        ("R * * * *", "minute field.*random"),
        ("0 H(0-5) * * *", "hour field.*hashed"),
        ("0 0 30 2 *", "never fire"),
        ("0 0 0 31 4,6 ?", "never fire"),
        ("0 0 0 29 2 ? 2031", "never fire"),
        ("0 0 0 L-30 2 ?", "never fire"),
        ("0 0 0 1 * MON#2", "never fire"),
        ("* * * *", "has 4 fields"),
        ("", "has 0 fields"),
        ("@dayly", "Did you mean '@daily'"),
        (5, "is text"),
    ],
)
def test_a_bad_expression_names_its_fault(expr, message):
    with pytest.raises(UsageError, match=message):
        Cron(expr)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tz": "Asia/Shangai"}, "Did you mean 'Asia/Shanghai'"),
        ({"tz": "Asia"}, "Unknown time zone"),
        ({"tz": ""}, "Unknown time zone"),
        ({"tz": "localtime"}, "Unknown time zone"),
        ({"tz": 8}, "zone's name"),
        ({"dialect": "quarts"}, "Did you mean 'quartz'"),
        ({"dialect": "spring"}, "has 5 fields, which does not fit dialect='spring'"),
        ({"dialet": "unix"}, "Did you mean 'dialect'"),
        ({"timezone": "UTC"}, "Did you mean 'tz'"),
        ({"skip": "2030-01-01"}, "collection of dates"),
        ({"skip": date(2030, 1, 1)}, "collection of dates"),
        ({"skip": ["1 May"]}, "whole days"),
        ({"skip": [at(START)]}, "whole days"),
    ],
)
def test_a_bad_option_names_its_cure(options, message):
    with pytest.raises(UsageError, match=message):
        Cron("0 2 * * *", **options)


@pytest.mark.parametrize(
    "tz",
    ["Asia/Shanghai", ZoneInfo("Asia/Shanghai"), "GMT+8", "+08:00", timezone(timedelta(hours=8))],
)
def test_a_firing_is_in_the_schedules_zone(tz):
    cron = from_spec(to_spec(Cron("0 2 * * *", tz=tz)))
    assert cron.next_after(at("2030-01-01T09:00-05:00")).isoformat() == "2030-01-02T02:00:00+08:00"


def test_firings_are_strictly_beyond_the_moment():
    cron, slot, tick = Cron("* * * * * *"), at(START), timedelta(microseconds=1)
    assert cron.next_after(slot - tick) == cron.previous(slot + tick) == slot
    assert cron.next_after(slot) == slot + timedelta(seconds=1)
    assert cron.previous(slot) == slot - timedelta(seconds=1)


def test_a_moment_needs_a_zone():
    with pytest.raises(UsageError, match="with a zone"):
        Cron("@daily").next_after(at("2030-01-01"))


def test_years_begin_and_end():
    cron = Cron("0 0 0 1 1 ? 2031,2099")
    assert [each.year for each in firings(cron, START, 5)] == [2031, 2099]
    assert cron.previous(at(START)) is None


def test_the_rarest_date_is_found():
    cron = Cron("0 0 0 29 2 SUN")
    assert cron.next_after(at("2088-03-01T00:00Z")) == at("2128-02-29T00:00Z")


class LazyCalendar(dict):
    def __contains__(self, day):
        return day.day == 3


@pytest.mark.parametrize(
    ("skip", "kind"),
    [
        ([date(2030, 1, 3)], "cron"),
        ({"2030-01-03"}, "cron"),
        ({date(2030, 1, 3): "Founders' Day"}, "cron"),
        (iter([date(2030, 1, 3)]), "cron"),
        (lambda day: day.day == 3, "custom"),
        (LazyCalendar(), "custom"),
    ],
)
def test_holidays_are_left_out_by_the_date_in_the_zone(skip, kind):
    cron = Cron("0 2 * * *", tz="Asia/Shanghai", skip=skip)
    assert days(cron, 3) == "01-02 01-04 01-05"
    assert cron.previous(at("2030-01-04T02:00+08:00")) == at("2030-01-02T02:00+08:00")
    assert to_spec(cron)["kind"] == kind


def test_skipping_every_day_ends_the_schedule():
    assert Cron("@monthly", skip=lambda day: True).next_after(at(START)) is None


def test_threads_can_share_a_schedule():
    cron = Cron("* * * * *")
    starts = [datetime(2030, 1, 1, tzinfo=UTC) + timedelta(hours=n) for n in range(1000)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(cron.next_after, starts)) == [s.replace(minute=1) for s in starts]


def test_defining_a_schedule_does_not_import_croniter():
    code = "import sys, fanfold_shared.schedules as s; s.Cron('@daily'); print(*sys.modules)"
    assert "croniter" not in subprocess.check_output([sys.executable, "-c", code], text=True)
