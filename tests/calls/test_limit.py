"""The rules by which the number of calls in flight grows and shrinks."""

import math

import pytest

from fanfold_shared.model.call_figures import share_of
from fanfold_workers.calls.limit import Limit, Overload, Refusal, Round
from tests.calls.simulation import Hidden, Simulation

RAMPING = Limit(100, latency=0.2, unloaded=0.2)
HOLDING = RAMPING._replace(growth=0.03, hold=10)
PROBING = HOLDING._replace(hold=0)
PACED = HOLDING._replace(calls=200, rate=700)


def seen(median=0.2, **rest):
    return Round(**{"seconds": 1, "answers": 100, "median": median, "mean": median, **rest})


def overloaded(calls, median, is_settling=False):
    return PROBING._replace(overload=Overload(calls, median, is_settling))


@pytest.mark.parametrize(
    ("limit", "a_round", "calls"),
    [
        (RAMPING, seen(), 250),
        (RAMPING._replace(calls=900), seen(), 1000),  # the most that the process can hold
        (RAMPING, seen(was_limited=False), 100),
        (HOLDING, seen(), 100),
        (PROBING, seen(), 103),
        (RAMPING, seen(timeouts=1), 250),
        (RAMPING, seen(timeouts=10), 50),
        (RAMPING, seen(errors=101), 50),
        (Limit(1), seen(answers=0, timeouts=4), 1),
        (RAMPING, seen(0.66), 60),
        (HOLDING, seen(5), 50),
        (overloaded(200, 5, is_settling=True), seen(5), 100),
        (overloaded(400, 5), seen(2), 50),  # the cuts help, and go on
        (overloaded(400, 5), seen(5), 400),  # they do not, so the service is just slower now
    ],
)
def test_after_a_round(limit, a_round, calls):
    assert limit.after_round(a_round, most=1000).calls == pytest.approx(calls)


@pytest.mark.parametrize(
    ("limit", "refusal", "calls", "rate", "hold"),
    [
        # It may count connections: it refused as they grew, or as they filled after a rest.
        (RAMPING, Refusal(1, 50, 120, 0.5, 120), 49, math.inf, 30),
        (PACED, Refusal(1, 70, 70, 0.1, 70), 69, math.inf, 30),
        # It took the same 700 again, in half a second.
        (
            HOLDING._replace(refusal=Refusal(1, 0, 700, 1, 700)),
            Refusal(1, 99, 700, 0.5, 700),
            207,
            686,
            15,
        ),
        # The rate had grown past the quota.
        (PACED._replace(hold=0), Refusal(1, 140, 700, 16, 11_000), 207, 686, 15),
        # A burst ran out. Where each rest is made up for, it soon tries for more.
        (
            PACED._replace(refusal=Refusal(1, 0, 800, 1, 800)),
            Refusal(1, 140, 700, 2, 1400),
            184,
            609,
            15,
        ),
        (
            PACED._replace(refusal=Refusal(1, 0, 930, 1, 930)),
            Refusal(1, 140, 700, 2, 1400),
            184,
            609,
            1,
        ),
        # It took nothing at all.
        (PACED, Refusal(1, 0, 0, 0, 0), 100, 350, 0),
        (RAMPING, Refusal(3600, 50, 1, 0.5, 120), 49, math.inf, 60),
    ],
)
def test_after_a_refusal(limit, refusal, calls, rate, hold):
    after = limit.after_refusal(refusal)
    assert (after.calls, after.rate, after.hold) == pytest.approx((calls, rate, hold), rel=0.005)


@pytest.mark.parametrize(
    "hidden",
    [
        Hidden("bucket", 300),
        Hidden("bucket", 300, later=0.5),
        Hidden("bucket", 300, later=2),
        Hidden("sliding", 300),
        Hidden("connections", 20),
        Hidden("connections", 140),
        Hidden("queue", 50),
    ],
    ids=str,
)
def test_three_processes_find_a_limit_that_they_are_not_told(hidden):
    simulation = Simulation(hidden, seconds=30, processes=3)
    assert simulation.share_of_limit() > 0.85
    assert simulation.refusals < simulation.rows / 10


@pytest.mark.parametrize("seconds", range(24, 36))
def test_a_quota_that_doubles_is_found_whenever_it_does(seconds):
    simulation = Simulation(Hidden("bucket", 300, later=2), seconds, processes=2, seed=seconds)
    assert simulation.share_of_limit() > 0.9


@pytest.mark.parametrize(
    ("ceiling", "others", "share"),
    [(10, [], 10), (10, [10], 0), (10, [5], 5), (10, [0], 5), (10, [4, 4], 2), (1, [1, 0], 0)],
)
def test_share_of_a_ceiling(ceiling, others, share):
    assert share_of(ceiling, others) == share
