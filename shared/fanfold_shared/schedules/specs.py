"""Schedules as JSON for the database, and as text for people."""

import json
import re
from collections.abc import Mapping
from datetime import tzinfo
from functools import lru_cache
from typing import Any

from fanfold_shared.model.errors import UsageError, unknown
from fanfold_shared.schedules.cron import Cron
from fanfold_shared.schedules.kinds import After, Delay, Every, Schedule, check
from fanfold_shared.schedules.words import UNIT_SECONDS, counted, describe, duration
from fanfold_shared.schedules.zones import find_zone

Spec = dict[str, Any]

_KINDS: dict[str, type[Cron | Every | Delay | After]] = {
    "cron": Cron,
    "every": Every,
    "delay": Delay,
    "after": After,
}
_UNITS: dict[str, float] = {
    "ms": 0.001,
    "sec": 1,
    "min": 60,
    **{name: size for unit, size in UNIT_SECONDS.items() for name in (unit[0], unit, unit + "s")},
}
_AMOUNT = re.compile(r"\s*([0-9]+(?:\.[0-9]+)?)\s*([a-z]+|$)")


def to_spec(schedule: Schedule) -> Spec:
    """JSON that is the same in every process. The kind "custom" means that it needs its code."""
    check(schedule)
    if isinstance(schedule, After):
        others = {"others": list(schedule.others)} if schedule.others else {}
        return {"kind": "after", "job": schedule.job, **others}
    if isinstance(schedule, Delay):
        return {"kind": "delay", "pause": schedule.pause, "initial_delay": schedule.initial_delay}
    # Exact types, since a subclass may fire at other times than its fields say.
    if type(schedule) is Every:
        return {"kind": "every", "period": schedule.period, "initial_delay": schedule.initial_delay}
    if type(schedule) is Cron:
        zone = str(schedule.tz)
        if callable(schedule.skip):
            words = f"{_cron_in_words(schedule)}, except on holidays set in code"
            return {"kind": "custom", "description": words, "tz": zone}
        spec: Spec = {
            "kind": "cron",
            "expr": schedule.expr,
            "tz": zone,
            "dialect": schedule.dialect,
        }
        if schedule.skip:
            spec["skip"] = sorted(day.isoformat() for day in schedule.skip)
        return spec
    return {
        "kind": "custom",
        "description": f"when {type(schedule).__name__}.next_after says",
        "tz": str(find_zone(getattr(schedule, "tz", None))),
    }


def from_spec(spec: Mapping[str, Any]) -> Schedule | None:
    """The schedule that `to_spec` stored, or None if only its code can say when it fires."""
    return None if spec["kind"] == "custom" else _build(json.dumps(spec, sort_keys=True))


@lru_cache(maxsize=32_768)
def _build(spec: str) -> Schedule:
    options = json.loads(spec)
    kind = options.pop("kind")
    if kind not in _KINDS:
        raise unknown("kind of schedule", kind, _KINDS)
    if kind == "after":
        return After(options["job"], *options.get("others", ()))
    return _KINDS[kind](**options)


def zone_of(spec: Mapping[str, Any]) -> tzinfo:
    return find_zone(spec.get("tz"))


def in_words(spec: Mapping[str, Any]) -> str:
    """Such as "at 02:00 every day (Asia/Shanghai)"."""
    match schedule := from_spec(spec):
        case Cron():
            holidays = len(spec.get("skip", ()))
            left_out = f", except on {counted(holidays, 'holiday')}" if holidays else ""
            return _cron_in_words(schedule) + left_out
        case Every():
            period = re.sub(r"^1 (\w+)$", r"\1", duration(schedule.period))
            return f"every {period}{_first_run(schedule.initial_delay)}"
        case Delay():
            pause = duration(schedule.pause)
            return f"{pause} after each run ends{_first_run(schedule.initial_delay)}"
        case After():
            return f"after {' and '.join(schedule.jobs)} succeed{'s' * (not schedule.others)}"
        case _:
            return str(spec["description"])


def _cron_in_words(cron: Cron) -> str:
    return f"{describe(cron.pattern)} ({cron.tz})"


def _first_run(initial_delay: float) -> str:
    return f", first after {duration(initial_delay)}" if initial_delay else ""


def parse(text: str, tz: str | None = None, dialect: str | None = None) -> Schedule:
    """A schedule as typed: "0 2 * * *", "@daily", "every 5m", "delay 30s" or "after JOB"."""
    word, rest = [*text.strip().split(maxsplit=1), "", ""][:2]
    kind = word.lower()
    if not re.fullmatch("[a-z]{2,}", kind):
        return Cron(text, tz=tz, dialect=dialect)
    if kind not in ("every", "delay", "after") or not rest:
        raise UsageError(
            f'{text!r} is not a schedule. Write a cron expression such as "0 2 * * *" or "@daily", '
            'or "every 5m", "delay 30s" or "after JOB".'
        )
    if tz is not None or dialect is not None:
        raise UsageError(f"A zone or a dialect goes with a cron expression, not with {text!r}.")
    if kind == "after":
        return After(*re.split(r"\s*,\s*|\s+and\s+", rest))
    return Every(_seconds(rest)) if kind == "every" else Delay(_seconds(rest))


def _seconds(text: str) -> float:
    amounts = _AMOUNT.findall(text.lower())
    units = [unit or ("s" if len(amounts) == 1 else "") for _, unit in amounts]
    if _AMOUNT.sub("", text.lower()) or not set(units) <= _UNITS.keys():
        raise UsageError(f"{text!r} is not a duration. Write it as 500ms, 30s, 5m, 1h30m or 2d.")
    return sum(float(count) * _UNITS[unit] for (count, _), unit in zip(amounts, units, strict=True))
