"""What users say about failure: the retry policy, and two exceptions for handlers to raise."""

from fanfold_shared.model.durations import Duration, to_seconds
from fanfold_shared.model.errors import UsageError

LONGEST_BACKOFF = 600.0


class Retry:
    """A row gets `attempts` tries, `backoff` seconds apart at first and then twice as far.

    When nearly every row fails, the run holds back and probes for `hold_for` seconds before it
    fails. With a single attempt, or `hold_for=0`, it never holds back.
    """

    def __init__(self, attempts: int = 3, backoff: Duration = 1, hold_for: Duration = 300) -> None:
        if isinstance(attempts, bool) or not isinstance(attempts, int) or attempts < 1:
            raise UsageError(f"Retry's attempts must be a whole number from 1, not {attempts!r}.")
        self.attempts = attempts
        self.backoff = to_seconds(backoff, "Retry's backoff", allow_zero=True)
        self.hold_for = to_seconds(hold_for, "Retry's hold_for", allow_zero=True)

    def delay_after(self, attempt: int) -> float:
        doubled = self.backoff * 2.0 ** min(attempt - 1, 30)
        return min(doubled, max(self.backoff, LONGEST_BACKOFF))

    def __repr__(self) -> str:
        return f"Retry({self.attempts}, backoff={self.backoff:g}, hold_for={self.hold_for:g})"


class Permanent(Exception):
    """Raised by a handler to have the row at fault set aside without retries."""


class RetryAfter(Exception):
    """Raised by a handler or a call to be tried again later, at no cost of an attempt."""

    rests_job = True  # on every worker, and not only the shard that raised it

    def __init__(self, seconds: Duration) -> None:
        self.seconds = to_seconds(seconds, "RetryAfter's wait", allow_zero=True)
        super().__init__(f"the handler asked to wait {self.seconds:g} s")
