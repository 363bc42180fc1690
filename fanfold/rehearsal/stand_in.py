"""What stands in for a run's rows in Fanfold's tables, since a dry run writes none."""

import json
from collections.abc import Iterable
from operator import itemgetter
from types import SimpleNamespace
from typing import Any, cast

from fanfold.status.logs import LogLine
from fanfold_shared.model.jobs import Job
from fanfold_shared.model.rows import ClaimRow, JobRow
from fanfold_shared.runtime.node import Node
from fanfold_shared.runtime.run_cache import OpenRun
from fanfold_shared.runtime.run_context import RunFacts, source_of
from fanfold_shared.runtime.run_logs import LogKeeper
from fanfold_shared.sources import Source
from fanfold_shared.store import registry
from fanfold_shared.store.core import Store
from fanfold_shared.store.scheduling import triggers
from fanfold_shared.store.work.marks import StoredOwnChanges
from fanfold_shared.store.work.shards import Claim, Owner, Progress

_LINES_SHOWN = 100


def claim_for(node: Node, job: Job, request: triggers.Request) -> Claim:
    """On a whole run of this code, under the limits and the schedule that operators have set."""
    stored = _job_row(node.store, job)
    run = triggers.values_for(node.store, stored, request)
    row = SimpleNamespace(
        **run,
        **dict.fromkeys(("shape", "hooks", "concurrency", "rate", "held_since")),
        **dict.fromkeys(("id", "run_id", "epoch", "done", "checkpoints", "attempts"), 0),
        kind="work",
        job=job.name,
        run_origin=run["origin"],
        definition=stored.definition,
        overrides=stored.overrides,
    )
    return Claim(cast(ClaimRow, row), Owner(node.id, 0), Progress(None, 0, {}, 0), None, 0, 0)


def _job_row(store: Store, job: Job) -> JobRow:
    """A job that is new to the database is not added, or tickers would learn of its schedule."""
    found: Any = registry.find(store, job.name)
    new = dict.fromkeys(JobRow.__annotations__) | {"id": 0, "name": job.name, "overrides": {}}
    row = found._asdict() if found else new | {"now": store.now()}
    return cast(JobRow, SimpleNamespace(**row | {"definition": job.definition()}))


class _ReadOnlyChanges(StoredOwnChanges):
    def add(self, *_: Any) -> None:
        pass


class UnstoredRun(OpenRun):
    """It keeps its values in memory, and waits for no open writer."""

    def __init__(self, node: Node, job: Job, claim: Claim) -> None:
        self._chunks: dict[str, list[str]] = {}
        super().__init__(node, job, claim)
        databases = node.deployment.databases
        self.tables.own_changes = _ReadOnlyChanges(node.store, databases, claim.row.job_id)
        self._closing.is_closed = True

    def _facts(self, params: str) -> RunFacts:
        return super()._facts(params)._replace(dry_run=True)

    def source(self, claim: Claim) -> Source:
        if self._source is None:
            self._source = source_of(self.job, self.facts, self._node.store.database.connect)
            self.shape = json.dumps([self._source.shape, self._source.db])
        return super().source(claim)

    def stored_chunk(self, scope: str, number: int) -> str | None:
        chunks = self._chunks.get(scope, [])
        return chunks[number] if number < len(chunks) else None

    def store_chunks(self, scope: str, contents: Iterable[str]) -> None:
        self._chunks.setdefault(scope, list(contents))


class UnstoredLogs(LogKeeper):
    """Keeps the first lines, for the report."""

    def __init__(self, node: Node) -> None:
        super().__init__(node.deployment, node.store)
        self._most = min(self._most, _LINES_SHOWN)

    def store_now(self) -> None:
        pass

    def lines(self) -> list[LogLine]:
        lines = [line for each in list(self.waiting) for line in list(each.unstored)]
        in_order = self._hidden(sorted(lines, key=itemgetter(0)))
        return [LogLine.of(number, None, line) for number, line in enumerate(in_order, 1)]
