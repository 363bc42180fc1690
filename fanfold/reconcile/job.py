"""Defines the job. DuckDB is imported only when one of its runs is worked on."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from fanfold.app import App
from fanfold.files.kinds import File
from fanfold.reconcile.options import Gap, Names, Options
from fanfold.reconcile.sides import Side
from fanfold_shared.model.durations import Duration, to_seconds
from fanfold_shared.model.errors import UsageError
from fanfold_shared.model.jobs import Job
from fanfold_shared.sources import Range
from fanfold_workers.batch import Batch
from fanfold_workers.context import Context

PARTS = 100


@dataclass(frozen=True, eq=False)
class Definition:
    app: App
    name: str
    sides: tuple[Side | File, Side | File]
    options: Options
    wait: float
    allow_empty: bool
    carry_forward: float
    late_runs: set[int] = field(default_factory=set)  # this process found a side of each missing

    @property
    def functions(self) -> list[object]:
        """Whatever of the sides may be a function of `ctx`."""
        paths = [side.path for side in self.sides if isinstance(side, File)]
        return [*paths, *(side.where for side in self.sides)]

    def read(self, batch: Batch, ctx: Context) -> None:
        """Compare two sides by key."""
        from fanfold.reconcile.work import Work

        Work(self, ctx).read(batch)

    def compare(self, ctx: Context) -> None:
        from fanfold.reconcile.work import Work

        Work(self, ctx).compare()


def reconcile(
    app: App,
    name: str,
    *,
    left: Side | File,
    right: Side | File,
    key: Names,
    compare: Names | None = None,
    ignore: Names = (),
    context: Names = (),
    amounts: Names | None = None,
    currency: str | None = None,
    tolerance: Gap | Mapping[str, Gap] | None = None,
    types: Mapping[str, str] | None = None,
    carry_forward: Duration = 0,
    wait: Duration = 0,
    allow_empty: bool = False,
    **options: Any,
) -> Job:
    """Define a job that compares two sides by key. `options` are those of `@app.job`.

    `compare` defaults to the columns that both sides have, less those in `ignore` and `context`.
    `amounts` are totalled by `currency`. `tolerance` is for money, or a dict by column. A row with
    no partner is reported only once it has waited for `carry_forward`. A side that is missing or
    empty is waited for until `wait` after the run's slot, and then fails the run.
    """
    types = dict(types or {})
    for side in (left, right):
        if not isinstance(side, Side | File):
            raise UsageError(
                f"A side is Side(table) or CsvFile(path), not a {type(side).__name__}."
            )
        if isinstance(side, Side):
            app.deployment.databases[side.db]
        else:
            types = {**side.types, **types}
    for option in options.keys() & {"over", "writes_to"}:
        raise UsageError(f"A reconciliation sets {option}= itself. Leave it out.")
    definition = Definition(
        app,
        name,
        (left, right),
        Options(key, compare, amounts, tolerance, types, ignore, context, currency),
        to_seconds(wait, "wait", allow_zero=True),
        allow_empty,
        to_seconds(carry_forward, "carry_forward", allow_zero=True),
    )
    if definition.carry_forward and options.get("max_runs", 1) > 1:
        raise UsageError("With carry_forward=, each run needs the one before. Leave out max_runs=.")
    job: Job = app.job(name=name, over=Range(0, PARTS), **options)(definition.read)
    job.also_calls(*definition.functions)
    job.on_success(definition.compare)
    return job
