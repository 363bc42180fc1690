"""What `behind=` does with the slots that are due."""

from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

BACKLOG_LIMIT = 1_000  # waiting runs of one job
LATE_SECONDS = 60.0  # a slot that is fired later than this counts as missed
ABSENCE_SECONDS = 86_400.0  # a job that no process has had for this long was removed

MERGED = "Merged into a later run, since the job was behind."
BUSY = "Skipped, since an earlier run was still going."
MISSED = "Skipped, since no ticker fired it in time."
OVERFLOW = f"Skipped, since {BACKLOG_LIMIT:,} slots were waiting already."
PAUSED = "Skipped, since the schedule was paused."
ABSENT = "Skipped, since no process had the job's code for over a day."
SAME_DAY = "Skipped, since that day had its run before the schedule was changed."
REMOVED = "Skipped, since the schedule was removed."
UNKNOWN = "Any slots up to here were skipped, since the code that could list them was gone."


class Verdict(NamedTuple):
    to_run: Sequence[datetime]
    left_out: Sequence[datetime]
    reason: str  # for those left out


def decide(
    behind: str, slots: Sequence[datetime], room: int, waiting: int, is_late: bool
) -> Verdict:
    """Choose which of the due slots run.

    `room` is how many runs could start now, `waiting` is how many wait already, and `is_late` says
    whether the last slot is overdue by more than `LATE_SECONDS`.
    """
    if behind == "all":
        places = max(BACKLOG_LIMIT - waiting, 0)
        return Verdict(slots[:places], slots[places:], OVERFLOW)
    if behind != "skip":
        return Verdict(slots[-1:], slots[:-1], MERGED)
    if room <= 0:
        return Verdict((), slots, BUSY)
    return Verdict((), slots, MISSED) if is_late else Verdict(slots[-1:], slots[:-1], MISSED)
