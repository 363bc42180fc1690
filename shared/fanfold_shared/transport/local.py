"""The transport with no broker. It wakes local threads, and polls for what others publish."""

import threading
import time
from collections.abc import Callable, Collection, Iterable, Sequence

from fanfold_shared.runtime.loop import Loop

# Gives the lane and id of each shard that is queued on these lanes.
Poll = Callable[[Collection[str]], Iterable[tuple[str, int]]]

_SHORTEST_POLL_SECONDS = 0.02
_LONGEST_POLL_SECONDS = 0.2


class _Lane:
    def __init__(self) -> None:
        self.shards: dict[int, None] = {}  # an ordered set
        self.changed = threading.Condition()
        self.waiting = 0


class LocalInbox:
    def __init__(self, lane: _Lane) -> None:
        self._lane = lane
        self._closed = False

    def take(self, timeout: float | None = None) -> int | None:
        lane = self._lane
        with lane.changed:
            lane.waiting += 1
            has_news = lane.changed.wait_for(lambda: self._closed or bool(lane.shards), timeout)
            lane.waiting -= 1
            if not has_news:
                raise TimeoutError
            if self._closed:
                return None
            shard_id = next(iter(lane.shards))
            del lane.shards[shard_id]
            return shard_id

    def step_aside(self) -> None:
        """Nothing to do: a message stays on the lane until a thread takes it."""

    def close(self) -> None:
        with self._lane.changed:
            self._closed = True
            self._lane.changed.notify_all()


class LocalTransport:
    problem = None

    def __init__(self, poll: Poll) -> None:
        self._poll = poll
        self._lanes: dict[str, _Lane] = {}
        self._listeners: list[Callable[[str], None]] = []
        # Shards that were left to others, and when each was first offered to this process again.
        self._declined: dict[int, float | None] = {}
        self._interval = _SHORTEST_POLL_SECONDS
        self._poller = Loop("poller", self._poll_idle_lanes)

    def publish(self, lane: str, shard_ids: Sequence[int]) -> None:
        if line := self._lanes.get(lane):
            with line.changed:
                line.shards.update(dict.fromkeys(filter(self._is_wanted, shard_ids)))
                line.changed.notify(len(shard_ids))

    def inbox(self, lane: str) -> LocalInbox:
        if not self._lanes:
            self._poller.start()
        return LocalInbox(self._lanes.setdefault(lane, _Lane()))

    def leave_to_others(self, shard_id: int) -> None:
        self._declined[shard_id] = None

    def _is_wanted(self, shard_id: int) -> bool:
        """False for a declined shard, until every other process has had time to poll for it."""
        if shard_id not in self._declined:
            return True
        now = time.monotonic()
        offered_at = self._declined[shard_id] = self._declined.get(shard_id) or now
        if now - offered_at > 1.5 * _LONGEST_POLL_SECONDS:
            self._declined.pop(shard_id, None)
        return shard_id not in self._declined

    def notify(self, topic: str) -> None:
        for listener in self._listeners:
            listener(topic)

    def listen(self, on_notification: Callable[[str], None]) -> None:
        self._listeners.append(on_notification)

    def flush(self, timeout: float) -> bool:
        return True

    def close(self) -> None:
        self._poller.stop()

    def _poll_idle_lanes(self) -> float:
        """Poll the database for lanes with idle threads. Poll less often while nothing is found."""
        idle = [
            name for name, lane in self._lanes.copy().items() if lane.waiting and not lane.shards
        ]
        found = list(self._poll(idle)) if idle else []
        for lane, shard_id in found:
            self.publish(lane, [shard_id])
        slower = min(self._interval * 1.25, _LONGEST_POLL_SECONDS)
        self._interval = _SHORTEST_POLL_SECONDS if found else slower
        return self._interval
