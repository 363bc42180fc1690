"""How many calls a process may have in flight, and how fast it starts them. No clock, no I/O.

The limit grows for as long as the service keeps up. Each process applies these rules to its own
calls, and all of them hear of every refusal, so their limits add up to the service's.
"""

import math
from typing import NamedTuple

_RAMP = 2.5  # a round's growth, until the service first pushes back
_FIRST_GROWTH = 0.03  # a second, after it has. This in turn grows fourfold each second.
_GROWTH_AFTER_OVERLOAD = 0.25  # more, since too many calls then only wait, and cost no rest
_OVERLOAD = 2.0  # times the latency that the service has when it is not busy
_JITTER_SECONDS = 0.02  # a rise that is smaller says nothing of the service
_SHORTEST_ROUND_SECONDS = 0.05
_MARGIN = 0.98  # of what the service took before it refused
_BURST = 0.3  # a guess at the part of a rest that a service lets its callers make up for
_WINDOW_SLACK = 0.1  # the same for a service that refuses within two windows of a rest
_SLACK = 1.15  # so that the pace of starts does not keep the calls in flight below their limit
# Each refusal costs a rest, so the limit then stays put for this many times as long.
_HOLD = 15
_LONGEST_HOLD_SECONDS = 60.0


class Round(NamedTuple):
    """The calls that ended since the last round."""

    seconds: float
    answers: int
    median: float  # of the answers' latencies
    mean: float
    timeouts: int = 0  # with lost connections
    errors: int = 0
    was_limited: bool = True  # whether any call had to wait for the limit


class Refusal(NamedTuple):
    """What the service took before a `RetryAfter`."""

    rest: float  # the seconds that it asked for
    in_flight: int  # without those that it refused
    rate: float  # calls a second, over as long as the rest and at least a second
    worked: float  # seconds since the rest before
    taken: int  # calls in those seconds

    @property
    def sustained(self) -> float:
        """Calls a second, with the rest."""
        return self.taken / (self.worked + self.rest)

    def refill_since(self, last: "Refusal") -> float | None:
        """Calls a second that a token bucket would gain, from how much longer it lasted this time.

        None if the two lasted about as long.
        """
        longer = self.worked - last.worked
        return (self.taken - last.taken) / longer if abs(longer) > self.rest / 4 else None


class Overload(NamedTuple):
    """The worst round since latency rose. The limit is cut until it falls again."""

    calls: float
    median: float
    is_settling: bool = True  # calls from before the last cut are still ending


class Limit(NamedTuple):
    calls: float = 16
    rate: float = math.inf  # calls a second, once the service has shown that it counts those
    latency: float = 0.0  # the recent mean
    unloaded: float = math.inf  # the lowest median latency
    growth: float | None = None  # None while it ramps up
    hold: float = 0.0  # the seconds until it may grow again
    overload: Overload | None = None
    refusal: Refusal | None = None  # the last
    is_rest_free: bool = False  # whether the service saves up its quota while the job rests

    @property
    def pace(self) -> float:
        """Starts a second. Even with no rate they are spread out, as few services take a burst."""
        latency = min(self.latency, _OVERLOAD * self.unloaded)
        return min(self.rate, _SLACK * self.calls / latency) if latency else self.rate

    @property
    def round_calls(self) -> float:
        """How many calls end in a round."""
        return self.calls / 2 if self.growth is None else max(self.calls, min(4 * self.calls, 16))

    @property
    def round_seconds(self) -> float:
        """The least that a round takes. After a cut, the slow calls from before it must end."""
        is_settling = self.overload and self.overload.is_settling
        return max(self.latency if is_settling else 0, _SHORTEST_ROUND_SECONDS)

    def after_round(self, seen: Round, most: float) -> "Limit":
        ended = seen.answers + seen.timeouts + seen.errors
        limit = self._replace(hold=max(self.hold - seen.seconds, 0))
        if seen.timeouts > ended / 20 or seen.errors > ended / 2:
            return limit._scaled(0.5)._replace(growth=_FIRST_GROWTH)
        limit = limit._replace(
            latency=(self.latency + seen.mean) / 2 if self.latency else seen.mean,
            unloaded=min(self.unloaded, seen.median),
        )
        if self.overload and self.overload.is_settling:
            return limit._replace(overload=self.overload._replace(is_settling=False))
        if seen.median > _OVERLOAD * (limit.unloaded + _JITTER_SECONDS):
            return limit._overloaded(seen.median)
        limit = limit._replace(overload=None)
        return limit if self.hold or not seen.was_limited else limit._grown(seen.seconds, most)

    def _overloaded(self, median: float) -> "Limit":
        worst = self.overload
        if not worst or median > 1.25 * worst.median:
            worst = Overload(self.calls, median)
        elif self.calls <= max(worst.calls / 3, 1) and median > 0.75 * worst.median:
            # Far fewer calls are no quicker, so the latency is not of this job's making.
            restored = self._scaled(worst.calls / self.calls)
            return restored._replace(unloaded=median, overload=None, growth=1)
        factor = max(0.9 * _OVERLOAD * (self.unloaded + _JITTER_SECONDS) / median, 0.5)
        overload = worst._replace(is_settling=True)
        return self._scaled(factor)._replace(growth=_GROWTH_AFTER_OVERLOAD, overload=overload)

    def _grown(self, seconds: float, most: float) -> "Limit":
        factor, growth = _RAMP, self.growth
        if growth is not None:
            steps = min(seconds / max(self.latency, 1), 1)  # slow calls show its effect later
            factor, growth = 1 + growth * steps, min(growth * 4**steps, 1)
        return self._replace(
            calls=min(self.calls * factor, max(most, 1)), rate=self.rate * factor, growth=growth
        )

    def _scaled(self, factor: float) -> "Limit":
        slowest = min(self.rate, 1)
        return self._replace(
            calls=max(self.calls * factor, 1), rate=max(self.rate * factor, slowest)
        )

    def after_refusal(self, seen: Refusal) -> "Limit":
        """A service counts either connections or calls a second, and does not say which."""
        hold = _HOLD * max(seen.rest, self.latency)
        limit = self._replace(growth=_FIRST_GROWTH, overload=None, refusal=seen)
        if not (seen.taken and seen.rate):  # so there is nothing to measure
            return limit._scaled(0.5)._replace(hold=0, refusal=self.refusal)
        last, span = self.refusal or seen, max(seen.rest, 1)
        # The same count twice, and in less time than it is taken over, is the quota itself.
        is_quota = seen.worked < span and math.isclose(seen.rate, last.rate, rel_tol=0.05)
        if self._may_count_connections(seen, is_quota):
            calls = _MARGIN * min(seen.in_flight, _MARGIN * self.calls if self.hold else math.inf)
            # That limit seldom changes, and no part of a rest can be made up for under it.
            hold = min(2 * hold, _LONGEST_HOLD_SECONDS)
            return limit._replace(calls=max(round(calls), 1), rate=math.inf, hold=hold)
        rate, is_rest_free = _MARGIN * seen.rate, self._finds_rest_free(seen, last)
        after_burst = seen.taken / (seen.worked + _BURST * span)
        if is_rest_free:  # so nothing is lost by trying for more at once
            rate, hold = after_burst, span
        elif self.hold and span < seen.worked < 2 * span:  # so it may count in fixed windows
            rate = min(rate, _MARGIN * seen.taken / (seen.worked + _WINDOW_SLACK * span))
        elif self.hold and not (is_quota or span / 2 < seen.worked <= span):
            # It allows bursts, or its quota has fallen. The sooner it refused, the further off.
            rate = after_burst
            if seen.worked < seen.rest / 2:
                hold = min(seen.worked, hold)
        hold = min(hold, _LONGEST_HOLD_SECONDS)
        calls = 1.5 * rate * self.latency + 1
        return limit._replace(calls=calls, rate=rate, hold=hold, is_rest_free=is_rest_free)

    def _finds_rest_free(self, seen: Refusal, last: Refusal) -> bool:
        if (refill := seen.refill_since(last)) is None:
            return self.is_rest_free and math.isclose(seen.sustained, last.sustained, rel_tol=0.05)
        saved = seen.taken - refill * seen.worked
        return math.isclose(saved, refill * seen.rest, rel_tol=0.2)

    def _may_count_connections(self, seen: Refusal, is_quota: bool) -> bool:
        if not (self.latency and seen.in_flight):
            return not self.latency
        if self.rate < math.inf:  # it refused long before the calls in flight were back to usual
            return seen.worked < self.latency and seen.in_flight < 0.8 * self.calls
        # It refused as they grew, or as soon as they were back after a rest.
        return not self.hold or (seen.taken < 3 * self.calls and not is_quota)
