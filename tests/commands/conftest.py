import urllib.error
import urllib.request
from contextlib import ExitStack

import pytest

from tests.pipeline import bank
from tests.processes import Processes

APP = "tests.commands.jobs:app"
ROWS = 2_000


@pytest.fixture
def make_fleet(tmp_path, namespace):
    with ExitStack() as stack:

        def make(database_url=None, broker_url=None, app=APP, fresh=False):
            processes = Processes(app, tmp_path, database_url, broker_url, namespace, fresh=fresh)
            return stack.enter_context(processes)

        yield make


@pytest.fixture
def alone(make_fleet):
    """No URL is set."""
    processes = make_fleet()
    bank.fill(processes.engine, ROWS)
    return processes


@pytest.fixture
def fleet(make_fleet, new_database):
    processes = make_fleet(new_database("postgres"))
    bank.fill(processes.engine, ROWS)
    return processes


def busy_pids(processes):
    """Of the processes in which a handler has been called."""
    return {int(file.name.partition("-")[2]) for file in processes.folder.glob("busy-*")}


def get(port, path="/healthz", headers=()):
    """The status and the text, or no status while the port is closed."""
    request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", headers=dict(headers))
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with direct.open(request, timeout=30) as answer:
            return answer.status, answer.read().decode()
    except urllib.error.HTTPError as refusal:
        return refusal.code, refusal.read().decode()
    except OSError:
        return None, ""
