import csv
from contextlib import ExitStack, closing
from dataclasses import replace
from datetime import timedelta
from decimal import Decimal
from uuid import uuid4

import pytest
import sqlalchemy as sa

from fanfold import App, CsvFile
from fanfold.reconcile import Side, differences, plan, ranges, reconcile, tables
from tests import servers

KINDS = ["postgres", "mariadb", "sqlite"]
SERVERS = [("postgres", "postgres"), ("postgres", "mariadb")]
PAIRS = [("postgres", "mariadb"), ("mariadb", "sqlite"), ("sqlite", "postgres")]


class Lab:
    """One app for the whole file, with a database of each kind."""

    def __init__(self, app):
        self.app, self.made = app, 0

    def table(self, kind, columns, rows, /, **options):
        if kind != "sqlite":
            servers.require(kind)
        self.made += 1
        name = f"t{self.made}"
        with self.app.engine(kind).begin() as connection:
            connection.exec_driver_sql(f"CREATE TABLE {name} ({columns})")
            if rows:
                marks = ", ".join(["?" if kind == "sqlite" else "%s"] * len(rows[0]))
                connection.exec_driver_sql(f"INSERT INTO {name} VALUES ({marks})", rows)
        return Side(name, db=kind, **options)

    def execute(self, side, statement):
        with self.app.engine(side.db).begin() as connection:
            connection.exec_driver_sql(statement.format(side.table))

    def run(self, left, right, key="id", **options):
        self.made += 1
        job = reconcile(self.app, f"job{self.made}", left=left, right=right, key=key, **options)
        self.last = self.app.run(job, threads=2)
        self.summary = differences.summary(self.app.store, self.last.id)
        return self.last

    def found(self, *args, **options):
        assert self.run(*args, **options).state == "succeeded", self.last.error
        self.items = differences.page(self.app.store, self.last.id, limit=1000).items
        assert self.summary.differences == len(self.items)
        return {(each.kind, *each.key.values()) for each in self.items}

    @property
    def was_in_place(self):
        return plan.load(self.app.store, self.last.id).cut_by is not None


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reconcile")
    with ExitStack() as stack:
        urls = {
            kind: stack.enter_context(servers.empty_database(kind, folder))
            for kind in KINDS
            if kind == "sqlite" or servers.find(kind)
        }
        app = App(f"sqlite:///{folder}/own.db", databases=urls)
        stack.callback(app.close)
        yield Lab(app)


@pytest.fixture(autouse=True)
def small_ranges(monkeypatch):
    monkeypatch.setattr(ranges, "RANGE_ROWS", 3)


@pytest.mark.parametrize("kinds", [*PAIRS, SERVERS[0]], ids="-".join)
def test_each_kind_is_found_once_with_values_and_totals(lab, kinds):
    same = [(n, "1.50") for n in range(10, 30)]
    left = lab.table(
        kinds[0],
        "id INTEGER, amount DECIMAL(12, 2)",
        [*same, (1, "5.00"), (2, "0.10"), (4, "1.00"), (4, "1.00"), (5, "2"), (None, "7")],
    )
    right = lab.table(
        kinds[1],
        "id BIGINT, amount DECIMAL(14, 4)",
        [*same, (2, "0.1001"), (4, "1"), (4, "1"), (5, "2"), (5, "3"), (2**40, "9"), (None, "7")],
    )
    for side in (left, right):
        lab.execute(side, "CREATE INDEX by_id_{0} ON {0} (id)")
    assert lab.found(left, right) == {
        ("only_left", "1"),
        ("different", "2"),
        ("duplicate", "4"),
        ("duplicate", "5"),
        ("only_right", str(2**40)),
    }
    assert lab.was_in_place == ("sqlite" not in kinds)
    [changed] = [each for each in lab.items if each.kind == "different"]
    assert (changed.left, changed.right) == ([{"amount": "0.10"}], [{"amount": "0.1001"}])
    [total] = lab.summary.totals
    assert (lab.summary.left_rows, lab.summary.right_rows) == (26, 27)
    assert (total.left, total.right) == (Decimal("46.10"), Decimal("53.1001"))
    assert list(total.by_kind.values()) == [5, -9, Decimal("-0.0001"), -3]


@pytest.mark.parametrize("kinds", [*SERVERS, PAIRS[1]], ids="-".join)
def test_equal_checksums_hide_nothing(lab, kinds, monkeypatch):
    monkeypatch.setattr(ranges, "RANGE_ROWS", 1)
    pairs = [
        ((None, "x"), ("", "x")),
        (("a\x1f", "b"), ("a", "\x1fb")),
        (("\x1b", "x"), (None, "x")),
        (("\x1b1", "x"), ("\x1f", "x")),
        (("a", "b"), ("b", "a")),
        (("a", "x"), ("A", "x")),
        (("a", "x"), ("a ", "x")),
        (("é", "x"), ("e", "x")),
        (("😀", "x"), ("😁", "x")),
    ]
    alike = ("%s \\ '\x1e\n😀", None)
    left, right = (
        lab.table(
            kind,
            "id INTEGER PRIMARY KEY, a VARCHAR(20), b VARCHAR(20)",
            [(n, *(alike if n % 3 else pairs[n // 3][side])) for n in range(3 * len(pairs))],
        )
        for side, kind in enumerate(kinds)
    )
    assert lab.found(left, right) == {("different", str(3 * n)) for n in range(len(pairs))}
    by_id = {int(each.key["id"]) // 3: each for each in lab.items}
    stored = [by_id[n].left + by_id[n].right for n in range(len(pairs))]
    assert [tuple(tuple(row.values()) for row in rows) for rows in stored] == pairs


@pytest.mark.parametrize("kinds", PAIRS, ids="-".join)
def test_text_keys_match_exactly_whatever_the_collation(lab, kinds):
    columns = "book VARCHAR(9), ref VARCHAR(9), n INTEGER"
    same = [("a", "Z", 1), ("a", "z", 2), ("a", None, 3), (None, "a", 4), ("a", "", 5)]
    left = lab.table(kinds[0], columns, [*same, ("b", "é", 1), ("c", "x ", 1)])
    right = lab.table(kinds[1], columns, [*same, ("b", "e", 1), ("c", "x", 1)])
    assert lab.found(left, right, key=["book", "ref"]) == {
        ("only_left", "b", "é"),
        ("only_right", "b", "e"),
        ("only_left", "c", "x "),
        ("only_right", "c", "x"),
    }


def test_every_common_type_is_written_alike_by_both_servers(lab):
    row = ("2024-02-29", "12:00:10.5", "2024-01-01 00:00:10", 0.1, "ab", b"\x00\xff", "100.00")
    token = "0190b2a4-7c1e-7000-8000-00000000abcd"
    columns = (
        "id INTEGER PRIMARY KEY, day DATE, clock TIME(3), at {}, ratio DOUBLE PRECISION, "
        "code CHAR(5), raw {}, amount {}, token UUID, flag BOOLEAN"
    )
    rows = [(1, *row, token, True), (2, *[None] * 9)]
    left = lab.table("postgres", columns.format("TIMESTAMP", "BYTEA", "NUMERIC"), rows)
    right = lab.table("mariadb", columns.format("DATETIME(6)", "BLOB", "DECIMAL(9, 3)"), rows)
    assert lab.found(left, right) == set()
    assert lab.summary.verdict == "equal"
    stored = plan.load(lab.app.store, lab.last.id)
    databases = lab.app.deployment.databases
    ours, theirs = (
        list(tables.TableReader(side, place, databases[side.db], None).blocks(stored))
        for place, side in enumerate((left, right))
    )
    assert ours == theirs


def test_timestamps_are_instants_at_the_coarser_precision(lab):
    left = lab.table(
        "postgres",
        "id INTEGER PRIMARY KEY, at TIMESTAMPTZ",
        [(n, f"2024-06-01 02:00:00.{part}+02") for n, part in enumerate(["7", "7", "0", "0"])],
    )
    seconds = list(enumerate(["00", "01", "01", "00"]))
    in_utc = [(n, f"2024-06-01 00:00:{second}") for n, second in seconds]
    local = [(n, f"2024-06-01 08:00:{second}") for n, second in seconds]
    columns = "id INTEGER PRIMARY KEY, at DATETIME"
    assert lab.found(left, lab.table("mariadb", columns, in_utc)) == {("different", "2")}
    right = lab.table("mariadb", columns, local, tz="Asia/Shanghai")
    assert lab.found(left, right) == {("different", "2")}
    assert lab.found(left, right, tolerance={"at": timedelta(seconds=1)}) == set()


def test_money_keeps_every_digit_and_a_tolerance_is_inclusive(lab):
    big = "1234567890123456789012345678901.0"
    columns = "id INTEGER PRIMARY KEY, amount DECIMAL(40, 2)"
    left = lab.table("postgres", columns, [(1, f"{big}1"), (2, "1.00"), (3, None), (4, "NaN")])
    right = lab.table("mariadb", columns, [(1, f"{big}3"), (2, "1.01"), (3, "0"), (4, "0")])
    assert lab.found(left, right, tolerance="0.01") == {("different", n) for n in "134"}
    assert lab.summary.totals[0].left == Decimal("1234567890123456789012345678902.01")


@pytest.mark.parametrize("key", ["DATE", "UUID"])
def test_dates_and_uuids_are_cut_into_ranges(lab, key):
    form = "2024-01-{:02}" if key == "DATE" else "{:02}000000-0000-4000-8000-000000000000"
    rows = [(form.format(n), n) for n in range(1, 12)]
    left = lab.table("postgres", f"id {key} PRIMARY KEY, n INTEGER", rows)
    other = "mariadb" if key == "DATE" else "postgres"
    right = lab.table(other, f"id {key} PRIMARY KEY, n INTEGER", rows[:5] + rows[6:])
    assert lab.found(left, right) == {("only_left", form.format(6))}
    assert lab.was_in_place
    assert lab.summary.left_rows == 11


def test_a_range_too_large_for_one_value_is_still_compared(lab, monkeypatch):
    monkeypatch.setattr(tables, "_MYSQL_SETTINGS", tables._MYSQL_SETTINGS.replace("4194304", "64"))
    columns = "tenant INTEGER, ref VARCHAR(9), n INTEGER, PRIMARY KEY (tenant, ref)"
    rows = [(1, f"r{n:03}", n) for n in range(200)]
    left = lab.table("mariadb", columns, rows)
    right = lab.table("mariadb", columns, [*rows[:-1], (1, "r199", 0)])
    assert lab.found(left, right, key=["tenant", "ref"]) == {("different", "1", "r199")}
    assert (lab.was_in_place, lab.summary.right_rows) == (True, 200)
    assert lab.found(left, right, key="tenant") == {("duplicate", "1")}
    assert (lab.items[0].left_rows, len(lab.items[0].left)) == (200, 10)


def test_filter_and_mapping_follow_the_run(lab):
    rows = [(1, 5, "2000-01-01 00:00:00"), (2, 6, "2999-01-01 00:00:00")]
    left = lab.table(
        "postgres",
        "id INTEGER PRIMARY KEY, n INTEGER, at TIMESTAMPTZ",
        rows,
        where=lambda ctx: sa.column("at") < ctx.scheduled_for,
    )
    right = lab.table(
        "mariadb", "ref INTEGER PRIMARY KEY, m INTEGER", [(1, 5)], columns={"id": "ref", "n": "m"}
    )
    assert lab.found(left, right) == set()
    assert (lab.summary.compared, lab.summary.left_out) == (["n"], ["at"])


def test_a_side_that_cannot_be_read_fails_the_run_with_the_cause(lab):
    full = lab.table("sqlite", "id INTEGER, amount NUMERIC", [(1, 2)])
    empty = lab.table("sqlite", "id INTEGER, amount NUMERIC", [])
    assert "has no rows" in lab.run(empty, empty).error
    assert lab.summary is None
    assert "Unknown table" in lab.run(full, Side("absent", db="sqlite")).error
    assert "Did you mean 'amount'" in lab.run(full, full, compare="amuont").error
    assert "no such column" in lab.run(full, Side(full.table, db="sqlite", where="x = 1")).error
    odd = lab.table("sqlite", "id INTEGER, amount NUMERIC", [(1, "n/a")])
    assert "'n/a' in 'amount'" in lab.run(full, odd).error
    assert lab.found(empty, empty, allow_empty=True) == set()
    assert lab.summary.verdict == "unknown"


def test_text_keys_of_two_postgres_tables_are_narrowed_down_by_the_servers(lab):
    columns = "ref VARCHAR(9) PRIMARY KEY, amount DECIMAL(9, 2), currency CHAR(3)"
    same = [(f"r{n}", "1.50", "EUR") for n in range(300)]
    left = lab.table("postgres", columns, [*same, ("a", 5, "JPY"), ("b", 1, "EUR"), ("c", 2, None)])
    right = lab.table("postgres", columns, [*same, ("a", -5, "JPY"), ("B", 1, "EUR")])
    expected = {("different", "a"), ("only_left", "b"), ("only_right", "B"), ("only_left", "c")}
    assert lab.found(left, right, key="ref") == expected
    bits = plan.load(lab.app.store, lab.last.id).unequal_buckets
    assert int(bits, 16).bit_count() == 4
    assert (lab.summary.left_rows, lab.summary.right_rows) == (303, 302)
    totals = [(each.currency, each.left, each.right) for each in lab.summary.totals]
    assert totals == [(None, 2, 0), ("EUR", 451, 451), ("JPY", 5, -5)]


@pytest.mark.parametrize("kinds", [SERVERS[1], PAIRS[1]], ids="-".join)
def test_currencies_are_totalled_apart_and_a_rate_gets_no_tolerance(lab, kinds):
    columns = "id INTEGER PRIMARY KEY, amount DECIMAL(9, 2), currency CHAR(3), fx DECIMAL(9, 4)"
    rows = [(1, "75.90", "EUR", "1"), (2, "500", "JPY", "1"), (3, "1", "EUR", "1.0812")]
    left = lab.table(kinds[0], columns, rows)
    right = lab.table(kinds[1], columns, [*rows[:2], (3, "1.01", "EUR", "1.0899")])
    assert lab.found(left, right, tolerance="0.01") == {("different", "3")}
    assert lab.items[0].columns == ["fx"]
    totals = [(each.currency, str(each.left), each.difference) for each in lab.summary.totals]
    assert totals[0] == ("EUR", "76.90", Decimal("-0.01"))
    assert [(each.currency, each.left) for each in lab.summary.totals[1:]] == [("JPY", 500)]


def test_floats_times_and_json_are_compared_by_what_they_mean(lab):
    left = lab.table(
        "postgres",
        "id INTEGER, a REAL, b DECIMAL(9, 2), c DECIMAL(9, 2), doc JSONB, clock TIME",
        [
            (1, "19.99", "5.56", "1234.56", '{"a": 1, "b": [2]}', "09:15:00"),
            (2, "19.99", "5.56", "1234.56", '{"n": 12345678901234567890.1}', "09:15:00"),
        ],
    )
    right = lab.table(
        "mariadb",
        "id INTEGER, a DECIMAL(9, 2), b DOUBLE(10, 2), c FLOAT, doc JSON, clock VARCHAR(9)",
        [
            (1, "19.99", "5.56", "1234.56", '{"b":[2],"a":1}', "09:15"),
            (2, "19.98", "5.57", "1234.57", '{"n": 12345678901234567890.2}', "09:16"),
        ],
    )
    assert lab.found(left, right) == {("different", "2")}
    assert lab.items[0].columns == ["a", "b", "c", "doc", "clock"]


def test_a_sum_in_a_sqlite_view_is_a_number(lab):
    lines = lab.table("sqlite", "id INTEGER, part NUMERIC", [(1, 0.1), (1, 0.2), (2, 5), (3, 1)])
    view = "CREATE VIEW sums AS SELECT id, sum(part) AS due FROM {} GROUP BY id"
    lab.execute(lines, view)
    right = lab.table("sqlite", "id INTEGER, due TEXT", [(1, "0.30"), (2, "5.00"), (3, "1.01")])
    assert lab.found(Side("sums", db="sqlite"), right) == {("different", "3")}


def test_an_amount_that_only_one_table_has_is_refused_until_it_is_ignored(lab):
    left = lab.table("sqlite", "id INTEGER, amount DECIMAL(9, 2), fee_cents INTEGER", [(1, 2, 3)])
    right = lab.table("sqlite", "id INTEGER, amount DECIMAL(9, 2)", [(1, 2)])
    assert "--ignore 'fee_cents'" in lab.run(left, right).error
    assert lab.found(left, right, ignore="fee_cents") == set()
    assert (lab.summary.verdict, lab.summary.left_out) == ("equal", ["fee_cents"])


def test_a_side_that_row_level_security_filters_is_refused_unless_it_is_meant(lab):
    left = lab.table("postgres", "id INTEGER", [(1,), (2,)])
    right, role = lab.table("postgres", "id INTEGER", [(1,)]), f"reader_{uuid4().hex}"
    lab.execute(left, f"CREATE ROLE {role}; GRANT SELECT ON {{}}, {right.table} TO {role}")
    lab.execute(left, "ALTER TABLE {0} ENABLE ROW LEVEL SECURITY")
    lab.execute(left, "CREATE POLICY one ON {0} USING (id = 1)")
    url = lab.app.engine("postgres").url.update_query_dict({"options": f"-crole={role}"})
    try:
        with closing(App(lab.app.engine().url, databases={"postgres": url})) as app:
            reader = Lab(app)
            assert "BYPASSRLS" in reader.run(left, right).error
            assert reader.found(replace(left, visible_only=True), right) == set()
    finally:
        lab.execute(left, f"DROP OWNED BY {role}; DROP ROLE {role}")


def test_a_timestamp_is_compared_by_day_with_a_file_that_has_only_days(lab, tmp_path):
    rows = [(n, "2026-03-02 10:30:00") for n in (1, 2)]
    (path := tmp_path / "bank.csv").write_text("id,day\n1,2026-03-02\n2,2026-03-03\n")
    ledger = lab.table("postgres", "id INTEGER, day TIMESTAMP", rows)
    assert lab.found(ledger, CsvFile(path)) == {("different", "2")}
    assert "day is compared by day" in lab.summary.remarks


def test_an_error_in_the_middle_of_a_table_fails_the_run(lab):
    rows = [(n,) for n in range(1000)]
    broken = lab.table("postgres", "id INTEGER", rows, where="1 / (900 - id) >= 0")
    assert "division by zero" in lab.run(broken, lab.table("sqlite", "id INTEGER", rows)).error


def test_pages_and_the_export_hold_every_difference_as_text(lab):
    notes = ["=1+1", "+A1", "@x", "-2+3", "-5.25", "plain"]
    left = lab.table("sqlite", "id INTEGER, note TEXT", list(enumerate(notes)))
    lab.found(left, lab.table("sqlite", "id INTEGER, note TEXT", [(9, "z")]))
    store, run_id = lab.app.store, lab.last.id
    first = differences.page(store, run_id, kind="only_left", limit=4)
    second = differences.page(store, run_id, kind="only_left", after=first.next_after, limit=4)
    assert sorted(each.key["id"] for each in first.items + second.items) == list("012345")
    assert second.next_after is None
    exported = {row["left_note"] for row in csv.DictReader(differences.csv_lines(store, run_id))}
    assert exported == {"'=1+1", "'+A1", "'@x", "'-2+3", "-5.25", "plain", ""}
