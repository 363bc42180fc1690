"""Runs the `fanfold` command in a process forked from one that has done the slow imports.

The tests start hundreds of them, and would otherwise spend their time importing.
"""

import faulthandler
import multiprocessing
import os
import runpy
import sys
import time

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    [
        *("fanfold", "fanfold.cli", "fanfold.web", "fanfold_shared.transport.rabbit", "uvicorn"),
        *("psycopg", "pymysql", "sqlalchemy.dialects.postgresql", "alembic.command", "pytest"),
        *("fanfold.django", "django.contrib.auth.hashers", "django.forms", "django.test.utils"),
    ]
)


def _command(arguments, environment, out, err, folder):
    for descriptor, path in enumerate((out, err), 1):
        with open(path, "ab") as file:
            os.dup2(file.fileno(), descriptor)
    faulthandler.enable(2)
    os.environ.clear()
    os.environ.update(environment)
    time.tzset()
    if folder:
        os.setsid()
        os.chdir(folder)
        sys.path.insert(0, str(folder))
    sys.argv = ["fanfold", *arguments]
    runpy.run_module("fanfold", run_name="__main__")


def fork(arguments, environment, out, err, folder=None):
    """A started `multiprocessing.Process`. Given a folder, it leads a process group there."""
    process = _FORKS.Process(target=_command, args=(arguments, environment, out, err, folder))
    process.start()
    return process


def without_settings():
    """This process's environment, apart from Fanfold's own variables."""
    return {name: value for name, value in os.environ.items() if not name.startswith("FANFOLD_")}
