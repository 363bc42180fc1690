"""Processes that run the `fanfold` command, forked from one that has done the slow imports.

A storm starts hundreds of them, and would otherwise spend its time importing.
"""

import faulthandler
import multiprocessing
import os
import runpy
import signal
import sys
from pathlib import Path

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    [
        *("fanfold", "fanfold.cli", "fanfold.hosting.process", "fanfold_shared.transport.rabbit"),
        *("psycopg", "pymysql", "sqlalchemy.dialects.postgresql", "alembic.command", "pytest"),
        *("fanfold.django", "django.contrib.auth.hashers", "django.forms", "django.test.utils"),
    ]
)


def _command(arguments, environment, log):
    with open(log, "ab") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    faulthandler.enable(2)
    for name in [name for name in os.environ if name.startswith("FANFOLD_")]:
        del os.environ[name]
    os.environ.update(environment)
    sys.argv = ["fanfold", *arguments]
    runpy.run_module("fanfold", run_name="__main__")


class Member:
    def __init__(self, arguments, environment, log):
        self.arguments = arguments
        self.log = log
        self._process = _FORKS.Process(target=_command, args=(arguments, environment, log))
        self._process.start()
        self.pid = self._process.pid

    def __repr__(self):
        return f"<{self.arguments[0]} {self.pid}>"

    @property
    def exit_code(self):
        return self._process.exitcode

    def signal(self, number):
        if self.exit_code is None:
            os.kill(self.pid, number)

    def kill(self):
        self.signal(signal.SIGKILL)
        self._process.join()

    def output(self):
        return self.log.read_text(errors="replace") if self.log.exists() else ""


class Fleet:
    """Kills whatever it started when its block ends. Each process logs to a file in `folder`."""

    def __init__(self, folder, **environment):
        self._folder = Path(folder)
        self._environment = environment
        self.members = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for member in self.members:
            member.kill()

    def start(self, *arguments, **environment):
        log = self._folder / f"{len(self.members):03}-{arguments[0]}.log"
        given = {name: str(value) for name, value in (self._environment | environment).items()}
        self.members.append(Member(list(map(str, arguments)), given, log))
        return self.members[-1]


def pid_of(node):
    return int(node.split(":")[1])


def shorten_lease(seconds):
    """For an app's module to call, so that a frozen process is given up sooner."""
    from fanfold_dispatcher import sweeper

    assert seconds < sweeper.LEASE_SECONDS
    sweeper.LEASE_SECONDS = seconds
