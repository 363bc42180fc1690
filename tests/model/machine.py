"""One run on the real store, with real attempts, stepped in whatever order Hypothesis likes.

No thread runs. A hand is a thread that believes that it owns a shard, and it goes on believing so
after its lease has expired or its run was cancelled, until the store refuses one of its writes.
"""

import uuid
from collections import Counter
from dataclasses import dataclass
from functools import cache
from unittest import mock

import sqlalchemy as sa
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from fanfold import Permanent, Range, Retry
from fanfold_shared.model import lanes
from fanfold_shared.model.errors import ClaimLost, Unreachable
from fanfold_shared.model.states import OPEN
from fanfold_shared.runtime import consumer
from fanfold_shared.runtime.node import Node
from fanfold_shared.runtime.run_cache import OpenRuns
from fanfold_shared.store import leases, registry
from fanfold_shared.store.core import Store
from fanfold_shared.store.scheduling import triggers
from fanfold_shared.store.work import claiming, control, settle, shards, traffic
from fanfold_shared.store.work.shards import Child, Claim, Owner
from fanfold_workers import endings
from fanfold_workers.attempt import Assignment, Attempt, Offer, recover_receipt
from fanfold_workers.sql.effects import Effects

ROWS = 24
ON_SUCCESS = -1  # its entry in the ledger
RETRY = Retry(attempts=2, backoff=0, hold_for=0)
LANES = {lanes.PLAN: 1, lanes.for_queue("default"): 2}

ledger = sa.Table(
    "ledger", sa.MetaData(), sa.Column("run", sa.Integer, index=True), sa.Column("item", sa.Integer)
)
SHARDS = sa.text("SELECT * FROM fanfold_shards WHERE run_id = :run ORDER BY id")

picks = st.integers(0, 11)
sizes = st.integers(1, 6)
rarely = st.sampled_from([False, False, False, True])


def define_job(app, writes_to):
    ledger.create(app.engine(writes_to))

    @app.job(over=Range(0, ROWS), writes_to=writes_to, retry=RETRY)
    def post(batch, ctx):
        ctx.db.execute(ledger.insert(), [{"run": ctx.run_id, "item": item} for item in batch])
        ctx.add("sum", sum(batch))

    @post.on_success
    def close(ctx):
        assert ctx.counters["sum"] == sum(range(ROWS))
        ctx.db.execute(ledger.insert(), {"run": ctx.run_id, "item": ON_SUCCESS})

    return post


class Messages:
    """A transport that delivers nothing by itself."""

    problem = None

    def __init__(self):
        self.published = []
        self.lanes = {}

    def publish(self, lane, shard_ids):
        self.published += shard_ids
        self.lanes |= dict.fromkeys(shard_ids, lane)

    def notify(self, topic):
        pass

    def listen(self, on_nudge):
        pass


@dataclass(eq=False)
class Hand:
    node: Node
    claim: Claim
    is_zombie: bool = False
    assignment: Assignment | None = None  # made at first use, when it also takes the receipt
    receipt: object = None


def pick(among, number):
    return among[number % len(among)]


def has(what):
    return precondition(lambda self: getattr(self, what))


def while_in(*states):
    return precondition(lambda self: self.state in states)


class OneRun(RuleBasedStateMachine):
    def __init__(self, app, job, seen):
        super().__init__()
        self.seen = seen  # counts what happened, to show that the search reaches it
        self.job = job
        self.ledger_engine = app.engine(job.options.writes_to)
        self.messages = Messages()
        self.spy = mock.patch.object(settle.on_run_end, "of_run", wraps=settle.on_run_end.of_run)
        self.on_ending = self.spy.start()
        self.store = Store(app.deployment.databases.own, uuid.uuid4().hex, self.messages)
        self.nodes = [Node(app.deployment, self.store, {job.name: job}) for _ in range(2)]
        for node in self.nodes:
            node.lanes = LANES
            node.join()
        stored = registry.find(self.store, job.name)
        self.job_id = stored.id
        self.run_id = triggers.trigger(self.store, stored, triggers.Request())
        self.hands = []
        self.rows_in = cache(self.rows_in)
        # The model.
        self.posted = Counter()
        self.state = "running"
        self.endings = 0
        self.is_sound = True

    @property
    def queued(self):
        return [shard.id for shard in traffic.queued(self.store, LANES)]

    @property
    def zombies(self):
        return [hand for hand in self.hands if hand.is_zombie]

    @property
    def workers(self):
        return [hand for hand in self.hands if hand.claim.row.kind != "plan"]

    @initialize(rows=st.integers(4, ROWS))
    def begin(self, rows):
        claim = self.answer(self.messages.published[0], self.nodes[0])
        self.run = OpenRuns(self.nodes[0]).open(claim)
        self.walk = self.run.walk(self.run.source(claim))
        self.hold(self.nodes[0], claim)
        self.advance(self.hands[0], rows)
        self.deliver(self.queued[0], self.nodes[1])

    # What owners do.

    @rule(shard=picks, node=picks, reply_lost=rarely)
    def claim(self, shard, node, reply_lost):
        self.sweep()
        if queued := self.queued:
            hand = self.deliver(pick(queued, shard), pick(self.nodes, node))
            if hand and reply_lost:
                self.hands.remove(hand)

    @has("hands")
    @rule(message=st.integers(0, 50), node=picks)
    def deliver_again(self, message, node):
        shard_id = pick(self.messages.published, message)
        was_queued = shard_id in self.queued
        hand = self.deliver(shard_id, pick(self.nodes, node))
        assert was_queued or not hand
        self.seen["duplicate delivery"] += not hand

    @has("hands")
    @rule(hand=picks, rows=sizes)
    def checkpoint(self, hand, rows):
        self.advance(pick(self.hands, hand), rows)

    @has("hands")
    @rule(hand=picks, rows=sizes, notices=st.booleans())
    def lose_commit_reply(self, hand, rows, notices):
        """An owner that does not notice tries the same step again."""
        hand = pick(self.hands, hand)
        self.advance(hand, rows, reply_lost=True)
        if hand in self.hands and not notices:
            self.advance(hand, rows)
        if hand in self.hands:
            self.act(hand, self.release)

    @has("zombies")
    @rule(hand=picks, rows=sizes)
    def zombie_writes(self, hand, rows):
        self.advance(pick(self.zombies, hand), rows)

    @has("workers")
    @rule(hand=picks, keep=sizes, rows=sizes, reply_lost=rarely)
    def split(self, hand, keep, rows, reply_lost):
        self.act(pick(self.workers, hand), self.give_away, keep, rows, reply_lost)

    @has("workers")
    @rule(hand=picks)
    def hand_back(self, hand):
        self.act(pick(self.workers, hand), self.leave)

    @has("workers")
    @rule(hand=picks, error=st.sampled_from([Permanent, ValueError]))
    def fail_a_row(self, hand, error):
        self.act(pick(self.workers, hand), self.leave, error())

    # What the sweeper and the leases do.

    @has("hands")
    @rule(node=picks, taken_over=st.booleans())
    def expire(self, node, taken_over):
        node = pick(self.nodes, node)
        leases.bury(self.store, node.id, silence=-1)
        node.join()
        for hand in self.hands:
            hand.is_zombie |= hand.node is node
        if taken_over:
            self.sweep()
            for shard_id in self.queued:
                self.deliver(shard_id, pick(self.nodes, shard_id - self.messages.published[0]))

    def sweep(self):
        for node in self.nodes:
            held = {(hand.claim.id, hand.claim.row.epoch) for hand in self.hands}
            if orphans := leases.owned_by(self.store, node.id) - held:
                leases.disown(self.store, orphans)
        # Only a run that asked to be woken, so that a forgotten one shows as stuck.
        for run in traffic.waking(self.store, 1):
            settle.settle(self.store, run.job_id, run.id)

    # What operators do.

    @while_in("running")
    @rule(action=st.sampled_from(["pause", "cancel"]), undo=st.booleans())
    def stop(self, action, undo):
        getattr(control, action)(self.store, self.run_id)
        self.seen[action] += 1
        if action == "pause":
            self.state = "paused"
        else:
            self.state = "cancelled"
            self.endings += 1
            for hand in self.hands:
                hand.is_zombie = True
        if undo:
            self.go_on()

    @while_in("paused", "cancelled", "failed")
    @rule()
    def go_on(self):
        action = "resume" if self.state == "paused" else "retry"
        getattr(control, action)(self.store, self.run_id)
        self.seen[action] += 1
        self.state = "running"

    # What must hold after every step.

    @invariant()
    def keeps_its_promises(self):
        self.is_sound = False
        with self.ledger_engine.connect() as connection:
            entries = sa.select(ledger.c.item).where(ledger.c.run == self.run_id)
            posted = Counter(connection.scalars(entries))
        assert max(posted.values(), default=1) == 1, f"done twice: {posted}"
        assert posted == self.posted
        done = posted.keys() - {ON_SUCCESS}
        self.check_ranges(done)
        self.check_ending(done)
        self.is_sound = True

    def check_ranges(self, done):
        with self.store.reading() as connection:
            rows = connection.execute(SHARDS, {"run": self.run_id}).all()
        covered, recorded = [], set()
        for shard in rows:
            if shard.kind == "work":
                covered += self.rows_in(shard.after, shard.upto)
                if shard.cursor is not None:
                    recorded.update(self.rows_in(shard.after, shard.cursor))
            elif shard.kind == "plan" and shard.state in (*OPEN, "cancelled"):
                covered += self.rows_in(shard.cursor, shard.upto)
        assert sorted(covered) == list(range(ROWS)), "the shards have a gap or an overlap"
        totals = control.totals_of(self.store, self.run_id)
        assert totals.done <= len(done)
        assert recorded <= done
        if not self.job.options.writes_to or self.state == "succeeded":  # a receipt may be ahead
            counted = totals.done, totals.counters.get("sum", 0)
            assert counted == (len(done), sum(done)), "the totals are off"

    def check_ending(self, done):
        state = control.find(self.store, self.run_id).state
        if self.state == "running" and state in ("succeeded", "failed"):
            self.state = state
            self.endings += 1
        assert (state, self.on_ending.call_count) == (self.state, self.endings)
        if state == "succeeded" or ON_SUCCESS in self.posted:
            assert done == set(range(ROWS))
        assert state != "succeeded" or ON_SUCCESS in self.posted

    def teardown(self):
        try:
            self.finish_run()
        finally:
            self.spy.stop()

    def finish_run(self):
        """Whatever came before, the run can be finished, and then nothing changes it."""
        if not self.is_sound or not hasattr(self, "walk"):
            return
        for _ in range(10 * ROWS):
            if self.state == "succeeded":
                break
            if self.state != "running":
                self.go_on()
            self.sweep()
            for shard_id in self.queued:
                self.deliver(shard_id, self.nodes[0])
            while owners := [hand for hand in self.hands if not hand.is_zombie]:
                self.advance(owners[0], ROWS)
            self.keeps_its_promises()
        assert self.state == "succeeded", "the run is stuck"
        for hand in self.zombies:
            self.advance(hand, ROWS)
        assert not self.deliver(self.messages.published[-1], self.nodes[0])
        settle.settle(self.store, self.job_id, self.run_id)
        self.keeps_its_promises()

    # The steps that rules share.

    def rows_in(self, after, upto):
        return self.walk.read(after, upto, ROWS, None).items

    def deliver(self, shard_id, node):
        return self.hold(node, self.answer(shard_id, node))

    def answer(self, shard_id, node):
        lane = self.messages.lanes[shard_id]
        return claiming.claim(self.store, lane, shard_id, Owner(node.id, 0))

    def hold(self, node, claim):
        if claim is None:
            return None
        rivals = [hand for hand in self.hands if hand.claim.id == claim.id]
        assert all(hand.is_zombie for hand in rivals), "a shard has two owners"
        self.seen["takeover"] += bool(rivals)
        self.hands.append(Hand(node, claim))
        return self.hands[-1]

    def act(self, hand, action, *arguments):
        """Have a hand do something, and drop it if the store says that it owns nothing."""
        try:
            if hand.claim.row.kind != "plan" and not hand.assignment:
                hand.assignment = Assignment.of(hand.node, self.run, hand.claim, Effects(), bool)
                hand.claim.progress, hand.receipt, *_ = recover_receipt(hand.node, hand.claim)
            action(hand, *arguments)
        except ClaimLost:
            self.seen["zombie refused"] += hand.is_zombie
            self.hands.remove(hand)

    def release(self, hand):
        consumer.release(hand.node, hand.claim)
        self.hands.remove(hand)

    def finish(self, hand):
        following = endings.finish(hand.node, hand.claim, go_on=hand.claim.row.kind == "work")
        assert self.state == "running" or not following, "a stopped run gave out a shard"
        self.hands.remove(hand)
        self.hold(hand.node, following)

    def advance(self, hand, rows, reply_lost=False):
        step = self.plan if hand.claim.row.kind == "plan" else self.do_batch
        self.act(hand, step, rows, reply_lost)

    def give_away(self, hand, keep, rows, reply_lost):
        claim = hand.claim
        if claim.row.kind != "work" or len(self.rows_in(claim.progress.cursor, claim.upto)) <= keep:
            return
        [kept] = self.walk.cut(claim.progress.cursor, claim.upto, keep, 1)
        size = claim.progress.done + kept.rows
        children = [Child(p.upto, p.rows) for p in self.walk.cut(kept.upto, claim.upto, rows, ROWS)]
        with settle.settling(self.store, self.job_id, self.run_id) as (change, _):
            shards.shrink(change, claim, kept.upto, size, children, "split")
        self.seen["split"] += 1
        if reply_lost:
            self.release(hand)
        else:
            claim.upto, claim.size = kept.upto, size

    def leave(self, hand, error=None):
        """Hand the shard back, or with an error blame the row just past its cursor."""
        claim, walk = hand.claim, hand.assignment.walk
        page = walk.read(claim.progress.cursor, claim.upto, 1, None)
        if not page.items:
            return self.finish(hand)
        if error:
            upto = page.position(1)
            culprit = endings.Culprit(upto, 1, page.label(0), page.is_last or upto == claim.upto)
            endings.isolate(hand.node, claim, walk, culprit, error, RETRY)
            self.seen["set-aside"] += isinstance(error, Permanent)
        else:
            endings.hand_back(hand.node, claim)
            self.seen["hand-back"] += 1
        self.hands.remove(hand)

    def plan(self, hand, rows, reply_lost):
        claim = hand.claim
        pieces = self.walk.cut(claim.progress.cursor, claim.upto, rows, 2)
        is_last = not pieces or pieces[-1].upto == claim.upto
        with settle.settling(self.store, self.job_id, self.run_id) as (change, _):
            if pieces:
                progress = shards.plan(change, claim, [Child(p.upto, p.rows) for p in pieces])
            else:
                shards.close(change.connection, claim)
        if is_last:
            self.hands.remove(hand)
        elif not reply_lost:
            claim.progress = progress

    def do_batch(self, hand, rows, reply_lost):
        attempt = Attempt(hand.assignment, hand.claim, hand.receipt, Offer(rows))
        commit = attempt.transaction.commit

        def watched_commit():
            commit()
            is_hook = hand.claim.row.kind != "work"
            self.posted.update([ON_SUCCESS] if is_hook else attempt.batch.for_handler)
            if reply_lost:
                self.seen["lost commit reply"] += 1
                raise Unreachable("the reply was lost")

        attempt.transaction.commit = watched_commit
        outcome = attempt.run()
        hand.claim.progress, hand.receipt = outcome.progress, outcome.receipt
        if outcome.failure and not isinstance(outcome.failure.error, Unreachable):
            raise outcome.failure.error
        if outcome.is_last:
            self.finish(hand)
