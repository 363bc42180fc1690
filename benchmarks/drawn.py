"""Time Fanfold on shapes that are drawn at random, so that nothing can be tuned to them.

Each is set against its limit: its rows' sleep spread evenly, and one call for each thread.
"""

from statistics import geometric_mean, median

from benchmarks import drawn_jobs, rig
from benchmarks.delay import distant_servers
from benchmarks.fleets import HOSTS, THREADS, FanfoldFleet
from benchmarks.race.workloads import WARM

CUTOFF_SECONDS = 60
line = "| {:>4} | {:>7} | {:<36} | {:>7} | {:<7} | {:>7} | {:>5} | {:>6} |".format


def measure(fleet, seed, options):
    drawn = drawn_jobs.draw(seed)
    drawn.shape.load(fleet.engine, options.shrink)
    facts = drawn.shape.facts(fleet.engine)
    limit = facts.limit(HOSTS * THREADS) + drawn.call_seconds
    laps = []
    for _ in range(options.laps):
        laps.append(fleet.lap(drawn.shape.name, facts, CUTOFF_SECONDS, options.explain))
        if laps[-1] is None:
            raise SystemExit(f"Seed {seed} took over {CUTOFF_SECONDS} s.")
    seconds = median(laps)
    handler = f"{drawn.call_seconds * 1000:.0f} ms", "list" if drawn.lists_first else "loop"
    times = f"{seconds:.2f}", f"{limit:.2f}", f"{seconds / limit:.2f}x"
    print(line(seed, f"{facts.rows:,}", drawn.costs, *handler, *times), flush=True)
    return seconds / limit


def main():
    parser = rig.parser_for(__doc__, with_delay=True)
    parser.add_argument("--seed", type=int, default=1, help="of the first shape (default: 1)")
    parser.add_argument("--shapes", type=rig.positive(int), default=12, help="default: 12")
    parser.add_argument("--laps", type=rig.positive(int), default=1, help="default: 1")
    options = parser.parse_args()
    seeds = range(options.seed, options.seed + options.shapes)
    print(line("seed", "rows", "a row costs", "a call", "handler", "seconds", "limit", "ratio"))
    print(line(*["---"] * 8))
    with distant_servers(options.delay), rig.database("postgres", "drawn", options.keep) as engine:
        WARM.load(engine)
        listed = " ".join(map(str, seeds))
        with FanfoldFleet(engine, drawn_jobs.__name__, BENCH_SEEDS=listed) as fleet:
            ratios = {seed: measure(fleet, seed, options) for seed in seeds}
    worst = max(ratios, key=ratios.get)
    print(
        f"\nThe geometric mean is {geometric_mean(ratios.values()):.2f}x the limit. "
        f"The worst is seed {worst}, at {ratios[worst]:.2f}x."
    )


if __name__ == "__main__":
    main()
