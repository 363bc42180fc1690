"""What a reconciliation keeps: its plan, its copy of the sides, and what it found."""

import hashlib
import re
import secrets
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from itertools import count
from typing import Any, Literal, NamedTuple

from sqlalchemy import (
    BigInteger,
    Column,
    Connection,
    Double,
    Index,
    Integer,
    LargeBinary,
    Select,
    String,
    Table,
    Text,
    delete,
    exc,
    func,
    insert,
    select,
    update,
)
from sqlalchemy.dialects.mysql import LONGBLOB

from fanfold_shared.db.clock import NOW
from fanfold_shared.model import limits
from fanfold_shared.model.errors import Postponed
from fanfold_shared.store.core import Change, Record, Store
from fanfold_shared.store.schema import TABLE_OPTIONS, Id, LongText, jobs, metadata, runs

Verdict = Literal["equal", "different", "explained", "pending", "unknown"]
_EARLIER_RUNS = 50  # that a run looks through for the one to take over from
_ROWS_A_READ = 5000

plans = Table(
    "fanfold_reconciliations",
    metadata,
    Column("run_id", Id, primary_key=True, autoincrement=False),
    Column("namespace", String(64), nullable=False),
    Column("plan", LongText, nullable=False),
    Column("writer", String(32)),  # the one attempt that may store differences
    # These are NULL until all differences are stored. The last three count them by state.
    Column("result", LongText),
    Column("left_rows", BigInteger),
    Column("right_rows", BigInteger),
    Column("open", BigInteger),
    Column("explained", BigInteger),
    Column("carried", BigInteger),
    **TABLE_OPTIONS,
)

differences = Table(
    "fanfold_differences",
    metadata,
    Column("run_id", Id, primary_key=True, autoincrement=False),
    Column("number", BigInteger, primary_key=True, autoincrement=False),
    Column("kind", String(16), nullable=False),
    Column("content", LongText, nullable=False),
    Column("state", String(16), nullable=False, server_default="open"),
    Column("identity", String(32)),  # the same in every run that finds this key with these values
    Column("since", Double),  # the slot of the first run in a row that found it
    Index("fanfold_differences_kind", "run_id", "kind", "number"),
    **TABLE_OPTIONS,
)

explanations = Table(
    "fanfold_explanations",
    metadata,
    Column("job_id", Id, primary_key=True, autoincrement=False),
    Column("identity", String(32), primary_key=True),
    Column("note", Text, nullable=False),
    Column("explained_by", String(limits.NAME_CHARACTERS)),
    Column("created_at", Double, nullable=False),
    **TABLE_OPTIONS,
)

# The rows that a run leaves unmatched for the next, one to a line. They outlive its differences.
carried = Table(
    "fanfold_carried",
    metadata,
    Column("run_id", Id, primary_key=True, autoincrement=False),
    Column("number", Integer, primary_key=True, autoincrement=False),
    Column("content", LongText, nullable=False),
    **TABLE_OPTIONS,
)

# Each attempt at copying a side has a name of its own. `bucket` is always 0.
copies = Table(
    "fanfold_copies",
    metadata,
    Column("run_id", Id, primary_key=True, autoincrement=False),
    Column("copy", String(32), primary_key=True),
    Column("bucket", Integer, primary_key=True, autoincrement=False),
    Column("number", Integer, primary_key=True, autoincrement=False),
    Column("content", LargeBinary().with_variant(LONGBLOB(), "mysql", "mariadb"), nullable=False),
    **TABLE_OPTIONS,
)


class Filters(NamedTuple):
    kind: str | None
    states: Sequence[str]
    search: str


def one_off_name() -> str:
    """For the job of one `fanfold reconcile` command."""
    return f"reconcile.{secrets.token_hex(4)}"


def is_one_off(job_name: str) -> bool:
    return re.fullmatch(r"reconcile\.[0-9a-f]{8}", job_name) is not None


def read(store: Store, run_id: int) -> Record | None:
    if not 0 < run_id < 2**63:
        return None
    query = select(plans).filter_by(run_id=run_id, namespace=store.namespace)
    with store.reading() as connection:
        return connection.execute(query).first()


_FIGURES = [plans.c[name] for name in ("left_rows", "right_rows", "open", "explained", "carried")]


def figures_of(connection: Connection, run_ids: Iterable[int]) -> dict[int, Record]:
    """For those of the runs that are reconciliations."""
    query = select(plans.c.run_id, *_FIGURES).where(plans.c.run_id.in_(list(run_ids)))
    return {row.run_id: row for row in connection.execute(query)}


def rows_of(figures: Record) -> int:
    return max(figures.left_rows or 0, figures.right_rows or 0)


def verdict_of(figures: Record) -> Verdict:
    if figures.open:
        return "different"
    if figures.carried:
        return "pending"
    if figures.explained:
        return "explained"
    return "equal" if figures.left_rows or figures.right_rows else "unknown"


def write_plan(store: Store, run_id: int, plan: str) -> None:
    """The first plan stands, so that a frozen worker that wakes cannot replace it."""
    with suppress(exc.IntegrityError), store.change() as change:
        change.execute(insert(plans).values(run_id=run_id, namespace=store.namespace, plan=plan))


def add_differences(connection: Connection, run_id: int, found: Sequence[Sequence[Any]]) -> None:
    """Each has the columns of the table from `number` on, or the first few of them."""
    names = differences.c.keys()[: len(found[0]) + 1]
    connection.execute(
        insert(differences), [dict(zip(names, (run_id, *it), strict=True)) for it in found]
    )


class ResultWriter:
    """Stores what a run found in short transactions. Nobody reads it before `finish`.

    A new writer takes over from any other, whose process may be frozen rather than dead.
    """

    def __init__(self, store: Store, run_id: int) -> None:
        self._store, self._run_id, self._name = store, run_id, secrets.token_hex(16)
        self._differences = self._chunks = 0
        with store.change() as change:
            unfinished = update(plans).filter_by(run_id=run_id, result=None)
            change.execute(unfinished.values(writer=self._name))
            self._hold(change)
            for table in (differences, carried):
                change.execute(delete(table).filter_by(run_id=run_id))

    def _hold(self, change: Change) -> None:
        own = select(plans.c.run_id).filter_by(run_id=self._run_id, writer=self._name)
        if change.execute(own.with_for_update()).first() is None:
            raise Postponed(0, "Another worker has taken over the comparison.")

    def add_differences(self, found: Sequence[Sequence[Any]]) -> None:
        """Each has the columns of the table from `kind` on."""
        numbered = [(number, *it) for number, it in enumerate(found, self._differences + 1)]
        with self._store.change() as change:
            self._hold(change)
            add_differences(change.connection, self._run_id, numbered)
        self._differences += len(found)

    def add_carried(self, lines: str) -> None:
        with self._store.change() as change:
            self._hold(change)
            row = {"run_id": self._run_id, "number": self._chunks, "content": lines}
            change.execute(insert(carried), row)
        self._chunks += 1

    def finish(self, change: Change, result: str, left_rows: int, right_rows: int) -> None:
        self._hold(change)
        figures = {"result": result, "left_rows": left_rows, "right_rows": right_rows}
        change.execute(update(plans).filter_by(run_id=self._run_id).values(figures))
        _recount(change, self._run_id)
        change.execute(delete(copies).filter_by(run_id=self._run_id))
        # No later run can reach back as far as the run that has just become too old.
        too_old = _compared(self._run_id, plans.c.run_id).offset(2 * _EARLIER_RUNS).limit(1)
        change.execute(delete(carried).filter_by(run_id=change.execute(too_old).scalar()))


def _recount(change: Change, run_id: int) -> None:
    states = select(differences.c.state, func.count()).filter_by(run_id=run_id).group_by("state")
    counts = {row[0]: row[1] for row in change.execute(states)}
    figures = {state: counts.get(state, 0) for state in ("open", "explained", "carried")}
    change.execute(update(plans).filter_by(run_id=run_id).values(figures))


def read_differences(
    store: Store, run_id: int, filters: Filters, start: int | None, is_backward: bool, limit: int
) -> Sequence[Record]:
    """The rows past `start`. For a search, they include some that do not match."""
    number = differences.c.number
    query = select(*list(differences.c)[1:]).filter_by(run_id=run_id).limit(limit)
    query = query.where(differences.c.state.in_(filters.states))
    if filters.kind is not None:
        query = query.filter_by(kind=filters.kind)
    if start is not None:
        query = query.where(number < start if is_backward else number > start)
    # Only plain ASCII is sure to be written as it is in JSON, and lowered by every database.
    if words := re.findall(r"[0-9A-Za-z]+", filters.search):
        query = query.where(differences.c.content.icontains(max(words, key=len)))
    with store.reading() as connection:
        return connection.execute(query.order_by(number.desc() if is_backward else number)).all()


def _job_of(run_id: int) -> Any:
    own = runs.alias()
    return select(own.c.job_id).where(own.c.id == run_id).scalar_subquery()


def _compared(run_id: int, *columns: Any) -> Select[*tuple[Any, ...]]:
    """The runs of this one's job that have a result, latest period first."""
    return (
        select(*columns)
        .join_from(runs, plans, plans.c.run_id == runs.c.id)
        .where(runs.c.job_id == _job_of(run_id), plans.c.left_rows.is_not(None))
        .order_by(runs.c.scheduled_for.desc(), runs.c.id.desc())
    )


def compared_before(store: Store, run_id: int, slot: datetime) -> Sequence[Record]:
    query = _compared(run_id, plans.c.run_id, runs.c.scheduled_for)
    with store.reading() as connection:
        earlier = query.where(runs.c.scheduled_for <= slot).limit(_EARLIER_RUNS)
        return connection.execute(earlier).all()


def has_compared_after(store: Store, run_id: int, slot: datetime) -> bool:
    later = _compared(run_id, plans.c.run_id).where(runs.c.scheduled_for > slot).limit(1)
    with store.reading() as connection:
        return connection.execute(later).first() is not None


def first_seen(store: Store, run_id: int) -> Iterator[tuple[str, float]]:
    everything, start = Filters(None, ("open", "explained", "carried"), ""), None
    while rows := read_differences(store, run_id, everything, start, False, _ROWS_A_READ):
        yield from ((row.identity, row.since) for row in rows if row.since)
        start = rows[-1].number


def read_carried(store: Store, run_id: int) -> Iterator[str]:
    for number in count():
        with store.reading() as connection:
            query = select(carried.c.content).filter_by(run_id=run_id, number=number)
            lines = connection.scalar(query)
        if lines is None:
            return
        yield lines


def explained_identities(store: Store, run_id: int) -> set[str]:
    query = select(explanations.c.identity).where(explanations.c.job_id == _job_of(run_id))
    with store.reading() as connection:
        return set(connection.scalars(query))


def explanations_of(store: Store, run_id: int, found: Iterable[Record]) -> dict[str, Record]:
    """By identity."""
    if not (identities := [row.identity for row in found if row.state == "explained"]):
        return {}
    query = select(explanations).where(
        explanations.c.job_id == _job_of(run_id), explanations.c.identity.in_(identities)
    )
    with store.reading() as connection:
        return {row.identity: row for row in connection.execute(query)}


def mark(store: Store, run_id: int, number: int, note: str | None, by: str | None) -> Record | None:
    """Explain a difference, or with no note reopen it, in all the job's runs that have it."""
    this = select(*list(differences.c)[1:]).filter_by(run_id=run_id, number=number)
    with store.change() as change:
        job_id = change.execute(select(_job_of(run_id))).scalar()
        change.execute(select(jobs.c.id).filter_by(id=job_id).with_for_update())
        if (row := change.execute(this).first()) is None:
            return None
        identity = row.identity
        if identity is None:  # release 0.1.0 stored none
            identity = hashlib.sha256(row.content.encode()).hexdigest()[:32]
            own = update(differences).filter_by(run_id=run_id, number=number)
            change.execute(own.values(identity=identity))
        subject = {"job_id": job_id, "identity": identity}
        change.execute(delete(explanations).filter_by(**subject))
        if note is not None:
            words = {"note": limits.storable(note, limits.ERROR_CHARACTERS)}
            words |= {"explained_by": limits.storable(by, limits.NAME_CHARACTERS)} if by else {}
            change.execute(insert(explanations).values(created_at=NOW, **subject, **words))
        since = datetime.fromtimestamp((row.since or 0) - 1, UTC)
        with_it = _compared(run_id, plans.c.run_id).where(runs.c.scheduled_for >= since)
        for other in change.execute(with_it).scalars().all() if row.since else [run_id]:
            same = update(differences).filter_by(run_id=other, identity=identity)
            if note is None:
                same = same.filter_by(state="explained")
            if change.execute(same.values(state="open" if note is None else "explained")).rowcount:
                _recount(change, other)
        return change.execute(this).one()


def add_to_copy(
    connection: Connection, run_id: int, copy: str, number: int, content: bytes
) -> None:
    row = {"run_id": run_id, "copy": copy, "bucket": 0, "number": number, "content": content}
    connection.execute(insert(copies), row)


def read_copy(store: Store, run_id: int, copy: str, number: int | None = None) -> Sequence[bytes]:
    query = select(copies.c.content).filter_by(run_id=run_id, copy=copy, bucket=0)
    with store.reading() as connection:
        return connection.scalars(query if number is None else query.filter_by(number=number)).all()


def delete_some_differences(store: Store, run_ids: Sequence[int], most: int) -> int:
    query = select(*differences.primary_key).where(differences.c.run_id.in_(run_ids))
    with store.change() as change:
        found = change.execute(query.order_by(*differences.primary_key).limit(most)).all()
        for run_id, last in {each.run_id: each.number for each in found}.items():
            own = delete(differences).filter_by(run_id=run_id)
            change.execute(own.where(differences.c.number <= last))
    return len(found)


def delete_runs(connection: Connection, run_ids: Sequence[int]) -> None:
    """For retention: delete all that these runs keep here."""
    for table in (copies, differences, carried, plans):
        connection.execute(delete(table).where(table.c.run_id.in_(run_ids)))
