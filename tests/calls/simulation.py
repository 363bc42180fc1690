"""Several processes' meters against a service with a hidden limit, on a simulated clock."""

import heapq
import math
import random
from collections import deque
from itertools import count
from typing import NamedTuple

from fanfold_workers.calls.meter import Meter

_ROUND_TRIP = 0.002


class Hidden(NamedTuple):
    """The service."""

    kind: str  # bucket, sliding or fixed for a quota; connections; or queue, where calls wait
    size: float  # calls a second, or at once
    later: float = 1  # the factor of `size` once half of the rows are paid for
    latency: float = 0.2  # the mean
    rest: float = 1
    burst: float = 1  # the seconds of quota that a bucket holds

    @property
    def rate(self):
        return self.size / (self.latency if self.kind in ("connections", "queue") else 1)


class Simulation:
    def __init__(self, hidden, seconds, processes, seed=0):
        self.hidden, self.rows = hidden, int(hidden.rate * seconds)
        self.now = self.refusals = self.paid = self.in_flight = 0
        self.meters = [Meter(0) for _ in range(processes)]
        self._random = random.Random(seed)
        self._waiting = self.rows
        self._events, self._order, self._timers = [], count(), set()
        self._tokens, self._filled_at, self._recent = hidden.size * hidden.burst, 0, deque()
        self._phase = self._random.random()

    def share_of_limit(self):
        for meter in self.meters:
            self._after(self._random.uniform(0, 0.2), self._start_calls, meter)
        while self.paid < self.rows:
            self.now, _, function, arguments = heapq.heappop(self._events)
            function(*arguments)
        return self.rows / 2 / self.hidden.rate * (1 + 1 / self.hidden.later) / self.now

    def _after(self, seconds, function, *arguments):
        heapq.heappush(self._events, (self.now + seconds, next(self._order), function, arguments))

    def _start_calls(self, meter, is_timer=False):
        self._timers -= {meter} if is_timer else set()
        while self._waiting and not (wait := meter.wait_to_start(self.now, math.inf)):
            self._waiting -= 1
            meter.started(self.now)
            if latency := self._admit():
                self.in_flight += 1
                self._after(latency, self._answer, meter, self.now)
            else:
                self._after(self._random.uniform(1, 4) * _ROUND_TRIP, self._refuse, meter, self.now)
        if self._waiting and wait < math.inf and meter not in self._timers:
            self._timers.add(meter)
            self._after(min(wait, 0.25) + 0.001, self._start_calls, meter, True)

    def _admit(self):
        """The call's latency, or None if it is refused."""
        hidden, now, recent = self.hidden, self.now, self._recent
        size = hidden.size * (hidden.later if 2 * self.paid >= self.rows else 1)
        self._tokens = min(self._tokens + (now - self._filled_at) * size, size * hidden.burst)
        self._filled_at = now
        while recent and recent[0] < now - (
            (now + self._phase) % 1 if hidden.kind == "fixed" else 1
        ):
            recent.popleft()
        room = {"bucket": self._tokens, "connections": size - self.in_flight, "queue": 1}
        if room.get(hidden.kind, size - len(recent)) < 1:
            return None
        self._tokens -= 1
        recent.append(now)
        slowdown = max(self.in_flight / size, 1) if hidden.kind == "queue" else 1
        return hidden.latency * self._random.uniform(0.5, 1.5) * slowdown

    def _answer(self, meter, began):
        self.in_flight -= 1
        self.paid += 1
        meter.answered(began, self.now)
        self._start_calls(meter)

    def _refuse(self, meter, began):
        self.refusals += 1
        self._waiting += 1
        if meter.rest_until < self.now:
            rest = began + self._random.uniform(-1, 1) * _ROUND_TRIP, self.now + self.hidden.rest
            for other in self.meters:
                self._after(self._random.uniform(0.01, 0.08), other.hear_of_rest, *rest)
        meter.refused(began, self.now, self.hidden.rest)
        self._start_calls(meter)
