"""A job's stored settings: what a process needs to fire and settle a job without its code."""

import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from fanfold_shared.model.hours import Hours
from fanfold_shared.model.pace import Pace
from fanfold_shared.schedules.zones import find_zone


class JobSettings(NamedTuple):
    """`Job.definition()`, with the operators' overrides applied."""

    schedule: dict[str, Any] | None
    behind: str | None
    plain: bool  # it has no source, so a run is one call
    hooks: Sequence[str]
    hold_for: float
    queue: str
    concurrency: int | None
    rate: float | None
    max_runs: int
    pause_after_failures: int | None
    reads_window: bool = False  # its code shows so, or a run was seen to
    paused: str | None = None  # why its schedule is paused
    during: str | None = None
    gentle: bool = True
    pace: Pace | None = None  # as the fleet has found it

    @classmethod
    def of(cls, definition: Mapping[str, Any], overrides: Mapping[str, Any]) -> "JobSettings":
        # During a deploy, newer code may have stored settings that this code does not know.
        stored = {**definition, **overrides}
        pace = stored.get("pace") if stored.get("gentle", True) else None
        stored["pace"] = pace and Pace(*pace)
        return cls(**{name: stored[name] for name in cls._fields if name in stored})

    @property
    def threads(self) -> int | None:
        """The most that its runs may have together."""
        return self.within_pace(self.concurrency)

    def within_pace(self, threads: int | None) -> int | None:
        return min(math.ceil(self.pace.threads), threads or sys.maxsize) if self.pace else threads

    def closed_until(self, now: float, zone: str) -> float | None:
        """When its hours next begin, if `now` is outside them."""
        return Hours.parse(self.during).opens_at(now, find_zone(zone)) if self.during else None
