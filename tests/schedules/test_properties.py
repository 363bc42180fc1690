"""Seeded random expressions, against a matcher that tries every day."""

import json
from datetime import UTC, date, datetime, time, timedelta
from itertools import islice, product
from random import Random

import pytest

from fanfold_shared.model.errors import UsageError
from fanfold_shared.schedules import Cron, from_spec, in_words, to_spec

ZONES = ["UTC", "Europe/Berlin", "America/Santiago", "Australia/Lord_Howe", "Pacific/Chatham"]


def random_field(rng, low, high):
    """A field's text and the values that it stands for."""
    every = list(range(low, high + 1))
    a, b, step = rng.choice(every), rng.choice(every), rng.randint(1, 6)
    span = list(range(a, b + 1)) if a <= b else every[a - low :] + every[: b - low + 1]
    text, values = rng.choice(
        [
            ("*", every),
            (f"{a}", [a]),
            (f"{a},{b}", [a, b]),
            (f"{a}-{b}", span),
            (f"{a}-{b}/{step}", span[::step]),
            (f"{a}/{step}", every[a - low :: step]),
        ]
    )
    return text, sorted(set(values))


def days_of_month(day):
    days = (day.replace(day=1) + timedelta(days=n) for n in range(31))
    return [each for each in days if each.month == day.month]


def nearest_workday(day, number):
    workdays = [each for each in days_of_month(day) if each.weekday() < 5]
    return min(workdays, key=lambda each: abs(each.day - number))


def random_case(rng):
    """An expression, its dialect, its times of day, and a test for its days."""
    dialect = rng.choice(["unix", "spring", "quartz"])
    fields = [random_field(rng, *each) for each in ((0, 59), (0, 59), (0, 23), (1, 12))]
    (second, seconds), (minute, minutes), (hour, hours), (month, months) = fields
    n, nth, name = rng.randint(1, 27), rng.randint(1, 4), rng.choice(["MON", "FRI"])
    plain_day, days = random_field(rng, 1, 31)
    day, by_month = rng.choice(
        [(plain_day, lambda d: d.day in days)] * 3
        + [
            (f"L-{n}", lambda d: d == days_of_month(d)[-1 - n]),
            (f"{n}W", lambda d: d == nearest_workday(d, n)),
            ("LW", lambda d: d == nearest_workday(d, 40)),
        ]
    )

    def named(d):
        return [each for each in days_of_month(d) if each.weekday() == {"MON": 0, "FRI": 4}[name]]

    plain_weekday, weekdays = random_field(rng, *((0, 6) if dialect == "unix" else (1, 7)))
    sunday = 1 if dialect == "quartz" else 0
    weekday, by_week = rng.choice(
        [(plain_weekday, lambda d: any((w - sunday - d.isoweekday()) % 7 == 0 for w in weekdays))]
        * 3
        + [
            (f"{name}#{nth}", lambda d: d == named(d)[nth - 1]),
            (f"{name}L", lambda d: d == named(d)[-1]),
        ]
    )
    if dialect == "quartz":
        day, weekday = rng.choice([("?", weekday), (day, "?")])
    tests = [test for text, test in ((day, by_month), (weekday, by_week)) if text not in ("*", "?")]
    combine = any if dialect == "unix" and tests else all
    if dialect == "unix":
        second, seconds = "", [0]
    return (
        f"{second} {minute} {hour} {day} {month} {weekday}",
        dialect,
        (hours, minutes, seconds),
        lambda d: d.month in months and combine(test(d) for test in tests),
    )


def random_start(rng):
    return datetime(2027, 1, 1, tzinfo=UTC) + timedelta(seconds=rng.uniform(0, 4 * 365 * 86_400))


def brute_force(start, times, is_day, direction, reach):
    for offset in range(reach):
        day = start.date() + timedelta(days=offset * direction)
        if is_day(day):
            for clock in product(*(values[::direction] for values in times)):
                moment = datetime.combine(day, time(*clock), UTC)
                if (moment - start) * direction > timedelta(0):
                    yield moment


@pytest.mark.parametrize("seed", range(4))
def test_firings_agree_with_brute_force(seed):
    rng, compared = Random(seed), 0
    for _ in range(50):
        expr, dialect, times, is_day = random_case(rng)
        start = random_start(rng)
        try:
            cron = Cron(expr, dialect=dialect)
        except UsageError:
            assert not list(brute_force(start, times, is_day, 1, 400)), expr
            continue
        for direction, seek in ((1, cron.next_after), (-1, cron.previous)):
            moment = start
            for expected in islice(brute_force(start, times, is_day, direction, 400), 4):
                moment = seek(moment)
                assert moment == expected, (expr, dialect, start)
                compared += 1
    assert compared > 200


@pytest.mark.parametrize("seed", range(4))
def test_stored_schedules_step_forward_and_back_alike(seed):
    rng, compared = Random(seed), 0
    for _ in range(50):
        expr, dialect, _, _ = random_case(rng)
        skip = [date(2028, 1, 1) + timedelta(days=rng.randrange(700)) for _ in range(30)]
        try:
            cron = Cron(expr, tz=rng.choice(ZONES), dialect=dialect, skip=skip)
        except UsageError as error:
            assert "never fire" in str(error)
            continue
        spec = json.loads(json.dumps(to_spec(cron)))
        assert from_spec(spec) == cron
        assert in_words(spec).startswith(("at ", "every "))
        slot = cron.next_after(random_start(rng))
        for _ in range(4):
            later = from_spec(spec).next_after(slot)
            assert later > slot and later.date() not in skip
            assert cron.previous(later) == slot, (expr, dialect)
            slot, compared = later, compared + 1
    assert compared > 100
