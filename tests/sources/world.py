"""The least that a walk needs around it, and ways to drive one as planners and workers do."""

from contextlib import ExitStack, contextmanager
from itertools import pairwise

import sqlalchemy as sa
from sqlalchemy.orm import Session

from fanfold_shared.sources import Walk


class Transaction(ExitStack):
    locks_rows = has_changed_parents = False

    def __init__(self, world, writes=True):
        super().__init__()
        self.world, self.writes, self.connection, self.session = world, writes, None, None

    def writes_to(self, db):
        return self.writes

    def connection_on(self, db):
        if self.connection is None:
            self.connection = self.enter_context(self.world.engines[db].begin())
        return self.connection

    def session_on(self, db):
        if self.session is None:
            self.session = self.enter_context(Session(self.connection_on(db)))
        return self.session


class World:
    def __init__(self, engine=None):
        self.engine, self.engines = engine, {None: engine}
        self.metadata, self.chunks, self.workers = sa.MetaData(), {}, 3

    def reading(self, db):
        return self.engines[db].connect()

    def stored_chunk(self, scope, number):
        return self.chunks[scope][number] if scope in self.chunks else None

    def store_chunks(self, scope, chunks):
        self.chunks.setdefault(scope, list(chunks))

    def worker_count(self):
        return self.workers

    def table(self, name, *parts, rows=()):
        table = sa.Table(name, self.metadata, *parts)
        table.create(self.engine)
        if rows := [dict(zip(table.c.keys(), row, strict=True)) for row in rows]:
            self.execute(table.insert(), rows)
        return table

    def execute(self, statement, parameters=None):
        with self.engine.begin() as connection:
            statement = sa.text(statement) if isinstance(statement, str) else statement
            result = connection.execute(statement, parameters)
            return result.all() if result.returns_rows else result.rowcount

    @contextmanager
    def statements(self):
        seen = []

        def note(connection, cursor, statement, parameters, context, many):
            seen.append((statement, parameters))

        sa.event.listen(self.engine, "before_cursor_execute", note)
        yield seen
        sa.event.remove(self.engine, "before_cursor_execute", note)

    def read(self, walk, after=None, upto=None, size=100):
        with Transaction(self) as txn:
            return walk.read(after, upto, size, txn)

    def pages(self, source, after=None, upto=None, size=100):
        walk = Walk(source, self)
        for _ in range(5000):
            page = self.read(walk, after, upto, size)
            yield page
            if page.is_last:
                return
            after = page.position(len(page.items))
        raise AssertionError("the walk does not end")

    def items(self, source, after=None, upto=None, size=100):
        return [item for page in self.pages(source, after, upto, size) for item in page.items]

    def plan(self, source, rows, count=8, after=None, upto=None, delegate=True):
        """The ranges that planners would hand to workers, in order."""
        walk, shards = Walk(source, self), []
        while pieces := walk.cut(after, upto, rows, count, delegate):
            assert len(pieces) <= count
            for piece in pieces:
                if piece.needs_planning:
                    shards += self.plan(source, rows, count, after, piece.upto)
                else:
                    shards.append((after, piece.upto))
                after = piece.upto
            if after == upto:
                break
        return shards

    def run(self, source, rows=50, size=7):
        shards = self.plan(source, rows)
        return [item for shard in shards for item in self.items(source, *shard, size)]

    def run_at_random(self, source, random):
        """Any mix of cuts, delegations, short batches, rollbacks and takeovers."""
        ranges, done = [(None, None)], []
        while ranges:
            after, upto = ranges.pop(random.randrange(len(ranges)))
            walk = Walk(source, self)
            while True:
                action = random.random()
                if action < (0.8 if after is upto is None else 0.15):
                    rows, count = random.choice([1, 2, 5, 20, 60]), random.choice([1, 2, 3, 7])
                    pieces = walk.cut(after, upto, rows, count, random.random() < 0.5)
                    if not pieces:
                        break
                    ends = [piece.upto for piece in pieces]
                    assert len(ends) <= count and upto not in ends[:-1]
                    assert not (pieces[0].needs_planning and ends == [upto])
                    ends += [] if ends[-1] == upto else [upto]
                    ranges += pairwise(ends)
                    upto = ends[0]
                elif action < 0.2:
                    walk = Walk(source, self)
                else:
                    page = self.read(walk, after, upto, random.choice([1, 3, 10, 50]))
                    if random.random() < 0.1:
                        continue
                    count = len(page.items)
                    if count and random.random() < 0.3:
                        count = random.choice(page.group_ends or range(1, count + 1))
                    done += [(page.parents, item) for item in page.items[:count]]
                    if page.is_last and count == len(page.items):
                        break
                    after = page.position(count)
        return done


def pk(name="id", kind=sa.Integer):
    return sa.Column(name, kind, primary_key=True, autoincrement=False)


def ids(items):
    return sorted(item.id for item in items)


def marked(world, name, *columns, rows):
    """A table with one more column, for `hit`."""
    return world.table(name, *columns, sa.Column("hit", sa.Integer), rows=[(*r, 0) for r in rows])


def hit(world, table, where):
    """The ids of the rows that an UPDATE with this condition changes."""
    world.execute(table.update().values(hit=0))
    world.execute(table.update().where(where).values(hit=1))
    return ids(world.execute(table.select().where(table.c.hit == 1)))
