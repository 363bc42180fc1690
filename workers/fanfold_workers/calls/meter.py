"""Measures a process's calls for one run, and says when the next may start. No clock, no I/O."""

import math
from bisect import bisect_left, bisect_right
from statistics import fmean, median

from fanfold_shared.model.call_figures import Counts
from fanfold_workers.calls.limit import Limit, Refusal, Round

_SHORTEST_REST_SECONDS = 0.02  # so that RetryAfter(0) does not spin
_PACING_SECONDS = 0.02  # starts may catch up by this much, as timers fire late
_CLOCK_ERROR_SECONDS = 0.02  # in a moment that has come through the tables
_REMEMBERED = 100_000  # starts, and ends


class Meter:
    def __init__(self, now: float) -> None:
        self.limit = Limit()
        self.most = math.inf  # calls in flight that the process can hold
        self.counts = Counts()
        self.in_flight = 0
        self.failures_in_a_row = 0
        self.rest_until = self._next_start = -math.inf
        # Since the last rest, of the calls that were not refused.
        self._starts: list[float] = []
        self._ends: list[float] = []
        self._refused_at = math.inf  # when the fleet's first refused call began, during a rest
        self._resumed_at = now
        self._rest_seconds = self._refusal_seconds = 0.0
        self._begin_round(now)

    def _begin_round(self, now: float) -> None:
        self._round_began = now
        self._gap = 1 / self.limit.pace  # between two starts
        self._round_calls, self._round_seconds = self.limit.round_calls, self.limit.round_seconds
        self._latencies: list[float] = []
        self._timeouts = self._errors = 0
        self._was_limited = False
        del self._starts[:-_REMEMBERED], self._ends[:-_REMEMBERED]

    def wait_to_start(self, now: float, share: float) -> float:
        """The seconds until another call may start. Infinite if one must end first."""
        if now < self.rest_until:
            return self.rest_until - now
        if self._refused_at < math.inf:
            self._resume(now)
        most = min(self.limit.calls, self.most, share)
        if self.in_flight + 1 > most:
            self._was_limited |= most == self.limit.calls
            return math.inf
        self._was_limited |= self._next_start > now
        return max(self._next_start - now, 0)

    def started(self, now: float) -> None:
        self._next_start = max(self._next_start, now - _PACING_SECONDS) + self._gap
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
        self._ends.append(now)
        latencies, seconds = self._latencies, now - self._round_began
        ended = len(latencies) + self._timeouts + self._errors
        if ended < self._round_calls or seconds < self._round_seconds or self._refused_at <= now:
            return
        typical = (median(latencies), fmean(latencies)) if latencies else (0.0, 0.0)
        seen = Round(
            seconds, len(latencies), *typical, self._timeouts, self._errors, self._was_limited
        )
        self.limit = self.limit.after_round(seen, self.most)
        self._begin_round(now)

    # Rests.

    def refused(self, began: float, now: float, seconds: float) -> None:
        self.counts.refusals += 1
        self.in_flight -= 1
        place = bisect_left(self._starts, began)
        if self._starts[place : place + 1] == [began]:
            del self._starts[place]
        if began < self._refused_at:
            self._refusal_seconds = now - began
        seconds = max(seconds, _SHORTEST_REST_SECONDS)
        self.rest_until = max(self.rest_until, now + seconds)
        self._note_refusal(began, seconds)

    def hear_of_rest(self, refused_at: float, until: float) -> None:
        """From the tables, where it may be another process's or this one's own."""
        self.rest_until = max(self.rest_until, until)
        if refused_at < self._refused_at - _CLOCK_ERROR_SECONDS or not self._refusal_seconds:
            self._note_refusal(refused_at, until - refused_at)

    def _note_refusal(self, moment: float, seconds: float) -> None:
        if self._resumed_at <= moment < self._refused_at:  # or the limit has been cut for it
            self._refused_at, self._rest_seconds = moment, seconds

    def _resume(self, now: float) -> None:
        """Every process judges the same moment, so that their limits add up to the service's."""
        moment, starts, ends = self._refused_at, self._starts, self._ends
        span = max(self._rest_seconds, 1)
        taken = bisect_right(starts, moment)
        # A call that ended while the refused one was on its way may have left the service first.
        ended_since = len(ends) - bisect_right(ends, moment + self._refusal_seconds / 2)
        seen = Refusal(
            rest=self._rest_seconds,
            in_flight=max(self.in_flight + ended_since - (len(starts) - taken), 0),
            rate=(taken - bisect_right(starts, moment - span)) / span,
            worked=moment - starts[0] if taken else 0,
            taken=taken,
        )
        if self._latencies and not self.limit.latency:
            self.limit = self.limit._replace(latency=fmean(self._latencies))
        self.limit = self.limit.after_refusal(seen)
        self._starts, self._ends = [], []
        self._refused_at, self._resumed_at, self._refusal_seconds = math.inf, now, 0
        self._begin_round(now)
