"""The worker role: slots that do shards, and the lookout that keeps them evenly busy."""

import threading
from collections import defaultdict
from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

from fanfold_shared.model import limits
from fanfold_shared.runtime.consumer import Consumer
from fanfold_shared.runtime.node import Node
from fanfold_shared.runtime.run_cache import OpenRun, OpenRuns
from fanfold_shared.store.work.shards import Claim
from fanfold_workers.balancer import Balancer
from fanfold_workers.habits import Habits
from fanfold_workers.runner import Runner
from fanfold_workers.task import Task

_STUCK_SECONDS = 3.0  # then a batch's stack is reported


class Worker:
    def __init__(self, node: Node, runs: OpenRuns, threads_by_lane: Mapping[str, int]) -> None:
        self._node = node
        self._runs = runs
        self._tasks: set[Task] = set()
        self._runners: defaultdict[int, Runner] = defaultdict(Runner)
        self._habits: WeakKeyDictionary[OpenRun, Habits] = WeakKeyDictionary()
        self._latest_habits: dict[str, Habits] = {}  # by job
        self._remembering = threading.Lock()
        self.balancer = Balancer(node, self._tasks)
        self.slots = [Consumer(node, lane, n, self._work) for lane, n in threads_by_lane.items()]
        node.activity = self._activity

    def stop(self) -> None:
        """Have each task checkpoint and hand the rest back."""
        for task in self._tasks.copy():
            task.ask_to_leave(stopping=True)

    def close(self) -> None:
        for runner in self._runners.values():
            runner.dismiss()

    def _work(self, claim: Claim) -> Claim | None:
        runner = self._runners[claim.owner.slot]
        run = self._runs.open(claim)
        task = Task(self._node, run, self._habits_for(run), runner, claim)
        self.balancer.admit(task)
        try:
            if self._node.stopping.is_set():
                task.ask_to_leave(stopping=True)
            return task.run()
        finally:
            self._tasks.discard(task)

    def _habits_for(self, run: OpenRun) -> Habits:
        with self._remembering:
            if run not in self._habits:
                earlier = self._latest_habits.get(run.job.name)
                self._habits[run] = self._latest_habits[run.job.name] = Habits(earlier)
            return self._habits[run]

    def _activity(self) -> list[dict[str, Any]]:
        """What each busy slot is doing, for operators."""
        activity = []
        for task in self._tasks.copy():
            if step := task.step:
                seconds, key = step.busy_for(), task.current_key(step)
                stack = step.stack() if seconds > _STUCK_SECONDS else None
                activity.append(
                    {
                        "shard": task.claim.id,
                        "slot": task.claim.owner.slot,
                        "key": key and limits.storable(key, limits.NAME_CHARACTERS),
                        "batch_seconds": round(seconds, 3),
                        "row_seconds": task.gauge.row_seconds,
                        "stack": stack and limits.storable(stack, 2 * limits.LABEL_CHARACTERS),
                    }
                )
        return activity
