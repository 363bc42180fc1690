"""What a table can do besides storing rows, and the forms that tables and rows can take."""

import uuid
from collections import namedtuple
from datetime import date

import pytest
import sqlalchemy as sa
from sqlalchemy import orm

from fanfold import Range, Retry, Rows, UsageError, testing

on_postgres = pytest.mark.parametrize("kind", ["postgres"])
on_servers = pytest.mark.parametrize("kind", ["postgres", "mariadb"])
on_sqlite = pytest.mark.parametrize("kind", ["sqlite"])
ITEMS = "CREATE TABLE items (id int PRIMARY KEY, n int)"
LOG = "CREATE TABLE log (id int, seen int)"
ROWS = [{"id": 2, "n": 20}, {"id": 1, "n": 10}, {"id": 3, "n": None}]
NEW = [{"id": 3, "n": 3}, {"id": 1, "n": 1}]


def write_both(table):
    return lambda ctx: (ctx.insert(table, ROWS), ctx.update(table, NEW))[1]


def stored(sql, table="items"):
    return sql(f"SELECT * FROM {table} ORDER BY 1, 2")


def test_a_trigger_sees_the_rows_before_its_own_and_no_later_one(kind, call, sql):
    note = "INSERT INTO log SELECT NEW.id, sum(n) FROM items"
    sql(ITEMS, LOG)
    if kind == "postgres":
        body = f"BEGIN {note}; RETURN NEW; END"
        sql(f"CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS '{body}'")
    action = "EXECUTE FUNCTION note()" if kind == "postgres" else f"BEGIN {note}; END"
    for event in ("INSERT", "UPDATE"):
        sql(f"CREATE TRIGGER on_{event} AFTER {event} ON items FOR EACH ROW {action}")
    assert call(write_both("items")) == 2
    assert stored(sql, "log") == [(1, 24), (1, 30), (2, 20), (3, 30), (3, 33)]


@on_postgres
def test_rules_views_partitions_and_identities(call, sql, carried):
    sql(
        ITEMS,
        LOG,
        "CREATE RULE noting AS ON INSERT TO items DO ALSO "
        "INSERT INTO log SELECT NEW.id, (SELECT count(*) FROM items)",
        "CREATE VIEW small AS SELECT * FROM items WHERE n < 5 WITH CHECK OPTION",
        "CREATE TABLE parts (LIKE items INCLUDING ALL) PARTITION BY HASH (id)",
        *(
            f"CREATE TABLE part{n} PARTITION OF parts FOR VALUES WITH (MODULUS 2, REMAINDER {n})"
            for n in range(2)
        ),
        "CREATE TABLE numbered (id int GENERATED ALWAYS AS IDENTITY, n int)",
    )

    def write(ctx):
        ctx.insert("items", ROWS)
        ctx.insert("small", [{"id": 4, "n": 4}, {"id": 5, "n": 4}])
        for table in ("small", "numbered"):
            with pytest.raises(sa.exc.ProgrammingError), ctx.db.begin_nested():
                ctx.insert(table, [{"id": 6, "n": 4}, {"id": 7, "n": 5}])
        ctx.insert("numbered", [{"n": 9}, {"n": 8}, {}, {"n": 7}])
        return write_both("parts")(ctx)

    assert call(write) == 2
    assert stored(sql, "log") == [(1, 2), (2, 1), (3, 3), (4, 4), (5, 5)]
    assert stored(sql, "numbered") == [(1, 9), (2, 8), (3, None), (4, 7)]
    assert stored(sql, "parts") == [(1, 1), (2, 20), (3, 3)]
    assert carried == [2, 3, 2]


@on_postgres
def test_row_level_security_and_the_handlers_own_schema(call, sql, carried):
    role = f"tenant_{uuid.uuid4().hex}"
    sql(
        ITEMS,
        "INSERT INTO items VALUES (1, 0), (3, 100)",
        "ALTER TABLE items ENABLE ROW LEVEL SECURITY",
        "CREATE POLICY small ON items USING (n < 50)",
        f"CREATE ROLE {role}",
        f"GRANT ALL ON items TO {role}",
        "CREATE SCHEMA other",
        "CREATE TABLE other.items (id text PRIMARY KEY, n text)",
    )

    def write(ctx):
        ctx.insert("items", [{"id": 4, "n": 4}, {"id": 5, "n": 5}])
        ctx.db.execute(sa.text("SET LOCAL search_path = other"))
        ctx.insert("items", [{"id": "a", "n": "b"}, {"id": "c", "n": "d"}])
        ctx.db.execute(sa.text(f"SET LOCAL search_path = public; SET LOCAL ROLE {role}"))
        with pytest.raises(sa.exc.ProgrammingError, match="row-level"), ctx.db.begin_nested():
            ctx.insert("items", [{"id": 6, "n": 6}, {"id": 7, "n": 70}])
        return ctx.update("items", NEW)

    try:
        assert call(write) == 1
    finally:
        sql(f"DROP OWNED BY {role}", f"DROP ROLE {role}")
    assert stored(sql) == [(1, 1), (3, 100), (4, 4), (5, 5)]
    assert stored(sql, "other.items") == [("a", "b"), ("c", "d")]
    assert carried == [2, 2, 2]


@on_servers
def test_a_row_may_take_the_unique_value_that_an_earlier_one_gave_up(kind, call, sql):
    partial = " WHERE n > 0" if kind == "postgres" else ""
    sql(ITEMS, f"CREATE UNIQUE INDEX places ON items (n){partial}")
    call(lambda ctx: ctx.insert("items", [{"id": n, "n": n} for n in range(1, 500)]))
    call(lambda ctx: ctx.update("items", [{"id": n, "n": n + 1} for n in range(499, 0, -1)]))
    assert stored(sql) == [(n, n + 1) for n in range(1, 500)]


def test_a_bad_row_is_set_aside_alone(app, sql):
    sql("CREATE TABLE items (id int PRIMARY KEY, n int CHECK (n < 100))")

    @app.job(over=Range(0, 60), retry=Retry(attempts=1))
    def fill(batch, ctx):
        ctx.insert("items", [{"id": n, "n": 100 if n == 17 else 0} for n in batch])
        ctx.update("items", [{"id": n, "n": 100 if n == 41 else n} for n in batch])

    run = app.run(fill, threads=1)
    assert (run.state, run.items_done) == ("failed", 58)
    assert stored(sql) == [(n, n) for n in range(60) if n not in (17, 41)]


@on_postgres
def test_in_a_users_test(make_app, database_url, sql):
    sql(ITEMS, LOG, "INSERT INTO items SELECT n, n FROM generate_series(1, 9) n")

    @make_app("postgresql://nobody@localhost:1/production").job(over=Rows("items"))
    def double(batch, ctx):
        ctx.insert("log", [{"id": row.id, "seen": row.n} for row in batch])
        ctx.update("items", [{"id": row.id, "n": row.n * 2} for row in batch])

    assert testing.run(double, databases=database_url).state == "succeeded"
    assert stored(sql) == [(n, 2 * n) for n in range(1, 10)]
    assert stored(sql, "log") == [(n, n) for n in range(1, 10)]


def test_data_frames_and_other_rows(call, sql):
    import pandas
    import polars

    sql("CREATE TABLE items (id int PRIMARY KEY, n int, day date, name varchar(9))")
    day = date(2030, 1, 2)
    values = {"n": [5, None], "day": [None, day], "name": ["a", None]}

    def write(ctx):
        frame = pandas.DataFrame(values | {"id": [1, 2]})
        ctx.insert("items", frame.assign(day=pandas.to_datetime(frame.day)).set_index("id"))
        ctx.insert("items", polars.DataFrame(values | {"id": [3, 4]}))
        ctx.insert("items", frame[:0])
        ctx.insert("items", [])
        ctx.insert("items", {"id": 5})
        changes = (namedtuple("Row", "id n")(n, 7) for n in (5, 6))
        return ctx.update("items", changes), ctx.update("items", [{"id": 1}])

    assert call(write) == (1, 0)
    pair = [(5, None, "a"), (None, day, None)]
    query = sa.text("SELECT n, day, name FROM items ORDER BY id").columns(day=sa.Date)
    assert sql(query) == [*pair, *pair, (7, None, None)]


class Base(orm.DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"
    number = sa.Column("id", sa.Integer, primary_key=True)
    status = sa.Column("state", sa.String(9), server_default="new")
    edits = sa.Column(sa.Integer, default=0, onupdate=sa.text("edits + 1"))
    dog_id = sa.Column(sa.ForeignKey("dogs.id"))
    dog = orm.relationship("Dog")
    label = orm.synonym("status")
    shouted = orm.column_property(sa.func.upper(status))


class Draft(Base):
    __tablename__ = "drafts"
    id, words = sa.Column(sa.Integer, primary_key=True), sa.Column(sa.Integer)
    version = sa.Column(sa.Integer)
    __mapper_args__ = {"version_id_col": version}  # noqa: RUF012


class Animal(Base):
    __tablename__ = "animals"
    id = sa.Column(sa.Integer, primary_key=True)
    species = sa.Column(sa.String(9))
    __mapper_args__ = {"polymorphic_on": species}  # noqa: RUF012


class Dog(Animal):
    __tablename__ = "dogs"
    id = sa.Column(sa.ForeignKey(Animal.id), primary_key=True)
    tricks = sa.Column(sa.Integer)
    __mapper_args__ = {"polymorphic_identity": "dog"}  # noqa: RUF012


def test_a_model_is_written_as_its_session_would(app, call, sql):
    Base.metadata.create_all(app.engine())

    def write(ctx):
        ctx.session.add(first := Order(status="first"))
        ctx.insert(Order, [{"status": "paid"}, {"status": "due"}, {"status": None}])
        ctx.update(Order, [{"number": 1, "status": "sent"}, {"number": 2, "status": None}])
        ctx.insert(Dog, [{"id": 1, "tricks": 0}, {"id": 2, "tricks": 0}])
        ctx.update(Dog, [{"id": 2, "tricks": 5}])
        return first.status, first.edits

    assert call(write) == ("sent", 1)
    orders = [(1, "sent", 1), (2, None, 1), (3, "due", 0), (4, "new", 0)]
    assert [row[:3] for row in stored(sql, "orders")] == orders
    assert stored(sql, "animals NATURAL JOIN dogs") == [(1, "dog", 0), (2, "dog", 5)]


@on_sqlite
def test_the_sessions_objects_are_flushed_first_and_show_an_update(app, call, sql):
    Base.metadata.create_all(app.engine())

    def write(ctx):
        ctx.session.autoflush = False
        ctx.session.add_all([order := Order(number=1), Dog(id=1)])
        ctx.update(Order, [{"number": 1, "status": "paid"}])
        seen = [order.status, order.shouted]
        ctx.update(Order, [{"number": "1", "status": "sent"}])
        found = ctx.update(Animal, [{"id": n, "species": "dog"} for n in (1, 2)])
        return *seen, order.status, order.shouted, found

    assert call(write) == ("paid", "PAID", "sent", "SENT", 1)


def test_rows_from_one_dict_and_of_numpy_numbers(call, sql):
    import numpy

    sql("CREATE TABLE items (id int PRIMARY KEY, n int)")

    def rows(factor):
        row = {}
        for n in numpy.arange(1, 4):
            row.update(id=n, n=n * factor)
            yield row

    assert call(lambda ctx: (ctx.insert("items", rows(1)), ctx.update("items", rows(2))))[1] == 3
    assert stored(sql, "items") == [(1, 2), (2, 4), (3, 6)]


@pytest.mark.parametrize("kind", ["mariadb"])
def test_a_value_that_mariadb_would_store_as_another_is_refused(call, sql):
    sql("CREATE TABLE items (id int PRIMARY KEY, a text, b blob, c tinytext, tags json)")
    sql("INSERT INTO items (id) VALUES (1), (2)")
    too_long = {"a": "x" * 70_000, "b": b"x" * 70_000, "c": "é" * 200}

    def write(ctx):
        for name, value in too_long.items():
            with pytest.raises(sa.exc.DataError, match=r"too long|Incorrect string"):
                ctx.update("items", [{"id": 1, name: value}, {"id": 2, name: value[:1]}])
        with pytest.raises(UsageError, match="tags was given a list"):
            ctx.update("items", [{"id": 1, "tags": [7]}])

    call(write)


@on_sqlite
def test_mistakes_are_named(call, sql):
    sql(ITEMS, LOG)
    mistakes = [
        ("insert", "itmes", ROWS, "Did you mean 'items'"),
        ("insert", "items", [{"idd": 1}], "column of items 'idd'. Did you mean 'id'"),
        ("insert", Order, [{"state": "due"}], "attribute of Order 'state'. Did you mean 'status'"),
        ("insert", "items", [(1, 2)], "were given a tuple"),
        ("insert", "items", None, "were given a NoneType"),
        ("insert", ROWS, "items", "take a Table, a model or a table's name"),
        ("update", "items", [{"n": 1}], "finds rows of items by id"),
        ("update", "items", [{"id": 1, "n": sa.func.abs(-1)}], "n was given SQL"),
        ("insert", "items", [{1: 2}], "names its columns with text"),
        ("insert", Order, [{"label": "due"}], "Order.label is not one"),
        ("insert", Order, [{"dog": None}], "Order.dog is not one"),
        ("update", Draft, [{"id": 1, "words": 5}], "Give version in every row"),
        ("update", "log", [{"id": 1}], "log has none"),
    ]

    def write(ctx):
        for method, table, rows, words in mistakes:
            with pytest.raises(UsageError, match=words):
                getattr(ctx, method)(table, rows)

    call(write)
