"""Compare many seeded jobs, run while an application writes, with a plain serial loop."""

import argparse
import logging
import signal
import sys
import tempfile
from pathlib import Path

from tests import servers
from tests.live.cases import draw, judge_on

KINDS = {"sqlite": "sqlite", "postgres": "postgres", "pgbouncer": "postgres", "mariadb": "mariadb"}


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.live", description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="the first one")
    parser.add_argument("--seeds", type=int, default=500, help="on each database (default: 500)")
    parser.add_argument("--database", choices=KINDS, help="default: all")
    parser.add_argument("--django", action="store_true", help="handlers that use Django's ORM")
    options = parser.parse_args()
    logging.getLogger("fanfold").setLevel(logging.CRITICAL)  # each refusal is logged as an error
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that its database is dropped
    failures = 0
    for kind in [options.database] if options.database else KINDS:
        with (
            tempfile.TemporaryDirectory() as folder,
            servers.empty_database(KINDS[kind], Path(folder)) as url,
            judge_on(url, kind == "pgbouncer", options.django) as judge,
        ):
            for seed in range(options.seed, options.seed + options.seeds):
                try:
                    judge.check(draw(seed, options.django))
                except AssertionError as error:
                    failures += 1
                    print(f"FAILED --database {kind} --seed {seed} --seeds 1: {error}", flush=True)
            print(
                f"{kind}: {options.seeds:,} jobs met {judge.outside_writes:,} outside writes, "
                f"and {judge.refusals:,} were refused.",
                flush=True,
            )
    sys.exit(f"{failures:,} failed." if failures else 0)


if __name__ == "__main__":
    main()
