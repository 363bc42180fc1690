"""Watches the fleet for a worker, and asks its tasks to share, take turns or stop."""

import time
from collections import Counter, defaultdict
from collections.abc import Collection
from functools import cache, partial

from fanfold_shared.runtime.loop import Loop
from fanfold_shared.runtime.node import Node
from fanfold_shared.store.core import IDLE, NODES, REVISED, Record
from fanfold_shared.store.work import allowance, settle, traffic
from fanfold_workers.task import Task

_POLL_SECONDS = 0.2  # nudges make it quicker, and may be lost
_TICK_SECONDS = 0.02  # each samples the pace, so that it is known when a slot falls idle
_TICK_SECONDS_A_TASK = 0.0005
TURN_SECONDS = 0.5  # the least that a shard keeps its slot


class Traffic:
    """The shards that are queued or running, counted by lane and then by run."""

    def __init__(self, groups: Collection[Record]) -> None:
        self._queued: defaultdict[str, Counter[int]] = defaultdict(Counter)
        self._running: defaultdict[str, Counter[int]] = defaultdict(Counter)
        for group in groups:
            counts = self._running if group.state == "running" else self._queued
            counts[group.lane][group.run_id] += group.shards

    def active(self, lane: str) -> int:
        return self._queued[lane].total() + self._running[lane].total()

    def active_of(self, lane: str, run_id: int) -> int:
        return self._queued[lane][run_id] + self._running[lane][run_id]

    def waiting_for_turn(self, lane: str, run_id: int) -> int:
        """How many shards are queued on the lane, if a run that has less than this one has any."""
        queued, running = self._queued[lane], self._running[lane]
        less = max(running[run_id] - 1, 1)
        has_less = any(running[other] < less for other in queued if other != run_id)
        return queued.total() if has_less else 0


class Balancer:
    def __init__(self, node: Node, tasks: set[Task]) -> None:
        self._node = node
        self._tasks = tasks
        self._traffic = Traffic([])
        self._poll_at = 0.0
        self._looked_at = 0.0
        self._query_seconds = 0.0
        self._may_be_idle = False
        self._is_asleep = True
        self.loop = Loop("lookout", self._watch)
        node.store.transport.listen(self._on_nudge)

    def admit(self, task: Task) -> None:
        row = task.claim.row
        if time.monotonic() - self._looked_at < 2 * _POLL_SECONDS:
            task.may_go_on = not self._traffic.waiting_for_turn(row.lane, row.run_id)
        self._tasks.add(task)
        if self._is_asleep:
            self.loop.wake()

    def _on_nudge(self, topic: str) -> None:
        if topic in (REVISED, NODES):
            self._poll_at = 0
            self.loop.wake()
        elif topic == IDLE and not self._may_be_idle:
            self._may_be_idle = True
            self.loop.wake()

    def _watch(self) -> float | None:
        was_asleep, self._is_asleep = self._is_asleep, True
        tasks = self._tasks.copy()
        if not tasks:
            return None
        self._is_asleep = False
        now = time.monotonic()
        if was_asleep and self._poll_at:
            self._poll_at = now + _POLL_SECONDS
        offers = self._offers(tasks)
        if now >= self._poll_at or (self._may_be_idle and any(offers.values())):
            self._poll_at, self._looked_at = now + _POLL_SECONDS, now
            self._may_be_idle = False
            self._look(tasks)
        return min(max(_TICK_SECONDS, len(tasks) * _TICK_SECONDS_A_TASK), _POLL_SECONDS)

    def _offers(self, tasks: set[Task]) -> dict[Task, int]:
        return {task: task.slots_worth_filling(self._query_seconds) for task in tasks}

    def _look(self, tasks: set[Task]) -> None:
        store = self._node.store
        runs = traffic.run_states(store, {task.claim.row.run_id for task in tasks})
        self._traffic = Traffic(traffic.active(store))
        self._query_seconds = (time.monotonic() - self._looked_at) / 2  # of those two queries
        offers = self._offers(tasks)
        going = []
        for task in sorted(tasks, key=offers.__getitem__, reverse=True):
            row = task.claim.row
            run = runs[row.run_id]
            if run.state != "running" or (run.has_error and row.kind != "failure"):
                task.ask_to_leave(stopping=True)
                continue
            if run.revision != row.revision:
                task.ask_to_leave()  # which a long row may keep it from, so it still shares
            going.append(task)
        self._ask_for_turns(going)
        self._fill_idle_slots(going, offers, runs)

    def _idle_on(self, lane: str) -> int:
        return self._node.store.fleet().threads(lane) - self._traffic.active(lane)

    def _ask_for_turns(self, tasks: list[Task]) -> None:
        seen = self._traffic
        shuts_a_run_out = cache(partial(allowance.shuts_a_run_out, self._node.store))
        asked: Counter[str] = Counter()  # the slots of each lane that this look has freed
        for task in tasks:
            row = task.claim.row
            waiting = seen.waiting_for_turn(row.lane, row.run_id) * (self._idle_on(row.lane) < 0)
            has_spare = seen.active_of(row.lane, row.run_id) > 1
            if not waiting and has_spare and allowance.has_shared_places(task.claim.settings):
                waiting = shuts_a_run_out(row.job_id)
            task.may_go_on = task.may_go_on and not waiting
            if waiting > asked[row.lane] and time.monotonic() - task.began > TURN_SECONDS:
                asked[row.lane] += task.ask_to_take_turns()

    def _fill_idle_slots(
        self, tasks: list[Task], offers: dict[Task, int], runs: dict[int, Record]
    ) -> None:
        asked: Counter[str] = Counter()  # the slots of each lane that this look has seen to
        refilled = set()
        for task in tasks:
            row, lane = task.claim.row, task.claim.work_lane
            idle = self._idle_on(lane)
            if limit := allowance.concurrency_of(task.claim.settings, row):
                idle = min(idle, limit - self._traffic.active_of(lane, row.run_id))
            room = idle - asked[lane]
            if room <= 0 or row.run_id in refilled:
                continue
            if runs[row.run_id].has_ready:
                refilled.add(row.run_id)
                settle.settle(self._node.store, row.job_id, row.run_id)
                continue
            self._may_be_idle = True  # until a look finds otherwise: what is asked here may fail
            if offers[task]:
                asked[lane] += min(room, offers[task])
                task.ask_to_share(min(room, offers[task]))
