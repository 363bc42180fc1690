"""Starts real `fanfold` processes, keeps what they print, and kills whatever is left of them.

with Processes("tests.some.jobs:app", tmp_path, database_url, broker_url, namespace) as fleet:
    worker = fleet.start("worker", "--threads", 4)
    fleet.wait_until_joined()
    assert fleet.run("trigger", "accrue", "--wait").returncode == 0
"""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import sqlalchemy as sa

from tests.forks import fork, without_settings
from tests.own_servers import is_alive
from tests.waiting import wait_until

ROOT = Path(__file__).parent.parent
ROLES = ("ticker", "planner", "worker", "serve")


class Command:
    """One `fanfold` process, which leads a process group of its own."""

    def __init__(self, arguments, folder, environment, name):
        self.arguments = [str(each) for each in arguments]
        self._out, self._err = folder / f"{name}.out", folder / f"{name}.log"
        self._out.write_bytes(b"")
        self._err.write_bytes(b"")
        self._start(folder, environment)

    @property
    def output(self):
        return self._out.read_text(errors="replace")

    @property
    def log(self):
        """Its standard error."""
        return self._err.read_text(errors="replace")

    def children(self):
        return [child for child in psutil.Process(self.pid).children() if is_alive(child)]

    def wait_for_log(self, text):
        wait_until(lambda: self.poll() is not None or text in self.log)
        assert text in self.log, self.log

    def stop(self):
        """Send SIGTERM, and return its exit status."""
        self.terminate()
        return self.wait(60)

    def kill_group(self):
        self.kill()  # it may not lead its group yet
        with suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self.wait()


class Fresh(Command, subprocess.Popen):
    """In a new interpreter, as a user starts it."""

    def _start(self, folder, environment):
        with self._out.open("ab") as out, self._err.open("ab") as err:
            subprocess.Popen.__init__(
                self,
                [sys.executable, "-m", "fanfold", *self.arguments],
                cwd=folder,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                start_new_session=True,
            )


class Forked(Command):
    """Starts in a fraction of the time, and is used like a `Popen` too."""

    def _start(self, folder, environment):
        self._process = fork(self.arguments, environment, self._out, self._err, folder)
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    returncode = property(poll)

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired(self.arguments, timeout)
        return self.returncode

    def send_signal(self, number):
        if self.returncode is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


class Processes:
    """`app` is found from `folder`, where the processes run, or from the repository's root.

    Ask for `fresh` ones where imports matter, or a variable that Python reads as it starts.
    """

    def __init__(
        self,
        app,
        folder,
        database_url=None,
        broker_url=None,
        namespace="fanfold",
        env=(),
        fresh=False,
    ):
        self._kind = Fresh if fresh else Forked
        self.folder = Path(folder)
        self.namespace = namespace
        self.started = []
        self.environment = without_settings() | {
            "PYTHONPATH": str(ROOT),
            "FANFOLD_APP": app,
            "FANFOLD_DATABASE_URL": database_url,
            "FANFOLD_BROKER_URL": broker_url,
            "FANFOLD_NAMESPACE": namespace,
            **dict(env),
        }
        url = database_url or f"sqlite:///{self.folder / 'fanfold.db'}"
        self.engine = sa.create_engine(url, pool_pre_ping=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for command in self.started:
            command.kill_group()
        self.engine.dispose()
        for command in self.started:  # pytest shows this if the test failed
            print(f"--- {command.pid}: {' '.join(command.arguments)}\n{command.log[-6000:]}")

    def start(self, *arguments, env=()):
        """`env` adds to the environment of this one process. None takes a variable away."""
        chosen = self.environment | dict(env)
        environment = {name: str(value) for name, value in chosen.items() if value is not None}
        command = self._kind(arguments, self.folder, environment, f"{id(self)}-{len(self.started)}")
        self.started.append(command)
        return command

    def run(self, *arguments, env=(), timeout=120):
        """Start a command, and wait until it exits."""
        command = self.start(*arguments, env=env)
        command.wait(timeout)
        return command

    def joined(self):
        """The pids that the fleet's table lists."""
        query = sa.text("SELECT pid FROM fanfold_nodes WHERE namespace = :namespace")
        try:
            with self.engine.connect() as connection:
                return set(connection.scalars(query, {"namespace": self.namespace}))
        except sa.exc.DBAPIError:
            return set()  # the tables are not there yet

    def wait_until_joined(self, *commands, timeout=90):
        """Wait for these roles, or else for every live one. Of `--processes`, for each child."""
        live = [each for each in self.started if each.poll() is None]
        commands = commands or [each for each in live if each.arguments[0] in ROLES]

        def has_joined(command):
            assert command.poll() is None, command.log
            if "--processes" not in command.arguments:
                return command.pid in self.joined()
            size = command.arguments[command.arguments.index("--processes") + 1]
            children = {child.pid for child in command.children()}
            return len(children & self.joined()) >= int(size.partition(":")[0])

        for command in commands:
            wait_until(lambda command=command: has_joined(command), timeout)
