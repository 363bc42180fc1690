"""Measures a process's calls for one run, and keeps their limit and their rests up to date."""

import math
from collections import deque
from statistics import fmean, median

from fanfold_shared.model.call_figures import Counts
from fanfold_workers.calls.limit import Limit, Refusal, Round

_SHORTEST_REST_SECONDS = 0.02  # so that RetryAfter(0) does not spin
_ECHO_SECONDS = 0.25  # a rest that ends this near to the known one is the same rest
_STARTS_REMEMBERED = 100_000


class Meter:
    def __init__(self, now: float) -> None:
        self.limit = Limit()
        self.most = math.inf
        self.counts = Counts()
        self.in_flight = 0
        self.failures_in_a_row = 0
        self.was_limited = False
        self.rest_until = -math.inf
        self._starts: deque[float] = deque(maxlen=_STARTS_REMEMBERED)  # since the last rest
        self._refusal: Refusal | None = None  # it is judged at the rest's end, when all are in
        self._begin_round(now)

    def _begin_round(self, now: float) -> None:
        self._round_began = now
        self.gap = 1 / self.limit.pace  # between two starts
        self._round_calls, self._round_seconds = self.limit.round_calls, self.limit.round_seconds
        self._latencies: list[float] = []
        self._timeouts = self._errors = 0
        self.was_limited = False

    def started(self, now: float) -> None:
        if not self.in_flight and not self._latencies:
            self._round_began = now
        self.in_flight += 1
        self._starts.append(now)

    def answered(self, began: float, now: float, *, is_success: bool = True) -> None:
        self.counts.answers += is_success
        self.counts.seconds += (now - began) * is_success
        self.failures_in_a_row = 0
        self._latencies.append(now - began)
        self._ended(now)

    def failed(self, now: float, *, is_timeout: bool) -> None:
        self.failures_in_a_row += 1
        self._timeouts += is_timeout
        self._errors += not is_timeout
        self._ended(now)

    def _ended(self, now: float) -> None:
        self.in_flight -= 1
        latencies, seconds = self._latencies, now - self._round_began
        ended = len(latencies) + self._timeouts + self._errors
        if ended < self._round_calls or seconds < self._round_seconds or self._refusal:
            return
        typical = (median(latencies), fmean(latencies)) if latencies else (0.0, 0.0)
        seen = Round(
            seconds, len(latencies), *typical, self._timeouts, self._errors, self.was_limited
        )
        self.limit = self.limit.after_round(seen, self.most)
        self._begin_round(now)

    def refused(self, now: float, seconds: float) -> None:
        self.counts.refusals += 1
        self._rest(now, max(seconds, _SHORTEST_REST_SECONDS))
        assert self._refusal
        seen = self._refusal
        self._refusal = seen._replace(
            in_flight=max(seen.in_flight - 1, 0),
            rate=max(seen.rate - 1 / max(seen.rest, 1), 0),
            taken=max(seen.taken - 1, 0),
        )
        self.in_flight -= 1

    def hear_of_rest(self, now: float, seconds: float) -> None:
        """From the tables, where it may be another process's or this one's own."""
        if now + seconds > self.rest_until + _ECHO_SECONDS:
            self._rest(now, seconds)

    def _rest(self, now: float, seconds: float) -> None:
        self.rest_until = max(self.rest_until, now + seconds)
        if not self._refusal:
            span = max(seconds, 1)
            rate = sum(start > now - span for start in self._starts) / span
            worked = now - self._starts[0] if self._starts else 0
            self._refusal = Refusal(seconds, self.in_flight, rate, worked, len(self._starts))
            self._starts.clear()

    def resume(self, now: float) -> None:
        """Call before calls start, once any rest is over."""
        if self._refusal:
            if self._latencies and not self.limit.latency:
                self.limit = self.limit._replace(latency=fmean(self._latencies))
            self.limit, self._refusal = self.limit.after_refusal(self._refusal), None
            self._begin_round(now)
