"""Runs each recipe as it is printed, through a failed batch and another writer's change."""

import csv
import json
import sys
import threading
from collections import Counter
from datetime import UTC, date, datetime, timedelta
from types import ModuleType

import httpx
import pytest
import sqlalchemy as sa
from sqlalchemy.orm import Session

from fanfold import RetryAfter
from tests.manual import test_new_projects
from tests.manual.pages import PAGES, blocks
from tests.waiting import wait_until


@pytest.fixture
def load(app, monkeypatch):
    """Imports a recipe into the test's app, and creates its tables."""
    monkeypatch.setattr("fanfold.App", lambda: app)

    def load(name):
        [code] = blocks(f"docs/recipes/{name}.md", "python")
        recipe = ModuleType("recipe")
        monkeypatch.setitem(sys.modules, "recipe", recipe)
        exec(compile(code, name, "exec"), vars(recipe))
        tables = recipe.Base.metadata if hasattr(recipe, "Base") else recipe.tables
        tables.create_all(app.engine())
        return recipe

    return load


def write(app, statement, rows=None):
    with app.engine().begin() as db:
        db.execute(statement, rows)


def read(app, *columns):
    with app.engine().connect() as db:
        return sorted(map(tuple, db.execute(sa.select(*columns))))


def failing_once(function):
    """The first call does all its work, and is then rolled back."""
    first = threading.Lock()

    def call(*arguments):
        function(*arguments)
        if first.acquire(blocking=False):
            raise RetryAfter(0)

    return call


def disturb(job, statement=None, when=lambda row: True):
    """Roll back a batch. Then commit `statement` between a batch's read and its writes."""
    handler, first, calls = job.handler, threading.Lock(), []

    def call(batch, ctx):
        is_due = calls and statement is not None and any([when(row) for row in batch])  # noqa: C419
        if is_due and first.acquire(blocking=False):
            write(job.app, statement)
        calls.append(ctx.run_id)
        handler(batch, ctx)

    job.handler = failing_once(call)


def test_every_recipe_has_a_test():
    names = [page.split("/")[-1].removesuffix(".md") for page in PAGES if "/recipes/" in page]
    tests = globals() | vars(test_new_projects)
    assert names
    assert [name for name in names if f"test_{name.replace('-', '_')}" not in tests] == []


def test_accrue_interest(app, load):
    recipe = load("accrue-interest")
    accounts = recipe.accounts
    write(
        app, accounts.insert().values(cents=50_000, basis_points=365), [{"id": n} for n in (1, 2)]
    )
    deposit = accounts.update().where(accounts.c.id == 2).values(cents=accounts.c.cents + 20_000)
    disturb(recipe.accrue, deposit, when=lambda account: account.id == 2)

    assert app.run("accrue", slot="2025-01-31", threads=1).state == "succeeded"
    assert read(app, accounts.c.id, accounts.c.cents) == [(1, 50_005), (2, 70_007)]
    assert read(app, recipe.ledger) == [(date(2025, 1, 31), 1, 5), (date(2025, 1, 31), 2, 7)]
    assert read(app, recipe.daily_totals) == [(date(2025, 1, 31), 12)]


def test_backfill_a_column(app, load):
    recipe = load("backfill-a-column")
    users = recipe.users
    write(app, users.insert(), [{"email": each} for each in ("a@One.org", "b@old.org", "c")])
    moved = users.update().where(users.c.id == 2).values(email="b@new.org", email_domain="new.org")
    disturb(recipe.fill_domains, moved, when=lambda user: user.id == 2)

    run = app.run("fill_domains", threads=1)
    assert (run.state, run.items_failed) == ("failed", 1)
    write(app, users.update().where(users.c.id == 3).values(email="c@three.org"))
    assert run.retry().wait(30).state == "succeeded"
    assert read(app, users.c.email_domain) == [("new.org",), ("one.org",), ("three.org",)]


def test_purge_old_rows(app, load):
    recipe = load("purge-old-rows")
    carts, items, now = recipe.carts, recipe.cart_items, datetime.now(UTC)
    write(app, carts.insert(), [{"touched_at": now - timedelta(days=n)} for n in (40, 32, 28, 50)])
    write(app, items.insert(), [{"cart_id": n} for n in (1, 1, 2, 3, 4)])
    comes_back = carts.update().where(carts.c.id == 2).values(touched_at=now)
    disturb(recipe.purge_carts, comes_back, when=lambda cart: cart.id == 2)

    run = app.run("purge_carts", threads=1)
    assert (run.state, run.counters) == ("succeeded", {"items": 3})
    assert read(app, carts.c.id) == read(app, items.c.cart_id) == [(2,), (3,)]


def test_call_a_service(app, load, monkeypatch):
    monkeypatch.setenv("MAIL_URL", "http://127.0.0.1")
    recipe, mails, calls = load("call-a-service"), {}, Counter()

    def service(request):
        invoice = json.loads(request.content)["invoice"]
        calls[invoice] += 1
        if invoice == 2 and calls[invoice] == 1:
            return httpx.Response(429, headers={"Retry-After": "0"})
        if invoice == 3:
            return httpx.Response(404)
        mails[request.headers["Idempotency-Key"]] = invoice
        return httpx.Response(200, json={"id": f"mail-{invoice}"})

    transport = httpx.MockTransport(service)
    recipe.mail = httpx.AsyncClient(base_url="http://127.0.0.1", transport=transport)
    invoices = recipe.invoices.insert().values(due=date(2025, 1, 1))
    write(app, invoices, [{"is_paid": each} for each in (False, False, False, True)])
    disturb(recipe.remind)

    run = app.run("remind", threads=1)
    assert (run.items_done, run.items_failed) == (2, 1)
    assert (calls[1], calls[2]) == (1, 2)
    assert sorted(mails.values()) == [1, 2]
    assert read(app, recipe.reminders) == [(1, "mail-1"), (2, "mail-2")]


def test_export_a_file(app, load, monkeypatch, tmp_path):
    (folder := tmp_path / "exports").mkdir()
    monkeypatch.setenv("EXPORT_FOLDER", str(folder))
    recipe = load("export-a-file")
    names = [f'Zoë "{n}",\nand son' for n in range(1, 301)]
    write(app, recipe.customers.insert(), [{"name": name} for name in names])
    disturb(recipe.export_customers)
    recipe.export_customers.hooks["success"] = [failing_once(recipe.write_file)]

    assert app.run("export_customers", slot="2025-01-31", threads=2).state == "succeeded"
    [path] = folder.iterdir()
    assert path.name == "customers-2025-01-31.csv"
    with path.open(encoding="utf-8", newline="") as file:
        header, *rows = csv.reader(file)
    assert (header, rows) == (["id", "name"], [[str(n), name] for n, name in enumerate(names, 1)])
    assert read(app, recipe.export_lines) == []


def test_follow_changes(app, load, monkeypatch):
    monkeypatch.setattr("fanfold_dispatcher.since.least_age", lambda stamp, now: None)  # no grace
    recipe = load("follow-changes")
    orders, long_ago = recipe.orders, datetime(2020, 1, 1, tzinfo=UTC)
    write(app, orders.insert().values(updated_at=long_ago), [{"cents": 10**n} for n in (4, 5, 6)])
    recipe.score.handler = failing_once(recipe.score.handler)

    assert app.run("score", threads=1).items_done == 3
    write(app, orders.update().where(orders.c.id == 2).values(cents=70_000))
    assert [app.run("score", threads=1).items_done for _ in range(2)] == [1, 0]
    assert read(app, orders.c.id, orders.c.risk) == [(1, 1), (2, 7), (3, 100)]


def test_import_a_file(app, load, start_fleet, tmp_path):
    recipe, path = load("import-a-file"), tmp_path / "payments.csv"
    [sample] = blocks("docs/recipes/import-a-file.md", "csv")
    path.write_text(f"{sample}9,1\n1,5\n")
    write(app, recipe.accounts.insert(), [{"cents": 0}, {"cents": 10}])
    recipe.load_payments.handler = failing_once(recipe.load_payments.handler)
    disturb(recipe.apply_payments)
    applying = []
    recipe.apply_payments.on_failure(lambda ctx: applying.append(ctx.run_id))
    start_fleet(app, threads=2)

    app.trigger("load_payments", {"path": path})
    wait_until(lambda: applying)
    run = app.get_run(applying[0]).wait(30)
    assert (run.items_done, run.items_failed) == (3, 1)
    write(app, recipe.payments.update().where(recipe.payments.c.line == 4).values(account="2"))
    assert run.retry().wait(30).state == "succeeded"
    assert read(app, recipe.accounts) == [(1, 2505), (2, 1001)]


def test_load_related_objects(app, load):
    recipe, unloaded = load("load-related-objects"), set()
    with Session(app.engine()) as session, session.begin():
        customers = [recipe.Customer(discount_percent=percent) for percent in (0, 10)]
        for number in range(40):
            lines = [recipe.Line(cents=40), recipe.Line(cents=60)]
            session.add(recipe.Order(customer=customers[number % 2], lines=lines))

    handler = recipe.total_orders.handler

    def note_what_would_need_a_query(batch, ctx):
        unloaded.update(*(sa.inspect(order).unloaded for order in batch))
        handler(batch, ctx)

    recipe.total_orders.handler = failing_once(note_what_would_need_a_query)
    assert app.run("total_orders", threads=3).state == "succeeded"
    assert unloaded == set()
    assert read(app, recipe.Customer.spent_cents) == [(1_800,), (2_000,)]
    assert read(app, recipe.Order.total_cents) == [(90,)] * 20 + [(100,)] * 20


def test_report_on_each_hour(app, load):
    recipe = load("report-on-each-hour")
    orders, sales = recipe.orders, recipe.sales
    start = datetime(2025, 1, 31, 1, tzinfo=UTC)  # 09:00 in Shanghai
    stamps = [start + timedelta(seconds=each) for each in (-1, 0, 3599, 3600)]
    write(app, orders.insert(), [{"cents": 10**n, "placed_at": at} for n, at in enumerate(stamps)])
    recipe.report_sales.handler = failing_once(recipe.report_sales.handler)

    for slot, rerun in [("10:00", False), ("11:00", False), ("10:00", True)]:
        run = app.run("report_sales", slot=f"2025-01-31T{slot}", rerun=rerun, threads=1)
        assert run.state == "succeeded", run.error
    assert read(app, sales.c.orders, sales.c.cents) == [(1, 1000), (2, 110)]
    first = min(read(app, sales.c.starts_at))[0]
    assert first.replace(tzinfo=first.tzinfo or UTC) == start
