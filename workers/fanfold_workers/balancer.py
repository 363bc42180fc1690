"""Watches the fleet for a worker, and asks its threads to split, take turns or stop."""

import time
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from functools import cache, partial

from fanfold_shared.model.allowance import has_shared_threads
from fanfold_shared.runtime.loop import Loop
from fanfold_shared.runtime.node import Node
from fanfold_shared.store.core import IDLE, NODES, REVISED
from fanfold_shared.store.work import allowance, settle, traffic
from fanfold_workers import sizing
from fanfold_workers.shard_loop import ShardLoop

_POLL_SECONDS = 0.2  # notifications make it quicker, and may be lost
_SECONDS_A_THREAD = 0.0005  # with hundreds of threads, sampling would otherwise fill a core
_WORTH_AN_EARLY_SPLIT = 4  # threads' worth: it must pay for the split, and for the wait after it
TURN_SECONDS = 0.5  # the least that a shard keeps its thread


class Traffic:
    """The shards that are queued or running, counted by lane and then by run."""

    def __init__(self, groups: Collection[traffic.ActiveShards]) -> None:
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
    def __init__(self, node: Node, loops: set[ShardLoop]) -> None:
        self._node = node
        self._loops = loops
        self._traffic = Traffic([])
        self._poll_at = 0.0
        self._looked_at = 0.0
        self._round_trip = 0.0
        self._may_be_idle = False
        self._ending: set[ShardLoop] = set()  # they will be idle before a split could be ready
        self._well_stocked: set[int] = set()  # the runs that had a ready shard for every thread
        self._is_asleep = True
        self.loop = Loop("balancer", self._watch)
        node.store.transport.listen(self._on_notification)

    def admit(self, loop: ShardLoop) -> None:
        row = loop.claim.row
        if time.monotonic() - self._looked_at < 2 * _POLL_SECONDS:
            loop.may_go_on = not self._traffic.waiting_for_turn(row.lane, row.run_id)
        self._loops.add(loop)
        if self._is_asleep:
            self.loop.wake()

    def _on_notification(self, topic: str) -> None:
        if topic in (REVISED, NODES):
            self._poll_at = 0
            self.loop.wake()
        elif topic == IDLE and not self._may_be_idle:
            self._may_be_idle = True
            self.loop.wake()

    def _watch(self) -> float | None:
        was_asleep, self._is_asleep = self._is_asleep, True
        loops = self._loops.copy()
        if not loops:
            return None
        self._is_asleep = False
        now = time.monotonic()
        if was_asleep and self._poll_at:
            self._poll_at = now + _POLL_SECONDS
        offers = self._offers(loops)
        self._note_ending(loops)
        if now >= self._poll_at or (self._may_be_idle and any(offers.values())):
            self._poll_at, self._looked_at = now + _POLL_SECONDS, now
            self._may_be_idle = False
            self._look(loops)
        return min(max(sizing.SAMPLE_SECONDS, len(loops) * _SECONDS_A_THREAD), _POLL_SECONDS)

    def _note_ending(self, loops: set[ShardLoop]) -> None:
        horizon = sizing.split_seconds(self._round_trip)
        ending = {loop for loop in loops if loop.ends_within(horizon)}
        runs = {loop.claim.row.run_id for loop in ending - self._ending}
        self._may_be_idle |= bool(runs - self._well_stocked)
        self._ending = ending

    def _soon_idle(self, loop: ShardLoop, has_ready: bool) -> int:
        """How many threads here are about to finish a shard of its run, and will find no other."""
        store, run_id = self._node.store, loop.claim.row.run_id
        ending = sum(each.claim.row.run_id == run_id for each in self._ending & self._loops)
        if not (ending and has_ready):
            return ending
        threads = store.fleet().threads(loop.claim.work_lane)
        if (ready := traffic.ready_of(store, run_id, threads)) == threads:
            self._well_stocked.add(run_id)
        return max(ending - ready, 0)

    def _offers(self, loops: set[ShardLoop]) -> dict[ShardLoop, int]:
        """Asking also samples each pace, so that it is known when a thread falls idle."""
        return {loop: loop.threads_worth_filling(self._round_trip) for loop in loops}

    def _look(self, loops: set[ShardLoop]) -> None:
        store = self._node.store
        runs = traffic.run_states(store, {loop.claim.row.run_id for loop in loops})
        read_at = time.monotonic()
        self._traffic = Traffic(traffic.active(store))
        self._round_trip = (time.monotonic() - self._looked_at) / 2  # of those two queries
        offers = self._offers(loops)
        going = []
        for loop in sorted(loops, key=offers.__getitem__, reverse=True):
            row = loop.claim.row
            run = runs[row.run_id]
            if run.state != "running" or (run.has_error and row.kind != "failure"):
                loop.ask_to_leave(stopping=True)
                continue
            if run.revision != row.revision:
                loop.ask_to_leave()  # which a long row may keep it from, so it may still split
            if run.rest_seconds > 0 and row.kind == "work":
                loop.ask_to_rest(read_at - run.rested_seconds, self._looked_at + run.rest_seconds)
                continue
            going.append(loop)
        self._ask_for_turns(going)
        self._fill_idle_threads(going, offers, runs)

    def _idle_on(self, lane: str) -> int:
        return self._node.store.fleet().threads(lane) - self._traffic.active(lane)

    def _ask_for_turns(self, loops: list[ShardLoop]) -> None:
        seen = self._traffic
        shuts_a_run_out = cache(partial(allowance.shuts_a_run_out, self._node.store))
        asked: Counter[str] = Counter()  # the threads of each lane that this look has freed
        for loop in loops:
            row = loop.claim.row
            waiting = seen.waiting_for_turn(row.lane, row.run_id) * (self._idle_on(row.lane) < 0)
            has_spare = seen.active_of(row.lane, row.run_id) > 1
            if not waiting and has_spare and has_shared_threads(loop.claim.settings):
                waiting = shuts_a_run_out(row.job_id)
            loop.may_go_on = loop.may_go_on and not waiting
            if waiting > asked[row.lane] and time.monotonic() - loop.began > TURN_SECONDS:
                asked[row.lane] += loop.ask_to_take_turns()

    def _fill_idle_threads(
        self,
        loops: list[ShardLoop],
        offers: dict[ShardLoop, int],
        runs: Mapping[int, traffic.RunStatus],
    ) -> None:
        asked: Counter[str] = Counter()  # the threads of each lane that this look has seen to
        refilled, self._well_stocked = set(), set()
        soon_idle: dict[int, int] = {}  # by run
        for loop in loops:
            row, lane = loop.claim.row, loop.claim.work_lane
            idle = self._idle_on(lane)
            if limit := loop.claim.allowance.threads:
                idle = min(idle, limit - self._traffic.active_of(lane, row.run_id))
            has_ready = runs[row.run_id].has_ready
            must_refill = has_ready and idle > asked[lane]
            is_worth_waiting = offers[loop] >= _WORTH_AN_EARLY_SPLIT and not must_refill
            if is_worth_waiting and row.run_id not in soon_idle:
                soon_idle[row.run_id] = self._soon_idle(loop, has_ready)
            room = idle + (soon_idle[row.run_id] if is_worth_waiting else 0) - asked[lane]
            if room <= 0 or row.run_id in refilled:
                continue
            if must_refill:
                refilled.add(row.run_id)
                settle.settle(self._node.store, row.job_id, row.run_id)
                continue
            self._may_be_idle = True  # until a look finds otherwise: what is asked here may fail
            if offers[loop]:
                asked[lane] += min(room, offers[loop])
                loop.ask_to_split(min(room, offers[loop]), self._round_trip)
