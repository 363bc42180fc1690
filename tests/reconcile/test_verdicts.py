"""What counts as equal between two files, and what must never."""

from contextlib import closing
from decimal import Decimal
from itertools import count

import pytest

from fanfold import App
from fanfold.reconcile import CsvFile, differences, reconcile

LEDGER = "ref,amount,currency\nA1,100.00,EUR\nA2,-25.50,EUR\n"


@pytest.fixture(scope="module")
def compare(tmp_path_factory):
    """Gives the summary, or the run's error."""
    folder, numbers = tmp_path_factory.mktemp("verdicts"), count()

    def compare(left, right, of_left=(), of_right=(), **options):
        (folder / "left.csv").write_text(left)
        (folder / "right.csv").write_text(right)
        sides = {
            "left": CsvFile(folder / "left.csv", **dict(of_left)),
            "right": CsvFile(folder / "right.csv", **dict(of_right)),
        }
        run = app.run(
            reconcile(app, f"job{next(numbers)}", key="ref", **sides, **options), threads=1
        )
        compare.items = differences.page(app.store, run.id).items
        return run.error or differences.summary(app.store, run.id)

    with closing(App(f"sqlite:///{folder}/own.db")) as app:
        yield compare


@pytest.mark.parametrize(
    ("statement", "mapping"),
    [
        ("ref,Amount (EUR),currency\nA1,100,EUR\nA2,-25.5,EUR\n", "Amount (EUR)"),
        ("ref,Debit,Credit,currency\nA1,,100.00,EUR\nA2,25.50,0.00,EUR\n", "Credit - Debit"),
    ],
)
def test_an_amount_with_no_partner_is_refused_with_its_mapping(compare, statement, mapping):
    assert f"--map 'amount={mapping}'" in compare(LEDGER, statement)
    assert compare(LEDGER, statement, of_right={"columns": {"amount": mapping}}).verdict == "equal"


@pytest.mark.parametrize(
    ("statement", "formula"),
    [
        ("ref,cents\nA1,-10000\nA2,2550\nA3,5\n", "-cents / 100"),
        ("ref,Betrag,SH\nA1,100,H\nA2,25.5,S\nA3,0.05,S\n", "Betrag * SH"),
    ],
)
def test_an_amount_is_worked_out_exactly(compare, statement, formula):
    summary = compare(LEDGER, statement, of_right={"columns": {"amount": formula}})
    assert [(it.key, it.right) for it in compare.items] == [({"ref": "A3"}, [{"amount": "-0.05"}])]
    assert [(it.currency, it.right) for it in summary.totals] == [("EUR", Decimal("74.45"))]
    assert f"On the right, amount is {formula}" in summary.lines()


def test_a_currency_sign_counts_and_so_does_the_zero_of_an_account(compare):
    left = "ref,amount,account,gl\nA,€100.00,1,1\nB,1,4000.10,1\nC,1,1,4000.10\nD,€5,1,1\n"
    right = "ref,amount,account,gl\nA,$100.00,1,1\nB,1,4000.1,1\nC,1,1,4000.1\nD,5.00 EUR,1,1\n"
    compare(left, right)
    found = {each.key["ref"]: each.columns for each in compare.items}
    assert found == {"A": ["amount"], "B": ["account"], "C": ["gl"]}
    compare(LEDGER, "ref,amount\nA1,$100.00\nA2,-€25.50\n")
    assert [each.key["ref"] for each in compare.items] == ["A1"]


@pytest.mark.parametrize(
    ("left", "right"),
    [("price,1.50", "unit_price,9.50"), ("fx_amount,1.50", "kurs,1.5"), ("yen,100", "en,999")],
)
def test_money_under_an_unusual_name_is_refused_too(compare, left, right):
    sides = ("ref,memo,{}\nA,x,{}\n".format(*each.split(",")) for each in (left, right))
    assert "No money may go uncompared" in compare(*sides)


@pytest.mark.parametrize(
    ("name", "options"), [("Währung", {}), ("currency", {"compare": "amount"})]
)
def test_the_currency_is_compared_with_the_amount_unless_it_is_ignored(compare, name, options):
    statement = f"ref,Valuta,amount,{name}\nA1,02.03.2026,100,USD\nA2,03.03.2026,-25.5,eur\n"
    summary = compare(LEDGER, statement, **options)
    assert [(it.key["ref"], it.columns) for it in compare.items] == [("A1", ["currency"])]
    assert [(it.currency, it.difference) for it in summary.totals] == [("EUR", 100), ("USD", -100)]
    assert compare(LEDGER, statement, ignore=name, **options).verdict == "equal"


def test_a_currency_in_a_columns_name_must_be_the_other_sides(compare):
    def against(left, ours, theirs, **options):
        statement = f"ref,{theirs}\nA1,100\nA2,-25.5\n"
        return compare(left, statement, of_right={"columns": {ours: theirs}}, **options)

    assert "which has EUR" in against(LEDGER, "amount", "Amount (USD)")
    assert against(LEDGER, "amount", "Amount (USD)", ignore="currency").verdict == "equal"
    assert against(LEDGER, "amount", "Amount (€)").verdict == "equal"
    in_dollars = "ref,amount_usd\nA1,100\nA2,-25.5\n"
    assert "another currency" in against(in_dollars, "amount_usd", "Amount (EUR)")
    assert against(in_dollars, "amount_usd", "Amount ($)").verdict == "equal"


def test_a_number_that_starts_like_a_date_is_not_cut_down_to_one(compare):
    left = "ref,invoice,amount\n2024-01-31-001,2024-01-31 0017,5\n"
    compare(left, left.replace("0017", "0018"))
    assert [each.columns for each in compare.items] == [["invoice"]]


def test_a_time_far_down_a_column_of_days_is_not_dropped(compare):
    days = "ref,day\n" + "".join(f"R{n},2026-01-01\n" for n in range(1200))
    error = compare(f"{days}R,2026-01-01 10:00\nR-1,\n", f"{days}R,2026-01-01 18:00\nR-1,\n")
    assert "has a time, unlike the first rows" in error


def test_digits_beside_a_file_of_dates_are_read_as_dates_or_refused(compare):
    assert compare("ref,day\nA,2026-03-02\n", "ref,day\nA,20260302\n").verdict == "equal"
    assert "'46083' in 'day' is not a date" in compare(
        "ref,day\nA,2026-03-02\n", "ref,day\nA,46083\n"
    )


def test_amounts_that_are_all_empty_are_not_equal(compare):
    assert "no money would be compared" in compare(*["ref,amount\nA,\nB,\n"] * 2)


def test_two_files_are_compared_by_meaning_each_in_its_own_spelling(compare):
    left = (
        "ref,day,delta,at,clock,paid,doc\n"
        'A,2026-03-02,-5,2026-03-02 09:00:00.734Z,09:15:00,true,"{""a"":1,""b"":2}"\n'
        'B,2026-03-02,1250.5,2026-03-02 09:00:00.734Z,09:15:00,true,"{""a"":1}"\n'
    )
    right = (
        "ref;day;delta;at;clock;paid;doc\n"
        'A;02.03.2026;(5);02.03.2026 10:00:00;9:15;Y;"{""b"": 2, ""a"": 1}"\n'
        'B;03.02.2026;1.250,6;02.03.2026 10:00:02;9:15 PM;N;"{""a"": 2}"\n'
    )
    german = {"decimal": ",", "date_format": "%d.%m.%Y", "tz": "Europe/Berlin"}
    compare(left, right, of_right=german)
    found = {each.key["ref"]: each.columns for each in compare.items}
    assert found == {"B": ["day", "delta", "at", "clock", "paid", "doc"]}


def test_the_rows_of_a_grouped_side_add_up_to_one(compare):
    ledger = (
        "ref,amount,currency,invoice\nB1,60.10,EUR,1\nB1,39.90,EUR,2\nB2,1.00,EUR,3\nB2,2,EUR,4\n"
        "B3,1,EUR,5\nB3,1,USD,6\nB4,1,EUR,7\n"
    )
    bank = "ref,amount,currency\nB1,100,EUR\nB2,3.01,EUR\nB3,2,EUR\nB4,1,EUR\nB4,1,EUR\n"
    summary = compare(ledger, bank, of_left={"grouped": True}, context="invoice")
    found = [(each.key["ref"], each.kind) for each in compare.items]
    assert found == [("B2", "different"), ("B3", "different"), ("B4", "duplicate")]
    short = compare.items[0]
    assert short.left_sum == {"amount": "3.00", "currency": "EUR"}
    assert [row["invoice"] for row in short.left] == ["3", "4"]
    assert summary.left_rows == 7


def test_a_summary_says_what_was_left_out(compare):
    statement = "ref,amount,currency,memo\nA1,100.01,EUR,a\nA2,-25.50,EUR,b\nA3,1,EUR,void\n"
    options = {"where": "memo <> 'void'", "skip_footer": 1}
    summary = compare(LEDGER, statement + "Total,75.51,EUR\n", of_right=options, tolerance="0.01")
    said = "\n".join(summary.lines())
    assert summary.verdict == "equal"
    for part in ("Not compared: memo", "amount 0.01", "memo <> 'void'", "Total,75.51,EUR"):
        assert part in said
