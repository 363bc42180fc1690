"""Bulk writes leave what one ordinary statement for each row leaves, or fail where that fails.

FANFOLD_TEST_BULK_SEEDS=500 tries more tables.
"""

import os
import random
from itertools import chain, product

import pytest
import sqlalchemy as sa

from tests.bulk.columns import KEYS, types_on

SEEDS = int(os.environ.get("FANFOLD_TEST_BULK_SEEDS", 12))
NAMES = ("plain", "Mixed Case", "order", "100%", "a(b)", "é")
WRITES = 14
STORED, MISSING = range(500, 510), 600  # the numbers of rows, for updates


def make_table(name, metadata, key_types, types):
    def from_others(context):
        given = context.get_current_parameters()
        return len(given["stamp"]) + 100 * sum(given.get(name) is None for name in NAMES)

    return sa.Table(
        name,
        metadata,
        *(
            sa.Column(f"k{n}", type_, primary_key=True, autoincrement=False)
            for n, type_ in enumerate(key_types)
        ),
        *(sa.Column(column, type_) for column, (type_, _) in zip(NAMES, types, strict=False)),
        sa.Column("stamp", sa.String(9), default="new", onupdate="5% newer"),
        sa.Column("counted", sa.Integer, default=from_others, onupdate=from_others),
        sa.Column("version", sa.Integer, default=sa.func.abs(-1), onupdate=sa.text("version + 1")),
        sa.Column("served", sa.Integer, server_default="7"),
    )


def key_columns(key_of, number):
    return {f"k{n}": value for n, value in enumerate(key_of(number))}


def draw_rows(chance, numbers, key_of, types):
    """Mostly with the same keys and fitting values, or hardly any would travel together."""
    pools = {"served": [1, 2], "version": [50]}
    for name, (_, families) in zip(NAMES, types, strict=False):
        others = chance.sample(families, min(len(families), chance.choice((1, 1, 2))))
        pools[name] = [*chain(*others)] if chance.random() < 0.3 else families[0]
    rows, names = [], []
    for number in numbers:
        if not rows or chance.random() < 0.1:
            names = chance.sample(sorted(pools), chance.randint(1, len(pools)))
        row = key_columns(key_of, number)
        rows.append(row | {name: chance.choice([*pools[name], None]) for name in names})
    return rows


def one_by_one(ctx, table, rows, is_update):
    count = 0
    for row in rows:
        statement, values = table.insert().inline(), dict(row)
        if is_update:
            keys = (key == sa.literal(values.pop(key.key), key.type) for key in table.primary_key)
            statement = table.update().where(*keys)
        count += ctx.db.execute(statement, values).rowcount
    return count if is_update else None


def outcome(ctx, write, *arguments):
    try:
        with ctx.db.begin_nested():
            return write(*arguments)
    except (sa.exc.StatementError, ValueError, TypeError, LookupError, OverflowError):
        return "refused"


def test_drawn_rows_in_drawn_tables(kind, app, call, sql, carried):
    everything, refusals = types_on(kind), 0
    for seed in range(SEEDS):
        chance, metadata = random.Random(seed), sa.MetaData()
        key_types, key_of = KEYS[seed % len(KEYS)]
        types = [everything[(seed * 3 + n) % len(everything)] for n in range(3)]
        types += chance.sample(everything, chance.randrange(4))
        chance.shuffle(types)
        bulk, ordinary = (make_table(name, metadata, key_types, types) for name in ("b%", "o"))
        metadata.create_all(app.engine())

        def write_both(ctx, chance=chance, key_of=key_of, types=types, tables=(bulk, ordinary)):
            refused = 0
            for table, number in product(tables, STORED):  # of which some may be one key
                outcome(ctx, one_by_one, ctx, table, [key_columns(key_of, number)], False)
            for turn in range(WRITES):
                numbers = range(turn * 10, turn * 10 + 12, 2)[: chance.randint(1, 5)]
                if is_update := bool(turn % 2):
                    numbers = chance.choices(STORED, k=chance.randint(2, 4))
                rows = draw_rows(chance, numbers, key_of, types)
                if is_update and chance.random() < 0.2:
                    rows.append(dict.fromkeys(rows[-1]) | key_columns(key_of, MISSING))
                found = outcome(ctx, ctx.update if is_update else ctx.insert, tables[0], rows)
                expected = outcome(ctx, one_by_one, ctx, tables[1], rows, is_update)
                assert found == expected, str(([each for each, _ in types], rows))
                refused += found == "refused"
            return refused

        refusals += call(write_both)
        stored = []
        for table in (bulk, ordinary):
            as_text = (sa.cast(each, sa.Text) if kind == "postgres" else each for each in table.c)
            raw = (sa.type_coerce(each, sa.types.NullType()) for each in as_text)
            stored.append(list(map(repr, sql(sa.select(*raw).order_by(*table.primary_key)))))
        assert stored[0] == stored[1], str((seed, [each for each, _ in types]))
        metadata.drop_all(app.engine())
    assert 0 < refusals < SEEDS * WRITES / 2
    assert len(carried) > SEEDS * WRITES / 4 or kind == "sqlite"


@pytest.mark.parametrize("kind", ["postgres", "mariadb"])
def test_wide_rows_are_sent_in_parts(call, sql, carried):
    sql("CREATE TABLE wide (id int PRIMARY KEY, body text)")
    rows = [{"id": n, "body": "💶" * 15_000} for n in range(300)]  # more than MariaDB's packet

    def write(ctx):
        return ctx.insert("wide", rows), ctx.update("wide", rows)

    assert call(write) == (None, 300)
    assert sql("SELECT sum(char_length(body)) FROM wide") == [(300 * 15_000,)]
    assert sum(carried) == 600 and max(carried) < 150
