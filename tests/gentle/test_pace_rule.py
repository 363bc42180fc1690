"""The rule for a database's pace, against a simulated server with noisy timings."""

import random
from collections import Counter
from dataclasses import dataclass, field

import pytest

from fanfold_shared.model.pace import FEWEST_SESSIONS, DatabasePace, Report, Usage

STEP, MOST_THREADS = 0.125, 64


@dataclass
class Server:
    """Each job's row takes 1 ms of a core, and `elsewhere[job]` seconds outside the database."""

    cores: float
    elsewhere: dict = field(default_factory=lambda: {1: 0.0})
    has_outsiders: bool = True
    lag: float = 0.0
    deadlocks_from: int = 1_000  # threads
    row_seconds: float = 0.001
    seed: int = 0

    def __post_init__(self):
        self.pace, self.now, self._chance = DatabasePace(), 1_000.0, random.Random(self.seed)

    def threads(self, job):
        pace = self.pace.jobs[job].pace if job in self.pace.jobs else None
        return min(pace.threads, MOST_THREADS) if pace else MOST_THREADS

    def run(self, seconds, job=1):
        """Returns the threads that the job had for the longest."""
        had = Counter()
        for _ in range(int(seconds / STEP)):
            self.now += STEP
            for each in self.elsewhere:
                self._report(each)
            had[self.threads(job)] += 1
        return had.most_common(1)[0][0]

    def _row_in_database(self):
        seconds = self.row_seconds
        for _ in range(200):
            inside = sum(
                self.threads(job) * seconds / (seconds + away)
                for job, away in self.elsewhere.items()
            )
            seconds = (seconds + self.row_seconds * max(inside / self.cores, 1)) / 2
        return seconds * self._chance.uniform(0.98, 1.02)

    def _report(self, job):
        threads, inside = self.threads(job), self._row_in_database()
        rows = int(threads * STEP / (inside + self.elsewhere[job])) + 1
        usage = Usage(
            batches=int(threads) + 1,
            rows=rows,
            seconds=rows * (inside + self.elsewhere[job]),
            database_seconds=rows * inside,
            deadlocks=int(threads >= self.deadlocks_from),
        )
        pace = self.pace.jobs[job].pace if job in self.pace.jobs else None
        report = Report(job, pace, usage, MOST_THREADS, self.lag, self.has_outsiders)
        self.pace = DatabasePace.model_validate_json(self.pace.model_dump_json())
        self.pace.take_in(report, self.now)
        self.pace.step({job: max(int(self.threads(job)), 1) for job in self.elsewhere}, self.now)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "cores, elsewhere, has_outsiders, fewest, most",
    [
        (1, 0, True, 1, 1),
        (1.6, 0, True, 1, 1),  # a second thread would slow the application
        (1, 0.0004, True, 1, 1),
        (1.6, 0, False, 2, 2),
        (8, 0, True, 8, 8),
        (8, 0, False, 8, 8),
        (100, 0, True, 64, 64),
        (2, 0.003, True, 4, 8),
        (1, 0.1, True, 64, 64),  # it waits on something else
    ],
)
def test_it_finds_the_threads_that_help(cores, elsewhere, has_outsiders, fewest, most, seed):
    server = Server(cores, {1: elsewhere}, has_outsiders, seed=seed)
    server.run(8)
    assert fewest <= server.run(20) <= most


def test_beside_an_application_it_starts_low_and_alone_it_starts_high():
    assert Server(8).run(STEP) == 1
    assert Server(8, has_outsiders=False).run(STEP) == MOST_THREADS


def test_it_starts_low_again_when_an_application_comes():
    server = Server(1.6, has_outsiders=False)
    server.run(10)
    server.has_outsiders = True
    assert server.run(STEP) == 1


def test_it_backs_off_under_a_load_and_recovers_after_it():
    server = Server(16)
    assert server.run(60) == 16
    server.cores = 2
    assert server.run(3) == 2
    server.cores = 16
    server.run(35)
    assert server.run(10) == 16


def test_dearer_rows_are_not_taken_for_a_load():
    server = Server(16)
    server.run(20)
    server.row_seconds *= 5
    assert server.run(3) == 16


def test_jobs_share_the_database():
    server = Server(8, dict.fromkeys((1, 2, 3, 4), 0.0))
    server.run(10)
    assert [server.run(4, job) for job in (1, 4)] == [2, 2]


def test_a_lagging_replica_slows_it_but_never_stops_it():
    server = Server(8)
    server.run(5)
    server.lag = 30
    assert server.run(30) == FEWEST_SESSIONS
    assert server.pace.jobs[1].pace.cause == "replica"
    server.lag = 0
    server.run(10)
    assert server.run(10) == 8


@pytest.mark.parametrize("has_outsiders", [True, False])
def test_a_job_whose_batches_deadlock_gets_fewer_threads(has_outsiders):
    server = Server(100, {1: 0.1}, has_outsiders, deadlocks_from=4)
    server.run(20)
    assert server.run(60) == 2
    server.deadlocks_from = 1_000
    server.run(40)
    assert server.run(5) == MOST_THREADS
