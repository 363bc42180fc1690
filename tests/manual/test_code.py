"""Runs the pages' Python on a small bank."""

import ast
from datetime import date

import httpx
import pytest
import sqlalchemy as sa
from sqlalchemy.orm import registry

import fanfold
from tests.manual.pages import blocks

tables = sa.MetaData()


def table(name, /, **columns):
    key = sa.Column("id", sa.Integer, primary_key=True)
    return sa.Table(name, tables, key, *(sa.Column(*column) for column in columns.items()))


users = table("users", name=sa.Text)
holdings = table("holdings", user_id=sa.Integer, cents=sa.Integer)
orders = table("orders", state=sa.Text, due=sa.Date)
ledger = table("ledger", holding_id=sa.Integer, cents=sa.Integer)
days = table("days", day=sa.Date, paid=sa.Integer)
totals = table("totals", user_id=sa.Integer, cents=sa.Integer)


@registry().mapped
class Order:
    __table__ = orders


@pytest.fixture
def names(make_app, new_database, tmp_path, monkeypatch):
    """What the pages take for granted. An `App()` of their own finds the same tables."""
    monkeypatch.chdir(tmp_path)
    app = make_app(databases={name: new_database("sqlite") for name in ("east", "west")})
    for name in (None, "east", "west"):
        with app.engine(name).begin() as db:
            tables.create_all(db)
            db.execute(users.insert(), [{"name": "Ada"}, {"name": "Bo"}])
            db.execute(holdings.insert().values(cents=50_000), [{"user_id": n} for n in (1, 1, 2)])
            db.execute(orders.insert(), [{"state": "pending", "due": date(2020, 1, 1)}] * 2)
    service = httpx.MockTransport(lambda request: httpx.Response(200))
    return {
        **{name: getattr(fanfold, name) for name in fanfold.__all__},
        **tables.tables,
        "App": make_app,
        "app": app,
        "Order": Order,
        "select": sa.select,
        "func": sa.func,
        "date": date,
        "exchange_calendar": {date(2030, 1, 1)},
        "http": httpx.Client(base_url="http://127.0.0.1", transport=service),
    }


def run_page(page, names):
    """Run its blocks, and then once each job that has not run. Returns the runs by job."""
    for code in blocks(page, "python"):
        exec(compile(code, page, "exec"), names)
    app = names["app"]
    runs = {run.job: run for run in names.values() if isinstance(run, fanfold.Run)}
    runs |= {job: app.run(job, threads=2) for job in app.deployment.jobs if job not in runs}
    app.close()
    assert {job: run.error for job, run in runs.items() if run.state != "succeeded"} == {}
    return runs


def column(names, of):
    with names["app"].engine().connect() as db:
        return sorted(db.scalars(sa.select(of)))


def test_the_readme(names):
    assert run_page("README.md", names)["accrue"].counters == {"paid": 15}
    assert column(names, ledger.c.holding_id) == [1, 2, 3]


def test_jobs(names):
    runs = run_page("docs/jobs.md", names)
    assert runs["remind"].items_done == 2
    assert runs["score_orders"].counters == {"scored": 2}
    assert column(names, ledger.c.cents) == [5, 5, 5, 100]
    assert column(names, days.c.paid) == [15]
    assert column(names, holdings.c.cents) == [49_999] * 3
    assert column(names, orders.c.state) == ["expired"] * 2


def test_the_job_that_locks(names):
    with names["app"].engine().begin() as db:
        db.execute(orders.insert(), {"state": "paid"})
    assert run_page("docs/jobs.md", names)["ship"].items_done == 1
    assert column(names, orders.c.state) == ["expired", "expired", "shipped"]


def test_sources(names):
    runs = run_page("docs/sources.md", names)
    assert column(names, totals.c.cents) == [50_000, 100_000]
    assert column(names, holdings.c.cents) == [100_000] * 3
    assert runs["count_due"].counters == {"due": 2}
    assert runs["count_by_region"].counters == {"east": 3, "west": 3}


def shown_alone(page, names):
    statements = ast.parse("\n".join(blocks(page, "python"))).body
    return [eval(ast.unparse(each), names) for each in statements if isinstance(each, ast.Expr)]


def test_each_source_that_is_shown_alone_can_be_walked(names):
    app, done = names["app"], []
    for number, source in enumerate(shown_alone("docs/sources.md", names)):
        run = app.run(app.job(name=f"job{number}", over=source)(lambda batch, ctx: None), threads=2)
        assert run.state == "succeeded", run.error
        done.append(run.items_done)
    assert done == [3, 3, 2, 3, 2, 3, 1000, 1]


def test_each_cron_that_is_shown_alone_is_valid(names):
    assert {type(each) for each in shown_alone("docs/cron.md", names)} == {fanfold.Cron}
