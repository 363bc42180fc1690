"""The work of a reconciliation. Its parts read the sides, and then its first hook compares them.

The thread that gets part 0 inspects the sides and stores the plan. The other parts wait for it.
"""

import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import duckdb
from sqlalchemy import exc

from fanfold.files.cells import Spelling, literal
from fanfold.files.engine import Engine, first_line, read_csv, read_parquet
from fanfold.files.kinds import NotReady
from fanfold.files.reading import reading
from fanfold.reconcile import buckets, carrying, copies, ranges, results, rules, values
from fanfold.reconcile import plan as plans
from fanfold.reconcile.columns import Reader
from fanfold.reconcile.comparing import Comparison
from fanfold.reconcile.copies import Copier, Piece
from fanfold.reconcile.files import FileReader
from fanfold.reconcile.job import PARTS, Definition
from fanfold.reconcile.plan import Plan, Tally
from fanfold.reconcile.ranges import Ranges
from fanfold.reconcile.sides import Side
from fanfold.reconcile.tables import TableReader
from fanfold.reconcile.values import Relation
from fanfold_shared.db.faults import is_transient
from fanfold_shared.model.error_text import in_words
from fanfold_shared.model.errors import Postponed, UsageError
from fanfold_shared.store import reconciling
from fanfold_shared.store.work import control
from fanfold_workers.batch import Batch
from fanfold_workers.context import Context

_COPYING_PARTS = {0: 0, PARTS // 2: 1}  # far apart, so that two threads get them
_SHORTEST_WAIT, _LONGEST_WAIT = 0.02, 30.0
_SECONDS_IN_PLACE = 3.0

_thread = threading.local()  # keeps a run's ranges between batches


class Work:
    """One call of the job's handler or hook."""

    def __init__(self, definition: Definition, ctx: Context) -> None:
        self._job, self._ctx, self._store = definition, ctx, definition.app.store
        self._began = time.monotonic()
        # Nobody else can join or resume the run of a command, so it needs no copies.
        self._is_one_off = reconciling.is_one_off(definition.name)

    def read(self, batch: Batch) -> None:
        copiers = [Copier(self._store, self._ctx.run_id, side) for side in (0, 1)]
        plan, first = None, None
        with self._with_cures():
            for part in batch:
                first = part if first is None else first
                plan = plan or self._plan(may_make=part == 0)
                if plan.cut_by is not None:
                    self._narrow_down(plan, part, copiers)
                elif part in _COPYING_PARTS and not self._is_one_off:
                    self._copy(plan, copiers[_COPYING_PARTS[part]])
        for copier in copiers:
            copier.flush()
        # Writing last keeps SQLite's one write lock free while the sides are read.
        if pieces := [it.piece for it in copiers if it.piece.blocks or it.piece.tally]:
            copies.commit(self._ctx.db, self._ctx.run_id, first or 0, pieces)

    def compare(self) -> None:
        run_id = self._ctx.run_id
        if (result := results.load(self._store, run_id)) is None:
            with self._with_cures(), self._engine() as engine:
                result = self._compare(self._plan(may_make=False), engine)
        for name, amount in result.counters().items():
            self._ctx.add(name, amount)

    def _plan(self, may_make: bool) -> Plan:
        while (plan := plans.load(self._store, self._ctx.run_id)) is None:
            if may_make or self._ctx.run_id in self._job.late_runs:
                self._job.late_runs.discard(self._ctx.run_id)
                made = self._make_plan().model_dump_json()
                reconciling.write_plan(self._store, self._ctx.run_id, made)
            else:
                self._wait_for_plan()
        if plan.version != plans.VERSION:
            raise UsageError("An older version of Fanfold began this run. Start a new run.")
        return plan

    def _make_plan(self) -> Plan:
        with self._engine() as engine:
            readers = [self._reader(side, engine) for side in (0, 1)]
            for reader in readers:
                reader.describe()
                if isinstance(reader, TableReader):
                    reader.check_row_security()
                if not self._job.allow_empty and reader.is_empty():
                    raise NotReady(f"{reader.label} has no rows to compare.")
            plan = rules.plan_for(self._job.options, readers)
        plan.carry_seconds = self._job.carry_forward
        tables = [reader for reader in readers if isinstance(reader, TableReader)]
        is_in_place = len(tables) == 2 and not plan.carry_seconds
        is_in_place &= all(it.compares_in_place(field) for it in tables for field in plan.fields)
        if is_in_place and not ranges.lay_out(plan, tables):
            buckets.lay_out(plan, tables)
        return plan

    def _wait_for_plan(self) -> None:
        if control.totals_of(self._store, self._ctx.run_id).failed:
            raise UsageError("The sides could not be read. See the run's failed item for why.")
        # The plan is usually ready within moments, so sleep at first. Later, free the thread.
        age = max(self._age(), time.monotonic() - self._began)
        if age > _SECONDS_IN_PLACE or self._ctx.stopping:
            raise Postponed(_pause(age), "It waits until the sides have been inspected.")
        time.sleep(_SHORTEST_WAIT)

    def _age(self) -> float:
        run = control.find(self._store, self._ctx.run_id)
        return self._store.now() - (run.started_at or run.created_at)

    def _patience(self) -> float:
        wait = self._job.wait
        return self._ctx.scheduled_for.timestamp() + wait - self._store.now() if wait else 0

    def _table(self, side: int, given: Side) -> TableReader:
        return TableReader(given, side, self._job.app.deployment.databases[given.db], self._ctx)

    def _reader(self, side: int, engine: Engine) -> Reader:
        given, key = self._job.sides[side], self._job.options.key
        if isinstance(given, Side):
            return self._table(side, given)
        return FileReader(given, side, key, self._ctx, engine, waits=self._patience() > 0)

    def _narrow_down(self, plan: Plan, part: int, copiers: list[Copier]) -> None:
        this_run = (self._job, self._ctx.run_id, self._ctx.scheduled_for)
        if getattr(_thread, "run", None) != this_run:
            sides = enumerate(self._job.sides)
            _thread.ranges = Ranges(
                plan, [self._table(n, it) for n, it in sides if isinstance(it, Side)]
            )
            _thread.run = this_run
        first, last = (-(-each * _thread.ranges.count // PARTS) for each in (part, part + 1))
        for number in range(first, last):
            for copier, (tally, blocks) in zip(copiers, _thread.ranges.read(number), strict=True):
                copier.piece.tally = copier.piece.tally or Tally()
                copier.piece.tally.take(tally)
                copier.write(self._until_stopping(blocks))

    def _copy(self, plan: Plan, copier: Copier) -> None:
        if isinstance(given := self._job.sides[copier.piece.side], Side):
            table = self._table(copier.piece.side, given)
            copier.write(self._until_stopping(table.blocks(plan, *buckets.unequal(plan, table))))
            return
        with self._engine() as engine:
            reader, path = self._reader(copier.piece.side, engine), engine.new_path()
            assert isinstance(reader, FileReader)

            def save() -> None:
                selects = (
                    f"SELECT {', '.join(f'{it} AS c{n}' for n, it in enumerate(each.values))} "
                    f"FROM {each.source}"
                    for each in reader.relations(plan)
                )
                engine.run("SET preserve_insertion_order = false")
                [(rows,)] = engine.run(
                    f"COPY ({' UNION ALL '.join(selects)}) TO {literal(path)} "
                    "(FORMAT parquet, COMPRESSION zstd, COMPRESSION_LEVEL 1, "
                    "ROW_GROUP_SIZE_BYTES '16MB')"
                )
                if not (rows or self._job.allow_empty):
                    raise NotReady(f"{reader.label} has no rows to compare.")

            reading(reader.sheets, save)
            copier.piece.is_parquet, copier.piece.footers = True, reader.footers()
            copier.write(self._until_stopping(copies.blocks_of(path)))

    def _compare(self, plan: Plan, engine: Engine) -> results.Result:
        ctx, store = self._ctx, self._store
        pieces = copies.committed(store, ctx.run_id)
        is_direct = self._is_one_off and plan.cut_by is None
        readers = [self._reader(side, engine) for side in (0, 1) if is_direct]
        files = [each for each in readers if isinstance(each, FileReader)]
        is_periodic = any(map(callable, self._job.functions))
        past = carrying.inherit(store, ctx.run_id, ctx.scheduled_for, plan, is_periodic, engine)
        comparison, tallies = Comparison(engine, plan), list[Tally]()

        def relations() -> Iterator[Relation]:
            """Files come first, so that they are worked on while the tables are fetched."""
            yield from (each for file in files for each in file.relations(plan))
            yield from (each.result() for each in saving)

        def read_both() -> None:
            tallies[:] = comparison.settle_twins(relations())
            comparison.fetch_the_rest(relations(), past.carried, past.is_reread)

        with ThreadPoolExecutor(2) as threads:
            tables = (each for each in readers if isinstance(each, TableReader))
            saving = [threads.submit(self._fetched, plan, it, engine.new_path()) for it in tables]
            for side in () if is_direct else (0, 1):
                saving.append(threads.submit(self._restored, plan, side, pieces, engine.new_path()))
            reading([sheet for file in files for sheet in file.sheets], read_both)
        if plan.cut_by is not None:
            tallies = [Tally(), Tally()]
            for piece in pieces:
                tallies[piece.side].take(piece.tally or Tally())
        tallies = plan.tallies or tallies
        for tally, label in zip(tallies, plan.labels, strict=True):
            if not (tally.rows or self._job.allow_empty):
                raise UsageError(f"{label} has no rows to compare.")
        if plan.amounts and all(tally.rows and not tally.totals for tally in tallies):
            raise UsageError(
                f"{plan.amounts[0].name!r} is empty in every row, so no money would be compared. "
                "If a workbook has formulas there, open it and save it again."
            )
        comparison.judge(
            ctx.scheduled_for.timestamp(), past.first_seen, past.explained, past.is_late
        )
        footers = [line for piece in pieces for line in piece.footers]
        footers += [line for file in files for line in file.footers()]
        return results.save(store, ctx.run_id, self._job.name, plan, comparison, tallies, footers)

    def _fetched(self, plan: Plan, table: TableReader, path: Path) -> Relation:
        self._save(table.blocks(plan, *buckets.unequal(plan, table)), path)
        return self._of_lines(plan, table.place, path)

    def _restored(self, plan: Plan, side: int, pieces: Sequence[Piece], path: Path) -> Relation:
        own = [piece for piece in pieces if piece.side == side]
        if control.find(self._store, self._ctx.run_id).pruned_at:
            raise UsageError("This run's copy of its sides has been deleted. Start a new run.")
        self._save(
            (it for piece in own for it in copies.read(self._store, self._ctx.run_id, piece)), path
        )
        if any(piece.is_parquet for piece in own):
            return Relation(side, read_parquet(path), [f"c{n}" for n in range(len(plan.fields))])
        return self._of_lines(plan, side, path)

    def _of_lines(self, plan: Plan, side: int, path: Path) -> Relation:
        spelling, columns = Spelling(tz=self._job.sides[side].tz), plan.sources(side)
        cells = {column.name: (f"c{n}", spelling) for n, column in enumerate(columns)}
        read = values.of_side(plan, side, plan.labels[side], cells, is_file=False)
        return Relation(side, read_csv(path, len(columns) + 1), read)

    def _save(self, blocks: Iterable[bytes], path: Path) -> None:
        with path.open("wb") as file:
            file.writelines(self._until_stopping(blocks))

    def _until_stopping(self, blocks: Iterable[bytes]) -> Iterator[bytes]:
        for block in blocks:
            if self._ctx.stopping:
                raise Postponed(0, "It was stopped while it read a side.")
            yield block

    @contextmanager
    def _engine(self) -> Iterator[Engine]:
        with closing(Engine()) as engine, engine.interrupted_if(lambda: self._ctx.stopping):
            yield engine

    @contextmanager
    def _with_cures(self) -> Iterator[None]:
        """Wait for a late side. A refused query fails the run, as every try would meet it."""
        try:
            yield
        except NotReady as absence:
            if (patience := self._patience()) <= 0:
                raise
            self._job.late_runs.add(self._ctx.run_id)
            raise Postponed(
                min(_pause(self._age()), patience), f"A side is late: {absence}"
            ) from None
        except duckdb.InterruptException:
            raise Postponed(0, "It was stopped while it compared the sides.") from None
        except duckdb.Error as error:
            raise UsageError(f"The sides could not be compared: {first_line(error)}") from None
        except exc.DBAPIError as error:
            if is_transient(error):
                raise
            raise UsageError(
                f"A database refused to compare the sides: {in_words(error)}"
            ) from None


def _pause(age: float) -> float:
    """How long to wait before looking again: a tenth of the run's age, so at most 10% is lost."""
    return min(max(age / 10, _SHORTEST_WAIT), _LONGEST_WAIT)
