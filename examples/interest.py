"""A fund's daily interest, paid while deposits arrive: regions, then users, then holdings.

One user has 90% of the holdings, so many batches share that user. Each batch records its exact
share of the interest, and the hook rounds each user's sum once.

`python interest.py` does the run in this process, on SQLite files that it writes here.
`python interest.py --fleet` does it on worker processes. For PostgreSQL or MariaDB, set
FANFOLD_DATABASE_URL, and point FUND_EAST_URL, FUND_WEST_URL and FUND_BOOKS_URL at three databases
that hold nothing else: the example drops and recreates its tables there.
"""

import os
import random
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from fractions import Fraction
from pathlib import Path

import sqlalchemy as sa

from fanfold import App, Cron, Rows

REGIONS = ["east", "west"]
PARTS_PER_CENT = 10_000 * 365  # cents times basis points a year is a day's interest in these parts

app = App(
    databases={
        name: os.environ.get(f"FUND_{name.upper()}_URL", f"sqlite:///fund-{name}.db")
        for name in [*REGIONS, "books"]
    }
)

regional, books = sa.MetaData(), sa.MetaData()
users = sa.Table("users", regional, sa.Column("id", sa.Integer, primary_key=True))
holdings = sa.Table(
    "holdings",
    regional,
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("user_id", sa.Integer),
    sa.Column("cents", sa.BigInteger),
    sa.Column("new_cents", sa.BigInteger, default=0),  # deposits, which earn from the next day
    sa.Column("basis_points", sa.Integer),
    sa.Index("holdings_by_user", "user_id", "id"),
)
accruals = sa.Table(
    "accruals",
    regional,
    sa.Column("run_id", sa.BigInteger, index=True),
    sa.Column("user_id", sa.Integer),
    sa.Column("parts", sa.BigInteger),
)
regions = sa.Table("regions", books, sa.Column("name", sa.String(20), primary_key=True))
ledger = sa.Table(
    "ledger",
    books,
    sa.Column("day", sa.Date, primary_key=True),
    sa.Column("user_id", sa.Integer, primary_key=True),
    sa.Column("cents", sa.BigInteger),
)


@app.job(
    schedule=Cron("0 2 * * *"),
    over=Rows(regions, db="books")
    .then(lambda region: Rows(users, db=region.name))
    .then(lambda user: Rows(holdings, where=holdings.c.user_id == user.id)),
)
def accrue(batch, ctx):
    """`ctx.db` is on the region's database."""
    _region, user = ctx.parents
    parts = sum(holding.cents * holding.basis_points for holding in batch)
    ctx.insert(accruals, {"run_id": ctx.run_id, "user_id": user.id, "parts": parts})
    # This writes back what it read. If a deposit came in between, Fanfold does the batch again.
    invested = [
        {"id": holding.id, "cents": holding.cents + holding.new_cents, "new_cents": 0}
        for holding in batch
        if holding.new_cents
    ]
    ctx.update(holdings, invested)


@accrue.on_success
def pay(ctx):
    """`ctx.db` is on the books, where the outermost source is."""
    cents = (sa.func.sum(accruals.c.parts) + PARTS_PER_CENT // 2) // PARTS_PER_CENT
    owed = sa.select(accruals.c.user_id, cents).where(accruals.c.run_id == ctx.run_id)
    day = ctx.scheduled_for.date()
    for region in REGIONS:
        with app.engine(region).connect() as db:
            sums = db.execute(owed.group_by(accruals.c.user_id)).all()
        ctx.insert(ledger, [{"day": day, "user_id": user, "cents": int(due)} for user, due in sums])


def load():
    """Make up a fund, and return the cents of interest that each user is owed for a day."""
    owed = Counter()
    for region, ids in zip(REGIONS, [range(1, 26), range(26, 51)], strict=True):
        owners = [user for user in ids for _ in range(44_100 if user == 1 else 100)]
        rows = [
            {
                "user_id": user,
                "cents": 1_000 + n * 7_919 % 900_000,
                "new_cents": 0 if n % 50 else 500,
                "basis_points": 150 + n % 200,
            }
            for n, user in enumerate(owners)
        ]
        with app.engine(region).begin() as db:
            regional.drop_all(db)
            regional.create_all(db)
            db.execute(users.insert(), [{"id": user} for user in ids])
            db.execute(holdings.insert(), rows)
        for row in rows:
            owed[row["user_id"]] += Fraction(row["cents"] * row["basis_points"], 10_000) / 365
    with app.engine("books").begin() as db:
        books.drop_all(db)
        books.create_all(db)
        db.execute(regions.insert(), [{"name": name} for name in REGIONS])
    return {user: int(exact + Fraction(1, 2)) for user, exact in owed.items()}


def balances():
    """The cents of every holding, by region and id."""
    query = sa.select(holdings.c.id, holdings.c.cents + holdings.c.new_cents)
    found = Counter()
    for region in REGIONS:
        with app.engine(region).connect() as db:
            found.update({(region, holding): cents for holding, cents in db.execute(query)})
    return found


def take_deposits(is_over):
    """Pay into the holdings that the job writes to, as an application would. Return the sums."""
    with app.engine("east").connect() as db:
        ids = db.scalars(sa.select(holdings.c.id).where(holdings.c.new_cents > 0)).all()
    deposits = Counter()
    while not is_over.wait(0.005):
        holding, cents = random.choice(ids), random.randint(1, 9_999)
        deposit = holdings.update().values(new_cents=holdings.c.new_cents + cents)
        with app.engine("east").begin() as db:
            db.execute(deposit.where(holdings.c.id == holding))
        deposits["east", holding] += cents
    return deposits


def run_on_a_fleet(day):
    environment = {"FANFOLD_DATABASE_URL": "sqlite:///fanfold.db", **os.environ}
    environment["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    command = [sys.executable, "-m", "fanfold", "--app", "interest:app"]
    roles = ["ticker", "planner --threads 2", "worker --threads 3", "worker --threads 3"]
    fleet = [subprocess.Popen(command + role.split(), env=environment) for role in roles]
    try:
        return app.trigger(accrue, slot=day, rerun=True).wait(timeout=150)
    finally:
        for process in fleet:
            process.terminate()
        for process in fleet:
            process.wait()


def main():
    owed, opening = load(), balances()
    day, is_over = datetime.now(UTC).date() - timedelta(days=1), threading.Event()
    with ThreadPoolExecutor() as threads:
        application = threads.submit(take_deposits, is_over)
        try:
            on_a_fleet = "--fleet" in sys.argv
            run = run_on_a_fleet(day) if on_a_fleet else app.run(accrue, slot=day, rerun=True)
        finally:
            is_over.set()
    deposits = application.result()

    with app.engine("books").connect() as db:
        paid = {line.user_id: line.cents for line in db.execute(ledger.select())}
    if (run.state, paid) != ("succeeded", owed):
        sys.exit(f"The ledger is wrong: {run} {run.error or ''}")
    if (closing := balances()) != opening + deposits:
        sys.exit(f"The holdings are off by {closing.total() - (opening + deposits).total()} cents.")
    print(f"{run.items_done:,} holdings earned {sum(paid.values()):,} cents.")
    print(f"{deposits.total():,} cents were deposited meanwhile, and none was lost.")
    print(f"Each of {len(paid)} users was paid the exact sum, rounded once.")


if __name__ == "__main__":
    main()
