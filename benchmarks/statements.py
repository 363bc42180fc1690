"""Races `fanfold reconcile` against a DuckDB script: python -m benchmarks.statements [--rows N]

The payments have a text key, a date, a payee and an amount. Each tool is timed as a whole command
that writes every difference to a file. The script fetches tables as Arrow, with ConnectorX.
For how time and memory grow, give --rows twice, and --alone to leave the script out.
"""

import argparse
import csv
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from hashlib import md5
from multiprocessing import get_context
from pathlib import Path
from statistics import median

import duckdb
import psycopg

from benchmarks.reconcile import execute, timed
from tests import servers

PEER = """
import sys, duckdb
for name, side in zip("lr", sys.argv[1:]):
    if "#" in side:
        import connectorx
        url, table = side.replace("+psycopg", "").split("#")
        rows = connectorx.read_sql(url, f"SELECT * FROM {table}", return_type="arrow")
        duckdb.register(name, rows)
    else:
        duckdb.read_csv(side).create_view(name)
differ = " OR ".join(f"l.{it} IS DISTINCT FROM r.{it}" for it in ("day", "payee", "amount"))
duckdb.sql(f"COPY (FROM l FULL JOIN r USING (ref) WHERE {differ}) TO '{sys.argv[3]}'")
"""
KEY = "'PAY-' || upper(left(md5(n::VARCHAR), 16))"
CASES = {
    "table, CSV file": ("#ledger", "bank.csv"),
    "CSV file, CSV file": ("ledger.csv", "bank.csv"),
    "table, table": ("#ledger", "#bank"),
    "table, table, 10 differ": ("#ledger", "#close"),
}


def write(path, rows, every):
    """One row in `every` is spoilt: most are a cent off, and one in ten of them is missing."""
    hit = f"n % {every} = 1" if every else "false"
    duckdb.sql(
        f"""COPY (SELECT {KEY} AS ref, DATE '2026-01-01' + (n % 90)::INTEGER AS day,
            'Payee number ' || n * 31 % 50021 AS payee,
            ((n * 7919 % 1000003 + ({hit})::INTEGER) / 100)::DECIMAL(14, 2) AS amount
        FROM range({rows}) numbers(n) WHERE NOT ({hit} AND n // {every or 1} % 10 = 0)
        ORDER BY hash(n + {every})) TO '{path}'"""
    )


def load(url, table, path):
    columns = "ref TEXT NOT NULL, day DATE NOT NULL, payee TEXT, amount NUMERIC(14, 2) NOT NULL"
    execute(url, f"CREATE UNLOGGED TABLE {table} ({columns})")
    with (
        psycopg.connect(url.replace("+psycopg", "")) as connection,
        connection.cursor().copy(f"COPY {table} FROM STDIN (FORMAT csv, HEADER)") as copy,
        path.open("rb") as file,
    ):
        while block := file.read(2**20):
            copy.write(block)
    execute(url, f"ALTER TABLE {table} ADD PRIMARY KEY (ref)", f"VACUUM ANALYZE {table}")


@contextmanager
def prepared(rows, cases):
    sides = {side for case in cases for side in CASES[case]}
    with (
        tempfile.TemporaryDirectory() as scratch,
        servers.empty_database("postgres", folder := Path(scratch)) as url,
    ):
        for name, every in (("ledger", 0), ("bank", 100), ("close", rows // 10)):
            if sides & {f"#{name}", f"{name}.csv"}:
                # Not in this process, whose peak memory would count as that of its commands.
                with ProcessPoolExecutor(1, get_context("spawn")) as apart:
                    apart.submit(write, folder / f"{name}.csv", rows, every).result()
            if f"#{name}" in sides:
                load(url, name, folder / f"{name}.csv")
        yield url, folder


def race(case, url, folder, rows, laps, peer):
    """Prints the median seconds and megabytes of each tool. `peer` is the Python for the script."""
    sides = [url + side if side[0] == "#" else folder / side for side in CASES[case]]
    export = folder / "found.csv"
    ours = [sys.executable, "-m", "fanfold", "reconcile", *sides, "--key", "ref", "--output"]
    commands = {"Fanfold": (ours, 1)} | (
        {"DuckDB": ([peer, "-c", PEER, *sides], 0)} if peer else {}
    )
    spoilt = range(1, rows, rows // 10 if "#close" in CASES[case] else 100)
    planted = sorted(f"PAY-{md5(str(n).encode()).hexdigest()[:16].upper()}" for n in spoilt)
    figures = {name: [] for name in commands}
    for _ in range(laps):
        for name, (words, status) in commands.items():
            export.unlink(missing_ok=True)
            figures[name].append(timed([*words, export], status, stdout=subprocess.DEVNULL))
            with export.open(newline="") as file:
                if sorted(row["ref"] for row in csv.DictReader(file)) != planted:
                    sys.exit(f"{case}: {name} did not find the differences that were planted")
    medians = {name: [*map(median, zip(*each, strict=True))] for name, each in figures.items()}
    said = (f"{name} {seconds:.2f} s, {mb:.0f} MB" for name, (seconds, mb) in medians.items())
    print(f"{case}: {'; '.join(said)}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, action="append", help="a side; default: 2,000,000")
    parser.add_argument("--laps", type=int, default=3, help="the median is shown")
    parser.add_argument("--case", action="append", choices=CASES, help="default: all")
    parser.add_argument("--peer", default=sys.executable, help="a Python that has ConnectorX")
    parser.add_argument("--alone", action="store_const", const=None, dest="peer")
    options = parser.parse_args()
    cases = options.case or list(CASES)
    for rows in options.rows or [2_000_000]:
        with prepared(rows, cases) as (url, folder):
            print(f"{rows:,} rows a side, {os.cpu_count()} cores")
            for case in cases:
                race(case, url, folder, rows, options.laps, options.peer)


if __name__ == "__main__":
    main()
