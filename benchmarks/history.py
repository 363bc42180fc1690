"""How fast the pages, the API and `fanfold status` answer after a year, and what watching costs.

PostgreSQL holds a million finished shards, 10,000 jobs, a year of an hourly job's runs, six hours
of one that fires every second, and two runs of 100,000 shards: one that has ended and one that is
half done. Every answer is timed with nothing reused from an earlier one.
"""

import argparse
import os
import socket
import statistics
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager
from datetime import UTC, datetime, timedelta

import httpx
import sqlalchemy as sa

from benchmarks import rig
from fanfold import App, Cron, Range
from fanfold.cli import service
from fanfold.hosting.process import Process
from fanfold.status.progress import clear_cache
from tests import servers
from tests.status import history
from tests.waiting import wait_until

REPEATS = 3
LAPS = 3
# A run's page reloads itself at this pace; see fanfold/web/static/live.js.
SHORTEST_PAUSE, REST_PER_SECOND = 2.0, 50


def load(app, shrink):
    """Returns the ids of the ended run, the live run, and the ended one's first shard."""
    for number in range(10_000 // shrink):
        app.job(name=f"job-{number:05}", schedule=Cron("0 2 * * *"))(lambda ctx: None)
    app.job(name="big", over=Range(0, 1))(lambda batch, ctx: None)
    for name, cron in (("hourly", "0 * * * *"), ("secondly", "* * * * * *")):
        app.job(name=name, schedule=Cron(cron))(lambda ctx: None)
    history.register(app)
    now = time.time()
    for name, apart, count in (("hourly", 3600, 8_760), ("secondly", 1, history.DAY // 4)):
        last = int(now - now % apart)
        history.add_runs(app, name, range(last - count // shrink * apart, last, apart))
    for number in range(100 // shrink):
        days = [now - day * history.DAY for day in range(100, 0, -1)]
        history.add_shards(app, history.add_runs(app, f"job-{number:05}", days), 100)
    size = 100_000 // shrink
    (ended,) = history.add_runs(app, "big", [now - 3600], done=100 * size)
    root = history.add_root(app, ended)
    history.add_shards(app, [ended], size, parent_id=root)
    going = {"state": "running", "ended_at": None, "done": 50 * size}
    (live,) = history.add_runs(app, "big", [time.time() - 60], **going)
    parent = history.add_root(app, live)
    for state in ("done", "ready"):
        history.add_shards(app, [live], size // 2, state=state, parent_id=parent)
    with app.engine().connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
        connection.execute(sa.text("VACUUM ANALYZE"))
    return ended, live, root


def median_seconds(action):
    action()  # templates and statements are compiled once in a process's life
    times = []
    for _ in range(REPEATS):
        clear_cache()
        began = time.perf_counter()
        action()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def time_answers(app, environment, ended, live, root):
    month_ago = (datetime.now(UTC) - timedelta(days=30)).date()
    lists = [
        "/jobs",
        "/jobs?search=99",
        "/jobs/job-00000",
        "/jobs/hourly",
        "/jobs/secondly",
        "/runs",
        f"/runs?job=hourly&from={month_ago}&to={month_ago}",
        f"/runs?from={month_ago}&to={month_ago}",
        "/runs?state=succeeded",
        "/workers",
    ]
    of_runs = [f"/runs/{run}{part}" for run in (ended, live) for part in ("", "/failed-rows")]
    shared = [*lists, *of_runs, f"/runs/{ended}/tree?parent={root}"]
    only_api = [
        "/overview",
        "/scale",
        f"/runs/{ended}/tree",
        *(f"/runs/{run}/timeline" for run in (ended, live)),
    ]
    only_pages = ["/", f"/jobs/hourly/backfill?from={month_ago}&to={month_ago + timedelta(15)}"]
    paths = [*only_pages, *shared, *(f"/api{path}" for path in shared + only_api), "/metrics"]
    print(f"Run {ended} has ended, and run {live} is half done. The aim is 200 ms.")
    port = free_port()
    # In this process, so that `clear_cache` reaches it.
    with service.dashboard(app, "127.0.0.1", port, lambda: None), client_of(port) as client:
        for path in paths:
            seconds = median_seconds(lambda path=path: client.get(path).raise_for_status())
            print(f"{1000 * seconds:7.0f} ms  {path}")
    print("With start-up. The aim is 1000 ms.")
    for arguments in (["status"], ["status", str(live)], ["status", str(ended)]):
        command = [sys.executable, "-m", "fanfold", *arguments]
        seconds = median_seconds(
            lambda command=command: subprocess.run(
                command, env=environment, check=True, capture_output=True
            )
        )
        print(f"{1000 * seconds:7.0f} ms  fanfold {' '.join(arguments)}")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def client_of(port):
    wait_until(lambda: servers.listens("127.0.0.1", port))
    return httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60)


@contextmanager
def dashboard(environment):
    port = free_port()
    command = [sys.executable, "-m", "fanfold", "web", "--port", str(port)]
    with subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL) as web:
        try:
            with client_of(port) as client:
                yield client
        finally:
            web.terminate()


def lap(app, client=None):
    """The seconds that a run takes, with its page open if there is a client."""
    ended = threading.Event()

    def watch():
        pause = 0
        while client and not ended.wait(pause):
            answer = client.get(f"/runs/{run.id}").raise_for_status()
            pause = max(SHORTEST_PAUSE, REST_PER_SECOND * answer.elapsed.total_seconds())

    began = time.perf_counter()
    run = app.trigger("watched")
    watcher = threading.Thread(target=watch)
    watcher.start()
    state = run.wait().state
    seconds = time.perf_counter() - began
    ended.set()
    watcher.join()
    assert state == "succeeded", run.error
    return seconds


def time_watching(url, environment, shrink):
    with closing(App(url, namespace="watched")) as app:

        @app.job(over=Range(0, 100_000 // shrink))
        def watched(batch, ctx):
            for n in batch:
                ctx.db.execute(sa.select(sa.literal(n)))

        fleet = Process(app.deployment).add_ticker().add_planner().add_worker()
        with fleet, dashboard(environment | {"FANFOLD_NAMESPACE": "watched"}) as client:
            lap(app, client)
            laps = [(lap(app), lap(app, client)) for _ in range(LAPS if shrink == 1 else 2)]
    alone, seen = map(statistics.median, zip(*laps, strict=True))
    spread = max(each for each, _ in laps) / min(each for each, _ in laps) - 1
    print(
        f"A run takes {alone:.2f} s, and {seen:.2f} s with its page open: {seen / alone - 1:+.1%}."
    )
    print(f"The aim is under 3%. Unwatched laps differ by up to {spread:.1%}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a twentieth of the size")
    parser.add_argument("--answers", action="store_true", help="leave out what watching costs")
    arguments = parser.parse_args()
    shrink = 20 if arguments.quick else 1
    rig.find_server("postgres")
    for name in [name for name in os.environ if name.startswith("FANFOLD_")]:
        if not name.startswith("FANFOLD_TEST_"):
            del os.environ[name]
    with servers.empty_database("postgres", None) as url, closing(App(url)) as app:
        environment = os.environ | {"FANFOLD_DATABASE_URL": url}
        environment.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
        runs = load(app, shrink)
        print(f"{history.count(app.engine(), 'shards'):,} shards in all.")
        time_answers(app, environment, *runs)
        if not arguments.answers:
            time_watching(url, environment, shrink)


if __name__ == "__main__":
    main()
