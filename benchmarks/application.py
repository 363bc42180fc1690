"""An application beside a job: pgbench on PostgreSQL, and the same transactions on MariaDB."""

import random
import signal
import subprocess
import tempfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import sqlalchemy as sa

from benchmarks.gentle_jobs import accounts
from benchmarks.shapes import NUMBERS

RATE, CLIENTS = 200, 8
ROWS_A_SCALE = 100_000


def _pgbench(engine, *arguments):
    url = engine.url.set(drivername="postgresql").render_as_string(hide_password=False)
    return ["pgbench", *map(str, arguments), url]


def load(engine, scale):
    rows = scale * ROWS_A_SCALE
    with engine.begin() as connection:
        if sa.inspect(connection).has_table(accounts.name):
            if connection.scalar(sa.select(sa.func.max(accounts.c.aid))) == rows:
                return
            accounts.drop(connection)
        if engine.dialect.name == "mysql":
            accounts.create(connection)
            numbers = NUMBERS["mysql"].format(rows=rows)
            connection.exec_driver_sql(
                f"INSERT INTO pgbench_accounts SELECT n + 1, 1, 0, '' FROM {numbers}"
            )
            connection.exec_driver_sql("CREATE TABLE IF NOT EXISTS pgbench_history (aid int)")
            return
    subprocess.run(_pgbench(engine, "-i", "-q", "-s", scale), check=True, capture_output=True)


def running(engine, scale):
    """Yields a list, which afterwards has each transaction's seconds since it was due."""
    return _with_pgbench(engine) if engine.dialect.name == "postgresql" else _alike(engine, scale)


@contextmanager
def _with_pgbench(engine):
    latencies = []
    with tempfile.TemporaryDirectory() as folder:
        command = _pgbench(engine, "-n", "-N", "-l", "-R", RATE, "-c", CLIENTS, "-T", 3600)
        process = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
        try:
            yield latencies
        finally:
            process.send_signal(signal.SIGALRM)  # as at the end of its time, so it writes its log
            process.wait()
        for log in Path(folder).iterdir():
            latencies += [int(line.split()[2]) / 1e6 for line in log.read_text().splitlines()]


@contextmanager
def _alike(engine, scale):
    def transact(cursor, chance):
        account = chance.randint(1, scale * ROWS_A_SCALE)
        cursor.execute(f"UPDATE pgbench_accounts SET abalance = abalance + 1 WHERE aid = {account}")
        cursor.execute(f"SELECT abalance FROM pgbench_accounts WHERE aid = {account}")
        cursor.execute(f"INSERT INTO pgbench_history VALUES ({account})")

    with clients(engine, transact, CLIENTS, RATE) as latencies:
        yield latencies


@contextmanager
def clients(engine, transact, count, rate):
    """Threads that together begin `rate` transactions a second, at random moments."""
    latencies, stop = [], threading.Event()

    def client():
        chance, due = random.Random(), time.monotonic()
        with engine.connect() as connection:
            while True:
                due += chance.expovariate(rate / count)
                if stop.wait(due - time.monotonic()):
                    return
                transact(connection.connection.cursor(), chance)
                connection.connection.commit()
                latencies.append(time.monotonic() - due)

    threads = [threading.Thread(target=client) for _ in range(count)]
    for thread in threads:
        thread.start()
    try:
        yield latencies
    finally:
        stop.set()
        for thread in threads:
            thread.join()
