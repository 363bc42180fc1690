"""The names of the lines in which shards wait for a slot."""

PLAN = "plan"
_WORK = "work."


def for_queue(queue: str) -> str:
    return _WORK + queue


def queue_of(lane: str) -> str | None:
    return lane.removeprefix(_WORK) if lane.startswith(_WORK) else None


def private(kind: str, node: str) -> str:
    """A lane that only one node serves."""
    return f"{PLAN if kind == PLAN else 'work'}@{node}"


def node_of(lane: str) -> str | None:
    return lane.partition("@")[2] or None


def for_shard(kind: str, queue: str, home: str | None) -> str:
    if home:
        return private(kind, home)
    return PLAN if kind == PLAN else for_queue(queue)
