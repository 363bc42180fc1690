"""A lane is a line in which shards wait for a thread. Each has a RabbitMQ queue of its own.

`plan` is served by planners, and `work.<queue>` by the workers of a job's `queue=`. `plan@<node>`
and `work@<node>` belong to one process, and go away with it. They carry the shards of a
`Broadcast`, and those of a run whose *home* is that process, as under `app.run`.
"""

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
