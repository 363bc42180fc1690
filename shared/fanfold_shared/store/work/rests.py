"""`RetryAfter` rests a whole job: until the rest ends, no process starts any of its rows.

Settling queues none of its shards, one that was queued already is handed back when it is claimed,
and each balancer tells the shards that are running.
"""

from fanfold_shared.store import registry
from fanfold_shared.store.core import REVISED, Store


def begin(store: Store, job_id: int, seconds: float) -> None:
    with store.change() as change:
        job = registry.lock(change, job_id)
        if job.now + seconds > job.row.rest_until:
            registry.write(change, job.id, rest_until=job.now + seconds)
            change.notifications.add(REVISED)
