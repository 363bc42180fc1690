"""What the walks of one run learn about their tables, once, for all their parents."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from hashlib import sha256
from threading import Lock
from typing import Any
from weakref import WeakKeyDictionary

import sqlalchemy as sa

from fanfold_shared.db.answers import Answers
from fanfold_shared.model import codec
from fanfold_shared.model.errors import UsageError
from fanfold_shared.sources.contract import BatchTransaction, OwnChanges, Surroundings
from fanfold_shared.sources.sql import catalog, far_dates
from fanfold_shared.sources.sql.columns import KeyColumn, canonical
from fanfold_shared.sources.sql.layout import FactsOf, Layout
from fanfold_shared.sources.sql.ordering import SMALL_TABLE
from fanfold_shared.sources.sql.strides import Stride

# Unknown or ambiguous names, bad syntax, wrong types and missing rights.
_POSTGRES_MISTAKES = ("42501", "42601", "42702", "42703", "42803", "42804", "42883", "42P01")
_MYSQL_MISTAKES = (1049, 1052, 1054, 1064, 1142, 1143, 1146, 1305)
_SQLITE_MISTAKES = (
    "no such ",
    "unknown database",
    "ambiguous column",
    "syntax error",
    "unrecognized token",
)
_JOINED: ContextVar[BatchTransaction | None] = ContextVar("joined", default=None)


class Tables:
    """A run's threads share one, so that they all choose the same columns to walk by."""

    own_changes: OwnChanges  # set by a run, and needed only once it has a range of stamps

    def __init__(self, surroundings: Surroundings) -> None:
        self.surroundings = surroundings
        self.once = Answers().once
        self._strides: WeakKeyDictionary[Any, Stride] = WeakKeyDictionary()
        self._strides_lock = Lock()
        self._looks: set[bool] = set()

    def note_batch(self, was_read: bool) -> None:
        self._looks.add(was_read)

    @property
    def keys_will_do(self) -> bool:
        """Whether the handler has had batches, and has looked at no row of any."""
        return self._looks == {False}

    @contextmanager
    def reading(self, db: str | None) -> Iterator[sa.Connection]:
        own = (txn := _JOINED.get()) and txn.open_on(db)
        reading = nullcontext(own) if own else self.surroundings.reading(db)
        with explaining_mistakes(), reading as connection:
            yield connection

    @contextmanager
    def reading_keys(self, db: str | None, keys: Iterable[KeyColumn]) -> Iterator[sa.Connection]:
        """For queries that give keys alone, which no value may make fail."""
        has_dates = any(isinstance(key.reflected.type, sa.Date | sa.DateTime) for key in keys)
        with (
            self.reading(db) as connection,
            far_dates.loading_as_text(connection) if has_dates else nullcontext(),
        ):
            yield connection

    def facts(self, db: str | None, schema: str | None, name: str) -> catalog.TableFacts:
        def reflect() -> catalog.TableFacts:
            with self.reading(db) as connection:
                return catalog.table_facts(connection, schema, name)

        return self.once(("facts", db, schema, name), reflect)

    def layout(self, db: str | None, source: Any) -> Layout:
        facts_of = partial(self.facts, db)

        def dialect() -> sa.Dialect:
            with self.reading(db) as connection:
                return connection.dialect

        def build(facts_of: FactsOf = facts_of) -> Layout:
            return Layout(source, facts_of, self.once(("dialect", db), dialect))

        def as_in_other_runs() -> Layout:
            facts = facts_of(*catalog.schema_and_name(source))
            if source not in facts.layouts:
                facts.layouts[source] = build(lambda *_: facts)
            layout: Layout = facts.layouts[source]
            return layout

        if isinstance(source, str | sa.Table):
            return self.once(("layout", db, source), as_in_other_runs)
        # Selects and aliases are made anew for each parent, so keeping them would only leak.
        return self.once(("layout", db, source), build) if isinstance(source, type) else build()

    def ceiling(self, db: str | None, key: KeyColumn, is_inner: bool) -> Any:
        """The column's highest value in its whole table, or None if it has none.

        Positions carry the outermost level's to every process. An inner level's is stored with the
        run, or a process that joins late would meet the rows that handlers have inserted.
        """

        def highest() -> Any:
            with self.reading_keys(db, [key]) as connection:
                return canonical(connection.scalar(key.highest))

        def stored() -> Any:
            name = f"ceiling of {key.facts.table.fullname}.{key.reflected.name} in {db}"
            head = self.stored_head(scope_of(name), lambda: [codec.dumps(highest())])
            return codec.loads(head)

        return self.once(("ceiling", db, key.reflected, is_inner), stored if is_inner else highest)

    def stored_head(self, scope: str, chunks: Callable[[], list[str]]) -> str:
        """The run's first chunk under this scope, after storing the chunks if it has none."""
        if (head := self.surroundings.stored_chunk(scope, 0)) is not None:
            return head
        self.surroundings.store_chunks(scope, chunks())
        return self.stored_chunk(scope, 0)  # another process may have stored its own first

    def stored_chunk(self, scope: str, number: int) -> str:
        chunk = self.surroundings.stored_chunk(scope, number)
        if chunk is None:
            raise UsageError("The values stored for this run have been deleted. Start a new run.")
        return chunk

    def stride(self, source: Any) -> Stride:
        with self._strides_lock:
            return self._strides.setdefault(source, Stride())

    def is_small(self, db: str | None, table: sa.Table) -> bool:
        def count() -> bool:
            query = sa.select(sa.literal_column("1", sa.Integer)).select_from(table)
            with self.reading(db) as connection:
                return connection.scalar(query.offset(SMALL_TABLE).limit(1)) is None

        return self.once(("small", db, table), count)


@contextmanager
def joining(txn: BatchTransaction) -> Iterator[None]:
    """Read in a transaction that holds earlier batches' writes and locks.

    Another connection would not see the writes, and could wait for the locks for ever.
    """
    token = _JOINED.set(txn)
    try:
        yield
    finally:
        _JOINED.reset(token)


def scope_of(name: str) -> str:
    return sha256(name.encode()).hexdigest()[:32]


@contextmanager
def explaining_mistakes() -> Iterator[None]:
    """Tell a query that can never work from a database that is having trouble."""
    try:
        yield
    except sa.exc.DBAPIError as error:
        if error.statement is None or error.orig is None or not _is_mistake(error.orig):
            raise
        reason = str(error.orig.args[-1]).partition("\n")[0]
        raise UsageError(
            f"The database refused the source's query: {reason}. "
            "Check the tables, columns and where= given to Rows."
        ) from error


def _is_mistake(cause: BaseException) -> bool:
    if hasattr(cause, "sqlite_errorcode"):
        return any(words in str(cause) for words in _SQLITE_MISTAKES)
    if cause.args and cause.args[0] in _MYSQL_MISTAKES:
        return True
    return getattr(cause, "sqlstate", None) in _POSTGRES_MISTAKES
