"""How to find the row at fault, and what becomes of it. No clock, no I/O."""

from dataclasses import dataclass

from fanfold_shared.model.limits import BATCH_ROWS
from fanfold_shared.model.retry import Permanent, Retry

# The most rows in a batch, by how many of the shard's owners have died.
_ROWS_AFTER_CRASHES = (BATCH_ROWS, 512, 24, 1)
CRASHES_TO_SUSPECT = len(_ROWS_AFTER_CRASHES) - 1
TRIALS_TO_CONVICT = 3  # two can be chance, where workers are lost every few seconds
_MOST_WRAPPERS = 10


class KilledItsProcess(Permanent):
    """Stands for the error of a row that leaves no process to raise one."""


@dataclass(frozen=True)
class Search:
    """The rows just past the cursor among which one failed."""

    suspects: int
    likely: int | None  # how many come before the one that was in hand

    @property
    def rows(self) -> int:
        """To offer next."""
        return max(self.suspects // 2 if self.likely is None else self.likely, 1)

    def after_success(self, rows: int) -> "Search | None":
        if self.likely is None:
            return Search(self.suspects - rows, None) if self.suspects > rows else None
        # The handler never saw the rows past the one in hand.
        return Search(self.suspects - rows, self.likely - rows) if self.likely >= rows else None


def search_after(offered: int, rows: int, before_current: int | None) -> Search:
    """Whole groups can exceed what was offered, so the offer has to shrink whatever came of it."""
    likely = before_current if before_current is not None and before_current < offered else None
    return Search(min(rows, offered), likely)


def retry_in(error: BaseException, attempts: int, retry: Retry) -> float | None:
    """The seconds until a row that has failed `attempts` times is tried again, if it is."""
    if isinstance(error, Permanent) or attempts >= retry.attempts:
        return None
    return retry.delay_after(attempts)


def is_from_network(error: BaseException) -> bool:
    """Clients wrap these in errors of their own."""
    cause: BaseException | None = error
    for _ in range(_MOST_WRAPPERS):
        if cause is None or isinstance(cause, ConnectionError | TimeoutError):
            return cause is not None
        cause = cause.__cause__ or cause.__context__
    return False


def most_rows(crashes: int) -> int:
    return _ROWS_AFTER_CRASHES[min(crashes, CRASHES_TO_SUSPECT)]


def is_cleared(crashes: int, rows_since: int) -> bool:
    """Whether a shard has got past the whole batch that its last owner may have died of."""
    return rows_since >= most_rows(max(min(crashes, CRASHES_TO_SUSPECT) - 1, 0))
