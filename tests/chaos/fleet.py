"""Processes that run the `fanfold` command, for a test to kill, freeze and replace."""

import os
import signal
from pathlib import Path

from tests.forks import fork, without_settings


class Member:
    def __init__(self, arguments, environment, log):
        self.arguments = arguments
        self.log = log
        self._process = fork(arguments, without_settings() | environment, log, log)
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
