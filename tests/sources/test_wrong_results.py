"""A source that could skip, repeat or overreach in silence is right, or is refused."""

import re
import uuid

import pytest
import sqlalchemy as sa
from sqlalchemy import orm

from fanfold_shared.model.errors import UsageError
from fanfold_shared.sources import Range, Rows, Walk
from fanfold_shared.sources.sql import catalog
from fanfold_shared.sources.sql.rows import MAX_PAGE_BYTES
from tests import own_servers
from tests.sources.test_forms import Order, User, orders, shop, users  # noqa: F401
from tests.sources.world import World, hit, ids, marked, pk

on_postgres = pytest.mark.parametrize("kind", ["postgres"])


def assert_refused(world, source, words):
    for use in (Walk(source, world).check, lambda: world.run(source)):
        with pytest.raises(UsageError, match=words):
            use()


def facts_of(world, name):
    with world.engine.connect() as connection:
        return catalog.table_facts(connection, None, name)


def with_setting(world, statement):
    """The same database, through sessions that each begin with this statement."""
    world.engine.dispose()

    @sa.event.listens_for(world.engine, "connect")
    def apply(connection, record):
        connection.cursor().execute(statement)
        connection.commit()


def test_an_object_comes_once_or_its_select_is_refused(world, shop):  # noqa: F811
    other = orm.aliased(User)
    inside = sa.select(User, Order.id.label("order_id")).join(User.orders).subquery()
    for select in [
        sa.select(User).join(User.orders),
        sa.select(User).outerjoin(User.orders),
        sa.select(User).where(User.id == Order.user_id),
        sa.select(other).join(other.orders),
        sa.select(User).join(User.orders).group_by(User.id, Order.id),
        sa.select(orm.aliased(User, inside)),
    ]:
        assert_refused(world, Rows(select), "several times")
    for select, expected in [
        (sa.select(User).where(User.orders.any()), [1, 2, 3, 4]),
        (sa.select(User).join(User.orders).distinct(), [1, 2, 3, 4]),
        (sa.select(User).outerjoin(User.orders).where(Order.id.is_(None)), [5, 6]),
        (sa.select(Order).join(User), list(range(1, 13))),
    ]:
        assert ids(world.run(Rows(select), rows=2, size=1)) == expected


def test_a_key_that_only_the_code_declares_is_proved_from_the_data(world):
    world.execute("CREATE TABLE t (id INT, x INT)")
    world.execute("CREATE VIEW v AS SELECT * FROM t")
    world.execute("INSERT INTO t VALUES (1, 0), (2, 0), (3, 0)")
    declared = [sa.Table(name, sa.MetaData(), pk()) for name in "tv"]
    for table in declared:
        assert ids(world.run(Rows(table), size=1)) == [1, 2, 3]
    world.execute("INSERT INTO t VALUES (2, 1)")
    for table in [*declared, declared[0].alias(), sa.select(declared[0]).subquery()]:
        assert_refused(world, Rows(table), r"the same \(id\)")


@on_postgres
def test_inherited_tables_may_repeat_a_key_and_partitions_may_not(world):
    world.execute(
        "CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t VALUES (1), (2);"
        "CREATE TABLE p (id INT PRIMARY KEY) PARTITION BY RANGE (id);"
        "CREATE TABLE p1 PARTITION OF p DEFAULT; INSERT INTO p VALUES (1), (2)"
    )
    assert ids(world.run(Rows("t"))) == ids(world.run(Rows("p"))) == [1, 2]
    assert facts_of(world, "p").proves_unique(["id"])
    world.execute("CREATE TABLE child () INHERITS (t); INSERT INTO child VALUES (2)")
    assert_refused(world, Rows("t"), "INHERITS")


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_an_index_that_is_unique_under_another_collation(world, kind):
    blind, exact = "NOCASE", "BINARY"
    if kind == "postgres":
        blind, exact = "blind", '"C"'
        world.execute(
            "CREATE COLLATION blind (provider=icu, locale='und-u-ks-level1', deterministic=false)"
        )
    world.execute(f"CREATE TABLE t (name TEXT COLLATE {blind} NOT NULL)")
    world.execute(f"CREATE UNIQUE INDEX i ON t (name COLLATE {exact})")
    world.execute("INSERT INTO t VALUES ('a'), ('A')")
    assert_refused(world, Rows("t"), "the same|no unique key")


@pytest.mark.parametrize("kind", ["sqlite", "mariadb"])
def test_a_join_of_unique_text_with_a_number_matches_twice(world):
    codes = world.table("codes", pk("code", sa.String(5)), rows=[("1",), ("01",)])
    t = world.table("t", pk(), sa.Column("code", sa.Integer), rows=[(7, 1), (8, 1)])
    select = sa.select(t.c.id, codes.c.code).join(codes, codes.c.code == t.c.code)
    assert ids(world.run(Rows(select), size=1)) == [7, 7, 8, 8]


class MariaDBInBerlin(own_servers.MariaDB):
    def _set_up(self):
        self.environment["TZ"] = "Europe/Berlin"
        super()._set_up()


def test_a_timestamp_key_in_an_hour_that_comes_twice():
    clocks_go_back = 1729990800  # on 27 October 2024
    with MariaDBInBerlin() as server:
        local = World(sa.create_engine(server.url, poolclass=sa.NullPool))
        cure = "?init_command=SET time_zone='%2B00:00'"
        utc = World(sa.create_engine(server.url + cure, poolclass=sa.NullPool))
        utc.execute("CREATE TABLE t (device INT, at TIMESTAMP, id INT, PRIMARY KEY (device, at))")
        fill = "INSERT INTO t SELECT 1, FROM_UNIXTIME({} + seq * 60), seq FROM seq_0_to_119"
        utc.execute(fill.format(clocks_go_back - 86_400))
        assert ids(local.run(Rows("t"))) == list(range(120))
        utc.execute("DELETE FROM t")
        utc.execute(fill.format(clocks_go_back - 3600))
        assert_refused(local, Rows("t"), re.escape(cure))
        assert ids(utc.run(Rows("t"))) == list(range(120))


def test_only_plain_mysql_indexes_count():
    def part(index, place, column, **others):
        usual = {"SUB_PART": None, "COLLATION": "A", "INDEX_TYPE": "BTREE", "IS_VISIBLE": "YES"}
        named = {"INDEX_NAME": index, "SEQ_IN_INDEX": place, "COLUMN_NAME": column}
        return usual | named | {"NON_UNIQUE": 0} | others

    statistics = [
        part("lower_email", 1, None, EXPRESSION="lower(`email`)"),
        part("daily", 1, "user_id"),
        part("daily", 2, None, EXPRESSION="cast(`at` as date)"),
        part("hidden", 1, "a", IS_VISIBLE="NO"),
        part("descending", 1, "a", COLLATION="D"),
        part("prefix", 1, "a", SUB_PART=10),
        part("plain", 2, "b"),
        part("plain", 1, "a"),
    ]
    assert list(catalog.mysql_indexes(statistics)) == [("plain", ("a", "b"), True)]


@on_postgres
def test_row_level_security(world):
    role = f"reader_{uuid.uuid4().hex[:8]}"
    t = world.table("t", pk(), rows=[(1,), (2,)])
    u = world.table("u", pk(), rows=[(1,), (2,)])
    world.execute(
        f"CREATE ROLE {role}; GRANT SELECT ON t, u TO {role};"
        "ALTER TABLE t ENABLE ROW LEVEL SECURITY; CREATE POLICY one ON t USING (id = 1)"
    )
    reader = World(sa.create_engine(world.engine.url))
    with_setting(reader, f"SET ROLE {role}")
    try:
        assert ids(world.run(Rows(t))) == [1, 2]
        for source in Rows("t"), Rows(t.alias()), Rows(u, where=u.c.id.in_(sa.select(t.c.id))):
            assert_refused(reader, source, "BYPASSRLS")
        assert ids(reader.run(Rows(t, visible_only=True))) == [1]
        world.execute(f"CREATE POLICY every ON t TO {role} USING (true)")
        assert ids(reader.run(Rows(t))) == [1, 2]
    finally:
        reader.engine.dispose()
        world.execute(f"DROP OWNED BY {role}; DROP ROLE {role}")


def test_a_write_that_is_not_joined_to_the_source_is_refused(world, kind, shop):  # noqa: F811
    def count(statement):
        with orm.Session(world.engine) as session:
            return session.execute(statement.execution_options(synchronize_session=False)).rowcount

    change = users.update().values(region_code="z")
    for source in orders, "orders", Order:
        where = world.read(Walk(Rows(source), world)).where(2)
        for statement in [
            change.where(where),
            change.where(sa.and_(where, users.c.id > 0, orders.c.id > 0)),
            sa.update(User).where(where).values(region="z"),
            *([] if kind == "sqlite" else [users.delete().where(where)]),  # it has no joined DELETE
        ]:
            with pytest.raises(UsageError, match="every row of users"):
                count(statement)
        assert count(change.where(users.c.id == orders.c.user_id, where)) == 2
        assert count(change.where(users.c.id.in_(sa.select(orders.c.user_id).where(where)))) == 2
    assert not world.execute(users.select().filter_by(region_code="z"))


def test_where_of_a_subquery_fits_the_subquery_and_each_table_in_it(world):
    owners = marked(world, "owners", pk(), rows=[(1,), (2,)])
    owner_id = sa.Column("owner_id", sa.ForeignKey(owners.c.id))
    pets = marked(world, "pets", pk(), owner_id, rows=[(11, 1), (12, 1), (13, 2)])
    pairs = sa.select(owners.c.id, pets.c.id.label("pet")).join(pets).subquery()
    where = world.read(Walk(Rows(pairs), world)).where(2)
    assert (hit(world, owners, where), hit(world, pets, where)) == ([1], [11, 12])
    assert sorted(world.execute(sa.select(pairs).where(where))) == [(1, 11), (1, 12)]
    assert world.execute(pets.delete().where(where)) == 2

    alias = owners.alias()
    where = world.read(Walk(Rows(alias), world)).where(1)
    assert ids(world.execute(sa.select(alias).where(where))) == hit(world, owners, where) == [1]
    with pytest.raises(UsageError, match="none of the source's tables"):
        hit(world, pets, where)


def test_a_parent_that_drops_out_of_a_join_or_subquery_keeps_its_children(world, shop):  # noqa: F811
    has_order = sa.and_(orders.c.user_id == users.c.id, orders.c.id == 4)
    sources = [
        Rows(parents).then(lambda user: Range(user.id, 4))
        for parents in [
            sa.select(users).join(orders, has_order),
            sa.select(User).join(orders, has_order),
            sa.select(users.c.id).join(orders, has_order).distinct(),
            sa.select(users).where(sa.exists().where(has_order)).subquery(),
        ]
    ]
    begun = [next(world.pages(source, size=1)).position(1) for source in sources]
    world.execute(orders.delete())
    assert [world.items(*each) for each in zip(sources, begun, strict=True)] == [[2, 3]] * 4
    world.execute(users.delete())
    assert [world.items(*each) for each in zip(sources, begun, strict=True)] == [[]] * 4


def test_a_process_that_joins_late_does_not_meet_rows_inserted_under_a_later_parent(world):
    t = world.table("t", pk(), sa.Column("parent", sa.Integer), rows=[(1, 0), (2, 1)])
    source = Range(0, 2).then(lambda n: Rows(t, where=t.c.parent == n))
    after_first_parent = next(world.pages(source)).position(1)
    world.execute(t.insert().values(id=3, parent=1))
    assert ids(world.items(source, after_first_parent)) == [2]


def test_statements_with_batch_where_are_compiled_once(world):
    t = marked(world, "t", pk(), rows=[(n,) for n in range(6)])
    first, second, _ = (page.where(2) for page in world.pages(Rows(t), size=2))
    assert (hit(world, t, first), hit(world, t, second)) == ([0, 1], [2, 3])
    with world.engine.begin() as connection:
        connection.execute(t.delete().where(first))
        again = connection.execute(t.delete().where(second))
    assert again.context.cache_hit.name == "CACHE_HIT" and ids(world.run(Rows(t))) == [4, 5]


@pytest.mark.parametrize("keep_together", [None, "id"])
def test_a_page_is_bounded_in_bytes_where_wide_rows_follow_tiny_ones(world, keep_together):
    rows = [(n, "x" * (1 if n < 50 else MAX_PAGE_BYTES // 4 - 100)) for n in range(59)]
    t = world.table("t", pk(), sa.Column("body", sa.Text().with_variant(sa.Text(2**24), "mysql")))
    world.execute(t.insert(), [{"id": n, "body": body} for n, body in rows])
    pages = list(world.pages(Rows(t, keep_together=keep_together), size=1000))
    assert [len(page.items) for page in pages] == [53, 4, 2]
    assert ids(world.items(Rows(t).then(lambda row: Rows(t, where=t.c.id == row.id))))[-1] == 58


def test_narrow_rows_are_not_measured(world):
    t = world.table("t", pk(), sa.Column("name", sa.String(200)), rows=[(1, "a"), (2, "b")])
    walk = Walk(Rows(t), world)
    after = world.read(walk, size=1).position(1)
    with world.statements() as statements:
        assert ids(world.read(walk, after).items) == [2]
    assert len(statements) == 1


@pytest.mark.parametrize("kind", ["postgres", "mariadb"])
def test_a_filter_that_few_rows_pass_stays_within_the_statement_timeout(world, kind, monkeypatch):
    monkeypatch.setattr("fanfold_shared.sources.sql.strides._FIRST_STRIDE", 50)
    t = world.table("t", pk(), rows=[(n,) for n in range(600)])
    if kind == "postgres":
        with_setting(world, "SET statement_timeout = 300")
        slow = "CASE WHEN id % 50 = 0 THEN pg_sleep(0.03)::text = 'x' ELSE id > 590 END"
    else:
        with_setting(world, "SET max_statement_time = 0.3")
        slow = "CASE WHEN id % 50 = 0 THEN sleep(0.03) ELSE id > 590 END"
    assert ids(world.run(Rows(t, where=slow), size=100)) == list(range(591, 600))
    assert ids(world.items(Rows(t, where=slow, lock=True))) == list(range(591, 600))


def test_the_next_run_sees_an_altered_table_and_otherwise_reflects_nothing(world):
    world.table("t", pk(), sa.Column("x", sa.Integer), sa.Column("y", sa.Integer), rows=[(1, 2, 3)])
    before = facts_of(world, "t")
    world.execute("INSERT INTO t VALUES (2, 2, 2)")
    with world.statements() as statements:
        assert facts_of(world, "t") is before
    assert len(statements) == 1
    world.execute("ALTER TABLE t DROP COLUMN y")
    assert world.run(Rows("t")) == [(1, 2), (2, 2)]
    world.execute("CREATE INDEX serving ON t (x, id)")
    assert Walk(Rows("t", by="x"), world).indexing() == ("serving", None)


def test_generated_and_numbered_columns_are_known(world):
    doubled = sa.Column("twice", sa.Integer, sa.Computed("x * 2", persisted=True))
    numbered = sa.Column("id", sa.Integer, primary_key=True)
    world.table("t", numbered, sa.Column("x", sa.Integer), doubled)
    assert Walk(Rows("t", by="twice"), world).survey().key_columns == ("id",)
    assert_refused(world, Rows("t", keep_together="twice"), "changes when a row is updated")
    assert [column.autoincrement for column in facts_of(world, "t").table.c] == [True, False, False]


@on_postgres
def test_keys_that_are_arrays_or_of_a_composite_type(world):
    rows = [([n // 2, n], n) for n in range(5)]
    for name, second in ("one", sa.Column("id", sa.Integer)), ("two", pk()):
        table = marked(world, name, pk("path", sa.ARRAY(sa.Integer)), second, rows=rows)
        assert hit(world, table, world.read(Walk(Rows(table), world)).where(3)) == [0, 1, 2]
    world.execute("CREATE TYPE pair AS (a INT, b INT); CREATE TABLE t (id pair PRIMARY KEY)")
    with pytest.warns(sa.exc.SAWarning, match="pair"):
        assert_refused(world, Rows("t"), "composite type")
