"""Time a paid call for every row: Fanfold with no options, beside fixed settings of its peers."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import contextmanager, suppress
from statistics import geometric_mean
from typing import NamedTuple

import httpx
import pika
import sqlalchemy as sa

from benchmarks import rig
from benchmarks.calls import with_celery, with_taskiq, work
from benchmarks.calls.service import CASES
from benchmarks.fleets import HOSTS, THREADS, FanfoldFleet, Fleet, environment
from tests.waiting import wait_until

# A number is how many calls it has in flight, over all its processes.
CONTENDERS = [
    *("fanfold", "fanfold-alone", "bare-1000", "bare-2000"),
    *("celery-128", "celery-1024", "taskiq-128", "taskiq-512", "taskiq-2048"),
]
_CUTOFF_SECONDS = 300


class Figures(NamedTuple):
    seconds: float
    books: dict
    connections: int  # the most that one of Fanfold's workers had open


class Service:
    def __init__(self):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        command = [sys.executable, "-m", "benchmarks.calls.service", str(self.port)]
        self.process = subprocess.Popen(command, env=environment())
        self._client = httpx.Client(base_url=f"http://127.0.0.1:{self.port}", trust_env=False)

    def ask(self, path="books"):
        with suppress(httpx.ConnectError):
            return self._client.get(path).json()


class PeerFleet(Fleet):
    def __init__(self, engine, peer, in_flight, settings):
        super().__init__(engine)
        self._peer, self._each = peer, in_flight // HOSTS
        self._settings = {"BENCH_BROKER_URL": self.broker_url, "BENCH_QUEUE": self.namespace}
        self._settings |= settings

    def start(self):
        threads = ("worker", "--pool", "threads", "--concurrency", self._each)
        quiet = ("--without-gossip", "--without-mingle", "--without-heartbeat")
        arguments = (*threads, *quiet) if self._peer is with_celery else (self._each,)
        for host in range(HOSTS):
            self.spawn(f"worker{host}", self._peer.__name__, *arguments, **self._settings)
        self.wait_for(lambda: self._consumers() == HOSTS)

    def _consumers(self):
        with self._channel() as channel, suppress(pika.exceptions.ChannelClosedByBroker):
            return channel.queue_declare(self.namespace, passive=True).method.consumer_count

    @contextmanager
    def _channel(self):
        with pika.BlockingConnection(pika.URLParameters(self.broker_url)) as connection:
            yield connection.channel()

    def send(self, rows):
        self._peer.send(self.broker_url, self.namespace, rows)

    def delete_queues(self):
        with self._channel() as channel:
            for name in (self.namespace, f"{self.namespace}.dead"):
                channel.queue_delete(name)
            channel.exchange_delete(self.namespace)


@contextmanager
def contender(name, engine, service, rows):
    """Yields a function that starts a lap, and the fleet if there is one."""
    kind, _, size = name.partition("-")
    settings = {"BENCH_PORT": str(service.port), "BENCH_DATABASE_URL": rig.url_of(engine)}
    if kind == "fanfold":
        hosts = 1 if size else HOSTS
        with FanfoldFleet(engine, "benchmarks.calls.with_fanfold", hosts, **settings) as fleet:
            yield lambda: fleet.app.trigger("rescore"), fleet
    elif kind == "bare":
        command = [sys.executable, "-m", "benchmarks.calls.bare", str(rows), size]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, env=environment(**settings), **pipes) as process:
            process.stdout.readline()
            yield process.stdin.close, None
    else:
        peer = with_celery if kind == "celery" else with_taskiq
        with PeerFleet(engine, peer, int(size), settings) as fleet:
            yield lambda: fleet.send(rows), fleet


def load(engine, rows):
    work.metadata.drop_all(engine)
    work.metadata.create_all(engine)
    with engine.begin() as connection:
        connection.exec_driver_sql(
            f"INSERT INTO orders SELECT n, n FROM generate_series(1, {rows}) n"
        )
        connection.exec_driver_sql("ANALYZE orders")


_CONNECTIONS = sa.text(
    "SELECT count(*) FROM pg_stat_activity a JOIN fanfold_nodes n ON a.application_name = n.tag "
    "WHERE n.namespace = :namespace AND n.roles::text LIKE '%worker%' GROUP BY n.id"
)


def lap(name, case, rows, engine, service, midway=None):
    load(engine, rows)
    saved = sa.select(sa.func.count()).select_from(work.scores)
    with contender(name, engine, service, rows) as (start, fleet):
        service.ask(f"reset/{case}/{rows}")
        ((began,),), deadline = rig.read(engine, work.CLOCK), time.monotonic() + _CUTOFF_SECONDS
        start()
        connections = 0
        while (paid := service.ask()["paid"]) < rows or rig.read(engine, saved)[0][0] < rows:
            if time.monotonic() > deadline:
                raise SystemExit(f"{name} did not finish {case} in {_CUTOFF_SECONDS} s.")
            if midway and 2 * paid >= rows:
                midway = midway(fleet)
            if name.startswith("fanfold"):
                open_now = rig.read(engine, _CONNECTIONS.bindparams(namespace=fleet.namespace))
                connections = max([connections, *(count for (count,) in open_now)])
            time.sleep(0.25)
        if name.startswith("fanfold"):
            going = sa.text("SELECT 1 FROM fanfold_runs WHERE state = 'running'")
            wait_until(lambda: not rig.read(engine, going))
    right = sa.func.count(work.scores.c.order_id.distinct()).filter(
        work.scores.c.score == work.scores.c.order_id % 97
    )
    ((count, good, last),) = rig.read(
        engine, saved.add_columns(right, sa.func.max(work.scores.c.at))
    )
    if (count, good) != (rows, rows):
        raise SystemExit(
            f"{name} saved {count:,} scores, {good:,} of them right, for {rows:,} rows."
        )
    return Figures(last - began, service.ask(), connections)


def describe(name, case, rows, figures):
    books, at_limit = figures.books, CASES[case].seconds_at_limit(rows)
    used = f"{at_limit / figures.seconds:.0%} of the limit" if at_limit else ""
    connections = f", {figures.connections} connections" if figures.connections else ""
    return (
        f"{case:12}{name:14}{figures.seconds:6.1f} s {used:>18}, {books['refusals'] / rows:6.1%} "
        f"refused, {books['repeats']} paid twice, {books['peak']:,} in flight{connections}"
    )


def kill(case, rows, engine, service):
    """SIGKILL the only worker halfway, and start another."""
    at_kill = {}

    def strike(fleet):
        at_kill.update(service.ask())
        worker = fleet.processes.pop("worker0")
        os.killpg(worker.pid, signal.SIGKILL)
        worker.wait()
        fleet.add_worker(1, THREADS)

    repeats = lap("fanfold-alone", case, rows, engine, service, strike).books["repeats"]
    print(
        f"{case:12}after SIGKILL: {repeats:,} repeats, with {at_kill['in_flight']:,} in flight and "
        f"{at_kill['last_second']:,} calls in the last second",
        flush=True,
    )


def main():
    parser = rig.parser_for(__doc__)
    parser.add_argument("--cases", type=rig.names_from(CASES), default=list(CASES))
    parser.add_argument("--with", dest="names", type=rig.names_from(CONTENDERS), default=CONTENDERS)
    parser.add_argument("--part", type=rig.positive(float), default=1, help="of the rows, as 0.25")
    parser.add_argument("--kill", action="store_true", help="count the repeats after a SIGKILL")
    options = parser.parse_args()
    service, seconds = Service(), defaultdict(dict)
    try:
        wait_until(service.ask)
        with rig.database("postgres", "calls", options.keep) as engine:
            for case in options.cases:
                rows = int(CASES[case].rows * options.part / options.shrink)
                if options.kill:
                    kill(case, rows, engine, service)
                    continue
                for name in options.names:
                    figures = lap(name, case, rows, engine, service)
                    seconds[name][case] = figures.seconds
                    print(describe(name, case, rows, figures), flush=True)
    finally:
        service.process.kill()
        service.process.wait()
    if own := seconds.pop("fanfold", None):
        for name, theirs in seconds.items():
            ratio = geometric_mean(theirs[case] / own[case] for case in own)
            print(f"{name} takes {ratio:.2f} times as long as fanfold, by geometric mean.")


if __name__ == "__main__":
    main()
