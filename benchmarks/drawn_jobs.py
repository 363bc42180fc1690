"""The shapes and jobs of `benchmarks.drawn`. A seed gives the same one in every process."""

import math
import os
import random
import time
from typing import NamedTuple

from benchmarks.fleets import HOSTS, THREADS
from benchmarks.race.workloads import WARM
from benchmarks.shapes import SNOWFLAKE, TWENTY_ROWS_EACH, WHALE, Shape
from benchmarks.work import RECORD, tally
from fanfold import App, Rows

# SQL for two numbers from 0 to 1: a row's place in the table, and one that has no order.
PLACE = "(n * 1.0 / {rows})"
CHANCE = "((n * n % 100003 * 7919 + n * 31) % 100003 / 100003.0)"


class Drawn(NamedTuple):
    shape: Shape
    costs: str  # in words
    call_seconds: float = 0  # which each call costs, whatever its rows
    lists_first: bool = False


def _between(chance, low, high):
    """As likely to be in one order of magnitude as in another."""
    return math.exp(chance.uniform(math.log(low), math.log(high)))


# Each of these spreads so many seconds over rows, and returns their count, their cost and words.


def even(chance, seconds):
    rows = int(_between(chance, 500, 40_000))
    return rows, f"{seconds / rows:.6f}", f"even, {seconds / rows * 1000:.1f} ms"


def skewed(chance, seconds):
    rows, power = int(_between(chance, 2_000, 30_000)), chance.choice((1, 3, 8))
    orders = {"long tail": CHANCE, "rising": PLACE, "falling": f"(1 - {PLACE})"}
    order, most = chance.choice(list(orders)), seconds / rows * (power + 1)
    return rows, f"{most:.6f} * power({orders[order]}, {power})", f"{order} to {most * 1000:.0f} ms"


def two_speeds(chance, seconds):
    slow, clusters = _between(chance, 0.02, 0.15), chance.choice((0, 1, 1, 2, 5))
    slow_share = chance.choice((1, chance.uniform(0.4, 0.9)))  # of the time
    rows = int(_between(chance, 5_000, 300_000 if slow_share == 1 else 25_000))
    part = seconds * slow_share / slow / rows
    quick = seconds * (1 - slow_share) / (rows * (1 - part))
    starts = [(n + chance.uniform(0, 1 - part)) / clusters for n in range(clusters)]
    places = [f"{PLACE} BETWEEN {at:.6f} AND {at + part / clusters:.6f}" for at in starts]
    is_slow = " OR ".join(places) or f"{CHANCE} < {part:.6f}"
    where = f"in {clusters} cluster{'s' * (clusters > 1)}" if clusters else "scattered"
    words = f"{slow * 1000:.0f} ms {where}, else {quick * 1000:.1f} ms"
    return rows, f"CASE WHEN {is_slow} THEN {slow:.6f} ELSE {quick:.6f} END", words


def draw(seed):
    chance = random.Random(seed)
    spread = chance.choice((even, skewed, skewed, two_speeds, two_speeds, two_speeds))
    rows, cost, words = spread(chance, chance.uniform(1.5, 2.5) * HOSTS * THREADS)
    account, key = chance.choice((TWENTY_ROWS_EACH, WHALE)), chance.choice(("n + 1", SNOWFLAKE))
    call_seconds = _between(chance, 0.005, 0.2) if chance.random() < 0.35 else 0
    shape = Shape(f"drawn{seed}", rows, cost, account, key)
    return Drawn(shape, words, call_seconds, lists_first=chance.random() < 0.3)


def define(drawn):
    @app.job(name=drawn.shape.name, over=Rows(drawn.shape.table, by=["account", "id"]))
    def work(batch, ctx):
        rows = list(batch) if drawn.lists_first else batch
        if drawn.call_seconds:
            time.sleep(drawn.call_seconds)
        result = tally(rows)
        ctx.db.execute(RECORD, result)


app = App()
define(Drawn(WARM, "even"))
for seed in os.environ.get("BENCH_SEEDS", "").split():
    define(draw(int(seed)))
