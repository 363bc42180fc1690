"""The reconciliation job. It runs over 1,000 parts, each a share of the ranges or buckets.

The thread that gets part 0 inspects the sides and stores the plan. The other parts wait for it.
"""

import threading
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from sqlalchemy import exc

from fanfold.app import App
from fanfold.reconcile import buckets, comparing, lines, ranges
from fanfold.reconcile import plan as plans
from fanfold.reconcile.buckets import Buckets, Piece
from fanfold.reconcile.files import FileReader
from fanfold.reconcile.plan import Plan
from fanfold.reconcile.ranges import Ranges
from fanfold.reconcile.rules import Gap, Names, Reader, Rules
from fanfold.reconcile.sides import CsvFile, NotReady, Side
from fanfold.reconcile.tables import TableReader
from fanfold_shared.db.faults import is_transient
from fanfold_shared.model.counters import EXACT
from fanfold_shared.model.durations import Duration, to_seconds
from fanfold_shared.model.error_text import in_words
from fanfold_shared.model.errors import UsageError
from fanfold_shared.model.jobs import Job
from fanfold_shared.model.retry import RetryAfter
from fanfold_shared.sources import Range
from fanfold_shared.store import reconciling
from fanfold_shared.store.work import control
from fanfold_workers.batch import Batch
from fanfold_workers.context import Context

PARTS = 1000
_DIFFERENCES_A_WRITE = 5000
_NUMBERS_A_PIECE = 2**32
_SHORTEST_WAIT, _LONGEST_WAIT = 0.05, 30.0
_SECONDS_IN_PLACE = 3.0


def reconcile(
    app: App,
    name: str,
    *,
    left: Side | CsvFile,
    right: Side | CsvFile,
    key: Names,
    compare: Names | None = None,
    amounts: Names | None = None,
    tolerance: Gap | Mapping[str, Gap] | None = None,
    types: Mapping[str, str] | None = None,
    wait: Duration = 0,
    allow_empty: bool = False,
    **options: Any,
) -> Job:
    """Define a job that compares two sides by key. `options` are those of `@app.job`.

    `compare` defaults to the columns that both sides have, and `amounts`, which are totalled, to
    the decimal ones. `tolerance` is for every amount, or a dict by column. A side that is missing
    or empty is waited for until `wait` after the run's slot, and then fails the run.
    """
    for side in (left, right):
        if not isinstance(side, Side | CsvFile):
            raise UsageError(
                f"A side is Side(table) or CsvFile(path), not a {type(side).__name__}."
            )
        if isinstance(side, Side):
            app.deployment.databases[side.db]
    for option in options.keys() & {"over", "writes_to"}:
        raise UsageError(f"A reconciliation sets {option}= itself. Leave it out.")
    work = Reconciliation(
        app,
        (left, right),
        Rules(key, compare, amounts, tolerance, types),
        to_seconds(wait, "wait", allow_zero=True),
        allow_empty,
    )
    job: Job = app.job(name=name, over=Range(0, PARTS), **options)(work.do_parts)
    job.also_calls(*(side.where if isinstance(side, Side) else side.path for side in (left, right)))
    job.on_success(lambda ctx: reconciling.delete_copies(ctx.db, ctx.run_id))
    return job


class Reconciliation:
    def __init__(
        self,
        app: App,
        sides: tuple[Side | CsvFile, Side | CsvFile],
        rules: Rules,
        wait: float,
        allow_empty: bool,
    ) -> None:
        self._app = app
        self._sides = sides
        self._rules = rules
        self._wait = wait
        self._allow_empty = allow_empty
        self._thread = threading.local()  # caches the run's plan and readers between batches

    def do_parts(self, batch: Batch, ctx: Context) -> None:
        """Compare two sides by key."""
        found: list[tuple[int, str, str]] = []
        with _faults_as_usage():
            for part in batch:
                plan, pieces = self._open(ctx, may_prepare=part == 0)
                first, last = (-(-each * pieces.count // PARTS) for each in (part, part + 1))
                for number in range(first, last):
                    each_found = _differences(ctx, plan, pieces.read(number))
                    for place, difference in enumerate(each_found, number * _NUMBERS_A_PIECE):
                        found.append((place, difference.kind, difference.as_stored()))
                        # Writing late keeps SQLite's one write lock free while the sides are read.
                        if len(found) == _DIFFERENCES_A_WRITE:
                            reconciling.add_differences(ctx.db, ctx.run_id, found)
                            found.clear()
        if found:
            reconciling.add_differences(ctx.db, ctx.run_id, found)

    def _open(self, ctx: Context, may_prepare: bool) -> tuple[Plan, Ranges | Buckets]:
        this_run = (ctx.run_id, ctx.scheduled_for)
        if getattr(self._thread, "run", None) != this_run:
            store = self._app.store
            while (plan := plans.load(store, ctx.run_id)) is None:
                if may_prepare:
                    self._prepare(ctx)
                else:
                    self._wait_for_plan(ctx)
            if plan.cut_by is None:
                self._thread.opened = plan, Buckets(store, ctx.run_id, plan)
            else:
                self._thread.opened = plan, Ranges(plan, _tables(self._readers(ctx)))
            self._thread.run = this_run
        opened: tuple[Plan, Ranges | Buckets] = self._thread.opened
        return opened

    def _readers(self, ctx: Context) -> list[Reader]:
        return [
            TableReader(side, place, self._app.deployment.databases[side.db], ctx)
            if isinstance(side, Side)
            else FileReader(side, place, self._rules.key, ctx)
            for place, side in enumerate(self._sides)
        ]

    def _prepare(self, ctx: Context) -> None:
        store = self._app.store
        patience = ctx.scheduled_for.timestamp() + self._wait - store.now() if self._wait else 0
        try:
            plan = self._plan(ctx, is_patient=patience > 0)
        except NotReady as absence:
            if patience <= 0:
                raise
            reason = f"a side is late: {absence}".removesuffix(".")
            raise _Waiting(min(_pause(self._age(ctx)), patience), reason) from None
        reconciling.write_plan(store, ctx.run_id, plan.model_dump_json())

    def _plan(self, ctx: Context, is_patient: bool) -> Plan:
        readers = self._readers(ctx)
        for reader in readers:
            if is_patient and isinstance(reader, FileReader) and reader.is_settling():
                raise NotReady(f"{reader.label} is still being written.")
        plan = self._rules.plan(readers)
        for reader in readers:
            if not self._allow_empty and reader.is_empty():
                raise NotReady(f"{reader.label} has no rows to compare.")
        if len(tables := _tables(readers)) < 2 or not ranges.lay_out(plan, tables):
            for reader in readers:
                chunks = _until_stopping(ctx, reader.chunks(plan))
                plan.copies.append(buckets.copy(self._app.store, ctx.run_id, plan, chunks))
                if not (self._allow_empty or plan.copies[-1].buckets):
                    raise NotReady(f"{reader.label} has no rows to compare.")
        return plan

    def _wait_for_plan(self, ctx: Context) -> None:
        if control.totals_of(self._app.store, ctx.run_id).failed:
            raise UsageError("The sides could not be read. See the run's failed item for why.")
        # The plan is usually ready within moments, so sleep at first. Later, free the thread.
        if (age := self._age(ctx)) > _SECONDS_IN_PLACE or ctx.stopping:
            raise _Waiting(_pause(age), "the sides are not read yet")
        time.sleep(_pause(age))

    def _age(self, ctx: Context) -> float:
        store = self._app.store
        run = control.find(store, ctx.run_id)
        return store.now() - (run.started_at or run.created_at)


def _pause(age: float) -> float:
    """How long to wait before looking again: a tenth of the run's age, so at most 10% is lost."""
    return min(max(age / 10, _SHORTEST_WAIT), _LONGEST_WAIT)


class _Waiting(RetryAfter):
    """A `RetryAfter` with a reason, which shows in the run's status."""

    rests_job = False  # it may be waiting for another shard

    def __init__(self, seconds: float, reason: str) -> None:
        super().__init__(seconds)
        self.args = (reason,)


def _differences(ctx: Context, plan: Plan, piece: Piece) -> Iterator[comparing.Found]:
    """The piece's differences. They, its rows and its amounts are added to the counters."""
    names = [field.name for field in plan.amounts.values()]
    for left, right in buckets.portions(plan, piece.chunks):
        involved: dict[str, tuple[list[str], list[str]]] = {}
        counts: Counter[str] = Counter()
        for found in comparing.compare(plan, left, right):
            counts[found.kind] += 1
            ours, theirs = involved.setdefault(found.kind, ([], []))
            ours += found.left
            theirs += found.right
            yield found
        for kind, (ours, theirs) in involved.items():
            ctx.add(kind, counts[kind])
            net = map(EXACT.subtract, lines.totals_of(ours, plan), lines.totals_of(theirs, plan))
            for name, amount in zip(names, net, strict=True):
                ctx.add(f"{kind}.{name}", amount)
    for side, rows, totals in zip(("left", "right"), piece.rows, piece.totals, strict=True):
        if rows:
            ctx.add(f"{side}_rows", rows)
            for name, amount in zip(names, totals, strict=True):
                ctx.add(f"{side}.{name}", amount)


def _tables(readers: list[Reader]) -> list[TableReader]:
    return [reader for reader in readers if isinstance(reader, TableReader)]


def _until_stopping(ctx: Context, chunks: lines.Chunks) -> lines.Chunks:
    for chunk in chunks:
        if ctx.stopping:
            raise RetryAfter(0)
        yield chunk


@contextmanager
def _faults_as_usage() -> Iterator[None]:
    """Turn a refused query into a UsageError, which fails the run: every part would hit it."""
    try:
        yield
    except exc.DBAPIError as error:
        if is_transient(error):
            raise
        raise UsageError(f"A database refused to compare the sides: {in_words(error)}") from None
