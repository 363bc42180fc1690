"""Turns a claimed shard's run into the objects of its job's code: params, source and walk."""

import json
import threading
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from datetime import datetime
from functools import cached_property, lru_cache

from sqlalchemy import Connection

from fanfold_shared.model import lanes, tracing
from fanfold_shared.model.errors import OtherShape, UsageError
from fanfold_shared.model.jobs import Job, params_as_json
from fanfold_shared.runtime.node import Node
from fanfold_shared.runtime.run_context import RunFacts, source_of
from fanfold_shared.runtime.window import Closing, Window, WindowNotClosed
from fanfold_shared.schedules.zones import find_zone, in_zone
from fanfold_shared.sources import Rows, Source, Walk
from fanfold_shared.sources.sql.tables import Tables
from fanfold_shared.store import live_code
from fanfold_shared.store.work import chunks, shards
from fanfold_shared.store.work.marks import StoredOwnChanges
from fanfold_shared.store.work.shards import Claim

_RUNS_REMEMBERED = 32
_NO_WINDOW = (
    "Job {job!r} reads ctx.window, and this run has none: a window is the time between two slots "
    "of a Cron or Every schedule. Start a new run with --slot or slot=; a retry cannot help."
)
_READ_TOO_SOON = (
    "Job {job!r} reads ctx.window in a way that its code does not show, so this run listed its "
    "rows without waiting for those that commit late. Later runs will wait. A retry of this one "
    "may miss such rows. To do every row of its slot afresh, pass --rerun or rerun=True."
)


class OpenRun:
    """One run as this process sees it, shared by the threads that work on it."""

    def __init__(self, node: Node, job: Job, claim: Claim) -> None:
        self.job = job
        self.counter_names: set[str] = set()
        self._node = node
        self._row = claim.row
        self.shape: str | None = claim.row.shape
        self._source: Source | None = None
        self.tables = Tables(self)
        databases = node.deployment.databases
        self.tables.own_changes = StoredOwnChanges(node.store, databases, claim.row.job_id)
        self._changes: Closing | None = None
        self._opening = threading.Lock()
        hooks = [kind for kind, functions in job.hooks.items() if functions]
        if not set(hooks) <= set(claim.settings.hooks):  # older code has started since
            shards.note_hooks(node.store, claim.row.run_id, hooks)
        self.facts = self._facts(claim.row.params)
        self._closing = Closing(node.deployment.databases.distinct(), self.facts.window.end)
        self._waiting = threading.Lock()
        self._is_in_hook = False

    def wait_for_window(self, claim: Claim) -> None:
        """Postpones the shard before any user code is called, if that code reads the window."""
        job = self.job
        self._is_in_hook = claim.row.kind in job.hooks
        is_read = job.names_window or job.was_seen_reading_window or claim.settings.reads_window
        if not (is_read and self._must_close_window()):
            return
        if claim.row.shape and job.names_window:
            self._closing.is_closed = True  # whoever first opened the source has waited
            return
        with self._waiting:
            if not self._closing.is_closed:
                self._closing.require(job.code_use.words)

    def wait_for_changes(self, stamped_at: datetime) -> None:
        """Postpones the shard until nobody can commit a stamp that was made by then."""
        databases = self._node.deployment.databases.distinct()
        self._changes = self._changes or Closing(databases, stamped_at, "range of changes")
        if self.job.waits_for_writers:
            self._changes.require(self.job.code_use.words)

    def _must_close_window(self) -> bool:
        is_empty = self._row.window_start == self._row.window_end
        return self.job.waits_for_writers and not is_empty and not self._closing.is_closed

    def _check_window(self) -> None:
        row = self._row
        if row.run_origin != "schedule" and row.window_start == row.scheduled_for:
            raise UsageError(_NO_WINDOW.format(job=self.job.name))
        if self._must_close_window():
            self.job.was_seen_reading_window = True
            # The code hid its use of the window, so the call is made again after the wait.
            if self._has_listed_rows():
                raise UsageError(_READ_TOO_SOON.format(job=self.job.name))
            raise WindowNotClosed(0, "Its window has to be closed first.")

    def _has_listed_rows(self) -> bool:
        """Whether the run has fixed its last key, beyond which a late row would never be met."""
        source = self._source
        if source is None or self._is_in_hook:
            return False
        return isinstance(source, Rows) or bool(source.below)

    def _facts(self, params: str) -> RunFacts:
        row = self._row
        zone = find_zone(row.zone)
        window = Window(in_zone(row.window_start, zone), in_zone(row.window_end, zone))
        slot = in_zone(row.scheduled_for, zone)
        return RunFacts(
            row.job, row.run_id, slot, window, self.job.parse_params(params), self._check_window
        )

    @cached_property
    def trigger_span(self) -> str | None:
        return self.stored_chunk(tracing.SCOPE, 0)

    def source(self, claim: Claim) -> Source:
        store = self._node.store
        with self._opening:
            if self._source is None:
                self._source = source_of(self.job, self.facts, store.database.connect)
            source = self._source
            shape = json.dumps([source.shape, source.db])
            self.shape = self.shape or claim.row.shape
            if self.shape is None and not (self.job.is_plain and self.facts.params is None):
                params = params_as_json(self.facts.params)
                self.shape, params = shards.fix_run(store, self._row.run_id, shape, params)
                self.facts = self._facts(params)
            if source.since is not None:
                self.facts = self.facts._replace(follows_stamps=True)
        if self.shape not in (None, shape):
            raise OtherShape(f"the run is over {self.shape}, and its code has {shape}")
        return source

    def is_one_call(self, claim: Claim) -> bool:
        """Whether the shard is a hook or a plain job, which has no rows to cut or blame."""
        return claim.row.kind != "work" or self.job.is_plain

    def hook_db(self, claim: Claim) -> str | None:
        """The outermost source's database, as recorded: making the source may be what failed."""
        over = self.job.options.over
        recorded: str | None = json.loads(claim.row.shape)[1] if claim.row.shape else None
        return recorded or (over.db if isinstance(over, Source) else None)

    def walk(self, source: Source) -> Walk:
        return Walk(source, self.tables)

    def broadcast_lanes(self) -> list[str]:
        """The lane of each worker that is alive on the run's queue, and has the job."""
        if self._row.home:
            return [lanes.private("work", self._row.home)]
        serving = self._node.store.fleet().serving(lanes.for_queue(self._row.queue))
        code = live_code.of_nodes(self._node.store, serving)
        return sorted(lanes.private("work", node.id) for node in code if self.job.name in node.jobs)

    # The surroundings of its walks.

    def reading(self, db: str | None) -> AbstractContextManager[Connection]:
        return self._node.deployment.databases[db].reading()

    def stored_chunk(self, scope: str, number: int) -> str | None:
        return chunks.read(self._node.store, self._row.run_id, scope, number)

    def store_chunks(self, scope: str, contents: Iterable[str]) -> None:
        chunks.write(self._node.store, self._row.run_id, scope, contents)

    def worker_count(self) -> int:
        return max(len(self.broadcast_lanes()), 1)


class OpenRuns:
    """The runs that this process has worked on lately."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._lock = threading.Lock()
        self._place: Callable[..., list[OpenRun]] = lru_cache(_RUNS_REMEMBERED)(lambda *key: [])

    def open(self, claim: Claim) -> OpenRun:
        job = self._node.jobs.get(claim.row.job)
        if job is None:
            raise OtherShape(f"its code has no job {claim.row.job!r}")
        with self._lock:
            # A retry raises the revision, and must see a table that was mended meanwhile.
            place = self._place(claim.row.token, claim.row.revision)
            if not place:
                place.append(OpenRun(self._node, job, claim))
        place[0].wait_for_window(claim)
        return place[0]
