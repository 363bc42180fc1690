"""When the batches of several small parents share one commit. No clock, no I/O.

They also share one offer. So whatever limits a batch's rows, such as `rate=`, `limit=` or the
search for a row that kills its process, limits a commit's rows in the same way.
"""

from typing import NamedTuple

from fanfold_workers.sizing import BATCH_SECONDS, Timing

_LONGEST_SECONDS = BATCH_SECONDS / 2  # after which no other batch is begun
# A handler that takes longer than this many commits gains little, and would hold its locks longer.
_COMMITS_A_CALL = 4
# A later call may be waiting, on a connection of its own, for a lock that an earlier one took.
PATIENCE_SECONDS = 5.0


class Handled(NamedTuple):
    """The batches of one transaction whose calls have returned."""

    timing: Timing = Timing(0, 0)  # as of one batch, whose read is the first one's
    batches: int = 0
    largest: int = 0
    call_seconds: float = 0.0

    def plus(self, batch: Timing) -> "Handled":
        before = self.timing
        timing = Timing(
            before.rows + batch.rows,
            before.seconds + batch.seconds,
            before.read_seconds if self.batches else batch.read_seconds,
            before.sealed_seconds + batch.sealed_seconds,
        )
        call_seconds = self.call_seconds + batch.seconds - batch.read_seconds
        return Handled(timing, self.batches + 1, max(self.largest, batch.rows), call_seconds)

    def room(self, offered: int, commit_seconds: float) -> int:
        """How many rows another batch may have. 0 if it is time to commit."""
        rows = offered - self.timing.rows
        is_quick = self.call_seconds < self.batches * _COMMITS_A_CALL * commit_seconds
        has_time = self.timing.seconds < _LONGEST_SECONDS
        # With less room than that, a small parent would be divided for nothing.
        return rows if is_quick and has_time and rows >= self.largest else 0


class Replay(NamedTuple):
    """After a shared commit has failed, its parents are done again with a commit each."""

    until: int = 0  # a count of the shard's rows done
    failures: int = 0  # in a row

    def after_failure(self, done: int, rows: int) -> "Replay":
        """If only the sharing makes them fail, it is tried ever more seldom."""
        return Replay(done + rows * 4**self.failures, self.failures + 1)
