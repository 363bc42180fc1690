"""Begins a run over `Rows(since=)`, which starts where the job's last run ended.

The run notes the newest stamp, and waits for the transactions that could still commit an older
one. Then it moves the job's mark there, and takes over what failed and cancelled runs left undone.
The range is part of every position, so workers need to know nothing more.
"""

import logging
import sys
from datetime import UTC, datetime
from typing import Any

from fanfold_shared.db import writers
from fanfold_shared.model import codec
from fanfold_shared.model.states import FINAL
from fanfold_shared.runtime.consumer import about
from fanfold_shared.runtime.node import Node
from fanfold_shared.runtime.run_cache import OpenRun
from fanfold_shared.runtime.window import GRACE_SECONDS
from fanfold_shared.sources import Source
from fanfold_shared.sources.positions import StampRange, Step, decode, encode
from fanfold_shared.sources.protocol import Site
from fanfold_shared.sources.sql.changes import ChangesLevel, span
from fanfold_shared.sources.sql.stamps import least_age
from fanfold_shared.sources.sql.tables import Tables
from fanfold_shared.store.work import marks, settle, shards
from fanfold_shared.store.work.shards import Claim

log = logging.getLogger("fanfold")


def begin(node: Node, run: OpenRun, source: Source, claim: Claim) -> None:
    """Give the run's first shard its range of stamps. Raises WindowNotClosed until it can."""
    row, tables = claim.row, run.tables
    level = _open(source, tables)
    column = _column_of(level)
    looked = tables.stored_head("since", lambda: [codec.dumps(_look(node, run, level, claim))])
    newest, stamped_at = codec.loads(looked)
    with node.store.reading() as connection:
        mark = marks.latest(connection, row.job_id, column)
    if _is_later(newest, mark and mark["upto"]):
        run.wait_for_changes(datetime.fromtimestamp(stamped_at, UTC))
    # Only now is the highest key known: a row that committed late may have a higher one.
    frame_for = _open(source, Tables(run)).frame_for

    with settle.settling(node.store, row.job_id, row.run_id) as (change, _):
        stamps = _stamps(marks.latest(change.connection, row.job_id, column), newest)
        start = encode((Step(frame_for(stamps), ()),))
        progress = claim.progress._replace(cursor=start)
        shards.checkpoint(change.connection, claim, progress)

        undone = [each for each in marks.undone(change.connection, row.job_id) if each.cursor]
        ended = [each for each in undone if each.run_state in FINAL]
        mine = [each for each in ended if each.shape == run.shape]
        for other in {each.run_id for each in ended} - {each.run_id for each in mine}:
            news = "Run %d was over another source, so only its retry does the rows that it left"
            log.warning(news, other, extra=about(claim))
        marks.take_over(change, claim, mine, node.deployment.databases)
        marks.advance(change, claim, column, stamps.upto)
        earlier = {span(old) for each in undone if (old := decode(each.cursor)[0].frame.stamps)}
        marks.forget_own_changes(
            change, row.job_id, [(span(stamps)[0], sys.float_info.max), *earlier]
        )
    claim.progress = progress


def start_now(node: Node, run: OpenRun, source: Source, claim: Claim) -> str | None:
    """Where a run would start, if it waited for nobody. The job's mark stays where it is."""
    level = _open(source, run.tables)
    newest, _ = _look(node, run, level, claim)
    with node.store.reading() as connection:
        mark = marks.latest(connection, claim.row.job_id, _column_of(level))
    return encode((Step(level.frame_for(_stamps(mark, newest)), ()),))


def _column_of(level: ChangesLevel) -> str:
    key = level.stamp.key
    return f"{key.facts.table.name}.{key.reflected.name}"


def _stamps(mark: dict[str, Any] | None, newest: Any) -> StampRange:
    after = mark and mark["upto"]
    return StampRange(mark is None, after, newest if _is_later(newest, after) else after)


def _open(source: Source, tables: Tables) -> ChangesLevel:
    level = source.open(Site(tables, source.db), None)
    assert isinstance(level, ChangesLevel)
    return level


def _is_later(stamp: Any, than: Any) -> bool:
    return stamp is not None and (than is None or stamp > than)


def _look(node: Node, run: OpenRun, level: ChangesLevel, claim: Claim) -> list[Any]:
    """The newest stamp, and the latest instant at which it can have been made."""
    stamp, (_, lacking) = level.stamp, level.indexing()
    if lacking and not run.tables.is_small(level.db, stamp.key.facts.table):
        news = "since= reads the whole table in each run, until you run: %s"
        log.warning(news, lacking, extra=about(claim))
    with run.tables.reading_keys(level.db, [stamp.key]) as connection:
        newest, highest = stamp.newest(connection)
    if newest != highest:
        news = "Rows with %s up to %s wait until that is past by the database's clock"
        log.warning(news, stamp.key.name, highest, extra=about(claim))
    now = writers.now_on(node.deployment.databases[level.db])
    age = None if newest is None else least_age(newest, now)
    return [newest, now - (GRACE_SECONDS if age is None else age)]
