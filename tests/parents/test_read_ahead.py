"""Children that are read for many parents at once are those that each one's own query gives."""

import uuid

import pytest
import sqlalchemy as sa

from fanfold import Range, Rows
from fanfold_shared.sources import Walk
from tests.sources.world import Transaction, pk

PARENTS = 32


class Unopened(Transaction):
    def open_on(self, db):
        return None


def seen(page):
    keys = [page.identity(item) for item in page.items]
    return page.parents, page.items, keys, page.position(1), page.position(len(page.items))


def read_on(world, source, size):
    """As a worker does, with one transaction for as long as the parents are small."""
    walk, txn = Walk(source, world), Unopened(world)
    pages = [walk.read(None, None, size, txn)]
    while not (last := pages[-1]).is_last:
        if last.ends_parent:
            pages.append(walk.read_on(last, None, size, txn))
        else:
            pages.append(walk.read(last.position(len(last.items)), None, size, txn))
    return [page for page in pages if page.items]


@pytest.mark.parametrize("kind", ["sqlite"])
def test_parents_with_the_same_children_share_no_value_that_can_change(world):
    columns = sa.Column("number", sa.Integer), sa.Column("tags", sa.JSON)
    table = world.table("children", pk(), *columns, rows=[(n, n, []) for n in range(4)])
    source = Range(0, 12).then(lambda n: Rows(table, where=table.c.number == n // 3))
    pages = read_on(world, source, 1000)
    assert len({id(page.items[0].tags) for page in pages}) == len(pages) == 12


def test_they_are_the_same_and_take_few_queries_where_that_is_safe(world, kind):
    def columns():
        kinds = {"number": sa.Integer, "name": sa.String(20), "token": sa.Uuid, "note": sa.Text}
        return pk(), *(sa.Column(name, each) for name, each in kinds.items())

    def row(id, n):
        name = f"name{n // 2}"
        return id, n, name.upper() if n % 2 else name, uuid.UUID(int=n * 7919 % 101), "x" * (id % 3)

    # Two parents have one number, one has none, some have no children, and one has many.
    numbers = [n * 17 % PARENTS for n in range(PARENTS - 1)] + [17]
    parents = world.table("parents", *columns(), rows=[row(*each) for each in enumerate(numbers)])
    world.execute(parents.update().filter_by(id=30).values(number=None))
    owners = [n for n in range(PARENTS) if n % 7] * 3 + [5] * 70
    table = world.table("children", *columns(), rows=[row(*each) for each in enumerate(owners)])
    c = table.c
    quick = {
        "number": lambda it: Rows(table, where=c.number == it.number),
        "filtered": lambda it: Rows(table, where=(c.note != "x") & (c.number == it.number)),
        "by": lambda it: Rows(table, by=["number", "id"], where=c.number == it.number),
        "select": lambda it: Rows(sa.select(c.note).where(c.number == it.number, c.id > 9)),
        "token": lambda it: Rows(table, where=c.token == it.token),
    }
    others = {
        "name": lambda it: Rows(table, where=c.name == it.name),
        "two values": lambda it: Rows(table, where=(c.number == it.number) & (c.id > it.id)),
        "range": lambda it: Rows(table, where=c.id < it.id),
        "either": lambda it: Rows(table, where=(c.number == it.number) | (c.id == 3)),
        "shown": lambda it: Rows(sa.select(c.id, sa.literal(it.id)).where(c.number == it.number)),
        "text": lambda it: Rows(table, where=f"number = {it.id}"),
        "groups": lambda it: Rows(table, where=c.number == it.number, keep_together="name"),
        "by turns": lambda it: Rows(table, where=(c.id if it.id % 3 else c.number) == it.id),
    }
    if kind == "postgres":
        quick["name"] = others.pop("name")
    for name, children_of in (quick | others).items():
        source = Rows(parents).then(children_of)
        for size in (20, 1000) if name == "number" else (1000,):
            with world.statements() as one_by_one:
                alone = [page for page in world.pages(source, size=size) if page.items]
            with world.statements() as together:
                shared = read_on(world, source, size)
            assert list(map(seen, shared)) == list(map(seen, alone)), name
        assert (len(together) < len(one_by_one) / 2) == (name in quick), name
        matched = [
            world.execute(sa.select(c.id).where(pages[9].where(1))) for pages in (alone, shared)
        ]
        assert matched[0] == matched[1] != [], name
