"""What Django's ORM writes in a handler commits with the progress, and triggers join `atomic`."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime
from decimal import Decimal

import pytest
from django.db import IntegrityError, close_old_connections, connection, connections, transaction
from django.db.backends.signals import connection_created
from django.db.models import F
from django.db.models.signals import post_save

from fanfold import Permanent, Retry, Rows, UsageError, status
from fanfold.hosting.process import Process
from tests.own_servers import PgBouncer
from tests.waiting import wait_until
from tests.with_django import project
from tests.with_django.shop.models import Customer, Order, Receipt

on_postgres = pytest.mark.parametrize("kind", ["postgres"])
DEADLOCKS = {
    "postgresql": "DO $$ BEGIN RAISE deadlock_detected; END $$",
    "mysql": "SIGNAL SQLSTATE '40001' SET MYSQL_ERRNO = 1213",
}


def cents():
    return sorted(Order.objects.values_list("cents", flat=True))


def pay(order):
    order.cents += 100
    order.save()


def test_saves_signals_and_on_commit_happen_once_though_batches_fail(run, request):
    announced, failing = [], {5, 13}

    def write_receipt(instance, **_):
        receipt = Receipt.objects.create(order=instance)
        # On the thread's own connection, which sees only what has committed.
        transaction.on_commit(lambda: announced.append(Receipt.objects.get(pk=receipt.pk).order_id))

    post_save.connect(write_receipt, sender=Order)
    request.addfinalizer(lambda: post_save.disconnect(write_receipt, sender=Order))

    def handler(batch, ctx):
        transaction.on_commit(lambda: 1 / 0)
        close_old_connections()
        for order in batch:
            pay(order)
            if order.cents - 100 in failing:
                failing.remove(order.cents - 100)
                raise ConnectionError

    assert run(Rows(Order), handler, retry=Retry(backoff=0)).error is None
    assert not failing and cents() == list(range(100, 120))
    assert Receipt.objects.count() == 20
    assert sorted(announced) == sorted(Order.objects.values_list("pk", flat=True))


def test_an_inner_atomic_undoes_its_part_with_djangos_error(run):
    announced = []

    def handler(batch, ctx):
        for order in batch:
            try:
                with transaction.atomic():
                    pay(order)
                    ctx.add("paid")
                    transaction.on_commit(lambda order=order: announced.append(order.cents))
                    if order.cents % 2:
                        Customer.objects.create(name="c0")
            except IntegrityError:
                ctx.add("refused")

    ended = run(Rows(Order), handler)
    assert (ended.error, dict(ended.counters)) == (None, {"paid": 10, "refused": 10})
    assert cents() == [*range(1, 20, 2), *sorted(announced)]
    assert sorted(announced) == list(range(100, 120, 2))


@on_postgres
def test_a_handler_cannot_end_or_leave_the_transaction(run):
    def swallow(order):
        with pytest.raises(IntegrityError):
            Customer.objects.create(name="c0")

    def on_a_thread(order):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(write, order).result()

    def write(order=None):
        with closing(connections["default"]):
            Order.objects.filter(cents=Customer.objects.count()).update(cents=0)

    for reason, misstep in {
        "'atomic' block is active": lambda order: transaction.commit(),
        "would end the batch": lambda order: connection.cursor().execute("COMMIT"),
        "marked the batch's transaction": lambda order: transaction.set_rollback(True),
        "duplicate key": swallow,
        "another thread than the handler's": on_a_thread,
        "made on another thread": lambda order: asyncio.run(asyncio.to_thread(write)),
    }.items():

        def handler(batch, ctx, misstep=misstep):
            [order] = batch
            pay(order)
            misstep(order)

        assert reason in run(Rows(Order.objects.filter(cents=0)), handler).error
        assert cents() == list(range(20))


@pytest.mark.parametrize("kind", ["postgres", "mariadb"])
def test_a_deadlock_costs_no_attempt(run):
    deadlocks = [DEADLOCKS[connection.vendor]] * 3

    def handler(batch, ctx):
        batch.queryset.update(cents=F("cents") + 100)
        if deadlocks:
            with transaction.atomic():
                connection.cursor().execute(deadlocks.pop())

    assert run(Rows(Order.objects.filter(cents=0)), handler).error is None
    assert not deadlocks and cents()[-2:] == [19, 100]


def test_ctx_insert_and_update_store_what_django_would(run):
    values = {
        "details": {"tags": ["é", None]},
        "price": Decimal("12.30"),
        "placed": datetime(2030, 6, 1, 12, 0, 0, 5, tzinfo=UTC),
    }

    def handler(batch, ctx):
        ctx.add("found", ctx.update(Order, [{"pk": order.pk, **values} for order in batch]))
        ctx.insert(Receipt, [{"order": order} for order in batch])

    ended = run(Rows(Order), handler)
    assert (ended.error, ended.counters["found"]) == (None, 20)
    assert list(Order.objects.filter(**values).values(*values)) == [values] * 20
    assert (
        Receipt.objects.filter(copies=2, made__isnull=False, order__in=Order.objects.all()).count()
        == 20
    )
    misspelt = run(Rows(Order), lambda batch, ctx: ctx.insert(Order, {"cent": 1}))
    assert "'cents'" in misspelt.error


@on_postgres
def test_using_reads_and_commits_there_and_writes_elsewhere_are_refused(
    shop_url, app, new_database
):
    with project.app_on(new_database("sqlite"), shop=shop_url("postgres")) as app:
        with connection.schema_editor() as editor:
            editor.create_model(Customer)
        Customer.objects.create(name="here", cents=100)

        @app.job(over=Rows(Order.objects.using("shop")))
        def there(batch, ctx):
            with transaction.atomic():
                batch.queryset.update(cents=F("cents") + Customer.objects.get().cents)

        @app.job(over=Rows(Order.objects.using("shop")))
        def astray(batch, ctx):
            Customer.objects.update(cents=F("cents") + len(batch))

        @app.job(over=Rows(Order.objects.using("shop")), writes_to="default")
        def here(batch, ctx):
            Customer.objects.update(cents=F("cents") + sum(order.cents for order in batch))

        assert app.run(there).error is None
        assert "writes_to='default'" in app.run(astray).error
        assert app.run(here).error is None
        assert Customer.objects.get().cents == 100 + sum(range(100, 120))
        with transaction.atomic(using="shop"), pytest.raises(UsageError, match="on_commit"):
            app.trigger(there)


@on_postgres
def test_behind_pgbouncer_saves_and_triggers_commit_with_their_batch(app, shop_url):
    with PgBouncer(shop_url("postgres"), pool_size=3) as pooler, project.app_on(pooler.url) as app:
        failing = {5, 13}

        @app.job(over=Rows(Order), batch_size=3, retry=Retry(backoff=0))
        def pays(batch, ctx):
            for order in batch:
                pay(order)
                if order.cents == 105:
                    app.trigger("receipt")
                if order.cents - 100 in failing:
                    failing.remove(order.cents - 100)
                    raise ConnectionError

        app.job(name="receipt")(lambda ctx: Receipt.objects.create(order=Order.objects.first()))
        process = Process(app.deployment)
        process.add_ticker(), process.add_planner(), process.add_worker(4, ["default"])
        with process:
            with transaction.atomic():
                paying = app.trigger(pays)
            assert paying.wait(30).error is None
            wait_until(Receipt.objects.exists)
        assert not failing and cents() == list(range(100, 120))
        assert len(status.runs(app.store, job="receipt").items) == 1


@on_postgres
def test_connections_are_set_up_as_djangos_and_none_is_left_open(app, run, request):
    def note(connection, **_):
        connection.cursor().execute("SET lock_timeout = '7s'")

    connection_created.connect(note)
    request.addfinalizer(lambda: connection_created.disconnect(note))
    connections.settings["default"]["OPTIONS"]["options"] = "-c work_mem=5MB"
    seen, own = [], []

    def on_own_connection():
        Order.objects.count()
        own.append(connections["default"])

    def over(ctx):
        on_own_connection()
        return Rows(Customer).then(lambda each: on_own_connection() or Rows(each.orders))

    def handler(batch, ctx):
        transaction.on_commit(on_own_connection)
        with connection.cursor() as cursor:
            cursor.execute("SELECT current_setting('lock_timeout'), current_setting('work_mem')")
            seen.append(cursor.fetchone())

    assert run(over, handler).error is None
    assert set(seen) == {("7s", "5MB")}
    assert own and all(each.connection is None for each in own)


def test_a_trigger_inside_atomic_exists_only_if_that_commits(app, start_fleet):
    @app.job
    def welcome(ctx):
        Customer.objects.update(cents=F("cents") + 1)

    @app.job(over=Rows(Customer.objects.filter(name="c0")))
    def fails(batch, ctx):
        app.trigger(welcome, key="from a batch that fails")
        raise Permanent

    start_fleet(app)
    with pytest.raises(ZeroDivisionError), transaction.atomic():
        Customer.objects.create(name="undone")
        undone = app.trigger(welcome, key="k")
        assert undone.refresh().state == "waiting"
        raise ZeroDivisionError
    with pytest.raises(UsageError, match="rolled back"):
        undone.refresh()
    assert app.trigger(fails).wait(30).state == "failed"
    with transaction.atomic():
        Customer.objects.create(name="kept")
        kept = app.trigger(welcome, key="k")
        assert app.trigger(welcome, key="k").id == kept.id
    assert kept.wait(30).state == "succeeded"
    assert list(Customer.objects.values_list("cents", flat=True)) == [1] * 5
    assert app.trigger(welcome, key="from a batch that fails").id > kept.id
