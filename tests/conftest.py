import os
import uuid
from contextlib import ExitStack, closing

import pytest

from fanfold import App
from fanfold.hosting.process import Process
from tests import servers
from tests.waiting import wait_until


def pytest_configure(config):
    # Found once, before xdist starts its processes, so that they share any container.
    for server in servers.LOCAL:
        os.environ[servers.variable(server)] = servers.find(server) or ""


def pytest_terminal_summary(terminalreporter):
    for server in servers.LOCAL:
        if not servers.find(server):
            terminalreporter.write_line(
                f"Left out the tests for which there is {servers.absence(server)}."
            )


@pytest.fixture(autouse=True)
def no_settings_from_the_shell(monkeypatch):
    for name in list(os.environ):
        if name.startswith("FANFOLD_") and not name.startswith("FANFOLD_TEST_"):
            monkeypatch.delenv(name)


@pytest.fixture
def new_database(tmp_path):
    """Call with "sqlite", "postgres" or "mariadb" for the URL of an empty database."""
    with ExitStack() as stack:
        yield lambda kind: stack.enter_context(servers.empty_database(kind, tmp_path))


@pytest.fixture(params=["sqlite", "postgres", "mariadb"])
def kind(request):
    return request.param


@pytest.fixture
def database_url(kind, new_database):
    return new_database(kind)


@pytest.fixture
def namespace():
    return f"test-{uuid.uuid4().hex[:12]}"


@pytest.fixture
def broker_url(namespace):
    url = servers.require("rabbitmq")
    yield url
    servers.delete_queues(url, namespace)


@pytest.fixture
def make_app(namespace):
    """Like `App`, in this test's namespace, and closed afterwards."""
    with ExitStack() as stack:

        def make(*args, **kwargs):
            return stack.enter_context(closing(App(*args, **{"namespace": namespace, **kwargs})))

        yield make


@pytest.fixture
def app(database_url, make_app):
    """An app with no broker, on each database in turn."""
    return make_app(database_url)


@pytest.fixture
def steady_planner(monkeypatch):
    """For tests of what is planned, which a busy machine's slow queries would otherwise change."""
    for name in ("_QUICK_SECONDS", "_SPARSE_ROW_SECONDS", "_TURN_SECONDS"):
        monkeypatch.setattr(f"fanfold_dispatcher.planner.{name}", 60)


@pytest.fixture
def start_fleet():
    """Call with an app, once its jobs are defined, to run every role on threads of this process."""
    with ExitStack() as stack:

        def start(app, threads=4, queues=("default",), ticker=True, planner=True):
            process = Process(app.deployment)
            if ticker:
                process.add_ticker()
            if planner:
                process.add_planner()
            if threads:
                process.add_worker(threads, queues)
            stack.enter_context(process)
            wait_until(process.node.joined.is_set)
            return process

        yield start
