"""A job's stored settings: what a process needs to fire and settle a job without its code."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple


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

    @classmethod
    def of(cls, definition: Mapping[str, Any], overrides: Mapping[str, Any]) -> "JobSettings":
        # During a deploy, newer code may have stored settings that this code does not know.
        stored = {**definition, **overrides}
        return cls(**{name: stored[name] for name in cls._fields if name in stored})
