"""`RetryAfter` and `during=` rest a whole job: until the rest ends, no process starts any rows.

Settling queues none of its shards, one that was queued already is handed back when it is claimed,
and each balancer tells the shards that are running.
"""

import time

from fanfold_shared.store import registry
from fanfold_shared.store.core import REVISED, Change, Store
from fanfold_shared.store.registry import LockedJob

# Outside its hours a job rests for this long at a time, so that new hours soon take effect.
_RENEWED_SECONDS = 10.0


def begin(store: Store, job_id: int, began: float, until: float) -> None:
    """Both are on this process's monotonic clock. `began` is when the refused call was made."""
    with store.change() as change:
        job = registry.lock(change, job_id)
        offset = job.now - time.monotonic()
        if until + offset > job.row.rest_until:
            first = {"rest_began": began + offset} if job.row.rest_until < began + offset else {}
            registry.write(change, job.id, rest_until=until + offset, **first)
            change.notifications.add(REVISED)


def keep_hours(change: Change, job: LockedJob, zone: str) -> bool:
    """Rest the job if it is outside its hours, and say whether it is."""
    if (opens_at := job.settings.closed_until(job.now, zone)) is None:
        return False
    if job.row.rest_until < min(job.now + _RENEWED_SECONDS / 2, opens_at):
        registry.write(change, job.id, rest_until=min(job.now + _RENEWED_SECONDS, opens_at))
        if job.row.rest_until < job.now:
            change.notifications.add(REVISED)
    return True
