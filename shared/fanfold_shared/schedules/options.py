"""Checks of the arguments that schedules take."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from datetime import date, datetime

from fanfold_shared.model.durations import Duration, to_seconds
from fanfold_shared.model.errors import UsageError, unknown

Holidays = Container[date] | Iterable[date | str] | Callable[[date], bool]

# Exactly these types: a subclass, such as a calendar from the `holidays` package, may work its
# dates out on demand, so listing it would miss them.
_LISTED: tuple[type, ...] = (list, tuple, set, frozenset, dict, type({}.keys()))
# Other schedulers' names for these options. They differ too much for "did you mean" to find.
_KNOWN_ELSEWHERE = {"timezone": "tz", "zone": "tz", "tzinfo": "tz", "holidays": "skip"}
_SHORTEST_SECONDS = 0.001
_LONGEST_SECONDS = 100 * 365 * 86_400


def refuse_misspelt(kind: str, misspelt: Mapping[str, object], *known: str) -> None:
    for name in misspelt:
        if (meant := _KNOWN_ELSEWHERE.get(name.lower().replace("_", ""))) in known:
            raise UsageError(f"Unknown {kind} option {name!r}. Did you mean {meant!r}?")
        raise unknown(f"{kind} option", name, known)


def length_of(value: Duration, what: str, *, allow_zero: bool = False) -> float:
    seconds = to_seconds(value, what, allow_zero=allow_zero)
    if seconds > _LONGEST_SECONDS:
        raise UsageError(f"{what} must be at most 100 years, not {value!r}.")
    if seconds < _SHORTEST_SECONDS and not allow_zero:
        raise UsageError(f"{what} must be at least a millisecond, not {value!r}.")
    return seconds


def read_holidays(skip: Holidays | None) -> frozenset[date] | Callable[[date], bool]:
    """Turn `skip=` into a set of dates, which can be stored, or else into a function of a date."""
    if skip is None:
        return frozenset()
    if isinstance(skip, Iterable) and (type(skip) in _LISTED or isinstance(skip, Iterator)):
        return frozenset(map(_holiday, skip))
    if callable(skip):
        return skip
    if isinstance(skip, Container) and not isinstance(skip, str | bytes):
        return skip.__contains__
    raise UsageError(
        f"skip must be a collection of dates, such as [date(2030, 1, 1)], or a function of a "
        f"date, not {skip!r}."
    )


def _holiday(day: object) -> date:
    if isinstance(day, date) and not isinstance(day, datetime):
        return day
    try:
        if isinstance(day, str):
            return date.fromisoformat(day)
    except ValueError:
        pass
    raise UsageError(f"skip holds whole days, as date(2030, 1, 1) or '2030-01-01', not {day!r}.")
