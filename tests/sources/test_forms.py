"""Each form of Rows gives the items that the user asked for, and bad ones are explained."""

import pytest
import sqlalchemy as sa
from sqlalchemy import orm

from fanfold_shared.model.errors import UsageError
from fanfold_shared.sources import Items, Rows, Walk
from tests.sources.world import Transaction, ids, pk


class Base(orm.DeclarativeBase):
    pass


class User(Base):
    __tablename__ = "users"
    id = orm.mapped_column(sa.Integer, primary_key=True)
    region = orm.mapped_column("region_code", sa.String(9), index=True)
    orders = orm.relationship("Order", lazy="joined")


class Order(Base):
    __tablename__ = "orders"
    id = orm.mapped_column(sa.Integer, primary_key=True)
    user_id = orm.mapped_column(sa.ForeignKey("users.id"))


users, orders = User.__table__, Order.__table__


@pytest.fixture
def shop(world):
    """Users 1 to 6. The first four have three orders each."""
    Base.metadata.create_all(world.engine)
    world.execute(users.insert(), [{"id": n, "region_code": "ab"[n % 2]} for n in range(1, 7)])
    world.execute(orders.insert(), [{"id": n, "user_id": n % 4 + 1} for n in range(1, 13)])
    return world


def test_selects_give_exactly_their_own_rows(shop):
    other = users.alias()
    totals = sa.select(orders.c.user_id, sa.func.count().label("n")).group_by(orders.c.user_id)
    counted = totals.subquery()
    for select in [
        sa.select(users.c.region_code).order_by(users.c.id.desc()),
        sa.select(users.c.id.label("who"), (users.c.id * 2).label("id")),
        sa.select(users, orders).join(orders),
        sa.select(users.c.id, orders.c.id).outerjoin(orders),
        sa.select(users.c.id, other.c.id).join(other, other.c.id > users.c.id),
        sa.select(users.c.id, orders.c.id).where(users.c.id == orders.c.user_id),
        sa.select(users).where(sa.text("id = 1 OR id > 3")),
        sa.select(orders.c.user_id).distinct(),
        totals,
        sa.select(users.c.id, counted.c.n).outerjoin(counted, counted.c.user_id == users.c.id),
        sa.select(User.region, Order.id).join(User.orders),
        sa.select(sa.text("*")).select_from(users),
    ]:
        expected, found = shop.execute(select), shop.run(Rows(select), rows=4, size=2)
        assert sorted(found, key=repr) == sorted(expected, key=repr), str(select)
        assert found[0]._fields == expected[0]._fields


def test_where_in_text(shop):
    for where in "id = 1 OR id > 4 OR region_code LIKE ' :x%'", sa.text("id = 1 OR id > 4"):
        assert ids(shop.run(Rows("users", where=where), size=1)) == [1, 5, 6]


def test_a_table_given_by_name_matches_in_the_users_own_update(shop):
    page = shop.read(Walk(Rows("users"), shop))
    assert shop.execute(users.update().where(page.where(2)).values(region_code="z")) == 2
    assert page.items[0]._fields == ("id", "region_code")


def test_where_of_a_join_fits_an_update_of_the_table_it_shows(shop):
    page = shop.read(Walk(Rows(sa.select(users).join(orders)), shop))
    shop.execute(users.update().where(page.where(2)).values(region_code="z"))
    assert ids(shop.execute(users.select().filter_by(region_code="z"))) == ids(page.items[:2])


def test_subclasses_and_aliases(world):
    class Zoo(orm.DeclarativeBase):
        pass

    class Animal(Zoo):
        __tablename__ = "animals"
        id = orm.mapped_column(sa.Integer, primary_key=True)
        kind = orm.mapped_column(sa.String(9))
        __mapper_args__ = {"polymorphic_on": kind}  # noqa: RUF012

    class Cat(Animal):
        __mapper_args__ = {"polymorphic_identity": "cat"}  # noqa: RUF012

    class Dog(Animal):
        __tablename__ = "dogs"
        id = orm.mapped_column(sa.ForeignKey("animals.id"), primary_key=True)
        __mapper_args__ = {"polymorphic_identity": "dog"}  # noqa: RUF012

    Zoo.metadata.create_all(world.engine)
    with orm.Session(world.engine) as session, session.begin():
        session.add_all((Cat if n % 2 else Dog)(id=n) for n in range(1, 9))
    assert ids(world.run(Rows(Cat), rows=2, size=1)) == [1, 3, 5, 7]
    assert ids(world.run(Rows(Dog, where=Dog.id > 2, by="kind"), rows=2, size=1)) == [4, 6, 8]
    other = orm.aliased(Cat)
    assert ids(world.run(Rows(other, where=other.id > 2, by=other.kind), rows=2)) == [3, 5, 7]


def test_models(shop):
    found = shop.run(Rows(User, by="region"), rows=4, size=3)
    assert ids(found) == [1, 2, 3, 4, 5, 6] and sum(len(user.orders) for user in found) == 12
    assert ids(shop.run(Rows(User, keep_together=User.region, lock=True))) == ids(found)
    assert ids(shop.run(Rows(User, where=User.orders.any(Order.id > 10)))) == [1, 4]
    assert ids(shop.run(Rows(Order, by="user_id"), rows=5, size=1)) == list(range(1, 13))
    joined = Rows(sa.select(Order, User.region).join(User.orders).where(User.region == "a"))
    assert [(row.Order.id, row.region) for row in shop.run(joined)][:2] == [(1, "a"), (3, "a")]
    nested = Rows(User).then(lambda user: Rows(sa.select(Order).filter_by(user_id=user.id)))
    assert ids(shop.run(nested, rows=2)) == list(range(1, 13))
    assert sa.inspect(next(shop.pages(nested)).parents[0]).detached


def test_a_changed_object_keeps_its_position_and_identity(shop):
    walk = Walk(Rows(User, by="region"), shop)
    before = shop.read(walk, size=2)
    with Transaction(shop) as txn:
        page = walk.read(None, None, 2, txn)
        assert page.items[1] in txn.session
        page.items[1].region = "z"
        assert page.position(2) == before.position(2) and page.label(1) == "region_code='a', id=4"
        change = sa.update(User).where(page.where(2)).values(region="y")
        assert txn.session.execute(change).rowcount == 2
    plain = shop.read(Walk(Rows("users"), shop))
    assert page.identity(page.items[1]) == plain.identity(plain.items[3])
    with Transaction(shop, writes=False) as txn:
        assert sa.inspect(walk.read(None, None, 2, txn).items[0]).detached


@pytest.mark.parametrize("kind", ["postgres", "mariadb"])
@pytest.mark.parametrize("keep_together", [None, "region_code"])
def test_lock_holds_the_rows(shop, keep_together):
    walk = Walk(Rows(users, lock=True, keep_together=keep_together), shop)
    with Transaction(shop) as txn:
        page = walk.read(None, None, 2, txn)
        free = shop.execute(users.select().with_for_update(skip_locked=True))
        assert page.items and not set(page.items) & set(free)
    with Transaction(shop, writes=False) as txn, pytest.raises(UsageError, match="writes_to"):
        walk.read(None, None, 2, txn)


def test_an_inner_level_inherits_its_database(shop):
    shop.engines = {"eu": shop.engine}
    source = (
        Items(["eu"])
        .then(lambda name: Rows(users, db=name))
        .then(lambda user: Rows(orders, where=orders.c.user_id == user.id))
    )
    page = next(shop.pages(source))
    assert (page.db, page.parents[0], page.label(0)) == ("eu", "eu", "'eu' / id=1 / id=4")
    assert (source.db, source.shape) == (None, "Items.then().then()")


def test_mistakes_are_explained(shop):
    keyless = shop.table("log", sa.Column("line", sa.Integer))
    stale = sa.Table("users", sa.MetaData(), pk(), sa.Column("gone", sa.Integer))
    for source, words in [
        (Rows("user"), "Did you mean 'users'"),
        (Rows("nowhere.users"), "nowhere"),
        (Rows(users, by="region_cod"), "Did you mean 'region_code'"),
        (Rows(users, by=orders.c.id), "not in this source"),
        (Rows(users, where="colour = 1"), "colour"),
        (Rows(users, where=orders.c.id > 1), "select that joins it"),
        (Rows(stale), "gone"),
        (Rows(keyless), "no unique key"),
        (Rows(sa.select(users).join(keyless, keyless.c.line == users.c.id)), "no unique key"),
        (Rows(sa.select(users.c.id, sa.func.row_number().over())), "window"),
    ]:
        with pytest.raises(UsageError, match=words):
            Walk(source, shop).check()
        with pytest.raises(UsageError, match=words):
            shop.items(source)


def test_a_shape_needs_no_connection_and_leaves_out_by_and_where():
    forms = ["users", users, User, sa.select(User), sa.select(users.c.id)]
    assert {Rows(form, by="id", where="id > 1").shape for form in forms} == {"Rows(users)"}
    grouped = Rows(User, db="eu", keep_together="id")
    assert grouped.shape == "Rows(users, db=eu, keep_together=id)"
