from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from itertools import count
from uuid import UUID

import pytest
import sqlalchemy as sa

from fanfold_shared.model import codec
from fanfold_shared.model.errors import UsageError
from fanfold_shared.sources import BadParent, Broadcast, Items, Range, Rows, Walk, describe
from tests.sources.world import World

VALUES = [
    *(None, True, 2**70, -0.0, float("inf"), float("nan"), "é\n\0\ud800", b"\xff", UUID(int=5)),
    *(Decimal("1.10"), date(2024, 2, 29), time(1, 2, 3, 4), timedelta(-1, 2, 3)),
    datetime(2024, 1, 1, 0, 0, 0, 1, tzinfo=UTC),
    {"$uuid": "text", 1: (2, [3])},
    {"$tuple": [1]},
    {"a": {"b": ()}},
]


def test_values_come_back_exactly():
    assert codec.dumps(VALUES).isascii()
    assert repr(codec.loads(codec.dumps(VALUES))) == repr(VALUES)
    assert repr(World().run(Items(VALUES), rows=3)) == repr(VALUES)


def test_items_are_stored_once_per_run_and_outlive_their_iterator():
    source = Items(str(n) * 100 for n in range(2500))
    assert World().run(source, 900, 700) == World().items(source) != []
    world, values = World(), [{"n": 1}]
    page = next(world.pages(Items(values)))
    identity = page.identity(page.items[0])
    values.append({"n": 2})
    page.items[0]["n"] = 9
    assert world.items(Items(values)) == [{"n": 1}] and page.identity(page.items[0]) == identity


def test_a_broadcast_has_one_piece_for_each_worker_at_the_start():
    world = World()
    shards = world.plan(Broadcast(), rows=1, count=2)
    world.workers = 9
    assert [world.items(Broadcast(), *each) for each in shards] == [[(n, 3)] for n in range(3)]
    assert len(world.items(Broadcast())) == 3


def test_a_short_range_is_divided_evenly():
    walk = Walk(Range(0, 10), World())
    assert [piece.rows for piece in walk.cut(None, None, 100, 4)] == [3, 3, 2, 2]
    assert [piece.rows for piece in walk.cut(None, None, 100, 40)] == [1] * 10
    walk = Walk(Range(0, 4).then(lambda n: Range(0, 10)), World())
    assert [piece.rows for piece in walk.cut(None, None, 100, 8)] == [5] * 8
    assert [piece.rows for piece in walk.cut(None, None, 100, 2)] == [20] * 2


def test_a_range_keeps_the_bounds_it_started_with():
    world = World()
    after = next(world.pages(Range(0, 5), size=2)).position(2)
    assert world.items(Range(0, 50), after) == [2, 3, 4]


def test_childless_parents_move_the_cursor():
    source = Range(0, 450).then(lambda n: Range(0, n == 449))
    pages = list(World().pages(source))
    assert [describe(page.position(0)) for page in pages[:2]] == ["n=199", "n=399"]
    assert [page.items for page in pages] == [[], [], [0]]


@pytest.mark.parametrize("bad", [lambda: 1 / 0, lambda: [1], Broadcast])
def test_a_bad_parent_is_raised_in_its_turn(bad):
    world, source = World(), Range(0, 3).then(lambda n: bad() if n == 1 else Range(0, 2))
    walk = Walk(source, world)
    assert walk.cut(None, None, 2, 9)[-1].upto is None
    first = world.read(walk)
    with pytest.raises(BadParent) as raised:
        world.read(walk, first.position(2))
    assert raised.value.label == "1" and raised.value.__cause__
    assert world.read(walk, raised.value.position).parents == (2,)


def test_depth_is_limited_when_nested_too():
    def endless(_):
        return Range(0, 1).then(endless)

    with pytest.raises(BadParent) as raised:
        World().items(endless(None))
    assert "at most 8 levels" in str(raised.value.__cause__)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: Items("abc"), "single value"),
        (lambda: Items(count()), "1,000,000"),
        (lambda: Walk(Items(["x" * 70_000]), World()).check(), "65,536"),
        (lambda: Walk(Items([{1}]), World()).check(), "type set"),
        (lambda: Range(0, 1.5), "two integers"),
        (lambda: Range(0, 1).then(Range(0, 1)), "takes a function"),
        (lambda: next(World().pages(Range(0, 1))).where(1), "needs Rows"),
        (lambda: Rows([1, 2]), "use Items"),
        (lambda: Rows("t", where=True), "where= takes"),
        (lambda: Rows("t", by=3), "by= takes"),
        (lambda: Rows(sa.select(sa.table("t", sa.column("a"))).limit(5)), "LIMIT"),
        (lambda: Rows("t", keep_together="a").then(Items), "innermost"),
    ],
)
def test_mistakes_are_explained(mistake, words):
    with pytest.raises(UsageError, match=words):
        mistake()
