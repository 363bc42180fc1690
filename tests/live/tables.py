"""Accounts and their owners, as tables and as ORM models, once for each type of key."""

import functools
import hashlib
import uuid
from datetime import datetime, timedelta

import sqlalchemy as sa
from sqlalchemy import orm
from sqlalchemy.ext.mutable import MutableDict

OWNERS = 5
_FIRST_DAY = datetime.fromisoformat("2030-01-01")


def _scattered(number):
    """Unique for each number, and in no order, so a new key can fall anywhere among the old."""
    noise = int.from_bytes(hashlib.sha256(str(number).encode()).digest()[:3])
    return noise * 100_000 + number


# The key's columns, and their values for an account's number.
KEYS = {
    "rising": ({"id": sa.Integer}, lambda n: [n]),
    "scattered": ({"id": sa.BigInteger}, lambda n: [_scattered(n) - 2**39]),
    "text": ({"id": sa.String(30)}, lambda n: [f"{'aB_é'[n % 4]}{_scattered(n)}"]),
    "uuid": ({"id": sa.Uuid}, lambda n: [uuid.uuid5(uuid.NAMESPACE_OID, str(n))]),
    "composite": ({"region": sa.String(5), "id": sa.Integer}, lambda n: ["nsw"[n % 3], n]),
    "timed": (
        {"at": sa.DateTime, "id": sa.Integer},
        lambda n: [_FIRST_DAY + timedelta(hours=n % 7), n],
    ),
}


class Tables:
    """Whatever its key, an account is known to the test by its `number`, which never changes."""

    def __init__(self, key):
        self._key_types, self._key_values = KEYS[key]
        self.metadata = sa.MetaData()
        self.owners = sa.Table(
            f"owners_{key}",
            self.metadata,
            sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
            sa.Column("cents", sa.BigInteger, nullable=False),
        )
        self.accounts = sa.Table(
            f"accounts_{key}",
            self.metadata,
            *(
                sa.Column(name, type_, primary_key=True, autoincrement=False)
                for name, type_ in self._key_types.items()
            ),
            sa.Column("number", sa.Integer, unique=True),
            sa.Column("owner_id", sa.ForeignKey(self.owners.c.id), nullable=False),
            sa.Column("tier", sa.Integer, nullable=False),
            sa.Column("state", sa.String(10), nullable=False),
            sa.Column("cents", sa.BigInteger, nullable=False),
            sa.Column("wallet", MutableDict.as_mutable(sa.JSON), nullable=False),
        )

        class Base(orm.DeclarativeBase):
            metadata = self.metadata

        class Owner(Base):
            __table__ = self.owners

        class Account(Base):
            __table__ = self.accounts
            owner = orm.relationship(Owner)

        self.Account, self.Owner = Account, Owner

    def key(self, number):
        return dict(zip(self._key_types, self._key_values(number), strict=True))

    def new_account(self, number):
        return self.key(number) | {
            "number": number,
            "owner_id": number % OWNERS,
            "tier": number % 3,
            "state": "paid" if number % 4 == 3 else "due",
            "cents": 1000 + number,
            "wallet": {"cents": number},
        }

    def fill(self, engine, numbers):
        self.metadata.create_all(engine)
        with engine.begin() as db:
            db.execute(self.accounts.delete())
            db.execute(self.owners.delete())
            db.execute(self.owners.insert(), [{"id": n, "cents": 0} for n in range(OWNERS)])
            db.execute(self.accounts.insert(), [self.new_account(n) for n in numbers])

    def read(self, engine):
        """The accounts by number, and each owner's cents."""
        with engine.connect() as db:
            accounts = {row.number: row._asdict() for row in db.execute(self.accounts.select())}
            return accounts, dict(db.execute(self.owners.select()).all())


tables_for = functools.cache(Tables)
