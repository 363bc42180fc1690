import compileall
import gc
import logging
import os
import tempfile
import uuid
from contextlib import ExitStack, closing
from pathlib import Path

import certifi
import pytest

from fanfold import App
from fanfold.hosting.process import Process
from tests import servers
from tests.spare_databases import SpareDatabases
from tests.waiting import wait_until

LONG = ("chaos", "commands", "faults", "gentle", "live", "manual", "transport")


def trust_one_authority(config):
    """PyMySQL would parse every public certificate for each connection, which takes 30 ms."""
    folder = tempfile.TemporaryDirectory(prefix="fanfold-")
    config.add_cleanup(folder.cleanup)
    first, end, _ = certifi.contents().partition("-----END CERTIFICATE-----\n")
    path = Path(folder.name, "authority.pem")
    path.write_text(first + end)  # httpx refuses an empty file
    os.environ["SSL_CERT_FILE"] = str(path)


def pytest_configure(config):
    config.addinivalue_line("markers", "unmigrated: `database_url` starts without Fanfold's tables")
    config.addinivalue_line("markers", "conditions: what a test in a browser must run under")
    # Found once, before xdist starts its processes, so that they share any container.
    for server in servers.LOCAL:
        os.environ[servers.variable(server)] = servers.find(server) or ""
    trust_one_authority(config)
    # Where Python is told to write no bytecode, each new process would compile the source again.
    for folder in ("fanfold", "dispatcher", "workers", "shared"):
        compileall.compile_dir(config.rootpath / folder, quiet=2)
    gc.set_threshold(20_000)


def pytest_collection_modifyitems(items):
    """Long files go first, so that the last process to finish is not left with one."""
    items.sort(key=lambda item: item.path.parent.name not in LONG)


def pytest_collection_finish():
    gc.freeze()  # or each full collection would scan every module and test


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


@pytest.fixture(autouse=True)
def log_levels_are_put_back():
    """A command that is run in this process sets them for good."""
    levels = {logger: logger.level for logger in map(logging.getLogger, (None, "fanfold"))}
    yield
    for logger, level in levels.items():
        logger.setLevel(level)


@pytest.fixture(scope="session")
def spare_databases(tmp_path_factory):
    with closing(SpareDatabases(tmp_path_factory.mktemp("spare"))) as spares:
        yield spares


@pytest.fixture
def new_database(tmp_path, spare_databases):
    """Call with "sqlite", "postgres" or "mariadb" for the URL of an empty database.

    With `migrated=True` it has Fanfold's tables already, which saves much time.
    """
    with ExitStack() as stack:

        def new(kind, migrated=False):
            return stack.enter_context(spare_databases.borrow(kind, tmp_path, migrated))

        yield new


@pytest.fixture(params=["sqlite", "postgres", "mariadb"])
def kind(request):
    return request.param


@pytest.fixture
def database_url(request, kind, new_database):
    return new_database(kind, migrated=not request.node.get_closest_marker("unmigrated"))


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
