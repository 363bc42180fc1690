"""How many calls a process may have in flight, and how fast it starts them. No clock, no I/O.

The limit grows for as long as the service keeps up. Each process applies these rules to its own
calls, and all of them hear of every refusal, so their limits add up to the service's.
"""

import math
from typing import NamedTuple

_RAMP = 2.5  # a round's growth, until the service first pushes back
_FIRST_GROWTH = 0.03  # a second, after it has. This in turn grows fourfold each second.
_OVERLOAD = 2.0  # times the latency that the service has when it is not busy
_JITTER_SECONDS = 0.02  # a rise that is smaller says nothing of the service
_MARGIN = 0.98  # of what the service took before it refused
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


class Cut(NamedTuple):
    """A cut for rising latency, whose effect is not known yet."""

    factor: float
    throughput: float  # before it
    has_settled: bool = False  # the calls from before it have ended


class Limit(NamedTuple):
    calls: float = 16
    rate: float = math.inf  # calls a second, once the service has shown that it counts those
    latency: float = 0.0  # the recent mean
    unloaded: float = math.inf  # the lowest median latency
    growth: float | None = None  # None while it ramps up
    hold: float = 0.0  # the seconds until it may grow again
    cut: Cut | None = None

    @property
    def pace(self) -> float:
        """Starts a second. Even with no rate, calls do not all start at once after a rest."""
        if self.growth is None or not self.latency:
            return self.rate
        return min(self.rate, 1.5 * self.calls / self.latency)

    @property
    def round_calls(self) -> float:
        """How many calls end in a round."""
        return self.calls / 2 if self.growth is None else max(self.calls, min(4 * self.calls, 16))

    def after_round(self, seen: Round, most: float) -> "Limit":
        ended = seen.answers + seen.timeouts + seen.errors
        limit = self._replace(hold=max(self.hold - seen.seconds, 0))
        if seen.timeouts > ended / 20 or seen.errors > ended / 2:
            return limit._scaled(0.5)._replace(growth=_FIRST_GROWTH, cut=None)
        limit = limit._replace(
            latency=(self.latency + seen.mean) / 2 if self.latency else seen.mean,
            unloaded=min(self.unloaded, seen.median),
            cut=None,
        )
        throughput = seen.answers / seen.seconds
        if cut := self.cut:
            if not cut.has_settled:
                return limit._replace(cut=cut._replace(has_settled=True))
            if throughput < cut.throughput * (1 + cut.factor) / 2:
                # Fewer calls were no quicker, so the latency is not of this job's making.
                return limit._scaled(1 / cut.factor)._replace(unloaded=seen.median, growth=1)
        load = seen.median / (limit.unloaded + _JITTER_SECONDS)
        if load > _OVERLOAD:
            factor = max(0.7 * _OVERLOAD / load, 0.5)
            return limit._scaled(factor)._replace(growth=_FIRST_GROWTH, cut=Cut(factor, throughput))
        if self.hold or not seen.was_limited:
            return limit
        return limit._grown(seen.seconds, most)

    def _grown(self, seconds: float, most: float) -> "Limit":
        factor, growth = _RAMP, self.growth
        if growth is not None:
            steps = min(seconds / max(self.latency, 1), 1)  # slow calls show its effect later
            factor, growth = 1 + growth * steps, min(growth * 4**steps, 1)
        return self._replace(
            calls=min(self.calls * factor, max(most, 1)), rate=self.rate * factor, growth=growth
        )

    def _scaled(self, factor: float) -> "Limit":
        return self._replace(calls=max(self.calls * factor, 1), rate=self.rate * max(factor, 0.7))

    def after_refusal(self, seen: Refusal) -> "Limit":
        """A service counts either connections or calls a second, and does not say which."""
        hold = min(_HOLD * max(seen.rest, self.latency), _LONGEST_HOLD_SECONDS)
        limit = self._replace(growth=_FIRST_GROWTH, hold=hold, cut=None)
        if not (seen.rate and seen.in_flight + self.latency):
            return limit._scaled(0.5)._replace(hold=0)  # it took nothing, so there is no measure
        was_filling = seen.worked < self.latency and seen.in_flight < 0.8 * self.calls
        was_growing = not self.hold and self.rate == math.inf
        if seen.in_flight and (was_filling or was_growing or not self.latency):
            return limit._replace(calls=max(int(_MARGIN * seen.in_flight), 1), rate=math.inf)
        rate = _MARGIN * seen.rate
        if self.hold and 0.9 * self.rate < rate:
            # It allows bursts, or its quota has fallen. Neither shows the quota, so feel for it.
            rate, hold = 0.9 * self.rate, min(seen.worked, hold)
        return limit._replace(calls=1.5 * rate * self.latency + 1, rate=rate, hold=hold)
