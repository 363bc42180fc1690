"""A deployment of tests.faults.jobs on real processes, and what a test needs to watch it."""

import sqlalchemy as sa

from fanfold import status
from tests.chaos.fleet import pid_of
from tests.pipeline import bank
from tests.waiting import wait_until

LEASE_SECONDS = 3


class Site:
    def __init__(self, app, fleet, folder, ledger, rows):
        self.app = app  # has no jobs, and no broker or proxy in its way
        self.fleet = fleet
        self.folder = folder
        self.ledger = app.engine(ledger)
        self.rows = rows
        bank.fill(self.ledger, rows)
        app.store.ensure_tables()

    def start(self, workers=1, threads=2, dispatchers=True, **environment):
        """Start processes, wait until they have joined, and return the workers."""
        roles = [("worker", "--threads", threads)] * workers
        roles += [("ticker",), ("planner",)] * dispatchers
        members = [self.fleet.start(*role, **environment) for role in roles]
        self.wait_until_joined(*members)
        return members[:workers]

    def wait_until_joined(self, *members):
        def have_joined():
            assert all(member.exit_code is None for member in members)
            # A process stores its jobs after it has joined, and before it first renews its lease.
            renewed = self.query("SELECT id FROM fanfold_nodes WHERE seen_at > started_at + 0.5")
            joined = {pid_of(node.id) for node in renewed}
            return joined >= {member.pid for member in members}

        wait_until(have_joined)

    def query(self, sql):
        with self.app.engine().connect() as connection:
            return connection.execute(sa.text(sql)).all()

    def touch(self, **params):
        return self.app.trigger("touch", params)

    def recorded(self, name):
        path = self.folder / name
        return list(map(int, path.read_text().split())) if path.exists() else []

    def holder(self):
        """Wait for the worker whose batch is held open, with its rows written and locked."""
        [pid] = wait_until(lambda: self.recorded("holder"))
        return next(member for member in self.fleet.members if member.pid == pid)

    def let_go(self):
        (self.folder / "go").touch()

    def wait_for_reason(self, run, code):
        wait_until(lambda: code in [reason.code for reason in status.why(self.app.store, run.id)])

    def assert_exact(self, run, timeout=60):
        run.wait(timeout)
        assert (run.state, run.items_done) == ("succeeded", self.rows), run.error
        assert bank.touches(self.ledger) == {1: self.rows}
        assert bank.noted(self.ledger).count(f"{self.rows} rows") == 1
