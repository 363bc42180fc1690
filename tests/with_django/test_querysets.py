"""`Rows(queryset)` gives what Django itself gives, and refuses what it cannot walk."""

from datetime import UTC, datetime, time
from decimal import Decimal

import pytest
from django.db import connection
from django.db.models import Count, Exists, F, OuterRef, Prefetch, Q, Sum, Window
from django.db.models.functions import Now, Rank
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from fanfold import Range, Rows, UsageError
from tests.with_django.shop.models import Customer, GiftOrder, Order, Receipt

NOON = datetime(2030, 1, 1, 12, tzinfo=UTC)
on_postgres = pytest.mark.parametrize("kind", ["postgres"])


def shown(item):
    fields = vars(item).items() if hasattr(item, "_state") else [("item", item)]
    return repr([(name, value) for name, value in fields if name != "_state"])


def items_of(run, source, **options):
    seen = []
    ended = run(source, lambda batch, ctx: seen.extend(batch), batch_size=7, **options)
    assert ended.state == "succeeded", ended.error
    return seen


def test_each_form_gives_the_items_that_django_gives(run):
    odd = {"price": Decimal("1.10"), "placed": NOON, "opens": time(9, 30), "state": "50% :x"}
    Order.objects.filter(cents__lt=6).update(details={"tags": ["a"], "n": 1.5}, **odd)
    first = Order.objects.first()
    GiftOrder.objects.create(customer=first.customer, note="for you", cents=99)
    Receipt.objects.bulk_create(Receipt(order=first) for _ in range(9))
    orders, customers = Order.objects, Customer.objects
    for queryset in [
        orders.order_by("-cents").filter(Q(cents__lt=3) | Q(state="due"), price__isnull=False),
        orders.filter(state__contains="% :x", placed__year=2030, price=Decimal("1.1")),
        orders.filter(details__n=1.5, placed__gte=NOON).exclude(customer__name="c1"),
        orders.extra(where=["cents %% 2 = 0 AND state <> ':y'"]).defer("details"),
        orders.filter(Exists(Receipt.objects.filter(order=OuterRef("pk")))),
        orders.annotate(twice=F("cents") * 2).filter(twice__gt=9).values("twice", "customer__name"),
        orders.values_list("opens", "cents", "details"),
        orders.values_list("cents", flat=True),
        customers.annotate(n=Count("orders"), total=Sum("orders__cents")).filter(total__gt=44),
        customers.filter(orders__cents__gt=9).distinct(),
        GiftOrder.objects.filter(cents=99),
        Receipt.objects.all(),
    ]:
        expected = sorted(map(shown, queryset.all()))
        assert expected and sorted(map(shown, items_of(run, Rows(queryset)))) == expected
    assert items_of(run, Rows(orders.none())) == []
    # Django would give a customer once for each order that matches.
    assert len(items_of(run, Rows(customers.filter(orders__cents__gt=9)))) == 4


@on_postgres
def test_related_objects_come_with_no_query_in_the_handler(run):
    def add_up(batch, ctx):
        with CaptureQueriesContext(connection) as queries:
            for order in batch:
                ctx.add("cents", sum(each.cents for each in order.customer.small))
        assert not queries

    small = Prefetch("customer__orders", Order.objects.filter(cents__lt=4), to_attr="small")
    ended = run(Rows(Order.objects.select_related("customer").prefetch_related(small)), add_up)
    assert (ended.error, ended.counters["cents"]) == (None, 5 * (0 + 1 + 2 + 3))


@on_postgres
def test_orders_share_their_customer_so_that_no_save_undoes_another(run):
    def credit(batch, ctx):
        for order in batch:
            order.customer.cents += 1
            order.customer.save()

    assert run(Rows(Order.objects.select_related("customer")), credit, threads=1).error is None
    assert list(Customer.objects.values_list("cents", flat=True)) == [5] * 4


def test_a_parent_that_leaves_its_filter_is_finished(run):
    def pay(batch, ctx):
        Customer.objects.filter(pk=ctx.parents[0].pk).update(cents=F("cents") + len(batch))
        batch.queryset.close()

    unpaid = Rows(Customer.objects.filter(cents=0))
    ended = run(unpaid.then(lambda each: Rows(each.orders.all())), pay, batch_size=2)
    assert (ended.error, ended.items_done) == (None, 20)
    assert list(Customer.objects.values_list("cents", flat=True)) == [5] * 4
    assert not Order.objects.exclude(state="closed").exists()


@on_postgres
def test_rows_that_leave_between_their_keys_and_their_objects_are_left_out(run, monkeypatch):
    from fanfold.django import source

    def load(queryset, keys, *rest, real=source.load):
        Order.objects.filter(cents__in=[0, 4, 8, 12, 16, 1, 19]).close()
        return real(queryset, keys, *rest)

    monkeypatch.setattr(source, "load", load)
    for batch_size in (1, 100):
        Order.objects.update(state="due")
        groups = []
        ended = run(
            Rows(Order.objects.filter(state="due"), keep_together="customer"),
            lambda batch, ctx, groups=groups: groups.extend(batch.groups()),
            threads=1,
            batch_size=batch_size,
        )
        assert ended.error is None
        found = [[each.cents for each in group] for group in groups]
        assert found == [[5, 9, 13, 17], [2, 6, 10, 14, 18], [3, 7, 11, 15]]


@on_postgres
def test_batch_queryset_is_the_batch_also_inside_another_query(run):
    def count(batch, ctx):
        ctx.add("orders", Order.objects.filter(customer__in=batch.queryset).count())

    ended = run(Rows(Customer.objects.exclude(name="c1")), count, threads=1, batch_size=3)
    assert ended.counters["orders"] == 15
    assert "needs Rows of a Django queryset" in run(Range(0, 3), count).error


@on_postgres
def test_an_annotation_of_the_time_is_no_conflict(run):
    calls = []

    def stamp(batch, ctx):
        for order in batch:
            calls.append(order.pk)
            order.placed = order.now
            order.save()

    assert run(Rows(Order.objects.annotate(now=Now())), stamp).error is None
    assert len(calls) == 20


def test_what_cannot_be_walked_is_refused_with_the_cure():
    orders = Order.objects.all()
    for cure, make in {
        "pk__in": lambda: Rows(orders[:5]),
        "union": lambda: Rows(orders.union(orders)),
        "lock=True": lambda: Rows(orders.select_for_update()),
        "Subquery": lambda: Rows(orders.annotate(rank=Window(Rank(), order_by="cents"))),
        "group by": lambda: Rows(orders.values("customer").annotate(Sum("cents"))),
        "group away": lambda: Rows(orders.values("state").distinct()),
        "prefetch_related": lambda: Rows(Customer.objects.values("name", "orders__cents")),
        "table's name": lambda: Rows(Order.objects.raw("SELECT 1")),
        r"\.filter": lambda: Rows(orders, where="cents > 1"),
        "one of id, customer": lambda: Rows(orders, by="customer__name"),
    }.items():
        with pytest.raises(UsageError, match=cure):
            make()


@on_postgres
def test_since_does_each_change_once_and_passes_over_its_own(app, monkeypatch):
    from fanfold.django import source

    seen = []

    @app.job(over=Rows(Order.objects.filter(state="due"), since="changed"))
    def follow(batch, ctx):
        for order in batch:
            seen.append(order.cents)
            order.save()

    def done():
        seen.clear()
        assert app.run(follow).error is None
        return sorted(seen)

    def change(old, new):
        Order.objects.filter(cents=old).update(cents=new, changed=timezone.now())

    assert done() == list(range(20))
    change(3, 103)
    change(4, 104)

    def load(*arguments, real=source.load):
        change(104, 204)
        return real(*arguments)

    monkeypatch.setattr(source, "load", load)
    assert done() == [103]
    assert done() == [204]
