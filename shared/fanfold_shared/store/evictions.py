"""The processes lately taken for dead, whose database sessions may still hold locks."""

from sqlalchemy import bindparam, delete, insert, select

from fanfold_shared.db.clock import NOW
from fanfold_shared.store.core import Store
from fanfold_shared.store.schema import evictions, nodes

_KEPT_SECONDS = 300.0  # long enough for a replacement to start
_HAS_THAWED = select(nodes.c.id).where(
    nodes.c.tag == evictions.c.tag, nodes.c.seen_at > evictions.c.created_at
)
_PENDING = select(evictions.c.id, evictions.c.tag).where(
    evictions.c.namespace == bindparam("namespace"),
    evictions.c.created_at > NOW - _KEPT_SECONDS,
    ~_HAS_THAWED.exists(),
)


def record(store: Store, tag: str) -> None:
    this = {"namespace": store.namespace, "tag": tag}
    with store.database.autocommitting() as connection:
        connection.execute(delete(evictions).where(evictions.c.created_at < NOW - _KEPT_SECONDS))
        connection.execute(insert(evictions).values(created_at=NOW), this)


def pending(store: Store) -> dict[int, str]:
    """The tag of each one's sessions, by the eviction's id."""
    with store.reading() as connection:
        return dict(connection.execute(_PENDING, {"namespace": store.namespace}).all())
