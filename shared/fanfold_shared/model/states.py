"""The states of runs and shards, and the kinds of shard. Strict mypy refuses a misspelt one."""

from typing import Literal

RunState = Literal[
    "waiting",  # for its start time, for its turn under max_runs, or for what `waits_for` names
    "running",
    "paused",
    "succeeded",
    "failed",
    "cancelled",
    "skipped",  # it never ran, and is only the record of some slots
]
LIVE: tuple[RunState, ...] = ("running", "paused", "waiting")
FINAL: tuple[RunState, ...] = ("succeeded", "failed", "cancelled", "skipped")

ShardState = Literal[
    "ready",  # waits until the run's allowance has room, and until it is due
    "queued",  # a message about it has been published, and any thread may claim it
    "running",  # belongs to the thread whose claim has its epoch
    "closed",  # is finished, and its totals are not yet in the run's row
    "done",  # is finished, and they are
    "failed",  # is set aside until the run is retried
    "cancelled",  # was open when the run was cancelled, or failed as a whole
]
ACTIVE: tuple[ShardState, ...] = ("queued", "running")
OPEN: tuple[ShardState, ...] = ("ready", *ACTIVE)
UNFINISHED: tuple[ShardState, ...] = (*OPEN, "failed", "cancelled")

# Why a thread gave a shard back without starting on it.
ShardWait = Literal[
    "other_code",  # its process lacks the job, or has another source for it
    "open_writers",  # transactions that were open at the end of the run's window still are
]

ShardKind = Literal[
    "plan",  # a range for a planner to cut into further shards
    "work",  # a range of rows for the handler, or the one call of a plain job
    "success",  # the call of on_success
    "failure",  # the call of on_failure
]
