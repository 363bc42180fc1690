"""What the application puts around its own code: `around_batch`, log fields and spans."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from fanfold_shared.model import actors, tracing
from fanfold_shared.model.retry import RetryAfter
from fanfold_shared.runtime.consumer import about
from fanfold_shared.runtime.deployment import Wrapper
from fanfold_shared.runtime.log_fields import kept_in, logging_with
from fanfold_shared.runtime.run_cache import OpenRun
from fanfold_shared.runtime.run_logs import Lines
from fanfold_shared.store.work.shards import Claim
from fanfold_workers.failure import Interrupted
from fanfold_workers.unit_of_work import Conflict, GaveWay

if TYPE_CHECKING:
    from fanfold_workers.attempt import Outcome

_NOBODYS_FAULT = (Conflict, GaveWay, Interrupted, RetryAfter)


def observed(
    run: OpenRun, claim: Claim, lines: Lines, attempt: Callable[[], "Outcome"]
) -> "Outcome":
    with kept_in(lines):
        outcome = _traced(run, claim, attempt)
    lines.end(None)  # if no handler was called
    if outcome.is_last or outcome.failure or outcome.progress.cursor == claim.upto:
        lines.keeper.store_now()
    return outcome


def _traced(run: OpenRun, claim: Claim, attempt: Callable[[], "Outcome"]) -> "Outcome":
    fields = about(claim)
    job = actors.Actor(f"the job {run.job.name}", f"run {claim.row.run_id}")
    with logging_with(fields), actors.acting(job):
        if not tracing.is_set_up():
            return attempt()
        with tracing.span(f"process {run.job.name}", fields, run.trigger_span) as span:
            done, outcome = claim.progress.done, attempt()
            span.set_attribute("fanfold.rows", outcome.progress.done - done)
            error = outcome.failure and outcome.failure.error
            if isinstance(error, Exception) and not isinstance(error, _NOBODYS_FAULT):
                tracing.note_failure(span, error)
            return outcome


def call(wrappers: Sequence[Wrapper], ctx: Any, function: Callable[[], None]) -> None:
    """A wrapper sees the call's exception, but cannot swallow it and so commit half a batch."""
    if not wrappers:
        return function()
    raised: list[BaseException] = []
    with wrappers[0](ctx):
        try:
            call(wrappers[1:], ctx, function)
        except BaseException as error:
            raised.append(error)
            raise
    if raised:
        raise raised.pop()
