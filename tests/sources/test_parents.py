"""A parent that changes, or cannot be read, costs no other rows."""

import pytest
import sqlalchemy as sa

from fanfold import Retry
from fanfold_shared.model.errors import Unreachable
from fanfold_shared.sources import BadParent, Range, Rows
from tests.sources.world import pk


@pytest.fixture
def users(world):
    return world.table(
        "users", pk(), sa.Column("state", sa.String(9)), rows=[(n, "new") for n in range(3)]
    )


def children(user):
    return Range(user.id * 10, user.id * 10 + 4)


def test_a_parent_that_leaves_the_filter_keeps_its_children(world, users):
    is_new = users.c.state == "new"
    kinds = world.table("kinds", pk("a"), pk("b"), rows=[(a, b) for a in range(3) for b in (1, 2)])
    for parents in [
        Rows(users, where=is_new),
        Rows("users", where="state = 'new'"),
        Rows(sa.select(users).where(is_new)),
        Rows(sa.select(users.c.id).distinct(), where=is_new),
        Rows(
            sa.select(users.c.id, kinds.c.b).where(is_new, kinds.c.a == users.c.id, kinds.c.b == 2)
        ),
    ]:
        world.execute(users.update().values(state="new"))
        source = parents.then(children)
        first = next(world.pages(source, size=2))
        second = list(world.pages(source, size=2))[2]
        inside_first, inside_second = first.position(2), second.position(2)
        world.execute(users.update().values(state="migrated"))

        assert world.items(source, None, inside_first) == [0, 1]
        assert world.items(source, inside_first, inside_second) == [2, 3, 10, 11]
        assert world.items(source, inside_second) == [12, 13]
        assert next(world.pages(source, inside_second)).parents[0].id == 1
        for after, upto, rest in (
            (None, inside_first, [0, 1]),
            (inside_first, inside_second, [2, 3, 10, 11]),
        ):
            shards = world.plan(source, rows=1, after=after, upto=upto)
            assert [n for shard in shards for n in world.items(source, *shard)] == rest
    assert next(world.pages(source, inside_second)).parents == ((1, 2),)


def test_a_handler_that_marks_its_parent_meets_every_child_once(world, users):
    source = Rows(users, where=users.c.state == "new").then(children)
    done = []
    for shard in reversed(world.plan(source, rows=2)):
        for page in world.pages(source, *shard, size=1):
            done += page.items
            for user in page.parents:
                world.execute(users.update().where(users.c.id == user.id).values(state="migrated"))
    assert sorted(done) == [user * 10 + n for user in range(3) for n in range(4)]


def test_children_are_not_handed_out_under_a_total_that_is_gone(world, users):
    is_new = users.c.state == "new"
    counts = Rows(sa.select(users.c.id, sa.func.count()).group_by(users.c.id), where=is_new)
    source, emptied = counts.then(children), counts.then(lambda _: Rows(users, where=is_new))
    inside, inside_emptied = (
        next(world.pages(each, size=1)).position(1) for each in (source, emptied)
    )
    world.execute(users.update().values(state="migrated"))
    assert world.items(emptied, inside_emptied) == []
    with pytest.raises(BadParent) as raised:
        world.items(source, inside)
    assert raised.value.label == "id=0" and "totals" in str(raised.value.__cause__)
    assert world.items(source, raised.value.position) == []


def with_known_states():
    state = sa.Column("state", sa.Enum("new", native_enum=False))
    return sa.Table("users", sa.MetaData(), pk(), state)


def test_an_unreadable_parent_is_raised_in_its_turn(world, users):
    source = Rows(with_known_states()).then(children)
    inside = list(world.pages(source, size=2))[2].position(2)
    world.execute(users.update().where(users.c.id == 1).values(state="odd"))
    assert world.plan(source, rows=2)[-1][1] is None
    first = next(world.pages(source))
    assert first.items == [0, 1, 2, 3]
    for after in first.position(4), inside:
        with pytest.raises(BadParent) as raised:
            world.items(source, after)
        assert raised.value.label == "id=1" and isinstance(raised.value.__cause__, LookupError)
        assert world.items(source, raised.value.position) == [20, 21, 22, 23]


def test_an_unreadable_parent_is_set_aside_alone(world, users, app):
    world.execute(
        users.insert(), [{"id": n, "state": "odd" if n == 20 else "new"} for n in range(3, 50)]
    )
    source = Rows(with_known_states()).then(children)
    app.job(name="read", over=source, retry=Retry(attempts=1))(lambda batch, ctx: None)
    run = app.run("read")
    assert (run.items_done, run.items_failed) == (49 * 4, 1)


@pytest.mark.parametrize("kind", ["sqlite"])
def test_an_outage_blames_no_parent(world, users):
    def fail(connection, cursor, statement, *_):
        if "users.state" in statement:
            raise Unreachable

    sa.event.listen(world.engine, "before_cursor_execute", fail)
    with pytest.raises(Unreachable):
        world.items(Rows(users).then(children))
