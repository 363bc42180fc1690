"""How many threads each job may have, for the sake of one database. No clock, no I/O.

The jobs that keep the database busy share a number of its *sessions*. A job that spends a quarter
of its time in the database gets four threads for each session. Beside an application the sessions
start at one. On a server that nobody else uses, they start at what the jobs take.

The number changes by *experiment*: the jobs get twice or half their threads for a moment, and keep
them if that was worth it. Only two periods side by side are compared, so rows that get dearer or
cheaper mislead nobody for long. A lagging replica halves the sessions without an experiment, down
to a small part of one, and a job whose batches deadlock gets a ceiling of its own.
"""

import math
from collections.abc import Mapping
from typing import Literal, NamedTuple

from pydantic import BaseModel

Cause = Literal["load", "locks", "replica"]

PERIOD_SECONDS = 0.25  # the least that threads are measured for
MOST_LAG_SECONDS = 1.5
FEWEST_SESSIONS = 1 / 16
_LAG_STEP_SECONDS = 0.5
_SETTLING_SECONDS = 1.0  # a run's first moments are slow, which would flatter an experiment
_FORGOTTEN_SECONDS = 60.0  # until then, a job's next run starts at the pace of its last
_SHORTEST_REST, _LONGEST_REST = 4.0, 16.0  # after an experiment that failed, or a deadlock
# Of what added threads would bring at no cost, they must bring this much. Beside an application
# that is nearly all, since whatever slows the job's statements slows the application's.
_WORTH_BESIDE_OTHERS, _WORTH_ALONE = 0.85, 0.3
_MARGIN = 0.15  # threads stay for this much less, so that noise does not swing the pace to and fro
_MORE, _FEWER = 2.0, 0.5
_LIGHT = 4  # a job that could have this many times its threads needs no pace
_TRIPS_A_BATCH = 3  # to read, to begin and to commit
_CHANGE = 1.5  # a figure that moves by this factor is no longer noise


class Pace(NamedTuple):
    """Below one thread, the job's one thread rests: at 0.25, for three quarters of the time."""

    threads: float
    cause: Cause


def threads_under(pace: Pace | None, most_threads: int) -> float:
    return min(pace.threads, most_threads) if pace else most_threads


class Usage(NamedTuple):
    """Of some batches of one job."""

    batches: int = 0
    rows: int = 0
    seconds: float = 0.0  # of their threads
    database_seconds: float = 0.0  # the part of that in which they waited for the database
    statements: int = 0
    deadlocks: int = 0

    def plus(self, other: "Usage") -> "Usage":
        return Usage._make(ours + theirs for ours, theirs in zip(self, other, strict=True))

    def less_round_trips(self, seconds: float) -> "Usage":
        trips = (self.statements + _TRIPS_A_BATCH * self.batches) * seconds
        return self._replace(database_seconds=max(self.database_seconds - trips, 0))

    @property
    def share(self) -> float:
        """How much of a session each thread keeps busy."""
        return min(max(self.database_seconds / (self.seconds or math.inf), 1e-6), 1)

    def slowdown_since(self, earlier: "Usage") -> float:
        """How much longer the database now makes a row take. The handler's own time is left out."""
        added = self.database_seconds / self.rows - earlier.database_seconds / earlier.rows
        return max(1 + added * earlier.rows / earlier.seconds, 0.01)


class Report(NamedTuple):
    job_id: int
    pace: Pace | None  # under which the batches ran
    usage: Usage
    most_threads: int  # that the fleet and the job's own limits would give it
    lag: float | None = None  # of the slowest replica, in seconds, if the reporter has looked
    has_seen_outsiders: bool = False


class JobPace(BaseModel):
    pace: Pace | None = None  # None for a job that is too light to need one
    most_threads: int = 1
    busy_threads: int = 0
    usage: Usage = Usage()  # in this period
    last: Usage = Usage()  # in the last period that was no failed experiment
    last_threads: float = 0.0
    usual_threads: float = 0.0  # allowed, outside an experiment
    known_since: float = 0.0
    seen_at: float = 0.0
    ceiling: int | None = None  # after a deadlock. It doubles at `ceiling_until`.
    ceiling_until: float = 0.0
    ceiling_rest: float = _SHORTEST_REST

    @property
    def allowed_threads(self) -> float:
        return threads_under(self.pace, self.most_threads)

    @property
    def threads(self) -> float:
        return min(self.allowed_threads, self.busy_threads)

    @property
    def is_held_back(self) -> bool:
        return bool(self.pace and self.threads == self.pace.threads < self.most_threads)


class DatabasePace(BaseModel):
    sessions: float = 1.0
    jobs: dict[int, JobPace] = {}
    since: float = 0.0  # the start of this period
    experiment: float | None = None  # the factor on every job's threads, while one is under way
    last_experiment: float = _FEWER
    experiment_at: float = 0.0
    rest: float = _SHORTEST_REST
    lag: float = 0.0  # of the slowest replica, in seconds
    lag_step_at: float = 0.0
    outsiders_at: float = 0.0  # when others were last seen to use the server
    is_alone: bool = True

    def take_in(self, report: Report, now: float) -> None:
        self.jobs = {
            each: job for each, job in self.jobs.items() if now - job.seen_at < _FORGOTTEN_SECONDS
        }
        job = self.jobs.setdefault(
            report.job_id, JobPace(pace=report.pace, last=report.usage, known_since=now)
        )
        job.seen_at, job.most_threads = now, report.most_threads
        if threads_under(report.pace, job.most_threads) == job.allowed_threads:
            job.usage = job.usage.plus(report.usage)
        elif not job.ceiling:
            job.usage = job.usage.plus(Usage(deadlocks=report.usage.deadlocks))
        self.lag = self.lag if report.lag is None else report.lag
        self.outsiders_at = now if report.has_seen_outsiders else self.outsiders_at

    def step(self, busy_threads: Mapping[int, int], now: float) -> None:
        """Set the `pace` of each job that has threads."""
        for each, job in self.jobs.items():
            job.busy_threads = busy_threads.get(each, 0)
        jobs = [job for job in self.jobs.values() if job.busy_threads]
        newcomers = [job for job in jobs if not job.last_threads]
        was_alone, self.is_alone = self.is_alone, now - self.outsiders_at > _FORGOTTEN_SECONDS
        # What suited other jobs, or an idle server, says nothing now.
        is_new = 0 < len(newcomers) == len(jobs) or was_alone > self.is_alone
        if is_new or (newcomers and self.is_alone):
            self._start_afresh(jobs, now)
        moved = [self._follow_lag(now), *(_mind_deadlocks(job, now) for job in jobs)]
        measured = [job for job in jobs if job.usage.rows]
        has_enough = measured and sum(job.usage.batches - job.busy_threads for job in measured) >= 0
        if is_new or newcomers or any(moved):
            self.experiment = None
        elif has_enough and (now - self.since >= PERIOD_SECONDS or self._has_failed(measured)):
            self._end_period(measured, now)
        else:
            return
        self.since = now
        for job in jobs:
            job.last_threads = job.last_threads or job.threads
            job.pace, job.usage = self._pace_for(job, len(jobs)), Usage()
            if not self.experiment:
                job.usual_threads = job.allowed_threads

    def _start_afresh(self, jobs: list[JobPace], now: float) -> None:
        self.rest, self.last_experiment = _SHORTEST_REST, _MORE if self.is_alone else _FEWER
        self.experiment_at = now + _SETTLING_SECONDS * (2 if self.is_alone else 1)
        if self.lag < MOST_LAG_SECONDS / 2:
            most = max(job.last.share * job.most_threads for job in jobs) * len(jobs)
            self.sessions = max(most, 1) if self.is_alone else 1

    def _follow_lag(self, now: float) -> bool:
        before = self.sessions
        if now >= self.lag_step_at:
            if self.lag > MOST_LAG_SECONDS:
                self.sessions = max(before / 2 * MOST_LAG_SECONDS / self.lag, FEWEST_SESSIONS)
            elif before < 1 and self.lag < MOST_LAG_SECONDS / 2:
                self.sessions = min(before * 2, 1)
        if self.sessions != before:
            self.lag_step_at, self.experiment_at = now + _LAG_STEP_SECONDS, now + _SHORTEST_REST
        return self.sessions != before

    def _has_failed(self, jobs: list[JobPace]) -> bool:
        """More threads that plainly do harm are not kept for the whole period."""
        threads, slowdown = _against_last(jobs)
        has_warmed_up = all(job.usage.batches >= 2 * job.busy_threads for job in jobs)
        is_far_off = not _is_better(_MORE, threads, slowdown, self._worth - _MARGIN)
        return self.experiment == _MORE and has_warmed_up and is_far_off

    @property
    def _worth(self) -> float:
        return _WORTH_ALONE if self.is_alone else _WORTH_BESIDE_OTHERS

    def _end_period(self, jobs: list[JobPace], now: float) -> None:
        threads, slowdown = _against_last(jobs)
        tried, self.experiment = self.experiment, None
        if sum(job.usage.share * job.threads for job in jobs) < self.sessions / _LIGHT:
            # The rows now wait elsewhere, so the two periods cannot be compared.
            tried, slowdown, self.experiment_at = None, 1, now + _SETTLING_SECONDS
        if tried and not _is_better(tried, threads, slowdown, self._worth):
            self.rest = min(2 * self.rest, _LONGEST_REST)
            self.experiment_at = now + self.rest
            return
        for job in jobs:
            job.last, job.last_threads = job.usage, job.threads
            job.usual_threads = job.allowed_threads
        is_possible = {
            _MORE: self.sessions >= 1
            and self.lag < MOST_LAG_SECONDS / 2
            and any(job.is_held_back and not job.ceiling for job in jobs),
            _FEWER: self.sessions > 1 and any(job.threads > 1 for job in jobs),
        }
        if tried:
            self.sessions = max(sum(job.last.share * job.threads for job in jobs), 1)
            self.rest, self.experiment_at = _SHORTEST_REST, now + _SHORTEST_REST
            wanted = [tried]  # go on while it helps
        elif slowdown > _CHANGE and is_possible[_FEWER]:
            wanted = [_FEWER]
        elif slowdown < 1 / _CHANGE and is_possible[_MORE] and self.rest > 2 * _SHORTEST_REST:
            wanted = [_MORE]  # a load may have passed
        else:
            in_turn = [1 / self.last_experiment, self.last_experiment]
            wanted = in_turn if now >= self.experiment_at else []
        self.experiment = next((factor for factor in wanted if is_possible[factor]), None)
        self.last_experiment = self.experiment or self.last_experiment

    def _pace_for(self, job: JobPace, sharers: int) -> Pace | None:
        if self.experiment == _MORE and not job.is_held_back:
            return job.pace
        threads = self.sessions / sharers / job.last.share
        if self.experiment:
            threads = max(job.last_threads * self.experiment, min(job.last_threads, 1))
        elif _CHANGE**-0.5 < threads / (usual := job.usual_threads or job.most_threads) < _CHANGE:
            threads = usual  # each change has every thread hand its shard back
        elif job.usual_threads and not self.is_alone:
            threads = min(threads, _LIGHT * usual)  # the added ones may meet heavier rows
        if job.ceiling and job.ceiling <= threads:
            return Pace(job.ceiling, "locks")
        if threads >= _LIGHT * job.most_threads:
            return None
        if threads >= job.most_threads:
            threads = 2 * job.most_threads  # an autoscaler may add enough for the next experiment
        threads = max(math.floor(threads), 1) if threads > 1 / _CHANGE else threads
        is_lagging = self.sessions < 1 or self.lag > MOST_LAG_SECONDS
        return Pace(threads, "replica" if is_lagging else "load")


def _against_last(jobs: list[JobPace]) -> tuple[float, float]:
    """The factors by which the threads and a row's time have grown. A job weighs as its load."""
    weights = threads = work = 0.0
    for job in jobs:
        if job.last.rows:
            weight, growth = job.last.share * job.last_threads, job.threads / job.last_threads
            weights, threads = weights + weight, threads + weight * growth
            work += weight * growth / job.usage.slowdown_since(job.last)
    return (threads / weights, threads / work) if weights else (1, 1)


def _is_better(experiment: float, threads: float, slowdown: float, worth: float) -> bool:
    """Twice the threads with rows 1.25 times as slow do 1.6 times the work, which is worth 0.6."""
    if experiment == _MORE:
        return threads > 1 and (threads / slowdown - 1) / (threads - 1) >= worth
    return threads < 1 and (slowdown / threads - 1) / (1 / threads - 1) < worth - _MARGIN


def _mind_deadlocks(job: JobPace, now: float) -> bool:
    """Move the job's ceiling, and say whether it has moved."""
    if job.usage.deadlocks and job.ceiling != 1:
        has_done_well = now - job.known_since > 2 * _SETTLING_SECONDS
        job.ceiling = max(int(job.threads) // 2, 1) if has_done_well else 1
        job.ceiling_until = now + job.ceiling_rest
        job.ceiling_rest = min(2 * job.ceiling_rest, _LONGEST_REST)
        return True
    if job.ceiling and now >= job.ceiling_until:
        is_binding = job.pace and job.pace.cause == "locks"
        job.ceiling = 2 * job.ceiling if is_binding else None
        job.ceiling_until = now + _SHORTEST_REST
        return bool(is_binding)
    return False
