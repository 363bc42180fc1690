"""The application, which writes an account just after a handler has read it."""

import threading
from typing import NamedTuple

import sqlalchemy as sa

from tests.live.tables import OWNERS

DEPOSIT = 100_000
# A batch may hold the row, or SQLite's one write lock, and is itself waiting for this write.
_NO_WAITING = {
    "postgresql": "SET lock_timeout = '20ms'",
    "mysql": "SET innodb_lock_wait_timeout = 0",
    "sqlite": "PRAGMA busy_timeout = 0",
}


class Write(NamedTuple):
    action: str  # deposit, renew, insert or delete
    number: int  # of the account whose reading sets it off

    @property
    def newcomer(self):
        """The number of the account that an insert makes, for the same owner."""
        return self.number + 100 * OWNERS


class Outsider:
    """A write that meets a lock is dropped. `made` has those that committed."""

    def __init__(self, engine, tables, writes, deposit):
        self._engine, self._tables, self._deposit = engine, tables, deposit
        self._planned = {write.number: write for write in writes}
        self._turn = threading.Lock()
        self.made = []

    def pause(self, read):
        """`read` is the numbers of the accounts that a handler has read, or its `batch.where`."""
        with self._turn:
            if not isinstance(read, list):
                with self._engine.connect() as db:
                    read = db.scalars(sa.select(self._tables.accounts.c.number).where(read)).all()
            for number in sorted(self._planned.keys() & read):
                write = self._planned.pop(number)
                try:
                    with self._engine.begin() as db:
                        db.exec_driver_sql(_NO_WAITING[db.dialect.name])
                        assert db.execute(self._statement(write)).rowcount
                except sa.exc.OperationalError as error:
                    assert "lock" in str(error.orig).lower()
                else:
                    self.made.append(write)

    def _statement(self, write):
        accounts, owners = self._tables.accounts, self._tables.owners
        this = accounts.c.number == write.number
        match write.action, self._deposit:
            case "insert", _:
                return accounts.insert().values(self._tables.new_account(write.newcomer))
            case "delete", _:
                return accounts.delete().where(this)
            case "renew", _:
                return accounts.update().where(this).values(state="renewed")
            case "deposit", "cents":
                return accounts.update().where(this).values(cents=accounts.c.cents + DEPOSIT)
            case "deposit", "wallet":
                return accounts.update().where(this).values(wallet={"cents": DEPOSIT})
            case "deposit", "owner":
                owner = owners.update().where(owners.c.id == write.number % OWNERS)
                return owner.values(cents=owners.c.cents + DEPOSIT)

    def replay(self, accounts, owners):
        """Make the same writes to plain dicts."""
        for write in self.made:
            match write.action, self._deposit:
                case "insert", _:
                    accounts[write.newcomer] = self._tables.new_account(write.newcomer)
                case "delete", _:
                    del accounts[write.number]
                case "renew", _:
                    accounts[write.number]["state"] = "renewed"
                case "deposit", "cents":
                    accounts[write.number]["cents"] += DEPOSIT
                case "deposit", "wallet":
                    accounts[write.number]["wallet"] = {"cents": DEPOSIT}
                case "deposit", "owner":
                    owners[write.number % OWNERS] += DEPOSIT
