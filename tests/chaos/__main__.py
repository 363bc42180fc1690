"""Run a bank and a shop through a storm of faults on private servers, and check every balance."""

import argparse
import itertools
import logging
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter

from tests.chaos import bank
from tests.chaos.storm import SERVERS, Storm
from tests.own_servers import RabbitMQ
from tests.safeguards import SAFEGUARDS


def listed(counts):
    return ", ".join(f"{count:,} {name}" for name, count in counts.items())


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--faults", type=int, default=1000, help="in all (default: 1000)")
    parser.add_argument("--database", choices=SERVERS, help="default: both")
    parser.add_argument("--ledger", choices=["own", "other"], help="default: both")
    parser.add_argument(
        "--without",
        choices=SAFEGUARDS,
        action="append",
        default=[],
        help="take a safeguard out, to see the storm fail",
    )
    parser.add_argument("--django", action="store_true", help="as a Django project, with its ORM")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are stopped
    logging.getLogger("sqlalchemy.pool").setLevel(logging.CRITICAL)  # it reports each killed server
    kinds = [options.database] if options.database else SERVERS
    ledgers = [options.ledger] if options.ledger else ["own", "other"]
    storms = list(itertools.product(kinds, ledgers))

    print(f"Seed {options.seed}. The lease is shortened to {bank.LEASE_SECONDS} s.", flush=True)
    all_hits, all_checked = Counter(), Counter()
    with RabbitMQ() as broker:
        for kind, ledger in storms:
            folder, began = tempfile.mkdtemp(prefix="fanfold-chaos-"), time.monotonic()
            storm = Storm(
                kind, ledger, broker, options.seed, folder, options.without, options.django
            )
            try:
                hits, checked = storm.run(-(-options.faults // len(storms)))
            except AssertionError as broken:
                sys.exit(f"FAILED on {kind}, {ledger} ledger: {broken}\nThe logs are in {folder}")
            shutil.rmtree(folder)
            all_hits += hits
            all_checked.update(checked)
            print(
                f"{kind}, {ledger} ledger: {hits.total()} faults in "
                f"{time.monotonic() - began:.0f} s; {listed(checked)}; "
                f"longest stall {storm.longest_stall:.1f} s",
                flush=True,
            )
    for fault, count in all_hits.most_common():
        print(f"{count:6,} {fault}")
    print(f"{all_hits.total():6,} faults over {listed(all_checked)}.")
    print("No row was lost, repeated or set aside, and no run is stuck.")
    print("The application's books balance to the cent, and one window met each order.")


if __name__ == "__main__":
    main()
