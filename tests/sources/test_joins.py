"""batch.where of a join matches the batch's rows in the table that a statement is on."""

import pytest
import sqlalchemy as sa
from sqlalchemy.orm import Session, registry

from fanfold_shared.model.errors import UsageError
from fanfold_shared.sources import Rows, Walk
from tests.sources.world import hit, marked, pk


@pytest.fixture
def users(world):
    return marked(world, "users", pk(), rows=[(n,) for n in range(1, 7)])


@pytest.fixture
def orders(world, users):
    user_id = sa.Column("user_id", sa.ForeignKey(users.c.id))
    return marked(world, "orders", pk(), user_id, rows=[(11, 2), (12, 2), (13, 4), (14, 6)])


def where_of(world, select, count):
    return world.read(Walk(Rows(select), world)).where(count)


def test_an_anti_join(world, users, orders):
    childless = sa.select(users).outerjoin(orders).where(orders.c.id.is_(None))
    assert hit(world, users, where_of(world, childless, 2)) == [1, 3]
    assert hit(world, orders, where_of(world, childless, 2)) == []


def test_a_constant_in_the_join(world):
    items = world.table("items", pk(), sa.Column("sku", sa.Integer), rows=[(7, 1), (8, 2)])
    rows = [(1, "EUR", 1), (1, "USD", 2), (2, "EUR", 3), (2, "USD", 4)]
    key = pk("sku"), pk("currency", sa.String(3))
    prices = marked(world, "prices", *key, sa.Column("id", sa.Integer), rows=rows)
    in_euros = sa.and_(prices.c.sku == items.c.sku, prices.c.currency == "EUR")
    assert hit(world, prices, where_of(world, sa.select(prices).join(items, in_euros), 1)) == [1]


def test_the_optional_side_of_an_outer_join(world, users):
    user_id = sa.Column("user_id", sa.ForeignKey(users.c.id), unique=True, nullable=False)
    profiles = marked(world, "profiles", pk(), user_id, rows=[(21, 2), (22, 3), (23, 5)])
    select = sa.select(profiles).select_from(users.outerjoin(profiles))
    assert hit(world, profiles, where_of(world, select, 1)) == []
    assert hit(world, profiles, where_of(world, select, 3)) == [21, 22]
    assert hit(world, users, where_of(world, select, 3)) == [1, 2, 3]


@pytest.mark.parametrize(("outer", "count", "shown"), [(False, 1, [2]), (True, 2, [1, 2])])
def test_one_condition_serves_each_table_and_the_join(world, users, orders, outer, count, shown):
    select = sa.select(users.c.id).join(orders, isouter=outer)
    where = where_of(world, select, count)
    assert hit(world, users, where) == shown and hit(world, orders, where) == [11]
    assert sorted(world.execute(select.where(where))) == [(n,) for n in shown]
    inner = sa.select(orders.c.user_id).where(where)
    assert hit(world, users, users.c.id.in_(inner)) == [2]
    assert world.execute(orders.delete().where(where)) == 1
    assert hit(world, users, where) == shown


def test_an_update_takes_values_from_the_other_table(world, users, orders):
    where = where_of(world, sa.select(users).join(orders).where(orders.c.id > 12), 2)
    world.execute(users.update().where(where).values(hit=orders.c.id))
    assert world.execute(users.select().where(users.c.hit > 0).order_by("id")) == [(4, 13), (6, 14)]


def test_models(world, users, orders):
    class User:
        pass

    registry().map_imperatively(User, users)
    where = where_of(world, sa.select(User).outerjoin(orders).where(orders.c.id.is_(None)), 2)
    with Session(world.engine) as session:
        assert session.execute(sa.update(User).where(where).values(hit=1)).rowcount == 2
        assert sorted(user.id for user in session.scalars(sa.select(User).where(where))) == [1, 3]


def test_a_statement_on_another_table_is_refused(world, users, orders):
    other = marked(world, "other", pk(), rows=[(1,)])
    with pytest.raises(UsageError, match="users, orders"):
        hit(world, other, where_of(world, sa.select(users).join(orders), 1))
