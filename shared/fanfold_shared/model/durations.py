"""Durations, which users give as seconds or as a timedelta."""

import math
from datetime import timedelta

from fanfold_shared.model.errors import UsageError

Duration = float | timedelta


def to_seconds(value: Duration, what: str, *, allow_zero: bool = False) -> float:
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(seconds, bool) or not isinstance(seconds, int | float):
        raise UsageError(f"{what} must be a number of seconds or a timedelta, not {value!r}.")
    if not math.isfinite(seconds) or seconds < 0 or (seconds == 0 and not allow_zero):
        least = "zero or more" if allow_zero else "more than zero"
        raise UsageError(f"{what} must be {least} seconds, not {value!r}.")
    return float(seconds)
