"""Keeps the bank and the shop busy, and audits the bank. Its connections go through no proxy."""

import time
from collections import Counter
from itertools import pairwise

import sqlalchemy as sa

from tests.chaos import bank, scoring, shop
from tests.chaos.fleet import pid_of

OPEN_RUNS = sa.text(
    "SELECT r.id, j.name, r.state, r.created_at FROM fanfold_runs r "
    "JOIN fanfold_jobs j ON j.id = r.job_id WHERE r.state IN ('waiting', 'running', 'paused')"
)
WINDOW_RUNS = (
    "FROM fanfold_runs r JOIN fanfold_jobs j ON j.id = r.job_id "
    f"WHERE j.name = '{shop.WINDOW_JOB}' AND r.state = 'succeeded'"
)
OPEN_SHARDS = sa.text(
    "SELECT id, run_id, kind, state, owner, epoch, attempts, crashes, error FROM fanfold_shards "
    "WHERE state NOT IN ('closed', 'done')"
)


class Books:
    def __init__(self, app, ledger, random):
        self._app = app
        self._ledger = app.engine(ledger)
        self._random = random
        self._interest = {}  # by run
        self._gifts = {}  # likewise
        self._fee_runs = []
        self._scoring_runs = []
        bank.open_accounts(self._ledger)
        scoring.open_loans(self._ledger)

    def own(self, query):
        return read(self._app.engine(), sa.text(query) if isinstance(query, str) else query)

    def reconnect(self):
        self._app.deployment.databases.close()

    def keep_busy(self):
        """Give each branch a run that is going, and one that waits. Give the other jobs one."""
        going = Counter(run.name for run in self.own(OPEN_RUNS)) if self._interest else Counter()
        for branch in bank.BRANCHES:
            if going[branch] < 2:
                self._trigger(branch)
        for job in (name for name in self._app.deployment.jobs if name.startswith("gift_")):
            if not going[job]:
                cents = self._random.randrange(1, 2**32)
                self._gifts[self._app.trigger(job, {"cents": cents}).id] = cents
        if not going[shop.FEE_JOB]:
            self._fee_runs.append(self._app.trigger(shop.FEE_JOB).id)
        if not going[scoring.JOB]:
            self._scoring_runs.append(self._app.trigger(scoring.JOB).id)

    def _trigger(self, branch):
        interest = self._random.randrange(1, 2**32)
        self._interest[self._app.trigger(branch, {"interest": interest}).id] = interest

    def paid(self):
        return sum(till.paid for till in read(self._ledger, bank.tills.select()))

    def owners(self):
        """The process id of each running shard's owner."""
        running = self.own("SELECT owner FROM fanfold_shards WHERE state = 'running'")
        return {pid_of(shard.owner) for shard in running}

    def leader(self):
        leaders = self.own("SELECT node FROM fanfold_leaders WHERE node <> ''")
        return {pid_of(leader.node) for leader in leaders}

    def is_settled(self, moment):
        """Whether every run that was asked for, and every slot up to this moment, has ended."""
        latest = read(self._ledger, sa.select(sa.func.max(bank.ticks.c.second)))[0][0] or 0
        return min(latest, self.refunded_upto()) >= moment and not any(
            run.name != "tick" or run.id <= self._last_tick(moment)
            for run in self.own(OPEN_RUNS)
            if run.name != shop.WINDOW_JOB  # whose runs end in order
        )

    def refunded_upto(self):
        return (self.own(f"SELECT max(r.window_end) {WINDOW_RUNS}")[0][0] or 0) / 1e6

    def gifts(self):
        """The cents of each run of a gift job, and its count of rows."""
        return [(cents, self._app.get_run(run).items_done) for run, cents in self._gifts.items()]

    def fees(self):
        return sum(self._app.get_run(run).items_done for run in self._fee_runs)

    def audit_calls(self, path):
        return scoring.audit(self._ledger, self._scoring_runs, path)

    def _last_tick(self, moment):
        query = f"SELECT max(id) FROM fanfold_runs WHERE slot <= {int(moment * 1e6)}"
        return self.own(query)[0][0] or 0

    def what_is_open(self):
        rows = [*self.own(OPEN_RUNS)[:20], *self.own(OPEN_SHARDS)]
        return "\n".join([f"At {time.time():.0f}:", *map(str, rows)])

    def audit(self, moment):
        """Check everything up to this moment, and return what was checked."""
        unhappy = (
            "SELECT r.* FROM fanfold_runs r JOIN fanfold_jobs j ON j.id = r.job_id "
            "WHERE r.state IN ('failed', 'cancelled') "
            f"OR r.state = 'skipped' AND j.name <> '{shop.WINDOW_JOB}'"  # it merges its slots
        )
        aside = [shard for shard in self.own(OPEN_SHARDS) if shard.state == "failed"]
        assert not aside, f"rows were set aside: {aside}"
        assert not self.own(unhappy), f"runs did not succeed: {self.own(unhappy)}"

        owed, closings = Counter(), []
        for run_id, interest in self._interest.items():
            run, paid = self._app.get_run(run_id), interest * bank.ACCOUNTS
            totals = run.state, run.items_done, run.items_failed, run.counters["paid"]
            assert totals == ("succeeded", bank.ACCOUNTS, 0, paid), f"{run} has {totals}"
            owed[run.job] += interest
            closings.append((run_id, paid))
        accounts = read(self._ledger, bank.accounts.select())
        wrong = [account for account in accounts if account.balance != owed[account.branch]]
        assert not wrong, f"{len(wrong)} balances are not {dict(owed)}: {wrong[:5]}"
        tills = dict(read(self._ledger, bank.tills.select()))
        assert tills == {branch: owed[branch] * bank.ACCOUNTS for branch in owed}, tills
        closed = sorted(map(tuple, read(self._ledger, bank.closings.select())))
        assert closed == sorted(closings), "on_success did not commit once for each run"

        ticks = sorted(tick.second for tick in read(self._ledger, bank.ticks.select()))
        ticks = [second for second in ticks if second <= moment]
        steps = Counter(round(later - earlier, 3) for earlier, later in pairwise(ticks))
        assert set(steps) == {1}, f"slots were missed or repeated; seconds between them: {steps}"
        assert moment - ticks[-1] <= 1

        origins = Counter(shard.origin for shard in self.own("SELECT origin FROM fanfold_shards"))
        return {
            "runs": len(closings),
            "rows": len(closings) * bank.ACCOUNTS,
            "slots": len(ticks),
            "shards from live splits": origins["split"],
            "shards claimed again": len(self.own("SELECT id FROM fanfold_shards WHERE epoch > 1")),
        }


def read(engine, query):
    with engine.connect() as connection:
        return connection.execute(query).all()
