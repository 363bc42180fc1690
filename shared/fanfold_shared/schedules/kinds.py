"""The schedules other than cron, and what holds for every schedule."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from typing import Literal, Never, Protocol

from fanfold_shared.model.durations import Duration
from fanfold_shared.model.errors import UsageError
from fanfold_shared.schedules.cron import Cron
from fanfold_shared.schedules.options import length_of, refuse_misspelt
from fanfold_shared.schedules.zones import in_utc

_HOUR = timedelta(hours=1)
# A user's schedule is sampled from a fixed moment, so that every process judges it alike.
_SAMPLED_FROM = datetime(2026, 1, 5, tzinfo=UTC)
_SAMPLED_SLOTS = 25


class Timetable(Protocol):
    """Any object that can name its next slot is a schedule."""

    def next_after(self, moment: datetime, /) -> datetime | None: ...


class _Named(Protocol):
    @property
    def name(self) -> str: ...


@dataclass(init=False, unsafe_hash=True)
class Every:
    """A fixed rate: each slot is `period` after the slot before, however long runs take."""

    period: float
    initial_delay: float

    def __init__(self, period: Duration, initial_delay: Duration = 0, **misspelt: Never) -> None:
        refuse_misspelt("Every", misspelt, "period", "initial_delay")
        self.period = length_of(period, "Every's period")
        self.initial_delay = length_of(initial_delay, "initial_delay", allow_zero=True)

    def first(self, seen_at: datetime) -> datetime:
        return in_utc(seen_at) + timedelta(seconds=self.initial_delay)

    def next_after(self, previous_slot: datetime) -> datetime:
        return in_utc(previous_slot) + timedelta(seconds=self.period)


@dataclass(init=False, unsafe_hash=True)
class Delay:
    """A fixed delay: each run starts `pause` after the run before it ended."""

    pause: float
    initial_delay: float

    def __init__(self, pause: Duration, initial_delay: Duration = 0, **misspelt: Never) -> None:
        refuse_misspelt("Delay", misspelt, "pause", "initial_delay")
        self.pause = length_of(pause, "Delay's pause")
        self.initial_delay = length_of(initial_delay, "initial_delay", allow_zero=True)

    def first(self, seen_at: datetime) -> datetime:
        return in_utc(seen_at) + timedelta(seconds=self.initial_delay)


@dataclass(init=False, unsafe_hash=True)
class After:
    """Fires when a run of `job` succeeds, with that run's slot and window.

    It starts once the `others` have succeeded for the same period too.
    """

    job: str
    others: tuple[str, ...]

    def __init__(self, job: _Named | str, *others: _Named | str, **misspelt: Never) -> None:
        refuse_misspelt("After", misspelt, "job")
        self.job, *rest = dict.fromkeys(map(_name_of, (job, *others)))
        self.others = tuple(rest)

    @property
    def jobs(self) -> tuple[str, ...]:
        return self.job, *self.others


def _name_of(job: _Named | str) -> str:
    name = getattr(job, "name", job)
    if not isinstance(name, str) or not name.strip():
        raise UsageError(f"After takes a job made by @app.job, or its name, not {job!r}.")
    return name


Schedule = Timetable | Delay | After


def check(schedule: object) -> None:
    """Refuses what is not a schedule."""
    if isinstance(schedule, type):
        cure = f"Call it: {schedule.__name__}(...)."
    elif isinstance(schedule, Delay | After) or callable(getattr(schedule, "next_after", None)):
        return
    elif isinstance(schedule, str):
        cure = f"For a cron expression, write Cron({schedule!r})."
    elif isinstance(schedule, int | float | timedelta):
        cure = f"Write Every({schedule!r}) for a fixed rate, or Delay({schedule!r}) for a pause."
    elif isinstance(schedule, datetime):
        cure = "For one run at a set time, use app.trigger(name, at=...)."
    else:
        cure = "Use Cron, Every, Delay, After, or an object with a next_after(moment) method."
    raise UsageError(f"{schedule!r} is not a schedule. {cure}")


def following(schedule: Timetable, moment: datetime) -> datetime | None:
    """Call `next_after` and check its answer. A slot that is not later would loop for ever."""
    start = in_utc(moment)
    slot = schedule.next_after(moment)
    if slot is None:
        return None
    if not isinstance(slot, datetime) or slot.utcoffset() is None:
        need = "a datetime with a zone"
    elif in_utc(slot) <= start:
        need = "a strictly later time"
    else:
        return slot
    raise UsageError(
        f"{type(schedule).__name__}.next_after({moment.isoformat()}) returned {slot!r}. "
        f"It must return {need}, or None when there are no more slots."
    )


def default_behind(schedule: Schedule) -> Literal["all", "merge"]:
    """The default `behind=`: run all missed slots, or merge them if under an hour apart."""
    if isinstance(schedule, After):
        return "all"
    if isinstance(schedule, Cron):
        close = len(schedule.pattern.minutes) * len(schedule.pattern.seconds) > 1
    elif isinstance(schedule, Every):
        close = timedelta(seconds=schedule.period) < _HOUR
    elif isinstance(schedule, Delay):
        close = timedelta(seconds=schedule.pause) < _HOUR
    else:
        close = any(later - earlier < _HOUR for earlier, later in pairwise(_sample(schedule)))
    return "merge" if close else "all"


def _sample(schedule: Timetable) -> list[datetime]:
    slots: list[datetime] = []
    moment = _SAMPLED_FROM
    try:
        while len(slots) < _SAMPLED_SLOTS and (slot := following(schedule, moment)):
            moment = in_utc(slot)
            slots.append(moment)
    except Exception:
        # A broken schedule must not stop the app from loading. The ticker reports its error.
        return slots
    return slots
