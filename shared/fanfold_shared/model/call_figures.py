"""The figures of a run's calls, to which each process adds its own. No clock, no I/O."""

import math
from collections.abc import Collection, Mapping
from dataclasses import asdict, astuple, dataclass, field
from typing import Any, NamedTuple


@dataclass
class Counts:
    answers: int = 0
    seconds: float = 0.0  # that the answers took, in all
    refusals: int = 0
    retries: int = 0

    def plus(self, other: "Counts", sign: int = 1) -> "Counts":
        return Counts(*(a + sign * b for a, b in zip(astuple(self), astuple(other), strict=True)))


class InProcess(NamedTuple):
    """Of one process, while it has any of the run's shards."""

    in_flight: int
    latency: float  # its recent mean
    share: int = 0  # how much of `.map(concurrency=)` it holds


@dataclass
class CallFigures:
    counts: Counts = field(default_factory=Counts)
    processes: dict[str, InProcess] = field(default_factory=dict)

    @classmethod
    def of(cls, stored: Mapping[str, Any] | None, alive: Collection[str]) -> "CallFigures":
        if not stored:
            return cls()
        live = {node: each for node, each in stored["processes"].items() if node in alive}
        return cls(Counts(**stored["counts"]), {node: InProcess(*live[node]) for node in live})

    def to_store(self) -> dict[str, Any]:
        return {"counts": asdict(self.counts), "processes": self.processes}

    @property
    def in_flight(self) -> int:
        return sum(each.in_flight for each in self.processes.values())

    @property
    def latency(self) -> float | None:
        """The mean: lately while calls are out, and otherwise overall."""
        busy = [each for each in self.processes.values() if each.in_flight and each.latency]
        if busy:
            return sum(e.in_flight for e in busy) / sum(e.in_flight / e.latency for e in busy)
        return self.counts.seconds / self.counts.answers if self.counts.answers else None


def share_of(ceiling: int, others: Collection[int]) -> int:
    """An even part of the ceiling, or as much of that as the other processes have left free."""
    return max(min(math.ceil(ceiling / (len(others) + 1)), ceiling - sum(others)), 0)
