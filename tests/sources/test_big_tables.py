"""Work stays in line with size, as the databases themselves count it."""

import pytest
import sqlalchemy as sa

from fanfold_shared.model.errors import UsageError
from fanfold_shared.sources import Items, Range, Rows, Walk, describe
from tests.sources.world import pk

ROWS = 30_000


def fill(world, kind, columns):
    numbers = {
        "sqlite": f"(WITH RECURSIVE s(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM s "
        f"WHERE n < {ROWS}) SELECT n FROM s)",
        "postgres": f"generate_series(1, {ROWS}) n",
        "mariadb": f"(SELECT seq AS n FROM seq_1_to_{ROWS}) s",
    }
    world.execute(f"INSERT INTO t SELECT {columns} FROM {numbers[kind]}")


def analyze(world, kind):
    if kind != "sqlite":
        world.execute("ANALYZE t" if kind == "postgres" else "ANALYZE TABLE t")


def whale_table(world, kind, whale, *index):
    """Nine rows in ten belong to one user."""
    table = world.table("t", pk(), sa.Column("user_id", sa.Integer), sa.Column("x", sa.Integer))
    fill(world, kind, f"n, CASE WHEN n % 10 = 0 THEN n / 10 ELSE {whale} END, n")
    if index:
        world.execute(f"CREATE INDEX serving ON t ({', '.join(index)})")
    analyze(world, kind)
    return table


def rows_visited(world, kind, statement, parameters):
    def visited(node):
        passed = node["Actual Rows"] + node.get("Rows Removed by Filter", 0)
        return max([passed, *map(visited, node.get("Plans", []))])

    with world.engine.connect() as connection:
        run = connection.exec_driver_sql
        if kind == "postgres":
            plan = run(f"EXPLAIN (ANALYZE, FORMAT JSON) {statement}", parameters).scalar()
            return visited(plan[0]["Plan"])
        if kind == "mariadb":
            # ANALYZE leaves out the rows that the index itself passed over.
            counters = (
                "SHOW SESSION STATUS WHERE variable_name RLIKE 'icp_attempts|read_(rnd_)?next'"
            )
            before = dict(run(counters).all())
            run(statement, parameters).all()
            return max(int(value) - int(before[name]) for name, value in run(counters))
        ticks = []
        connection.connection.set_progress_handler(lambda: ticks.append(1), 20)  # steps a row
        run(statement, parameters).all()
        connection.connection.set_progress_handler(None, 0)
        return len(ticks)


def assert_pages_are_cheap(world, kind, source, holding=""):
    shards = world.plan(source, rows=5000)
    for after, upto in [*shards, (None, None), *((after, None) for after, _ in shards)]:
        walk = Walk(source, world)
        world.read(walk, after, upto, 1)
        with world.statements() as statements:
            world.read(walk, after, upto, 50)
            walk.cut(after, upto, 5, 10)
        for statement in (each for each in statements if holding in each[0]):
            assert rows_visited(world, kind, *statement) < 600, (describe(after), statement)


@pytest.mark.parametrize(
    ("whale", "index"),
    [("1500", ["user_id", "id"]), ("NULL", ["user_id", "id"]), ("1500", ["user_id"])],
)
def test_a_page_costs_the_same_anywhere(world, kind, whale, index):
    source = Rows(whale_table(world, kind, whale, *index), by="user_id")
    assert_pages_are_cheap(world, kind, source)
    has_suffix = kind != "postgres" or "id" in index
    assert Walk(source, world).survey().key_columns == (
        ("user_id", "id") if has_suffix else ("id",)
    )


@pytest.mark.parametrize("column_type", [sa.String(9), sa.Enum("z", "m", "a", name="letter")])
def test_a_page_costs_the_same_inside_text_and_enums(world, kind, column_type):
    table = world.table("t", pk(), sa.Column("a", column_type), sa.Column("b", sa.Integer))
    letter = "CASE n % 20 WHEN 0 THEN 'z' WHEN 1 THEN 'a' ELSE 'm' END"
    is_native = kind == "postgres" and isinstance(column_type, sa.Enum)
    fill(world, kind, f"n, {letter}{'::letter' if is_native else ''}, NULLIF(n % 3, 0)")
    world.execute("CREATE INDEX serving ON t (a, b, id)")
    analyze(world, kind)
    source = Rows(table, by=["a", "b"])
    # MariaDB has no index range over an ENUM, so the one step from a value to the next scans.
    steps_scan = kind == "mariadb" and isinstance(column_type, sa.Enum)
    assert_pages_are_cheap(world, kind, source, "t.a = " if steps_scan else "")
    assert len(world.run(source, rows=2000, size=5000)) == ROWS


@pytest.mark.parametrize("kind", ["sqlite"])
@pytest.mark.parametrize("by", [None, "user_id"])
def test_a_page_costs_the_same_where_the_primary_key_allows_null(world, kind, by):
    world.execute("CREATE TABLE t (id INT PRIMARY KEY, user_id INT)")
    world.execute("CREATE INDEX serving ON t (user_id, id)")
    fill(world, kind, "n, n % 50")
    assert_pages_are_cheap(world, kind, Rows("t", by=by))


def test_a_page_costs_the_same_inside_one_big_parent(world, kind):
    table = whale_table(world, kind, 1500, "user_id", "id")
    source = Range(1500, 1501).then(lambda n: Rows(table, where=table.c.user_id == n))
    assert_pages_are_cheap(world, kind, source)


def test_a_page_of_groups_costs_the_same_anywhere(world, kind):
    table = world.table("t", pk(), sa.Column("user_id", sa.Integer, index=True))
    fill(world, kind, "n, n % 7001")
    analyze(world, kind)
    assert_pages_are_cheap(world, kind, Rows(table, keep_together="user_id"))


def test_a_whale_is_handed_to_another_planner(world, kind):
    source = Rows(whale_table(world, kind, 1500, "user_id", "id"), by="user_id")
    walk = Walk(source, world)
    first, whale, rest = walk.cut(None, None, 2000, 10, delegate=True)
    assert [piece.needs_planning for piece in (first, whale, rest)] == [False, True, False]
    assert describe(whale.upto) == "user_id=1500" and rest.upto is None
    inside = walk.cut(first.upto, whale.upto, 2000, 100, delegate=True)
    assert not any(piece.needs_planning for piece in inside) and inside[-1].upto == whale.upto
    assert sum(piece.rows for piece in [first, *inside, rest]) == ROWS
    survey = walk.survey()
    assert (survey.rows, survey.index, survey.advice) == (ROWS, "serving", None)
    assert survey.heaviest[0] == ("user_id=1500", 27_001)


def test_without_an_index_the_cure_is_named_and_works(world, kind):
    table = whale_table(world, kind, 1500)
    if kind != "mariadb":
        world.execute("CREATE INDEX partial ON t (user_id, id) WHERE x > 5")
    survey = Walk(Rows(table, by="user_id"), world).survey()
    assert survey.key_columns == ("id",)
    assert survey.advice == "CREATE INDEX ix_t_user_id_id ON t (user_id, id)"
    grouped = Rows(table, keep_together="user_id")
    with pytest.raises(UsageError, match="CREATE INDEX ix_t_user_id_id"):
        Walk(grouped, world).check()
    world.execute(survey.advice)
    assert len(world.run(grouped, rows=500, size=200)) == ROWS


def test_where_matches_twenty_thousand_composite_keys(world, kind):
    table = world.table("t", pk("a", sa.String(9)), pk("b"), sa.Column("x", sa.Integer))
    fill(world, kind, "CAST(n % 7 AS CHAR(1)), n, 0")
    page = world.read(Walk(Rows(table), world), size=20_005)
    assert world.execute(table.update().where(page.where(20_000)).values(x=1)) == 20_000
    changed = world.execute(sa.select(table.c.a, table.c.b).where(table.c.x == 1))
    assert set(changed) == {row[:2] for row in page.items[:20_000]}


@pytest.mark.parametrize("kind", ["sqlite"])
def test_many_small_parents_make_few_shards_and_cost_a_query_each(world):
    table = world.table("t", pk(), sa.Column("user_id", sa.Integer, index=True))
    fill(world, "sqlite", "n, (n - 1) / 3")
    source = Range(0, ROWS // 3).then(lambda n: Rows(table, where=table.c.user_id == n))
    with world.statements() as statements:
        shards = world.plan(source, rows=3000, count=40)  # too many keys for one query
    assert len(shards) == 10 and len(statements) < 30
    with world.statements() as statements:
        assert len(world.items(source, *shards[3])) == 3000
    assert len(statements) <= 1000 + 2  # and, once a run, the table's signature and highest key


@pytest.mark.parametrize("kind", ["sqlite"])
def test_few_parents_are_delegated_and_a_big_one_is_split_inside(world):
    source = Items(["eu", "us"]).then(lambda _: Range(0, 10**6))
    pieces = Walk(source, world).cut(None, None, 1000, 10, delegate=True)
    assert [piece.needs_planning for piece in pieces] == [True, True]

    for parents in 2, 500:
        walk = Walk(Range(0, parents).then(lambda n: Range(0, 3 if n else 10**6)), world)
        cursor = world.read(walk, size=10).position(10)
        ends = [describe(piece.upto) for piece in walk.cut(cursor, None, 5, 3)]
        assert ends == ["n=0 / n=14", "n=0 / n=19", "n=0 / n=24"]
