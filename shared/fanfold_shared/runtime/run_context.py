"""The `ctx` that every function of a job gets, and the source that `over=` makes of it."""

from collections.abc import Callable
from contextlib import ExitStack
from datetime import datetime
from functools import cache, cached_property
from typing import Any, Generic, NamedTuple

from sqlalchemy import Connection
from typing_extensions import TypeVar

from fanfold_shared.model.errors import UsageError
from fanfold_shared.model.jobs import Job
from fanfold_shared.runtime.window import Window
from fanfold_shared.sources import Range, Source

Params = TypeVar("Params", default=Any, covariant=True)
ONE_CALL = Range(0, 1)  # the source of a plain job, and of a hook


class RunFacts(NamedTuple):
    job: str
    run_id: int
    scheduled_for: datetime
    window: Window
    params: Any
    check_window: Callable[[], None] = lambda: None  # raises if user code may not read it yet
    follows_stamps: bool = False  # its source has since=
    dry_run: bool = False


class RunContext(Generic[Params]):
    """The `ctx` of `over=lambda ctx: ...`. What it writes through `db` is not committed."""

    def __init__(self, facts: RunFacts, connect: Callable[[], Connection]) -> None:
        self.job, self.run_id, self.scheduled_for = facts.job, facts.run_id, facts.scheduled_for
        self.dry_run = facts.dry_run
        self._facts = facts
        self._connect = connect

    @cached_property
    def params(self) -> Params:
        params: Params = self._facts.params
        return params

    @property
    def window(self) -> Window:
        """The time that the run answers for. No more rows can be committed inside it."""
        self._facts.check_window()
        return self._facts.window

    @property
    def db(self) -> Connection:
        return self._connect()


def _too_late() -> Connection:
    raise UsageError(
        "This ctx.db ended when over= returned. In a .then function, use app.engine()."
    )


def source_of(job: Job, facts: RunFacts, connect: Callable[[], Connection]) -> Source:
    over = job.options.over
    if over is None or isinstance(over, Source):
        return over or ONE_CALL
    with ExitStack() as stack:
        ctx: RunContext = RunContext(facts, cache(lambda: stack.enter_context(connect())))
        source = over(ctx)
    ctx._connect = _too_late
    if not isinstance(source, Source):
        raise UsageError(
            f"over= of job {job.name!r} returned {source!r:.60}. "
            "Return Rows(...), Items(...), Range(...) or Broadcast()."
        )
    if source.since is not None and "params" in vars(ctx):
        raise UsageError(
            f"over= of job {job.name!r} reads ctx.params, and since= keeps one mark for the job, "
            "so a run would pass over the changes that other params choose. Define a job for "
            "each choice, or read the params in the handler."
        )
    return source
