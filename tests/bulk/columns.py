"""Columns of many types, each with values that a handler might give it, fitting or not."""

import enum
import ipaddress
import uuid
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal

import sqlalchemy as sa
from sqlalchemy.dialects import mysql, postgresql


class Color(enum.Enum):
    red = 1
    green = 2


class Cents(sa.TypeDecorator):
    impl, cache_ok = sa.BigInteger, True

    def process_bind_param(self, value, dialect):
        return -1 if value is None else int(value * 100)


class Lower(sa.TypeDecorator):
    impl, cache_ok = sa.String(40), True

    def bind_expression(self, value):
        return sa.func.lower(value)


NAIVE = datetime.fromisoformat("2030-03-31 02:30:00.123456")
EAST = timezone(timedelta(hours=8))
INTS = [0, 1, -1, 7, 40_000, 2**31 - 1]
HUGE = [3, 2**31, -(2**63), 2**63 - 1, 2**70]
FLOATS = [0.0, 0.5, 1.5, 2.5, 0.1 + 0.2, 1e-7, 123456.789, 1 / 3]
ODD_FLOATS = [1e300, float("inf"), float("nan"), -0.0]
DECIMALS = list(map(Decimal, ("0", "1.5", "2.50", "-0.005", "1234567.891", "1E+3", "1E-12")))
TEXTS = ["", "a", "NULL", 'q"\\', "it's", "%s %(x)s %", "{a,b}", " é\t\n", "\\N", "💶", "?", ":x"]
LONG = ["x" * 41, "y" * 40 + "  ", "a\0b", "z"]
DIGITS = ["1", "02", " 3", "4.5"]
TIMES = [NAIVE, NAIVE.replace(microsecond=0), NAIVE.replace(year=1999, microsecond=999_999)]
INSTANTS = [NAIVE.replace(tzinfo=UTC), NAIVE.replace(tzinfo=EAST), NAIVE.replace(2050, tzinfo=EAST)]
DAYS = [date(2030, 1, 31), date(1900, 3, 1)]
UUIDS = [uuid.UUID(int=n * 2**100 + n) for n in range(4)]
DOCUMENTS = [{"a": [1, None, 'q"\\é']}, [], "text", 1.5, True, sa.JSON.NULL, {"%s": "{}"}]
NUMBERS = [INTS, HUGE, FLOATS, ODD_FLOATS, DECIMALS, DIGITS, [True, False]]
MOMENTS = [TIMES, INSTANTS, DAYS, ["2030-01-01 10:00:00"]]

# Each type, with families of values. The first family is the one that suits it.
_EVERYWHERE = [
    (sa.Integer(), NUMBERS),
    (sa.SmallInteger(), [[0, 1, -32768], INTS]),
    (sa.BigInteger(), NUMBERS),
    (sa.Numeric(12, 2), [DECIMALS, *NUMBERS]),
    (sa.Numeric(40, 20), [DECIMALS, *NUMBERS]),
    (sa.Float(), [FLOATS, *NUMBERS]),
    (sa.Double(), [FLOATS, *NUMBERS]),
    (sa.Boolean(), [[True, False], [0, 1]]),
    (sa.String(40), [TEXTS, LONG, *NUMBERS, TIMES, DAYS]),
    (sa.CHAR(40), [TEXTS, LONG]),
    (sa.Text(), [TEXTS, LONG]),
    (sa.LargeBinary(), [[b"", b"\0\xff'\\\"", b"NULL"], [bytearray(b"ab")]]),
    (sa.Date(), [DAYS, *MOMENTS]),
    (sa.DateTime(), MOMENTS),
    (sa.DateTime(timezone=True), [INSTANTS, *MOMENTS]),
    (sa.Time(), [[time(0), time(23, 59, 58, 5)]]),
    (sa.Interval(), [[timedelta(0), timedelta(days=-3, microseconds=7), timedelta(hours=30)]]),
    (sa.Uuid(), [UUIDS]),
    (sa.Uuid(as_uuid=False), [list(map(str, UUIDS))]),
    (sa.JSON(), [DOCUMENTS]),
    (sa.JSON(none_as_null=True), [DOCUMENTS]),
    (sa.Enum(Color), [list(Color), ["red"], ["blue"]]),
    (Cents(), [DECIMALS, INTS]),
    (Lower(), [["MiXed", "É"]]),
]
_OWN = {
    "postgres": [
        (postgresql.JSONB(), [DOCUMENTS]),
        (postgresql.ARRAY(sa.Integer), [[[], [1, None], [[1, 2], [3, 70_000]]], [[1], [2]]]),
        (postgresql.ARRAY(sa.Text), [[TEXTS, [None], []], [["a"], ["b", 'q"']]]),
        (postgresql.ARRAY(sa.DateTime), [[TIMES, TIMES[:1]], [INSTANTS]]),
        (postgresql.INET(), [["10.0.0.1", "::1/128"], [ipaddress.ip_address("10.0.0.2")]]),
        (postgresql.INT4RANGE(), [[postgresql.Range(1, 5), postgresql.Range(empty=True)]]),
        (postgresql.BIT(3), [["101", "000"], ["1", "1111"]]),
        (postgresql.MONEY(), [["1.50"], DECIMALS]),
        (postgresql.DOMAIN("short", sa.String(3)), [["a", "abc"], ["abcd"]]),
        (sa.Numeric(), [DECIMALS, *NUMBERS]),
    ],
    "mariadb": [
        (mysql.DATETIME(fsp=6), MOMENTS),
        (mysql.TIMESTAMP(fsp=3), MOMENTS),
        (mysql.BIGINT(unsigned=True), [[0, 2**64 - 1], *NUMBERS]),
        (mysql.SET("a", "b"), [[{"a"}, {"a", "b"}, set()]]),
        (mysql.BIT(8), [[0, 5, 255]]),
        (mysql.VARCHAR(40, charset="latin1"), [["é", "a"], TEXTS]),
        (mysql.YEAR(), [[1999, 2030], ["2001"]]),
    ],
}


def types_on(kind):
    return _EVERYWHERE + _OWN.get(kind, [])


# The columns of a primary key, and its values for a number. Some name one row in two ways.
KEYS = [
    ([sa.Integer()], lambda n: [n]),
    ([sa.BigInteger()], lambda n: [n * 2**40 - 5]),
    ([sa.Integer()], lambda n: [f"{'0' * (n % 2)}{n // 2}"]),
    ([sa.String(20)], lambda n: [f"{'kK'[n % 2]}é{n // 2}"]),
    (
        [sa.String(20).with_variant(mysql.VARCHAR(20, charset="latin1"), "mysql")],
        lambda n: [f"é{n}"],
    ),
    ([sa.Uuid()], lambda n: [uuid.UUID(int=n)]),
    ([sa.String(5), sa.Integer()], lambda n: ["ns"[n % 2], n // 2]),
    ([sa.Integer(), sa.Date()], lambda n: [n % 3, DAYS[0] + timedelta(days=n // 3)]),
]
