"""Copies of a job that never wait, and that meet on a small fixture what production will."""

import copy
from collections.abc import Iterator
from typing import Any

from fanfold_shared.model.jobs import Handler, Job
from fanfold_shared.model.retry import Retry, RetryAfter
from fanfold_workers.batch import Batch, BatchControl
from fanfold_workers.context import Context
from fanfold_workers.failure import Interrupted

_OFFERED = 3
_CUT_AFTER = 2
_ROUGH_BATCHES = 50  # after which a big fixture goes on at full speed


def unhurried(job: Job) -> Job:
    """The job without its backoff, its rate, its hours, or the waits that its handler asks for."""
    double = copy.copy(job)
    double.waits_for_writers = double.rests_as_asked = False
    retry = Retry(job.options.retry.attempts, backoff=0, hold_for=0)
    unlimited = {"retry": retry, "rate": None, "during": None, "gentle": False}
    double.options = job.options.model_copy(update=unlimited)
    double.handler = _without_waits(job.handler)
    double.hooks = {kind: list(map(_without_waits, hooks)) for kind, hooks in job.hooks.items()}
    return double


def rough(job: Job) -> Job:
    """Also with tiny batches, which are cut as they are read, rolled back and done again."""
    double = unhurried(job)
    handler, full_size = double.handler, double.options
    tried: set[object] = set()

    def roll_back_once(call: object) -> None:
        if call not in tried:
            tried.add(call)
            raise Interrupted  # as a deploy would, which costs no attempt

    def handle_call(ctx: Context) -> None:
        handler(ctx)
        roll_back_once((ctx.run_id, "call"))

    def handle_batch(batch: Batch, ctx: Context) -> None:
        if len(tried) >= _ROUGH_BATCHES:
            double.options = full_size
            handler(batch, ctx)
            return
        hold = _Cutter(batch)
        handler(batch, ctx)
        roll_back_once((ctx.run_id, hold.page.position(len(batch))))

    double.handler = handle_call if job.is_plain else handle_batch
    offered = min(_OFFERED, full_size.batch_size or _OFFERED)
    double.options = full_size.model_copy(update={"batch_size": offered})
    for hooks in filter(None, double.hooks.values()):
        hooks.append(lambda ctx, hooks=hooks: roll_back_once((ctx.run_id, id(hooks))))
    return double


class _Cutter(BatchControl):
    """A second hold on a batch, which cuts it by count where a worker would by time."""

    def __init__(self, batch: Batch) -> None:
        self.for_handler, self.page = batch, batch._page
        begin_pass = batch._pass
        vars(batch)["_pass"] = lambda: self._cutting(begin_pass())

    def _cutting(self, units: Iterator[Any]) -> Iterator[Any]:
        for count, unit in enumerate(units, 1):
            if count == _CUT_AFTER:
                self.cut_short()
            yield unit


def _without_waits(function: Handler) -> Handler:
    def call(*arguments: Any) -> None:
        try:
            function(*arguments)
        except RetryAfter as error:
            raise RetryAfter(0) from error

    return call
