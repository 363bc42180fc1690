import gzip
import os
import subprocess
import sys
import zipfile
from contextlib import closing
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import duckdb
import openpyxl
import pytest
import sqlalchemy as sa

from fanfold import UsageError
from fanfold.files.engine import Engine
from fanfold.files.kinds import NotReady
from fanfold.files.reading import reading
from fanfold.reconcile import CsvFile, Side, differences, reconcile, rules, values
from fanfold.reconcile.comparing import Comparison, digest_of
from fanfold.reconcile.files import FileReader
from fanfold.reconcile.options import Options
from fanfold.reconcile.plan import Column, Field, Plan
from fanfold_shared.store import reconciling
from tests.waiting import wait_until

STATEMENT = "ref,day,amount\nA1,2024-01-03,1250.50\nA2,2024-02-01,-42.10\n"
ROWS = [["A1", "2024-01-03", "1250.5"], ["A2", "2024-02-01", "-42.1"]]


@pytest.fixture(scope="module")
def engine():
    with closing(Engine()) as engine:
        yield engine


@pytest.fixture
def read(tmp_path, engine):
    def read(content, meanwhile=lambda path: None, **options):
        path = tmp_path / "statement[1].csv"
        if content is not None:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        reader = FileReader(CsvFile(path, **options), 0, ["ref"], None, engine)
        columns = [Column(name=each.name, holds=each.holds) for each in reader.describe()]
        fields = [
            Field(name=it.name, type=type_, columns=(it, it), is_key=type_ == "text")
            for it, type_ in zip(columns, ["text", "date", "number"], strict=False)
        ]
        plan, rows = Plan(labels=("", ""), fields=fields, left_out=[], trims_text=True), []

        def select():
            [(_, source, (ref, day, amount))] = reader.relations(plan)
            plain = values.canonical(fields[2], values.figure("amount"))
            typed = f"SELECT {ref} AS ref, {day} AS day, {amount} AS amount FROM {source}"
            rows[:] = map(list, engine.run(f"SELECT ref, day, {plain} FROM ({typed})"))
            meanwhile(path)

        reading(reader.sheets, select)
        return rows

    return read


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("\ufeff" + STATEMENT.replace("\n", "\r\n"), {}),
        ("Statement\nRef,77\n\n" + STATEMENT.replace("\nA2", "\n,,\nref,day,amount\nA2"), {}),
        ("Ref,77\nPeriod,January\n" + STATEMENT, {}),
        ("sep=;\n" + STATEMENT.replace(",", " ; ").upper(), {}),
        (STATEMENT.replace(",", "\t").encode("utf-16"), {"encoding": "utf-16"}),
        (STATEMENT.replace("1250.50", '"$1,250.50"').replace("-42.10", "(42.10)"), {}),
        (STATEMENT.replace("A1,2024-01-03", '="A1",2024/1/3'), {}),
        (STATEMENT.replace("1250.50", "\uff11\u00a0250\uff0e50"), {}),
        (STATEMENT + "Total,,1208.40\n", {"skip_footer": 1}),
        (STATEMENT, {"skip_footer": 1}),
        (STATEMENT + "Összesen,,1208.40\n\nPrinted on 3 May\n", {"skip_footer": 3}),
        (STATEMENT.encode("utf-16"), {}),
        (gzip.compress(STATEMENT.encode("utf-16"), mtime=0), {}),
        (STATEMENT.replace("A1,", '"A1"\t,').replace("-42.10", '  "-42.10" '), {}),
        (STATEMENT.replace("0\n", "0,x\n"), {}),
        (STATEMENT.replace("amount", "amount,").replace("50\n", "50,x\n"), {}),
        (STATEMENT.replace("amount", "amount,memo").replace("\nA2", "\r\nA2"), {}),
        (STATEMENT.replace("amount", '"amount\n(EUR)"'), {}),
        ('"Open quote\n' + STATEMENT.replace("amount", '"amount\n(EUR)"'), {}),
        (STATEMENT[15:], {"header": ["ref", "day", "amount"]}),
        (STATEMENT.replace("1250.50", "1250.50 CR").replace("-42.10", "42.10Dr"), {}),
        (STATEMENT.replace("1250.50", '"1,250.50 EUR"').replace("-42.10", "-4.21E1"), {}),
        (STATEMENT.replace("\nA", "\n`A").replace(",1250", ",`1250"), {}),
        (STATEMENT.replace("01-03", "01-03T00:00:00+01:00").replace("2024-02-01", "20240201"), {}),
        (STATEMENT + "A3,2024-03-01,9\n", {"where": "day < '2024-03-01' AND amount < 10000"}),
        (
            "ref;day;amount\nA1;03.01.2024;1.250,50\nA2;01.02.2024;42,10-",
            {"decimal": ",", "date_format": "%d.%m.%Y"},
        ),
    ],
)
def test_a_statement_reads_the_same_however_it_was_saved(read, content, options):
    assert read(content, **options) == ROWS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (STATEMENT + "ref,day,amount,fee\nA3,2024-03-01,1,0\n", "Lines 1 and 4 "),
        (STATEMENT.replace("A2", "É2").encode("cp1252"), "--encoding"),
        (STATEMENT.replace("1250.50", '"1,250"'), "Line 2 .*'1,250'.* two ways"),
        (STATEMENT.replace("1250.50", '"1250,50"'), "--decimal"),
        (STATEMENT.replace("1250.50", "1,250.50"), "Line 2 .* 4 cells"),
        (STATEMENT.replace("2024-02-01", "01/02/2024"), "Line 3 .*--date-format"),
        (STATEMENT.replace("A1", "1.23457E+15"), "rounded by a spreadsheet"),
        (STATEMENT.replace("A1", '"A1'), "quotes"),
        (STATEMENT.replace("ref", "refs"), "Did you mean 'refs'"),
        (STATEMENT + "Total,,1208.40\n", "Line 4 .*--skip-footer"),
        (STATEMENT + "Summe,2024-02-01,1\n", "Line 4 .*--skip-footer"),
        (STATEMENT + "Yhteensä,2024-02-01,1208.40\n", "Line 4 .*--skip-footer"),
        ("ref\tday\tamount\nA1\t2024-01-03\t1.250\n", "Line 2 .*'1.250'.* two ways"),
        (STATEMENT.replace("1250.50", "12 apples"), "Line 2 .* not a number"),
        (STATEMENT.replace("1250.50", "1.25 MIO"), "Line 2 .* not a number"),
        (STATEMENT[15:], "--header"),
        ("A0,2024-01-01,5\n" + STATEMENT, "Line 1 .* looks like a row"),
        (gzip.compress(STATEMENT.encode(), mtime=0)[:-9], "not complete"),
    ],
)
def test_a_statement_with_two_readings_or_none_names_the_cause(read, content, message):
    with pytest.raises(UsageError, match=message):
        read(content)


def test_text_that_looks_the_same_is_the_same_in_a_file(read):
    rows = read(STATEMENT.replace("A1", "Cafe\u0301\u00a0Noir "))
    assert rows[0][0] == "Caf\u00e9 Noir"


def test_a_dash_is_empty_and_a_last_payment_is_never_a_footer(read):
    rows = read(STATEMENT + "A3,-,-\n,2024-03-01,5\n", skip_footer=2)
    assert rows[2:] == [["A3", None, None], [None, "2024-03-01", "5"]]


@pytest.mark.parametrize(
    "rows",
    [
        "A1,2024-01-03,5,0\nA2,2024-01-03,6,0\nInterest,2024-01-31,7,0\n",
        "A1,2024-01-03,5,0\nInterest,2024-01-31,5,0\n",
    ],
)
def test_a_last_payment_that_is_a_sum_by_chance_is_kept(read, rows):
    assert read(f"ref,day,amount,fee\n{rows}", skip_footer=1)[-1][0] == "Interest"


def test_no_line_is_a_footer_if_the_file_is_said_to_have_none(read):
    assert read(STATEMENT + "TOTAL,2024-03-01,60\n", skip_footer=0)[2][0] == "TOTAL"


def test_a_quote_inside_a_cell_keeps_its_spaces_in_a_ragged_file(read):
    assert read(STATEMENT + '"5"" ,x" ,2024-03-01\n', skip_footer=0)[2][0] == '5" ,x'


@pytest.mark.parametrize(
    ("last", "shown"),
    [
        (["A3", "2024-03-01", "#N/A"], "#N/A"),
        (["A3", "2024-03-01", "=1+1"], "#UNCALCULATED"),
        (["=A1", "=A1", "=A1"], "#UNCALCULATED"),
        (["#REF!"] * 3, "#REF!"),
    ],
)
def test_a_workbook_cell_with_no_value_is_not_empty(read, tmp_path, last, shown):
    book = openpyxl.Workbook()
    for row in ([], ["ref", "day", "amount", "note"], [*ROWS[0], "#N/A"], ROWS[1]):
        book.active.append([None, *row])
    book.save(tmp_path / "statement[1].csv")
    assert read(None) == ROWS
    book.active.append([None, *last])
    book.save(tmp_path / "statement[1].csv")
    with pytest.raises(UsageError, match=f"Line 5 .*{shown}"):
        read(None)


def test_workbooks_archives_and_parquet_read_the_same(read, tmp_path):
    path = tmp_path / "statement[1].csv"
    book = openpyxl.Workbook()
    for row in (["January"], ["ref", "day", "amount"], ["A1", date(2024, 1, 3), 1250.5]):
        book.active.append(row)
    book.active.append(["A2", date(2024, 2, 1), -42 - 0.1 - 1e-14])
    book.create_sheet("Empty")
    book.save(path)
    assert read(None) == ROWS
    book["Empty"].append(["more"])
    book.save(path)
    with pytest.raises(UsageError, match=r"2 sheets.*--sheet"):
        read(None)
    assert read(None, sheet="Sheet", decimal=",") == ROWS

    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("day/one.csv", STATEMENT)
    assert read(None) == ROWS
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("two.csv", STATEMENT)
    with pytest.raises(UsageError, match=r"2 files.*--member"):
        read(None)

    (tmp_path / "plain.csv").write_text(STATEMENT)
    duckdb.connect().execute(f"COPY (FROM '{tmp_path}/plain.csv') TO '{tmp_path}/x.parquet'")
    assert read((tmp_path / "x.parquet").read_bytes()) == ROWS


def test_a_file_that_changes_while_it_is_read_is_not_used(read):
    with pytest.raises(NotReady, match="changed while it was read"):
        read(STATEMENT, meanwhile=lambda path: path.write_text(STATEMENT[:-22]))


def test_a_digest_notices_a_change_in_any_two_places(engine):
    """DuckDB's own hash of these texts has thousands of collisions."""
    texts = """SELECT DISTINCT repeat('a', i) || chr(x::INT) || repeat('a', 7) || chr(y::INT)
        || repeat('a', 15 - i) AS it FROM range(16) a(i), range(48, 99) b(x), range(48, 99) c(y)"""
    assert engine.run(
        f"SELECT count(*) - count(DISTINCT {digest_of(['it'])} >> 8) FROM ({texts})"
    ) == [(0,)]


def add_ledger(engine):
    with engine.begin() as connection:
        connection.exec_driver_sql("CREATE TABLE ledger (ref VARCHAR(9), amount DECIMAL(9, 2))")
        connection.exec_driver_sql("INSERT INTO ledger VALUES ('A1', 1250.50), ('A2', -42.11)")


def test_a_fleet_waits_for_the_file_of_its_slot(app, start_fleet, tmp_path):
    add_ledger(app.engine())
    slot, looks = datetime.now(UTC), []

    def path(ctx):
        looks.append(ctx.run_id)
        return tmp_path / f"{ctx.scheduled_for:%Y-%m-%d}.csv"

    reconcile(app, "daily", left=Side("ledger"), right=CsvFile(path), key="ref", wait=600)
    start_fleet(app)
    run = app.trigger("daily", slot=slot)
    wait_until(lambda: len(looks) > 1)
    (tmp_path / "part").write_text(STATEMENT)
    os.utime(tmp_path / "part", (0, 0))
    (tmp_path / "part").rename(tmp_path / f"{slot:%Y-%m-%d}.csv")
    assert run.wait(60).state == "succeeded"
    summary = differences.summary(app.store, run.id)
    assert (summary.verdict, summary.totals[0].difference) == ("different", Decimal("-0.01"))
    with app.engine().connect() as connection:
        assert connection.scalar(sa.select(sa.func.count()).select_from(reconciling.copies)) == 0

    overdue = app.trigger("daily", slot=slot - timedelta(days=1)).wait(60)
    assert overdue.state == "failed"
    assert "There is no file" in overdue.error


def test_a_run_that_broke_off_goes_on_from_its_copy(make_app, new_database, tmp_path, monkeypatch):
    app = make_app(new_database("sqlite", migrated=True))
    left, right = tmp_path / "left.csv", tmp_path / "right.csv"
    left.write_text("id,amount\n" + "".join(f"{n},1.50\n" for n in range(100)))
    right.write_text("id,amount\n" + "".join(f"{n},1.5{n % 2}00\n" for n in range(100)))
    reconcile(app, "files", left=CsvFile(left), right=CsvFile(right), key="id")

    def break_off(*_):
        raise UsageError("Broken off.")

    with monkeypatch.context() as patch:
        patch.setattr(Comparison, "counts", break_off)
        run = app.run("files", threads=1)
    assert differences.summary(app.store, run.id).verdict == "unknown"
    with pytest.raises(UsageError, match="has not compared all"):
        differences.csv_lines(app.store, run.id)
    right.unlink()
    assert run.retry().state == "succeeded"
    found = differences.page(app.store, run.id).items
    assert sorted(int(each.key["id"]) for each in found) == list(range(1, 100, 2))
    assert differences.summary(app.store, run.id).totals[0].difference == Decimal("-0.5")

    with app.store.change() as change:
        reconciling.delete_runs(change.connection, [run.id])
    assert differences.summary(app.store, run.id) is None


@pytest.mark.parametrize(
    ("statement", "status", "said"),
    [
        (STATEMENT.replace("42.10", "42.11"), 0, "Equal"),
        (STATEMENT, 1, "1 different"),
        ("ref,day,amount\n", 2, "has no rows"),
    ],
    ids=["equal", "different", "empty"],
)
def test_the_command_needs_no_app_and_exits_with_its_verdict(tmp_path, statement, status, said):
    add_ledger(sa.create_engine(f"sqlite:///{tmp_path}/books.db", poolclass=sa.NullPool))
    (tmp_path / "bank.csv").write_text(statement.replace("amount", "Betrag"))
    (tmp_path / "found.csv").write_text("yesterday's")
    command = "reconcile sqlite:///books.db#ledger bank.csv --key ref --map amount=betrag"
    ended = subprocess.run(
        [sys.executable, "-m", "fanfold", *command.split(), "--output", "found.csv"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert (ended.returncode, said in ended.stdout + ended.stderr) == (status, True), ended.stderr
    assert set(os.listdir(tmp_path)) - {"found.csv"} == {"books.db", "bank.csv"}
    assert (tmp_path / "found.csv").exists() == (status != 2)
    if status == 1:
        assert "different,A2,-42.11,-42.10," in (tmp_path / "found.csv").read_text()


@pytest.mark.parametrize(
    ("option", "status", "said"),
    [("--skip-footer", 2, "--left-skip-footer"), ("--left-skip-footer", 1, "key")],
)
def test_one_footer_costs_the_other_file_no_row(tmp_path, option, status, said):
    (tmp_path / "a.csv").write_text(STATEMENT + "Total,,1208.40\n")
    (tmp_path / "b.csv").write_text(STATEMENT + "key,2024-03-01,5.00\n")
    command = f"-m fanfold reconcile a.csv b.csv --key ref {option} 1".split()
    ended = subprocess.run([sys.executable, *command], cwd=tmp_path, capture_output=True, text=True)
    assert (ended.returncode, said in ended.stdout + ended.stderr) == (status, True), ended.stderr


@pytest.mark.parametrize("compare", [None, ["amount", "Amount"]])
def test_a_mapped_name_is_one_field_whatever_its_case(tmp_path, engine, compare):
    (tmp_path / "a.csv").write_text("id,amount,net\nA1,none,1.25\n")
    (tmp_path / "b.csv").write_text(STATEMENT)
    left = CsvFile(tmp_path / "a.csv", columns={"REF": "id", "amount": "net"})
    sides = enumerate([left, CsvFile(tmp_path / "b.csv")])
    readers = [FileReader(side, place, ["ref"], None, engine) for place, side in sides]
    plan = rules.plan_for(Options("ref", compare), readers)
    assert [field.columns[0].name for field in plan.fields] == ["id", "net"]
