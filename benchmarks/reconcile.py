"""Races `fanfold reconcile` against reladiff: python -m benchmarks.reconcile [--rows N] [--tune]

Each is timed as a whole command that writes every difference to a file. reladiff gets a venv of
its own under build/, as it needs other drivers.
"""

import argparse
import csv
import json
import os
import subprocess
import sys
import tempfile
import time
import venv
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import sqlalchemy as sa

from tests import servers

RIVAL = ["reladiff==0.6.0", "psycopg2-binary", "mysql-connector-python"]
# Its library is called directly, since its command is slow to print many differences.
RIVAL_SCRIPT = """
import json, sys
from reladiff import connect_to_table, diff_tables

factor, threshold, threads = map(int, sys.argv[3:])
tables = [connect_to_table(url, "entries", "id", thread_count=threads) for url in sys.argv[1:3]]
for difference in diff_tables(
    *tables,
    extra_columns=("account", "amount", "reference", "booked_at"),
    algorithm="hashdiff",
    bisection_factor=factor,
    bisection_threshold=threshold,
    max_threadpool_size=threads * 2,
    validate_unique_key=False,
    skip_sort_results=True,
):
    print(json.dumps(difference))
"""
COLUMNS = (
    "id BIGINT NOT NULL, account INTEGER NOT NULL, amount DECIMAL(14, 2) NOT NULL, "
    "reference VARCHAR(40), booked_at {}(6) NOT NULL"
)
VALUES = "n, mod(n * 31, 100003), mod(n * 7919, 1000003) / 100.0, concat('TX-', n * 7919)"


class Settings(NamedTuple):
    """reladiff's. The first segments hold about `segment_rows` each, if that is given."""

    segment_rows: int | None = None
    threshold: int = 16384
    threads: int = 2
    skips_checksums: bool = False  # its own switch for benchmarks, which suits dense differences


# The first of each list is what a run uses; --tune tries them all and keeps the fastest.
CANDIDATES = {
    "10 rows": [Settings(15_000), Settings(), Settings(5_000), Settings(15_000, threads=4)],
    "1%": [
        Settings(15_000, skips_checksums=True),
        Settings(100_000, 200_000, skips_checksums=True),
        Settings(15_000, threads=1, skips_checksums=True),
        Settings(15_000),
        Settings(),
    ],
}


class Result(NamedTuple):
    seconds: float
    megabytes: float
    found: set[tuple[str, int]]


def execute(url, *statements):
    engine = sa.create_engine(url, isolation_level="AUTOCOMMIT", poolclass=sa.NullPool)
    with engine.connect() as connection:
        for statement in statements:
            connection.exec_driver_sql(statement)


def load(url, rows):
    if url.startswith("postgresql"):
        execute(
            url,
            f"CREATE UNLOGGED TABLE entries ({COLUMNS.format('TIMESTAMP')})",
            f"INSERT INTO entries SELECT {VALUES}, timestamp '2024-01-01' + n * interval '1.25 s' "
            f"FROM generate_series(1::bigint, {rows}) n",
            "ALTER TABLE entries ADD PRIMARY KEY (id)",
            "VACUUM ANALYZE entries",
        )
    else:
        execute(
            url,
            f"CREATE TABLE entries ({COLUMNS.format('DATETIME')}, PRIMARY KEY (id))",
            "SET unique_checks = 0, foreign_key_checks = 0",
            f"INSERT INTO entries SELECT {VALUES}, '2024-01-01' + INTERVAL n * 1250000 MICROSECOND "
            f"FROM (SELECT seq AS n FROM seq_1_to_{rows}) numbers",
            "ANALYZE TABLE entries",
        )


def spoil(url, rows, every):
    """Make one row in `every` differ: most are changed, and one in ten is deleted."""
    hit = f"id IN (SELECT generate_series({every // 2}, {rows}, {{}}))"
    execute(
        url,
        f"UPDATE entries SET amount = amount + 0.01 WHERE {hit.format(every)}",
        f"DELETE FROM entries WHERE {hit.format(every * 10)}",
        "VACUUM ANALYZE entries",
    )
    ids = enumerate(range(every // 2, rows + 1, every))
    return {("different" if n % 10 else "only_right", id_) for n, id_ in ids}


def timed(command, status, **options):
    began = time.perf_counter()
    process = subprocess.Popen(command, **options)
    _, ended, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(ended)
    if process.returncode != status:
        sys.exit(f"{command[0]} exited with {process.returncode}")
    return time.perf_counter() - began, usage.ru_maxrss / 1024


def fanfold(left, right, folder):
    export = folder / "fanfold.csv"
    command = [sys.executable, "-m", "fanfold", "reconcile", f"{left}#entries", f"{right}#entries"]
    command += ["--key", "id", "--output", export]
    figures = timed(command, 1, stdout=subprocess.DEVNULL)
    with export.open(encoding="utf-8-sig", newline="") as file:
        return Result(*figures, {(row["kind"], int(row["id"])) for row in csv.DictReader(file)})


def reladiff(program, left, right, folder, rows, settings):
    left, right = (url.replace("+psycopg", "").replace("+pymysql", "") for url in (left, right))
    factor = max(rows // settings.segment_rows, 2) if settings.segment_rows else 32
    numbers = map(str, (factor, settings.threshold, settings.threads))
    command = [program, "-c", RIVAL_SCRIPT, left, right, *numbers]
    environment = os.environ | ({"BENCHMARK": "1"} if settings.skips_checksums else {})
    with (folder / "reladiff.jsonl").open("w+") as file:
        figures = timed(command, 0, stdout=file, env=environment)
        file.seek(0)
        kinds = {}
        for sign, (id_, *_) in map(json.loads, file):
            alone = "only_left" if sign == "-" else "only_right"
            kinds[id_] = "different" if id_ in kinds else alone
    return Result(*figures, {(kind, int(id_)) for id_, kind in kinds.items()})


def install_rival():
    home = Path("build/reladiff").absolute()
    if not (home / "bin/reladiff").exists():
        venv.create(home, with_pip=True)
        subprocess.run([home / "bin/pip", "install", "--quiet", *RIVAL], check=True)
    return home / "bin/python"


@contextmanager
def loaded(kind, rows, folder):
    with servers.empty_database(kind, folder) as url:
        load(url, rows)
        yield url


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=5_000_000, help="a side; a multiple of 10,000")
    parser.add_argument("--quick", action="store_true", help="20,000 rows, to see that it works")
    parser.add_argument("--tune", action="store_true", help="try all of reladiff's settings")
    parser.add_argument("--reladiff", help="a Python that has it installed already")
    options = parser.parse_args()
    rows = 20_000 if options.quick else options.rows
    program = options.reladiff or install_rival()
    with (
        tempfile.TemporaryDirectory() as scratch,
        loaded("postgres", rows, folder := Path(scratch)) as left,
        loaded("postgres", rows, folder) as postgres,
        loaded("mariadb", rows, folder) as mariadb,
    ):
        print(f"{rows:,} rows a side, {os.cpu_count()} cores")
        expected = set()
        for case, every in (("10 rows", rows // 10), ("1%", 100)):
            expected |= spoil(left, rows, every)
            for name, right in (("PostgreSQL", postgres), ("MariaDB", mariadb)):
                ours = fanfold(left, right, folder)
                tried = {
                    settings: reladiff(program, left, right, folder, rows, settings)
                    for settings in CANDIDATES[case][: None if options.tune else 1]
                }
                if any(each.found != expected for each in (ours, *tried.values())):
                    sys.exit(f"{case}, against {name}: the differences found are not those made")
                best = min(tried, key=lambda settings: tried[settings].seconds)
                theirs = tried[best]
                print(
                    f"PostgreSQL against {name}, {len(expected):,} differences: "
                    f"Fanfold {ours.seconds:.1f} s, {ours.megabytes:.0f} MB; "
                    f"reladiff {theirs.seconds:.1f} s, {theirs.megabytes:.0f} MB; "
                    f"{theirs.seconds / ours.seconds:.2f} times its speed; {best}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
