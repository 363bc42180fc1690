"""A file as a job's source."""

from datetime import UTC, date, datetime
from decimal import Decimal

import duckdb
import pytest
import sqlalchemy as sa

from fanfold import CsvFile, Items, ParquetFile, Retry

pytestmark = pytest.mark.parametrize("kind", ["sqlite"])


def importing(app, source, **options):
    with app.engine().begin() as db:
        db.exec_driver_sql("CREATE TABLE got (ref TEXT, cents INTEGER)")

    @app.job(over=source, retry=Retry(attempts=1), **options)
    def load(batch, ctx):
        ctx.insert("got", [{"ref": it["ref"], "cents": int(it["amount"] * 100)} for it in batch])

    return load


def got(app):
    with app.engine().connect() as db:
        return db.execute(
            sa.text("SELECT count(*), count(DISTINCT ref), sum(cents) FROM got")
        ).one()


def test_each_row_is_imported_once_and_a_bad_cell_costs_one_row(app, tmp_path):
    lines = [f'"line\n{n}";1.000,25' for n in range(3000)]
    lines[1234] = "bad;twelve"
    (path := tmp_path / "in.csv").write_text("\n".join(["Payments", "ref;Betrag", *lines]))
    source = CsvFile(path, columns={"amount": "Betrag"}, types={"amount": "number"}, decimal=",")
    run = app.run(importing(app, source), threads=3)
    assert (run.items_done, run.items_failed) == (2999, 1)
    assert "'twelve' in 'Betrag' is not a number" in run.error
    assert got(app) == (2999, 2999, 2999 * 100025)


def test_a_file_that_changes_stops_the_run_until_it_is_put_back(app, tmp_path):
    content = "ref,amount\n" + "".join(f"r{n},1\n" for n in range(40))
    (path := tmp_path / "in.csv").write_text(content)
    job = importing(app, CsvFile(path, types={"amount": "number"}), batch_size=10)
    handler = job.handler

    def change_it(batch, ctx):
        handler(batch, ctx)
        job.handler = handler
        path.write_text(content.replace("r39", "x39"))

    job.handler = change_it
    run = app.run(job, threads=1)
    assert "is not the file that this run began with" in run.error
    assert run.retry().state == "failed"
    assert got(app)[0] < 40
    path.write_text(content)
    assert run.retry().state == "succeeded"
    assert got(app) == (40, 40, 4000)


@pytest.mark.parametrize(
    ("content", "first"),
    [
        ("url\na\nb;c=1\nd\n", {"url": "a"}),
        ("ref,amount,\nA,1,x\nB,2,y\nC,3,z\n", {"ref": "A", "amount": "1", "column 3": "x"}),
        ("Period,May\nref,n,memo\nA,1,x\nB,2,\nC,3,\n", {"ref": "A", "n": "1", "memo": "x"}),
    ],
)
def test_no_row_is_taken_for_the_header_or_a_title(app, tmp_path, content, first):
    (path := tmp_path / "in.csv").write_text(content)
    seen = []
    app.run(app.job(name="job", over=CsvFile(path))(lambda it, ctx: seen.extend(it)), threads=1)
    assert (len(seen), seen[0]) == (3, first)


def test_a_retry_under_another_filter_is_refused(app, tmp_path):
    (path := tmp_path / "in.csv").write_text("ref,amount\nA1,1\nA2,x\nB1,3\nB2,4\n")
    source = CsvFile(path, types={"amount": "number"}, where="ref LIKE 'A%'")
    run = app.run(importing(app, source), threads=1)
    source.where = "ref LIKE 'B%'"
    assert "with other options" in run.retry().error
    assert got(app) == (1, 1, 100)


def test_parquet_files_keep_their_types(app, tmp_path):
    row = "1.50 AS amount, DATE '2024-01-31' AS day, TIMESTAMPTZ '2024-01-31 01:00:00+01' AS \"at\""
    paths, seen = [str(tmp_path / f"{n}.parquet") for n in range(2)], []
    for n, path in enumerate(paths):
        duckdb.connect().execute(f"COPY (SELECT {n} AS id, {row}, ' x' AS memo) TO '{path}'")
    job = app.job(name="job", over=Items(paths).then(ParquetFile))(lambda it, ctx: seen.extend(it))
    assert app.run(job, threads=1).error is None
    typed = {"amount": Decimal("1.50"), "day": date(2024, 1, 31), "memo": " x"}
    typed["at"] = datetime(2024, 1, 31, tzinfo=UTC)
    assert sorted(seen, key=lambda it: it["id"]) == [typed | {"id": 0}, typed | {"id": 1}]
