"""Which jobs the live processes have in their code, and how each defines them."""

from collections.abc import Collection, Sequence
from typing import Any, Protocol

from sqlalchemy import bindparam, select

from fanfold_shared.db.clock import NOW
from fanfold_shared.store import registry
from fanfold_shared.store.core import LEASE_SECONDS, Store
from fanfold_shared.store.schema import nodes

_LIVE = (
    select(nodes.c.id, nodes.c.roles)
    .where(nodes.c.namespace == bindparam("namespace"), nodes.c.seen_at > NOW - LEASE_SECONDS)
    .order_by(nodes.c.started_at)
)
_CODE = select(*nodes.c["id", "host", "pid", "jobs"]).order_by(nodes.c.started_at)

# The definitions of a process's jobs by name. Processes of the first release list only the names.
Jobs = dict[str, dict[str, Any]] | list[str]


class NodeCode(Protocol):
    id: str
    host: str
    pid: int
    jobs: Jobs


def _members(store: Store) -> list[str]:
    """`app.run` is no member of the fleet: its checkout may be of any age."""
    with store.reading() as connection:
        live = connection.execute(_LIVE, {"namespace": store.namespace})
        return [node.id for node in live if node.roles != ["embedded"]]


def of_nodes(store: Store, node_ids: Collection[str]) -> Sequence[NodeCode]:
    """In the order in which they started."""
    if not node_ids:
        return []
    with store.reading() as connection:
        return connection.execute(_CODE.where(nodes.c.id.in_(node_ids))).all()


def names_by_node(store: Store, known: dict[str, frozenset[str]]) -> dict[str, frozenset[str]]:
    """The jobs that each member of the fleet has. Only those not `known` are read."""
    members = set(_members(store))
    new = {node.id: frozenset(node.jobs) for node in of_nodes(store, members - known.keys())}
    return {node: known[node] for node in members & known.keys()} | new


def restore_definitions(store: Store) -> None:
    """Give each job the definition of the live process that started last among those with it.

    Otherwise old code that started and stopped would leave its schedule behind.
    """
    while True:  # again after a write, since a process may have come or gone meanwhile
        newest: dict[str, dict[str, Any] | None] = {}
        for node in of_nodes(store, _members(store)):
            newest |= node.jobs if isinstance(node.jobs, dict) else dict.fromkeys(node.jobs)
        known = {name: definition for name, definition in newest.items() if definition}
        if not (known and (stale := registry.differing(store, known))):
            return
        registry.register(store, stale)


def disagreements(store: Store) -> dict[str, tuple[NodeCode, NodeCode, list[str]]]:
    """By job: the process whose definition holds, an earlier one, and the settings that differ."""
    found = {}
    newest: dict[str, tuple[NodeCode, dict[str, Any]]] = {}
    for node in reversed(of_nodes(store, _members(store))):
        for name, own in node.jobs.items() if isinstance(node.jobs, dict) else ():
            winner, other = newest.setdefault(name, (node, own))
            if differing := [key for key in other if own.get(key) != other[key]]:
                found[name] = winner, node, differing
    return found
