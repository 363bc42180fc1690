"""Races `fanfold reconcile` against a DuckDB script: python -m benchmarks.statements [--rows N]

The payments have a text key, a date, a payee and an amount. Each tool is timed as a whole command
that writes every difference to a file. The script fetches tables as Arrow, with ConnectorX.
"""

import argparse
import csv
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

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
        duckdb.register(name, connectorx.read_sql(url, f"SELECT * FROM {table}", return_type="arrow"))
    else:
        duckdb.read_csv(side).create_view(name)
duckdb.sql(f'''COPY (FROM l FULL JOIN r USING (ref) WHERE l.day IS DISTINCT FROM r.day
    OR l.payee IS DISTINCT FROM r.payee OR l.amount IS DISTINCT FROM r.amount) TO '{sys.argv[3]}' ''')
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
                write(folder / f"{name}.csv", rows, every)
            if f"#{name}" in sides:
                load(url, name, folder / f"{name}.csv")
        yield url, folder


def race(case, url, folder, rows, laps):
    sides = [url + side if side[0] == "#" else folder / side for side in CASES[case]]
    export = folder / "found.csv"
    commands = {
        "Fanfold": (["-m", "fanfold", "reconcile", *sides, "--key", "ref", "--output", export], 1),
        "DuckDB": (["-c", PEER, *sides, export], 0),
    }
    step = rows // 10 if "10" in case else 100
    planted = set(duckdb.sql(f"SELECT {KEY} FROM range(1, {rows}, {step}) numbers(n)").fetchall())
    figures = {name: [] for name in commands}
    for _ in range(laps):
        for name, (words, status) in commands.items():
            figures[name].append(timed([sys.executable, *words], status, stdout=subprocess.DEVNULL))
            with export.open(newline="") as file:
                if {(row["ref"],) for row in csv.DictReader(file)} != planted:
                    sys.exit(f"{case}: {name} did not find the differences that were planted")
    medians = {name: sorted(each)[laps // 2] for name, each in figures.items()}
    said = (f"{name} {seconds:.2f} s, {mb:.0f} MB" for name, (seconds, mb) in medians.items())
    print(f"{case}: {'; '.join(said)}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2_000_000, help="a side; a multiple of 1,000")
    parser.add_argument("--laps", type=int, default=3, help="the median is shown")
    parser.add_argument("--case", action="append", choices=CASES, help="default: all")
    options = parser.parse_args()
    cases = options.case or list(CASES)
    with prepared(options.rows, cases) as (url, folder):
        print(f"{options.rows:,} rows a side, {os.cpu_count()} cores")
        for case in cases:
            race(case, url, folder, options.rows, options.laps)


if __name__ == "__main__":
    main()
