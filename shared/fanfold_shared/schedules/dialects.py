"""Reads the text of a Unix, Spring or Quartz cron expression into a `Pattern`."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TypeVar

from fanfold_shared.model.errors import UsageError, unknown
from fanfold_shared.schedules.pattern import LAST, MonthDay, NthWeekday, Pattern
from fanfold_shared.schedules.words import MONTHS, WEEKDAYS, describe

_FIELD_COUNTS = {"unix": (5,), "spring": (6,), "quartz": (6, 7)}
_MACROS = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
}
_NUMBER = re.compile(r"[0-9]{1,4}")
_Rule = TypeVar("_Rule", MonthDay, NthWeekday)


@dataclass(frozen=True)
class _Field:
    name: str
    low: int  # `*` runs from low to high
    high: int
    names: tuple[str, ...] = ()  # the names of the values, starting with that of `low`
    sunday: int | None = None  # a second number for Sunday, outside low to high

    @property
    def size(self) -> int:
        return self.high - self.low + 1

    def fault(self, text: str, reason: str) -> UsageError:
        return UsageError(f"the {self.name} field has {text!r}: {reason}")

    def value(self, text: str) -> int:
        if text in self.names:
            return self.low + self.names.index(text)
        least, most = (0, 7) if self.sunday is not None else (self.low, self.high)
        if _NUMBER.fullmatch(text) and least <= int(text) <= most:
            return int(text)
        names = f" or {self.names[0]} to {self.names[-1]}" if self.names else ""
        raise self.fault(text, f"its values are {least} to {most}{names}.")


_DAY_NAMES = tuple(name[:3].upper() for name in WEEKDAYS)
_SECOND = _Field("second", 0, 59)
_MINUTE = _Field("minute", 0, 59)
_HOUR = _Field("hour", 0, 23)
_DAY = _Field("day-of-month", 1, 31)
_MONTH = _Field("month", 1, 12, tuple(name[:3].upper() for name in MONTHS))
_YEAR = _Field("year", 1970, 2099)
_WEEKDAY = {
    "unix": _Field("day-of-week", 0, 6, _DAY_NAMES, sunday=7),
    "spring": _Field("day-of-week", 1, 7, _DAY_NAMES[1:] + _DAY_NAMES[:1], sunday=0),
    "quartz": _Field("day-of-week", 1, 7, _DAY_NAMES),
}


@lru_cache(maxsize=16_384)
def read(expr: str, dialect: str | None) -> tuple[str, Pattern]:
    """The expression's dialect and meaning.

    A dialect is inferred only where that cannot pick a wrong day: a single dialect accepts the
    expression, or all that accept it agree.
    """
    if dialect is not None and dialect not in _FIELD_COUNTS:
        raise unknown("cron dialect", dialect, _FIELD_COUNTS)
    if expr.startswith("@"):
        if expr.lower() not in _MACROS:
            raise unknown("cron shorthand", expr, _MACROS)
        return read(_MACROS[expr.lower()], "unix")
    fields = expr.upper().split()
    readings: dict[str, Pattern] = {}
    faults = []
    for each in _fitting(expr, len(fields), dialect):
        try:
            readings[each] = _read_fields(fields, each)
        except UsageError as fault:
            faults.append(fault)
    if not readings:
        raise UsageError(f"Invalid cron expression {expr!r}: {faults[0]}")
    if len(set(readings.values())) > 1:
        choices = " ".join(
            f'With dialect="{each}" it fires {describe(pattern)}.'
            for each, pattern in readings.items()
        )
        raise UsageError(
            f"Spring and Quartz number weekdays differently, so {expr!r} has two readings. "
            f"{choices} Give the dialect, or write the weekdays as names, such as MON."
        )
    dialect, pattern = next(iter(readings.items()))
    if not pattern.is_possible():
        raise UsageError(
            f"The cron expression {expr!r} can never fire: no date fits its day-of-month, month, "
            f"day-of-week and year fields together. It reads: {describe(pattern)}."
        )
    return dialect, pattern


def _fitting(expr: str, count: int, dialect: str | None) -> list[str]:
    """The dialects that have `count` fields."""
    allowed = [dialect] if dialect else list(_FIELD_COUNTS)
    if fitting := [each for each in allowed if count in _FIELD_COUNTS[each]]:
        return fitting
    raise UsageError(
        f"The cron expression {expr!r} has {count} field{'' if count == 1 else 's'}"
        f"{f', which does not fit dialect={dialect!r}' if dialect else ''}. "
        "Unix has 5 (minute, hour, day of month, month, day of week), "
        "Spring has 6 (seconds come first), and Quartz has 6 or 7 (a year may come last)."
    )


def _read_fields(fields: list[str], dialect: str) -> Pattern:
    second, minute, hour, day, month, weekday, *year = (
        ["0", *fields] if dialect == "unix" else fields
    )
    week = _WEEKDAY[dialect]
    if dialect == "quartz":
        if day != "?" and weekday not in ("?", "*"):
            raise _DAY.fault(day, "Quartz needs ? here when the day-of-week field is set.")
        weekday = "SAT" if weekday == "L" else weekday
    # In Quartz's numbering Sunday is 1. In the others it is 0 or 7.
    shift = 1 if dialect == "quartz" else 0
    days, day_rules = _day_field(day, _DAY, dialect, _month_day)
    weekdays, nths = _day_field(weekday, week, dialect, lambda item: _nth_weekday(item, week))
    pattern = Pattern(
        seconds=_values(second, _SECOND, dialect),
        minutes=_values(minute, _MINUTE, dialect),
        hours=_values(hour, _HOUR, dialect),
        days=days,
        day_rules=day_rules,
        months=_values(month, _MONTH, dialect),
        weekdays=tuple(sorted({(each - shift) % 7 for each in weekdays})),
        weekday_rules=tuple(sorted({NthWeekday((n.weekday - shift) % 7, n.nth) for n in nths})),
        years=() if year in ([], ["*"]) else _values(year[0], _YEAR, dialect),
        either_day=dialect == "unix" and not {day, weekday} & {"*", "?", "*/1"},
    )
    if pattern.either_day and (len(days) == 31 or len(pattern.weekdays) == 7):
        # Either day field is enough, and one of them allows every day, so every day matches.
        return replace(
            pattern, days=tuple(range(1, 32)), weekdays=tuple(range(7)), either_day=False
        )
    return pattern


def _day_field(
    text: str, field: _Field, dialect: str, read_rule: Callable[[str], _Rule | None]
) -> tuple[tuple[int, ...], tuple[_Rule, ...]]:
    """A day field's plain values, and its L, W and # rules."""
    items = {item: read_rule(item) for item in ("*" if text == "?" else text).split(",")}
    plain = [item for item, rule in items.items() if rule is None]
    rules = {rule for rule in items.values() if rule is not None}
    return _values(",".join(plain), field, dialect) if plain else (), tuple(sorted(rules))


def _month_day(item: str) -> MonthDay | None:
    if last := re.fullmatch(r"L(?:-([0-9]{1,4}))?(W?)", item):
        before = int(last[1] or 0)
        if before > 30:
            raise _DAY.fault(item, "at most 30 days come before a month's last.")
        return MonthDay(LAST - before, nearest_weekday=bool(last[2]))
    if near := re.fullmatch(r"([0-9]+)W", item):
        return MonthDay(_DAY.value(near[1]), nearest_weekday=True)
    return None


def _nth_weekday(item: str, week: _Field) -> NthWeekday | None:
    if "#" in item:
        weekday, _, nth = item.partition("#")
        if not re.fullmatch("[1-5]", nth):
            raise week.fault(item, "the number after # is 1 to 5.")
        return NthWeekday(week.value(weekday), int(nth))
    if last := re.fullmatch(r"(.+)L", item):
        return NthWeekday(week.value(last[1]), LAST)
    return None


@lru_cache(maxsize=4096)
def _values(text: str, field: _Field, dialect: str) -> tuple[int, ...]:
    return tuple(sorted({v for item in text.split(",") for v in _expand(item, field, dialect)}))


def _expand(item: str, field: _Field, dialect: str) -> list[int]:
    """The values of `5`, `*`, `9-17` or `22-2`, each with or without a `/step`."""
    if re.match(r"[RH]($|[(/])", item):
        raise field.fault(item, "random (R) and hashed (H) values are not supported. Pick a value.")
    span, slash, step_text = item.partition("/")
    from_start = span == "*" or (span == "" and bool(slash))
    if from_start:
        start, end = field.low, field.high
    elif "-" in span:
        first, _, last = span.partition("-")
        if not first or not last:
            raise field.fault(item, "a range needs both ends.")
        start, end = field.value(first), field.value(last)
    else:
        start = field.value(span)
        end = max(start, field.high) if slash else start

    step = 1
    if slash:
        if step_text == "0" and dialect == "quartz" and not from_start:
            return [start]
        if not _NUMBER.fullmatch(step_text) or not 1 <= int(step_text) <= field.size:
            raise field.fault(
                item, f"a step is 1 to {field.size}. For a longer period, use Every(period)."
            )
        step = int(step_text)

    if end < start:
        if field is _YEAR:
            raise field.fault(item, "the earlier year comes first.")
        end += field.size
    return [(value - field.low) % field.size + field.low for value in range(start, end + 1, step)]
