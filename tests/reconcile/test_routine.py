"""One reconciliation, morning after morning."""

import codecs
import csv
import os
from contextlib import closing
from datetime import timedelta

import pytest
from typer.testing import CliRunner

from fanfold import App, Cron, metrics, status, testing
from fanfold.cli import cli
from fanfold.reconcile import CsvFile, differences, reconcile


class Books:
    def __init__(self, app, folder, **options):
        self.app, self.folder, self.alerts, self.verdicts = app, folder, [], []
        app.on_alert(self.alerts.append)
        sides = {side: CsvFile(self._path_of(side)) for side in ("left", "right")}
        self.job = reconcile(
            app, "books", key="ref", schedule=Cron("0 6 * * *"), **sides, **options
        )
        self.job.on_success(
            lambda ctx: self.verdicts.append(differences.summary(app.store, ctx.run_id).verdict)
        )

    def _path_of(self, side):
        return lambda ctx: self.folder / f"{side}-{ctx.scheduled_for.day}.csv"

    def write(self, day, left, right):
        for side, rows in (("left", left), ("right", right)):
            lines = ["ref,amount", f"same{day},1.00", *rows.split()]
            (self.folder / f"{side}-{day}.csv").write_text("\n".join(lines))

    def day(self, day, left="", right="", rerun=False):
        self.write(day, left, right)
        self.run = self.app.run(self.job, slot=f"2020-03-{day:02}", rerun=rerun, threads=1)
        assert self.run.state == "succeeded", self.run.error
        return self.found()

    def found(self, state=None):
        items = differences.page(self.app.store, self.run.id, state=state).items
        return [(each.key["ref"], each.state, each.age_days) for each in items]

    def command(self, *words):
        url = self.app.engine().url.render_as_string(hide_password=False)
        settings = {"FANFOLD_DATABASE_URL": url, "FANFOLD_NAMESPACE": self.app.store.namespace}
        return CliRunner().invoke(cli, list(map(str, words)), env=settings, catch_exceptions=False)


def test_a_difference_alerts_ages_and_stays_explained_until_it_changes(app, tmp_path):
    books = Books(app, tmp_path)
    assert books.day(1, "Ü1,5 B,7", "Ü1,6") == [("B", "open", 0), ("Ü1", "open", 0)]
    first = books.run
    assert [(it.kind, it.run_id) for it in books.alerts] == [("differences", first.id)]
    assert books.day(3, "Ü1,5 B,7", "Ü1,6") == [("B", "open", 2), ("Ü1", "open", 2)]
    assert 'open_differences{job_name="books"} 2.0' in metrics.exposition(app.store).decode()
    listed = status.runs(app.store).items[0]
    assert (listed.verdict, listed.items_done) == ("different", 3)

    assert "explained: A fee" in books.command("explain", first.id, "Ü1", "--note", "A fee").output
    assert books.found() == [("B", "open", 2), ("Ü1", "explained", 2)]
    export = tmp_path / "out.csv"
    listing = books.command("differences", books.run.id, "--search", "ü", "--output", export)
    [row] = csv.DictReader(export.read_text("utf-8-sig").splitlines())
    assert export.read_bytes().startswith(codecs.BOM_UTF8)
    assert (listing.exit_code, row["ref"], row["note"], row["age_days"]) == (1, "Ü1", "A fee", "2")

    assert books.day(4, "Ü1,5.00", "Ü1,6") == [("Ü1", "explained", 3)]
    assert books.day(5, "Ü1,5", "Ü1,600") == [("Ü1", "open", 0)]
    assert books.verdicts == ["different", "different", "explained", "different"]
    assert len(books.alerts) == 3
    books.command("explain", first.id, "Ü1", "--reopen")
    assert differences.summary(app.store, first.id).open == 2


def test_a_payment_is_carried_until_it_is_banked_or_overdue(app, tmp_path):
    books = Books(app, tmp_path, carry_forward=timedelta(days=2))
    assert books.day(1, "soon,5 never,7 wrong,9") == []
    assert len(books.found("carried")) == 3
    assert not books.alerts
    assert books.day(2, "", "soon,5.00 wrong,8") == [("wrong", "open", 1)]
    assert books.day(2, "", "soon,5.00 wrong,9", rerun=True) == []
    assert books.day(3) == [("never", "open", 2)]
    assert books.day(4) == [("never", "open", 3)]
    assert books.day(6, "", "never,7") == []
    assert books.verdicts == ["pending", "different", "pending", "different", "different", "equal"]
    # No run is left to take a row over from a day that is done late.
    assert ("late", "open", 0) in books.day(5, "late,2")


@pytest.mark.parametrize("kind", ["sqlite"])
def test_a_side_that_still_holds_a_carried_row_has_it_once(app, tmp_path):
    left, right = tmp_path / "ledger.csv", tmp_path / "bank.csv"
    left.write_text("ref,amount\nA,1.50\nB,2\n")
    sides = {"left": CsvFile(left), "right": CsvFile(right)}
    job = reconcile(app, "all", **sides, key="ref", carry_forward=3600)
    verdicts = []
    for banked in ("B,2", "B,2", "A,1.5\nB,2"):
        right.write_text(f"ref,amount\n{banked}\n")
        verdicts.append(differences.summary(app.store, app.run(job, threads=1).id).verdict)
    assert verdicts == ["pending", "pending", "equal"]


@pytest.mark.parametrize("kind", ["sqlite"])
def test_no_carried_row_is_lost_when_files_keep_their_names_or_carrying_ends(app, tmp_path):
    sides = {side: CsvFile(lambda ctx, side=side: tmp_path / side) for side in ("left", "right")}

    def verdict(app, day, extra=""):
        (tmp_path / "left").write_text(f"ref,amount\nR{day},1\n{extra}")
        (tmp_path / "right").write_text(f"ref,amount\nR{day},1\n")
        run = app.run("inbox", slot=f"2020-03-0{day}", threads=1)
        return differences.summary(app.store, run.id).verdict

    reconcile(app, "inbox", **sides, key="ref", carry_forward=timedelta(days=9))
    assert [verdict(app, 1, "L1,5"), verdict(app, 2)] == ["pending", "pending"]
    with closing(App(app.engine().url, namespace=app.store.namespace)) as later:
        reconcile(later, "inbox", **sides, key="ref")
        assert verdict(later, 3) == "different"


def test_a_test_clock_waits_for_a_late_file_and_then_gives_up(tmp_path):
    books = Books(App(), tmp_path, wait=timedelta(hours=3))
    books.write(1, "", "")
    with testing.Clock(books.app, start="2020-03-02") as clock:
        [run] = clock.advance(timedelta(hours=7))
        assert run.state == "running"
        for side in ("left", "right"):
            (tmp_path / f"{side}-1.csv").rename(tmp_path / f"{side}-2.csv")
            os.utime(tmp_path / f"{side}-2.csv", (0, 0))
        [missing] = clock.advance(timedelta(hours=27))
        assert [each.state for each in clock.runs()] == ["succeeded", "failed"]
        assert "There is no file" in missing.error


def test_a_quiet_day_is_accepted_only_when_asked(tmp_path):
    (path := tmp_path / "empty.csv").write_text("ref,amount\n")
    words = ["reconcile", str(path), str(path), "--key", "ref"]
    assert "has no rows" in str(CliRunner().invoke(cli, words).exception)
    accepted = CliRunner().invoke(cli, [*words, "--allow-empty"])
    assert (accepted.exit_code, "Nothing was compared" in accepted.output) == (0, True)


@pytest.mark.parametrize("kind", ["sqlite"])
@pytest.mark.parametrize(
    ("monday", "tuesday", "banked", "shown"),
    [
        ("A,60,EUR A,40,USD", "", "A,100,EUR", ["100 EUR/USD", "EUR/USD"]),
        ("A,60,EUR", "A,40,EUR", "A,40,EUR", ["100", "EUR"]),
        ("A,60,EUR", "A,40,EUR", "A,100,EUR", None),
        ("A,30,EUR A,30,EUR", "A,30,EUR A,30,EUR A,40,EUR", "A,100,EUR", None),
    ],
)
def test_each_line_of_a_grouped_key_is_carried(app, tmp_path, monday, tuesday, banked, shown):
    left, right = CsvFile(tmp_path / "ledger", grouped=True), CsvFile(tmp_path / "bank")
    job = reconcile(app, "lines", left=left, right=right, key="ref", carry_forward=3600)
    for day in ((monday, ""), (tuesday, banked)):
        for side, rows in zip((left, right), day, strict=True):
            side.path.write_text("\n".join(["ref,amount,currency", *rows.split(), "B,1,EUR"]))
        run = app.run(job, threads=1)
    summary = differences.summary(app.store, run.id)
    assert summary.verdict == ("different" if shown else "equal")
    assert "added up in amount" in summary.model_dump_json()
    found = differences.page(app.store, run.id).items
    assert [list(each.left_sum.values()) for each in found] == ([shown] if shown else [])
