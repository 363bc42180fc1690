"""The embedded fleet: a planner, a worker and a sweeper that do one job's run in this process."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from fanfold.hosting.process import WORKER_THREADS, Process
from fanfold_dispatcher.alerter import Alerter
from fanfold_dispatcher.sweeper import Sweeper
from fanfold_shared.db.faults import is_transient
from fanfold_shared.model import lanes
from fanfold_shared.model.errors import UsageError
from fanfold_shared.model.jobs import Job
from fanfold_shared.runtime.deployment import Deployment
from fanfold_shared.runtime.loop import Loop
from fanfold_shared.runtime.node import RENEW_SECONDS
from fanfold_shared.store import live_code, registry
from fanfold_shared.store.core import ENDED, WAKE, Store
from fanfold_shared.store.work import control

log = logging.getLogger("fanfold")
_POLL_SECONDS = 0.1

# Creates or finds the run to do, and returns its id. It takes the store, the job's id and this
# node's id.
Begin = Callable[[Store, int, str], int]


def run_here(
    deployment: Deployment,
    job: Job,
    begin: Begin,
    *,
    threads: int = WORKER_THREADS,
    watch: Callable[[int], None] = lambda run_id: None,
) -> int:
    """Do a run until it ends or is paused, calling `watch` now and then. Ctrl-C pauses it."""
    process = Process(deployment, {job.name: job}, with_broker=False)
    node, store = process.node, process.node.store
    node.defines_jobs = False
    # This code may be older than the fleet's, so it does not replace the stored definition of a job
    # that a live process has.
    is_served = any(job.name in code for code in live_code.names_by_node(store, {}).values())
    if not (is_served and registry.find(store, job.name)):
        registry.register(store, {job.name: job.definition()})
    job_id = registry.require(store, job.name).id
    sweeper = Sweeper(node, only_job=job_id)
    sweeping = Loop("sweeper", sweeper.sweep)
    changed = threading.Event()

    def on_notification(topic: str) -> None:
        if topic == WAKE:
            sweeping.wake()
        elif topic == ENDED:
            changed.set()

    def find_dead() -> float:
        if sweeper.find_dead():
            sweeping.wake()
        return RENEW_SECONDS

    store.transport.listen(on_notification)
    alerter = Alerter(node, only_job=job.name)
    process.loops += [sweeping, Loop("reaper", find_dead), Loop("alerter", alerter.one_pass)]
    process.add_planner(2, lanes.private("plan", node.id)).add_worker(threads, queues=())
    node.roles = ["embedded"]
    node.join()
    with process:
        run_id = begin(store, job_id, node.id)
        try:
            _wait_for_end(store, run_id, node.id, changed, watch)
        except KeyboardInterrupt as interrupt:
            # Stop the handlers first: on SQLite, the pause needs the write lock that they hold.
            process.wind_down()
            with suppress(UsageError):  # it has just ended
                control.pause(store, run_id)
                interrupt.add_note(f"Run {run_id} is paused. Go on with: fanfold resume {run_id}")
            raise
        alerter.one_pass()  # there may be no ticker to deliver the run's last alert
    return run_id


def _wait_for_end(
    store: Store, run_id: int, node: str, changed: threading.Event, watch: Callable[[int], None]
) -> None:
    """Wait until the run ends or is paused. Take over it and earlier runs if nobody serves them."""
    adopt_at, has_warned = 0.0, False
    while True:
        try:
            run = control.find(store, run_id)
            if run.state not in ("waiting", "running"):
                return
            if (run.state == "waiting" or run.home != node) and time.monotonic() > adopt_at:
                adopt_at = time.monotonic() + RENEW_SECONDS
                # With no fleet up, nobody else would ever finish the runs that come first.
                for unserved in control.unserved_before(store, run):
                    control.adopt(store, unserved, node)
                if run.state == "waiting" and not has_warned:
                    is_early = run.start_at > store.now()
                    what = "its start time" if is_early else "the job's earlier runs to end"
                    log.warning("Run %d waits for %s", run_id, what)
                    has_warned = True
            watch(run_id)
        except Exception as error:
            if not is_transient(error):
                raise
        changed.wait(_POLL_SECONDS)
        changed.clear()
