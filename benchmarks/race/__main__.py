"""Race Fanfold against Celery, Dramatiq and modulo sharding, and print the table."""

import json
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks import rig
from benchmarks.delay import distant_servers
from benchmarks.fleets import THREADS, FanfoldFleet
from benchmarks.race import report
from benchmarks.race.report import FANFOLD
from benchmarks.race.workloads import RACED, WARM, WORKLOADS

LEAST_CUTOFF_SECONDS = 8
BULK_YARDSTICK_SECONDS = 3  # stands in for the limit that free rows lack


class Contender(NamedTuple):
    system: str
    split: int | str | None  # a chunk's size, or the column to take modulo 16
    # A lap is stopped at this many times the limit, which only flatters the contender.
    # Those that come closest overall get longest, so that the verdicts rest on real times.
    patience: int


CONTENDERS = {
    FANFOLD: Contender(FANFOLD, None, 15),
    "id%16": Contender("celery", "id", 15),
    "account%16": Contender("celery", "account", 6),
    "celery-100": Contender("celery", 100, 4),
    "celery-1000": Contender("celery", 1000, 4),
    "dramatiq-20": Contender("dramatiq", 20, 10),
    "dramatiq-100": Contender("dramatiq", 100, 4),
    "dramatiq-1000": Contender("dramatiq", 1000, 4),
    "dramatiq-10000": Contender("dramatiq", 10_000, 4),
}


def parse_options():
    parser = rig.parser_for(__doc__, with_delay=True)
    add = parser.add_argument
    add("--only", type=rig.names_from(CONTENDERS), default=list(CONTENDERS), metavar="CONTENDERS")
    add("--workloads", type=rig.names_from(WORKLOADS), default=list(WORKLOADS))
    add("--laps", type=rig.positive(int), help="default: 3 for Fanfold and on bulk, else 1")
    add("--cutoff", type=rig.positive(float), help="seconds; default: 4 to 15 times the limit")
    add("--celery-pool", choices=["prefork", "threads"], default="threads")
    add("--json", type=Path, default="build/race.json", help="default: %(default)s")
    add("--merge", action="store_true", help="add to the results already in that file")
    return parser.parse_args()


class Race:
    """One fleet is up at a time, and is replaced after a lap that was stopped."""

    def __init__(self, engine, options):
        self._engine, self._options = engine, options
        self._running = ExitStack()
        self._system = self._fleet = None

    def close(self):
        self._running.close()
        self._system = None

    def result(self, contender, shape, facts, limit):
        options = self._options
        yardstick = limit or BULK_YARDSTICK_SECONDS
        cutoff = options.cutoff or max(contender.patience * yardstick, LEAST_CUTOFF_SECONDS)
        laps = []
        for _ in range(options.laps or (3 if contender.system == FANFOLD or not limit else 1)):
            fleet = self._fleet_of(contender.system)
            if contender.system == FANFOLD:
                seconds = fleet.lap(shape.name, facts, cutoff, options.explain)
            else:
                seconds = fleet.lap(shape, facts, cutoff, contender.split)
            laps.append(cutoff if seconds is None else seconds)
            if seconds is None:
                self.close()
                break
        return {"seconds": median(laps), "laps": laps, "cut": seconds is None}

    def _fleet_of(self, system):
        if system != self._system:
            self.close()
            self._fleet = self._running.enter_context(self._new_fleet(system))
            self._system = system
        return self._fleet

    def _new_fleet(self, system):
        if system == FANFOLD:
            return FanfoldFleet(self._engine, "benchmarks.race.with_fanfold")
        from benchmarks.race import peers  # Fanfold alone runs where they are not installed

        if system == "celery":
            return peers.CeleryFleet(self._engine, self._options.celery_pool)
        return peers.DramatiqFleet(self._engine)


def open_record(options):
    record = {"shrink": options.shrink, "delay": options.delay, "limits": {}, "results": {}}
    if options.merge and options.json.exists():
        record = json.loads(options.json.read_text())
        if (record["shrink"], record.get("delay")) != (options.shrink, options.delay):
            raise SystemExit(
                f"{options.json} has other sizes or another delay. Give this race its own --json."
            )
    options.json.parent.mkdir(parents=True, exist_ok=True)
    return record


def main():
    options = parse_options()
    record = open_record(options)
    with ExitStack() as stack:
        stack.enter_context(distant_servers(options.delay))
        engine = stack.enter_context(rig.database("postgres", "race", options.keep))
        WARM.load(engine)
        facts = {}
        for name in options.workloads:
            shape = WORKLOADS[name]
            shape.load(engine, options.shrink)
            facts[name] = shape.facts(engine)
            threads = (THREADS, THREADS) if shape.slow_host else (2 * THREADS, 0)
            record["limits"][name] = facts[name].limit(*threads)
        race = Race(engine, options)
        stack.callback(race.close)
        for contender in options.only:
            for name in (n for n in options.workloads if n in RACED or contender == FANFOLD):
                limit = record["limits"][name]
                result = race.result(CONTENDERS[contender], WORKLOADS[name], facts[name], limit)
                record["results"].setdefault(contender, {})[name] = result
                options.json.write_text(json.dumps(record, indent=1) + "\n")
                laps = " ".join(f"{lap:.2f}" for lap in result["laps"])
                print(f"{contender} on {name}: {report.shown(result)} s (laps: {laps})", flush=True)
    print("", report.tables(record), "", *report.verdicts(record), sep="\n")


if __name__ == "__main__":
    main()
