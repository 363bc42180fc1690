"""A seeded storm of faults over a working bank, and a shop whose application never stops writing.

The seed fixes the faults' order, not their timing.

A fault counts only if it hit something: a process that owned a shard or led, a connection of such
a process, a commit's reply, or a server while shards were running. Between one fault and the next
the bank must pay out more.
"""

import random
import signal
import time
import uuid
from collections import Counter
from contextlib import ExitStack, closing
from dataclasses import dataclass

from tests import own_servers, servers
from tests.chaos import bank
from tests.chaos.application import Application
from tests.chaos.books import Books
from tests.chaos.fleet import Fleet, Member
from tests.proxy import Proxy

SERVERS = {"postgres": own_servers.Postgres, "mariadb": own_servers.MariaDB}
ROLES = [("ticker",)] * 2 + [("planner",)] * 2 + [("worker", "--threads", 3)] * 4
STUCK_SECONDS = 60
LOST_REPLY = "lost commit reply"
# In every 250 faults. The rare ones take seconds each.
MIX = {
    "SIGKILL": 35,
    "SIGSTOP": 25,
    "SIGTERM": 35,
    "cut database connections": 45,
    "cut broker connections": 20,
    "network outage": 15,
    LOST_REPLY: 63,
    "broker's queues deleted": 8,
    "broker killed and wiped": 1,
    "database killed": 2,
    "database restarted": 1,
}
# A checkpoint, a split or plan, a claim, any change to a shard or run, and a hook's effect.
COMMITS = [
    *("UPDATE tills", "UPDATE tills", "INSERT INTO fanfold_shards", "SET state=.*epoch"),
    *("UPDATE fanfold_shards", "UPDATE fanfold_runs", "INSERT INTO (closings|ticks)"),
]


@dataclass(eq=False)
class Post:
    """A place in the fleet, with its own lines to the servers. It outlasts its processes."""

    role: tuple
    databases: list[Proxy]
    broker: Proxy
    member: Member | None = None
    is_struck: bool = False  # frozen, or off the network


class Storm:
    def __init__(self, kind, ledger, broker, seed, folder, without=(), under_django=False):
        """`without` names the safeguards to take out."""
        self._without, self._under_django = without, under_django
        self._kind, self._ledger, self._broker, self._folder = kind, ledger, broker, folder
        self._seed = f"{seed} {kind} {ledger}"
        self._random = random.Random(self._seed)
        self._namespace = f"chaos-{uuid.uuid4().hex[:8]}"
        self._calls_path = f"{folder}/calls-{self._namespace}.txt"
        self._hits = Counter()
        self._cures = []  # when, and what
        self._leaving = []
        self.longest_stall = 0.0

    def run(self, faults):
        """Returns the faults by kind, and what the audit covered."""
        with ExitStack() as stack:
            self._set_up(stack)
            deck = self._deck(faults)
            while self.hits.total() < faults:
                self._wait_for_progress()
                fault = next(deck)
                while not self._strike(fault):
                    self._wait_for_progress()
            hits = self.hits
            for _, cure in self._cures:
                cure()
            self._cures = []
            self._application.stop()
            calm = time.time()
            self._wait(lambda: self._books.is_settled(calm), "runs are stuck", STUCK_SECONDS)
            self._wait(lambda: all(m.exit_code is not None for m in self._leaving), "no exit", 30)
            unclean = [member for member in self._leaving if member.exit_code]
            assert not unclean, f"SIGTERM ended these with an error: {unclean}"
            books = self._books
            checked = books.audit(calm) | books.audit_calls(self._calls_path)
            return hits, checked | self._application.audit(books.gifts(), books.fees())

    @property
    def hits(self):
        lost = sum(proxy.lost_replies for post in self._posts for proxy in post.databases)
        return self._hits + Counter({LOST_REPLY: lost})

    def _deck(self, faults):
        """Shuffled rounds of the mix, each with every kind in it, however short the storm."""
        order = random.Random(self._seed)
        size = min(faults, sum(MIX.values())) - len(MIX)
        more = [fault for fault, count in MIX.items() for _ in range(count - 1)]
        while True:
            cards = [*MIX, *order.sample(more, max(size, 0))]
            order.shuffle(cards)
            yield from cards

    def _set_up(self, stack):
        count = 2 if self._ledger == "other" else 1
        self._servers = [stack.enter_context(SERVERS[self._kind]()) for _ in range(count)]
        own_url, ledger_url = self._servers[0].url, count == 2 and self._servers[1].url
        app = bank.make_app(own_url, ledger_url, self._namespace, self._under_django)
        stack.enter_context(closing(app))
        self._books = Books(app, "ledger" if ledger_url else None, random.Random(self._seed))
        self._application = Application(self._servers[-1].url, self._seed)
        stack.enter_context(closing(self._application))
        self._books.keep_busy()
        self._posts = [
            Post(
                role,
                [stack.enter_context(Proxy(server.url)) for server in self._servers],
                stack.enter_context(Proxy(self._broker.url)),
            )
            for role in ROLES
        ]
        shared = {"FANFOLD_APP": "tests.chaos.bank:app", "FANFOLD_NAMESPACE": self._namespace}
        shared["CHAOS_CALLS"] = self._calls_path
        shared["CHAOS_WITHOUT"] = " ".join(self._without)
        shared["CHAOS_DJANGO"] = "yes" * self._under_django
        self._fleet = stack.enter_context(Fleet(self._folder, **shared))
        for post in self._posts:
            self._fill(post)
        # No window would hold an order that came before the schedule began.
        self._wait(self._books.refunded_upto, "no window has run", STUCK_SECONDS)
        self._application.start()

    def _fill(self, post):
        own, *other = post.databases
        post.member = self._fleet.start(
            *post.role,
            FANFOLD_DATABASE_URL=own.url,
            FANFOLD_BROKER_URL=post.broker.url,
            CHAOS_LEDGER_URL=other[0].url if other else "",
        )

    def _wait(self, condition, complaint, patience):
        began = time.monotonic()
        while not condition():
            now = time.monotonic()
            assert now - began < patience, f"{complaint}. {self._books.what_is_open()}"
            for due in [due for due in self._cures if due[0] <= now]:
                self._cures.remove(due)
                due[1]()
            for member in (post.member for post in self._posts):
                code = member.exit_code
                assert code is None, f"{member} ended with {code}:\n{member.output()[-9000:]}"
            time.sleep(0.03)
        return time.monotonic() - began

    def _wait_for_progress(self):
        before = self._books.paid()

        def has_paid_more():
            self._books.keep_busy()
            return self._books.paid() > before

        stall = self._wait(has_paid_more, "the bank is stuck", STUCK_SECONDS)
        self.longest_stall = max(self.longest_stall, stall)
        time.sleep(self._random.uniform(0, 0.05))  # or each fault would come just after a commit

    def _victim(self):
        """A post whose process has a shard in hand, or now and then the leader's."""
        pids = self._books.leader() if self._random.random() < 0.15 else self._books.owners()
        posts = [post for post in self._posts if post.member.pid in pids and not post.is_struck]
        return self._random.choice(posts) if posts else None

    def _strike(self, fault):
        """False if there was nothing to hit just now."""
        if not (post := self._victim()):
            return False
        choice = self._random.choice
        match fault:
            case "SIGKILL":
                post.member.kill()
                self._fill(post)
            case "SIGTERM":
                post.member.signal(signal.SIGTERM)
                self._leaving.append(post.member)
                self._fill(post)
            case "SIGSTOP":
                post.member.signal(signal.SIGSTOP)
                self._cure_later(post, lambda: post.member.signal(signal.SIGCONT))
            case "cut database connections" | "cut broker connections":
                proxy = post.broker if "broker" in fault else choice(post.databases)
                if not proxy.connections:
                    return False
                proxy.cut()
            case "network outage":
                lines = [*post.databases, post.broker]
                for proxy in lines:
                    proxy.down()
                self._cure_later(post, lambda: [proxy.up() for proxy in lines])
            case "lost commit reply":  # the proxy counts it, if such a commit comes
                commit = choice(COMMITS if post.role[0] != "ticker" else ["INTO fanfold_runs"])
                post.databases[0 if "fanfold" in commit or "epoch" in commit else -1].lose_reply(
                    commit
                )
                return True
            case "broker's queues deleted":
                servers.delete_queues(self._broker.url, self._namespace)
            case "broker killed and wiped":
                self._broker.wipe()
            case "database killed" | "database restarted":
                server = choice(self._servers)
                server.crash() if "killed" in fault else server.stop()
                server.start()
                self._books.reconnect()
        self._hits[fault] += 1
        return True

    def _cure_later(self, post, cure):
        """One in three outlasts the lease, and so comes back as a zombie."""
        is_long = self._random.random() < 1 / 3
        seconds = self._random.uniform(0.1, 1) + is_long * (bank.LEASE_SECONDS + 1)

        def recover():
            cure()
            post.is_struck = False

        post.is_struck = True
        self._cures.append((time.monotonic() + seconds, recover))
