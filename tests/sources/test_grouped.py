"""Selects with GROUP BY or DISTINCT, where one item stands for many rows."""

import pytest
import sqlalchemy as sa

from fanfold_shared.model.errors import UsageError
from fanfold_shared.sources import Rows, Walk
from fanfold_shared.sources.positions import Frame, Step, encode
from tests.sources.world import hit, marked, pk


@pytest.fixture
def users(world):
    return marked(
        world, "users", pk(), sa.Column("region", sa.Integer), rows=[(1, 9), (2, 8), (3, 7)]
    )


@pytest.fixture
def orders(world, users):
    """Each user has one order on each of three days. The tens of its id name the user."""
    columns = sa.Column("user_id", sa.ForeignKey(users.c.id)), sa.Column("day", sa.Integer)
    rows = [(user * 10 + day, user, day) for user in (1, 2, 3) for day in (1, 2, 3)]
    return marked(world, "orders", pk(), *columns, rows=rows)


def totals_of(table):
    total = sa.func.sum(table.c.day).label("total")
    return sa.select(table.c.user_id, total).group_by(table.c.user_id)


def where_of(world, source):
    return world.read(Walk(source, world)).where(2)


def test_where_leaves_out_rows_that_were_not_summed(world, users, orders):
    late, other, days = (
        orders.c.day > 1,
        orders.alias(),
        world.table("days", pk(), rows=[(2,), (3,)]),
    )
    ranked = totals_of(orders).add_columns(sa.func.rank().over(order_by=orders.c.user_id))
    for source in [
        Rows(totals_of(orders).where(late)),
        Rows(totals_of(orders), where="day = 2 OR day = 3"),
        Rows(sa.select(orders.c.user_id).distinct(), where=late),
        Rows(totals_of(other).where(other.c.day > 1)),
        Rows(totals_of(orders.select().where(late).subquery())),
        Rows(totals_of(orders).where(late).subquery()),
        Rows(ranked.where(late).subquery()),
        Rows(totals_of(orders).join(days, days.c.id == orders.c.day)),
        Rows(totals_of(orders).join(users).having(sa.func.count() > 1), where=late),
        Rows(sa.select(users.c.id, sa.func.count()).join(orders).where(late).group_by(users.c.id)),
    ]:
        assert hit(world, orders, where_of(world, source)) == [12, 13, 22, 23], str(source.source)


def test_where_still_matches_the_table_that_was_grouped_by(world, users, orders):
    counts = sa.select(users.c.id, sa.func.count()).join(orders).group_by(users.c.id)
    where = where_of(world, Rows(counts, where=orders.c.day > 1))
    assert hit(world, users, where_of(world, Rows(totals_of(orders).join(users)))) == [1, 2]
    assert sorted(world.execute(counts.where(where))) == [(1, 2), (2, 2)]
    assert world.execute(orders.delete().where(where)) == 4
    assert hit(world, users, where) == [1, 2]


def test_where_of_a_join_needs_a_key_only_to_tell_rows_of_one_group_apart(world, users):
    columns = [sa.Column(name, sa.Integer) for name in ("id", "user_id", "day")]
    log = marked(world, "log", *columns, rows=[(1, 1, 1), (2, 1, 2), (3, 2, 2), (4, 3, 2)])
    totals = totals_of(log).join(users, users.c.id == log.c.user_id)
    assert hit(world, log, where_of(world, Rows(totals, where=users.c.region > 0))) == [1, 2, 3]
    assert hit(world, log, where_of(world, Rows(totals_of(log), where=log.c.day > 1))) == [2, 3]
    with pytest.raises(UsageError, match="primary key"):
        hit(world, log, where_of(world, Rows(totals, where=log.c.day > 1)))


def test_by_leaves_out_a_column_that_would_split_the_groups(world, orders):
    distinct = sa.select(orders.c.user_id).distinct()
    assert world.run(Rows(distinct, by=["day"]), rows=2, size=1) == [(1,), (2,), (3,)]
    assert world.run(Rows(totals_of(orders), by=["day"]), 2, 1) == [(1, 6), (2, 6), (3, 6)]
    assert "day" not in str(Walk(Rows(distinct, by=["day"]), world).survey().advice)


def test_keep_together_refuses_such_a_column(world, orders):
    for select in sa.select(orders.c.user_id).distinct(), totals_of(orders):
        with pytest.raises(UsageError, match="GROUP BY or DISTINCT"):
            world.items(Rows(select, keep_together="day"))


def test_a_run_that_began_by_such_a_column_is_refused(world, orders):
    after = encode((Step(Frame("Rows(orders)", ("day", "user_id"), 3), (1, 1)),))
    with pytest.raises(UsageError, match="new run"):
        world.items(Rows(totals_of(orders), by="day"), after)


def test_a_column_with_one_value_in_each_group_can_be_walked_by(world, users, orders):
    counts = sa.select(users.c.id, sa.func.count()).join(orders).group_by(users.c.id)
    assert world.items(Rows(counts, by="region"), size=1) == [(3, 3), (2, 3), (1, 3)]
    buyers = sa.select(orders.c.user_id).join(users).distinct()
    assert world.items(Rows(buyers, keep_together="region"), size=1) == [(3,), (2,), (1,)]
    on_one_day = Rows(
        sa.select(orders.c.user_id).distinct(), where=orders.c.day == 1, keep_together="day"
    )
    assert world.items(on_one_day) == [(1,), (2,), (3,)]


def test_the_index_that_the_key_lacks_is_advised(world):
    table = world.table("t", pk(), sa.Column("user_id", sa.Integer), sa.Column("day", sa.Integer))
    advice = Walk(Rows(totals_of(table)), world).survey().advice
    assert advice == "CREATE INDEX ix_t_user_id ON t (user_id)"
    world.execute(advice)
    assert Walk(Rows(totals_of(table)), world).indexing() == ("ix_t_user_id", None)


def test_no_index_is_advised_where_none_would_help(world, users, orders):
    world.execute("CREATE VIEW recent AS SELECT id FROM orders")
    view = sa.Table("recent", sa.MetaData(), pk())
    pairs = sa.select(users.c.id, orders.c.id).outerjoin(orders)
    for source in orders, view, pairs, pairs.subquery():
        assert Walk(Rows(source), world).survey().advice is None
