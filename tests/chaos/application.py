"""The shop's own application, which writes all through a storm, and the audit of its books.

Each change commits with its line in a journal, so the books are known even when a server is killed
in mid-commit.
"""

import itertools
import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import sqlalchemy as sa

from tests.chaos import shop
from tests.chaos.shop import FEE, WALLETS, orders, refunds, wallets

_REST_SECONDS = 0.02
_LATEST_COMMIT_SECONDS = 8  # well past the few seconds of grace that any window gets
_MOST_WALLETS = 2 * WALLETS
# What the application does to a wallet in each state, and the state that this leaves.
_TURNS = {"live": ("lapse", "lapsed"), "lapsed": ("renewal", "live"), "closed": ("reopen", "live")}

journal = sa.Table(
    "journal",
    shop.metadata,
    sa.Column("wallet_id", sa.Integer),
    sa.Column("event", sa.String(10)),
    sa.Column("cents", sa.BigInteger),
)


class Application:
    def __init__(self, url, seed):
        self._engine = sa.create_engine(url, pool_size=8)
        self._random = random.Random(seed)
        self._new_ids = itertools.count(WALLETS)
        self._stopping = threading.Event()
        self._threads = ThreadPoolExecutor(8)
        self._clients = []
        shop.metadata.create_all(self._engine)
        with self._engine.begin() as db:
            db.execute(wallets.insert(), [{"id": n} for n in range(WALLETS)])

    def start(self):
        actions = (self._deposit, self._turn, self._order, *[self._order_and_commit_late] * 3)
        self._clients = [self._threads.submit(self._repeat, action) for action in actions]

    def stop(self):
        self._stopping.set()
        for client in self._clients:
            client.result(60)

    def close(self):
        self._stopping.set()
        self._threads.shutdown(wait=False)
        self._engine.dispose()

    def _repeat(self, action):
        while not self._stopping.wait(self._random.uniform(0, 2 * _REST_SECONDS)):
            try:
                with self._engine.begin() as db:
                    action(db)
            except (sa.exc.OperationalError, sa.exc.InterfaceError):
                self._stopping.wait(0.1)  # the server is away, or chose it to end a deadlock

    def _deposit(self, db):
        """Now and then it opens a wallet with the money."""
        cents = self._random.randrange(1, 10_000)
        if self._random.random() < 0.03 and (wallet_id := next(self._new_ids)) < _MOST_WALLETS:
            db.execute(wallets.insert(), {"id": wallet_id, "cents": cents})
        else:
            wallet_id = self._random.randrange(WALLETS)
            wallet = wallets.update().where(wallets.c.id == wallet_id)
            db.execute(wallet.values(cents=wallets.c.cents + cents))
        db.execute(journal.insert(), {"wallet_id": wallet_id, "event": "deposit", "cents": cents})

    def _turn(self, db):
        wallet_id = self._random.randrange(WALLETS)
        this = wallets.c.id == wallet_id
        event, state = _TURNS[db.scalar(sa.select(wallets.c.state).where(this).with_for_update())]
        db.execute(wallets.update().where(this).values(state=state))
        db.execute(journal.insert(), {"wallet_id": wallet_id, "event": event, "cents": 0})

    def _order(self, db):
        self._stopping.wait(0.2)
        order = {"wallet_id": self._random.randrange(WALLETS), "cents": self._random.randrange(999)}
        db.execute(orders.insert(), order)

    def _order_and_commit_late(self, db):
        self._order(db)
        self._stopping.wait(self._random.uniform(0, _LATEST_COMMIT_SECONDS))

    def audit(self, gifts, fees):
        """`gifts` has the cents of each run of a gift job, and its count of rows."""
        self._engine.dispose()  # its connections may be to a server that has been killed
        with self._engine.connect() as db:
            found, placed, refunded, lines = (
                db.execute(table.select()).all() for table in (wallets, orders, refunds, journal)
            )
        windows = Counter(refund.order_id for refund in refunded)
        wrong = [(order, windows[order.id]) for order in placed if windows[order.id] != 1]
        assert not wrong, f"{len(wrong)} of {len(placed)} orders were not met once: {wrong[:5]}"

        events, paid_in = Counter(), Counter()
        for line in lines:
            events[line.wallet_id, line.event] += 1
            paid_in[line.wallet_id] += line.cents
        for order in placed:
            paid_in[order.wallet_id] += order.cents
        closings, off = 0, {}
        for wallet in found:
            if wallet.id < WALLETS:  # so every run of a gift job has met it
                ended = events[wallet.id, "renewal"] + (wallet.state == "lapsed")
                closed = events[wallet.id, "lapse"] - ended  # each other lapse cost a fee
                owed = paid_in[wallet.id] + sum(cents for cents, _ in gifts) - closed * FEE
                closings += closed
                if wallet.cents != owed:
                    off[wallet.id] = wallet.cents - owed
        assert not off, f"{len(off)} wallets are off by these cents: {[*off.items()][:5]}"
        assert closings == fees, f"{closings} wallets were closed, and the runs counted {fees}"
        owed = paid_in.total() + sum(cents * rows for cents, rows in gifts) - fees * FEE
        total = sum(wallet.cents for wallet in found)
        assert total == owed, f"the wallets that were opened later are off by {total - owed} cents"

        kinds = Counter(line.event for line in lines)
        return {
            "deposits": kinds["deposit"],
            "renewals": kinds["renewal"],
            "closings": closings,
            "orders": len(placed),
        }
