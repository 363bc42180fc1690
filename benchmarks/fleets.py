"""Fleets of real processes, and Fanfold's among them."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import uuid
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
import sqlalchemy as sa

from benchmarks import rig
from benchmarks.explain import explain
from fanfold import App
from tests import servers
from tests.waiting import wait_until

ROOT = Path(__file__).parent.parent
HOSTS, THREADS = 2, 8
nodes = sa.table("fanfold_nodes", sa.column("namespace"), sa.column("started_at"))


def environment(**settings):
    """This process's own, without any deployment that the shell points to."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("FANFOLD_")}
    path = os.pathsep.join(filter(None, (kept.get("PYTHONPATH"), str(ROOT))))
    return {**kept, "PYTHONPATH": path, **settings}


class Fleet:
    """Each start has queues of its own, and `stop` leaves neither process nor message behind."""

    def __init__(self, engine):
        self.engine = engine
        self.broker_url = rig.find_server("rabbitmq")
        self.namespace = f"bench-{uuid.uuid4().hex[:12]}"
        self.processes = {}
        self._log = tempfile.TemporaryFile("a+")  # noqa: SIM115 (closed by stop)

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *error):
        self.stop()

    def start(self):
        raise NotImplementedError

    def delete_queues(self):
        raise NotImplementedError

    def spawn(self, name, *arguments, **settings):
        self.processes[name] = subprocess.Popen(
            [sys.executable, "-m", *map(str, arguments)],
            cwd=ROOT,
            env=environment(**settings),
            stdout=self._log,
            stderr=self._log,
            start_new_session=True,
        )

    def check(self):
        for name, process in self.processes.items():
            if process.poll() is not None:
                raise SystemExit(f"The process {name} ended with status {process.returncode}.")

    def wait_for(self, condition):
        wait_until(lambda: self.check() or condition())

    def stop(self):
        has_died = any(process.poll() is not None for process in self.processes.values())
        for process in self.processes.values():
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        self.delete_queues()
        with self._log:
            self._log.seek(0)
            said = self._log.read()
        if has_died or re.search("Traceback|ERROR", said):
            print(f"The end of the fleet's log:\n{said[-4000:]}", file=sys.stderr)

    def peak_megabytes(self):
        """By process, as Linux recorded it."""
        peaks = {}
        for name, process in self.processes.items():
            status = Path(f"/proc/{process.pid}/status").read_text()
            peaks[name] = int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024 / 1e6
        return peaks

    def processor_seconds(self):
        """By process, and for PostgreSQL's sessions together if they are on this machine."""
        spent = Counter()
        for name, process in self.processes.items():
            parent = psutil.Process(process.pid)
            spent[name] = sum(sum(p.cpu_times()[:2]) for p in (parent, *parent.children(True)))
        for pid in self.sessions():
            with suppress(psutil.NoSuchProcess):
                if (session := psutil.Process(pid)).name() == "postgres":
                    spent["postgres"] += sum(session.cpu_times()[:2])
        return spent

    def sessions(self):
        if self.engine.dialect.name != "postgresql":
            return []
        query = sa.text("SELECT pid FROM pg_stat_activity WHERE datname = current_database()")
        return [pid for (pid,) in rig.read(self.engine, query)]


class FanfoldFleet(Fleet):
    """A ticker, a planner and the workers, each started by the `fanfold` command."""

    def __init__(self, engine, module, hosts=HOSTS, threads=THREADS, processes=1, **settings):
        super().__init__(engine)
        self._size = hosts, threads, processes
        self.app = App(rig.url_of(engine), self.broker_url, namespace=self.namespace)
        self._settings = {
            "FANFOLD_APP": f"{module}:app",
            "FANFOLD_DATABASE_URL": rig.url_of(engine),
            "FANFOLD_BROKER_URL": self.broker_url,
            "FANFOLD_NAMESPACE": self.namespace,
            **settings,
        }

    def start(self):
        hosts, threads, processes = self._size
        for role in ("ticker", "planner"):
            self.spawn(role, "fanfold", role, **self._settings)
        for host in range(hosts):
            self.add_worker(host, threads, processes)
        self.wait_for(lambda: sa.inspect(self.engine).has_table(nodes.name))
        self.wait_for(lambda: len(self.joined_at()) >= 2 + hosts * processes)
        for _ in range(2):
            self.finish(self.app.trigger("warm"))

    def add_worker(self, host, threads, processes=1):
        command = ("fanfold", "worker", "--threads", threads)
        if processes > 1:
            command += ("--processes", processes)
        self.spawn(f"worker{host}", *command, BENCH_HOST=str(host), **self._settings)

    def joined_at(self):
        query = sa.select(nodes.c.started_at).where(nodes.c.namespace == self.namespace)
        return [moment for (moment,) in rig.read(self.engine, query)]

    def finish(self, run, timeout=120):
        if run.wait(timeout).state != "succeeded":
            raise SystemExit(f"{run!r}: {run.error}")
        return run

    def lap(self, job, facts, cutoff, explaining=False):
        """Seconds from the trigger to the last result, or None at the cutoff."""
        spent = self.processor_seconds()
        lap = rig.Lap(self.engine, facts)
        run = self.app.trigger(job)
        return self.see_through(lap, [run], cutoff, spent if explaining else None)

    def see_through(self, lap, runs, cutoff, spent_before=None, watch=lambda: None):
        is_done = lap.wait(cutoff, lambda: self.check() or watch())
        for run in runs if is_done else ():
            self.finish(run)
        if spent_before is not None:
            print(explain(self.engine, runs, lap.began, self.processor_seconds() - spent_before))
        return lap.seconds() if is_done else None

    def delete_queues(self):
        self.app.close()
        servers.delete_queues(self.broker_url, self.namespace)
