"""No row is skipped or repeated, whatever its key holds."""

import enum
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from itertools import product
from uuid import NAMESPACE_OID, uuid5

import pytest
import sqlalchemy as sa
from sqlalchemy.dialects import mysql, postgresql

from fanfold import Retry
from fanfold_shared.model import codec
from fanfold_shared.model.errors import OtherShape, UsageError
from fanfold_shared.sources import Range, Rows, Walk, describe
from tests.sources.world import ids, pk

MOMENT = datetime(2024, 11, 3, 5, 59, 59, 999_990, tzinfo=UTC)
MICROSECONDS = sa.DateTime(timezone=True).with_variant(mysql.DATETIME(fsp=6), "mysql")
Size = enum.Enum("Size", ["small", "medium", "large"])


class Lossy(sa.TypeDecorator):
    impl, cache_ok = sa.Integer, True

    def process_result_value(self, value, dialect):
        return value and value // 10


def test_nulls_in_any_of_three_columns(world):
    keys = list(product([None, 1, 2], repeat=3)) * 3
    columns = [sa.Column(name, sa.Integer) for name in "abc"]
    table = world.table("t", pk(), *columns, rows=[(n, *key) for n, key in enumerate(keys)])
    for rows, size in (1, 5), (4, 1), (100, 2):
        assert ids(world.run(Rows(table, by=["a", "b", "c"]), rows, size)) == list(range(81))


def test_a_quarter_of_the_rows_share_one_value(world):
    rows = [(n, 500 if n % 4 == 0 else n) for n in range(1000)]
    table = world.table("t", pk(), sa.Column("a", sa.Integer), rows=rows)
    assert ids(world.run(Rows(table, by="a"), rows=300, size=100)) == list(range(1000))


def test_timestamp_and_uuid_inside_one_millisecond(world):
    rows = [
        (MOMENT + timedelta(microseconds=n % 9), uuid5(NAMESPACE_OID, str(n)), n)
        for n in range(500)
    ]
    key = pk("at", MICROSECONDS), pk("token", sa.Uuid)
    table = world.table("t", *key, sa.Column("id", sa.Integer), rows=rows)
    assert ids(world.run(Rows(table), rows=90, size=7)) == list(range(500))


def text_of(world, kind, case_blind):
    if kind == "postgres" and case_blind:
        world.execute(
            "CREATE COLLATION blind (provider=icu, locale='und-u-ks-level1', deterministic=false)"
        )
    collations = {
        "sqlite": ("BINARY", "NOCASE"),
        "postgres": ("C", "blind"),
        "mariadb": ("utf8mb4_bin", "utf8mb4_general_ci"),
    }
    return sa.String(20, collation=collations[kind][case_blind])


@pytest.mark.parametrize("case_blind", [False, True])
def test_text_under_any_collation(world, kind, case_blind):
    words = ["a", "A", "á", "10", "9", "Z", "z", "_", "a ", "", "É", "e", "ß", "it's 5%", "😀"]
    name = sa.Column("name", text_of(world, kind, case_blind))
    table = world.table("t", pk(), name, rows=list(enumerate(words * 5)))
    for rows, size in (2, 1), (9, 4):
        assert ids(world.run(Rows(table, by="name"), rows, size)) == list(range(75))

    groups = world.execute(sa.select(sa.func.count()).select_from(table).group_by(name))
    pages = list(world.pages(Rows(table, keep_together="name"), size=1))
    assert sorted(len(page.items) for page in pages if page.items) == sorted(n for (n,) in groups)
    [whole] = world.pages(Rows(table, keep_together="name"), size=1000)
    assert len(whole.group_ends) == len(groups)


def test_every_type_round_trips(world, kind):
    cases = [
        (sa.BigInteger, [2**63 - 1, 2**63 - 2, -(2**63)]),
        (sa.Numeric(30, 20), [Decimal("0.1"), Decimal("0.10000000000000000001"), Decimal(3)]),
        (sa.Float(24), [0.1, 0.7, 1234.5678, 1234.5679]),
        (sa.Double, [0.1 + 0.2, 0.3, 1e-300]),
        (sa.Uuid, [uuid5(NAMESPACE_OID, str(n)) for n in range(3)]),
        (sa.LargeBinary().with_variant(sa.VARBINARY(9), "mysql"), [b"", b"\0", b"\xff'"]),
        (sa.Boolean, [True, False]),
        (sa.Enum(Size), list(Size)),
        (MICROSECONDS, [MOMENT + timedelta(microseconds=n * 9) for n in range(3)]),
        (sa.Date, [date(1000, 1, 1), date(9999, 12, 31)]),
        (sa.Time, [time(0), time(23, 59, 59)]),
        (sa.Interval, [timedelta(1), timedelta(hours=25)]),
        (sa.CHAR(5), ["a", "ab"]),
        (Lossy, [11, 12, 25]),
    ]
    if kind == "postgres":
        cases += [
            (postgresql.INET, ["10.0.0.9", "10.0.0.10"]),
            (sa.REAL, [float("nan"), float("inf"), 0.1]),
        ]
    for number, (column_type, values) in enumerate(cases):
        rows = list(enumerate([*values, None] * 3))
        table = world.table(f"t{number}", pk(), sa.Column("v", column_type), rows=rows)
        source = Rows(table, by="v")
        assert describe(next(world.pages(source)).position(1)).startswith("v="), column_type
        assert ids(world.run(source, rows=4, size=1)) == list(range(len(rows))), column_type

        # The same values as the unique key, which is where the ceiling and `where` meet them.
        page = next(world.pages(Rows(sa.select(table.c.v).distinct())))
        assert len(world.execute(table.select().where(page.where(len(page.items))))) == len(rows)
        page = next(world.pages(Rows(sa.select(table.c.v, table.c.id).distinct())))
        assert len(world.execute(table.select().where(page.where(5)))) == 5, column_type


@pytest.mark.parametrize("kind", ["sqlite"])
def test_sqlite_datetimes_in_any_spelling(world):
    world.execute("CREATE TABLE t (id INTEGER PRIMARY KEY, at DATETIME)")
    spellings = ["2024-01-01 10:00:00", "2024-01-01T10:00:00", "2024-01-01 10:00:00.000000"]
    rows = [{"id": n, "at": at} for n, at in enumerate(spellings * 3)]
    world.execute("INSERT INTO t VALUES (:id, :at)", rows)
    assert ids(world.run(Rows("t", by="at"), rows=4, size=1)) == list(range(9))


def test_a_gap_in_the_ids_costs_no_shards(world):
    table = world.table("t", pk(kind=sa.BigInteger))
    numbers = [*range(1, 5001), *range(6 * 10**17, 6 * 10**17 + 5000)]
    world.execute(table.insert(), [{"id": n} for n in numbers])
    assert len(world.plan(Rows(table), rows=2500, count=16)) == 4
    assert ids(world.run(Rows(table), rows=2500, size=1000)) == numbers


def test_the_handler_changes_what_where_selects_on(world):
    table = world.table("t", pk(), sa.Column("done", sa.Integer), rows=[(n, 0) for n in range(90)])
    for page in world.pages(Rows(table, where=table.c.done == 0), size=10):
        world.execute(table.update().where(page.where(len(page.items))).values(done=1))
    assert world.execute(table.select().where(table.c.done == 0)) == []


@pytest.mark.parametrize("inner", [False, True])
def test_a_growing_and_shrinking_table_ends(world, inner):
    table = world.table("t", pk(), sa.Column("a", sa.Integer), rows=[(n, n % 3) for n in range(60)])
    rows = Rows(table, by="a")
    source = Range(0, 1).then(lambda _: rows) if inner else rows
    after, seen = None, []
    for turn in range(30):  # a new walk each time, as after a takeover
        page = world.read(Walk(source, world), after, size=5)
        seen += page.items
        world.execute(table.insert(), [{"id": 100 + turn * 9 + n, "a": n} for n in range(9)])
        world.execute(table.delete().where(page.where(len(page.items))))
        if page.is_last:
            break
        after = page.position(len(page.items))
    assert page.is_last and ids(seen) == list(range(60))


def test_nothing_to_do(world):
    table = world.table("t", pk())
    for source in Rows(table), Rows(table, where="id < 0"), Range(0, 3).then(lambda _: Rows(table)):
        walk = Walk(source, world)
        assert walk.cut(None, None, 10, 4) == walk.cut(None, None, 10_000, 4) == []
        page = world.read(walk)
        assert page.is_last and page.items == []
    world.execute(table.insert(), {"id": 1})
    assert world.items(Rows(table, where="id < 0")) == []


def test_changing_by_in_mid_run(world):
    columns = sa.Column("a", sa.Integer), sa.Column("b", sa.Integer)
    table = world.table("t", pk(), *columns, rows=[(n, n % 7, n % 3) for n in range(100)])
    shards = world.plan(Rows(table, by="a"), rows=30)
    later = Rows(table, by="b")
    assert ids(row for shard in shards for row in world.items(later, *shard, 9)) == list(range(100))
    with pytest.raises(OtherShape):
        world.items(Rows(table, keep_together="a"), *shards[1])
    with pytest.raises(OtherShape):
        world.items(Range(0, 5), *shards[1])


def test_a_column_that_changes_on_update_is_not_walked_by(world):
    table = world.table("t", pk(), sa.Column("version", sa.Integer, onupdate=9), rows=[(1, 1)])
    assert Walk(Rows(table, by="version"), world).survey().key_columns == ("id",)


@pytest.mark.parametrize("kind", ["sqlite"])
@pytest.mark.parametrize("key", ["INT PRIMARY KEY", "INTEGER PRIMARY KEY DESC", "TEXT PRIMARY KEY"])
def test_sqlite_primary_keys_that_hold_null(world, key):
    world.execute(f"CREATE TABLE t (code {key}, id INT)")
    world.execute("INSERT INTO t VALUES (NULL, 1), (7, 2), (8, 3)")
    assert ids(world.run(Rows("t"), rows=2, size=1)) == [1, 2, 3]

    world.execute("INSERT INTO t VALUES (NULL, 4)")
    with pytest.raises(UsageError, match=r"NULL in .* \(code\)"):
        world.run(Rows("t"), rows=2, size=1)
    assert ids(world.run(Rows("t", where="id > 1"), rows=2, size=1)) == [2, 3, 4]


@pytest.mark.parametrize("kind", ["sqlite"])
def test_sqlite_composite_keys_that_hold_null(world):
    world.execute("CREATE TABLE t (a INT, b INT, id INT, PRIMARY KEY (a, b))")
    world.execute("INSERT INTO t VALUES (1, NULL, 1), (2, NULL, 2)")
    assert ids(world.run(Rows("t"), size=1)) == [1, 2]
    world.execute("INSERT INTO t VALUES (2, NULL, 3)")
    with pytest.raises(UsageError, match="NULL"):
        world.run(Rows("t"), size=1)


@pytest.mark.parametrize("kind", ["sqlite"])
def test_sqlite_row_ids_are_not_searched_for_null(world):
    world.execute("CREATE TABLE t (id INTEGER PRIMARY KEY)")
    world.execute("INSERT INTO t VALUES (1)")
    with world.statements() as statements:
        world.run(Rows("t"))
    assert not any("IS NULL" in statement for statement, _ in statements)


@pytest.mark.parametrize("kind", ["postgres"])
@pytest.mark.parametrize("column_type", ["date", "timestamp", "timestamptz"])
def test_dates_that_python_cannot_hold_are_cut_like_others(world, column_type):
    world.execute(f"CREATE TABLE t (at {column_type} PRIMARY KEY, id INT)")
    moments = ["-infinity", "0044-03-15 BC", "2024-01-01", "2024-01-02", "infinity"]
    world.execute(
        "INSERT INTO t VALUES (:at, :id)", [{"at": at, "id": n} for n, at in enumerate(moments)]
    )
    walk = Walk(Rows("t"), world)
    assert walk.survey().rows == 5 and len(walk.cut(None, None, 20_000, 1)) == 1
    shards = world.plan(Rows("t"), rows=1, count=2)
    assert [ids(world.items(Rows("t"), *shard)) for shard in shards[2:4]] == [[2], [3]]
    assert len(shards) == 5 and describe(shards[0][1]) == "at='-infinity'"

    page = world.read(walk, *shards[2])
    assert codec.loads(page.identity(page.items[0]).removeprefix("Rows(t)")) == [page.items[0].at]
    assert page.position(1) == shards[2][1]


@pytest.mark.parametrize("kind", ["postgres"])
@pytest.mark.parametrize("option", ["by", "keep_together"])
def test_an_infinite_date_fails_only_its_row(app, option):
    with app.engine().begin() as connection:
        connection.exec_driver_sql("CREATE TABLE t (id INT PRIMARY KEY, due DATE)")
        connection.exec_driver_sql(
            "INSERT INTO t SELECT n, CASE n WHEN 3 THEN '-infinity' WHEN 5 THEN 'infinity' "
            "ELSE DATE '2024-01-01' + n END FROM generate_series(1, 40) n"
        )
    app.job(name="read", over=Rows("t", **{option: "due"}), retry=Retry(attempts=1))(
        lambda batch, ctx: None
    )
    run = app.run("read")
    assert (run.items_done, run.items_failed) == (38, 2)
