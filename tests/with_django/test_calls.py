from collections import Counter

import pytest

from fanfold import Rows
from tests.with_django.shop.models import Customer, Order

pytestmark = pytest.mark.parametrize("kind", ["postgres"])


def test_map_calls_again_only_for_an_object_that_changed(run):
    calls, changed = Counter(), Order.objects.get(cents=7).pk

    def price(order, ctx):
        calls[order.pk] += 1
        Order.objects.filter(pk=order.pk, cents=7).update(cents=700)
        return order.cents + 1

    def save(batch, ctx):
        for order, cents in batch:
            order.cents = cents
            order.save()

    assert run(Rows(Order.objects.select_related("customer")).map(price), save).items_done == 20
    assert set(Order.objects.values_list("cents", flat=True)) == {*range(1, 21), 701} - {8}
    assert [pk for pk, count in calls.items() if count > 1] == [changed]


def test_map_takes_prefetched_objects(run):
    over = Rows(Customer.objects.prefetch_related("orders"))
    over = over.map(lambda customer, ctx: len(customer.orders.all()))
    ended = run(over, lambda batch, ctx: ctx.add("orders", sum(count for _, count in batch)))
    assert ended.counters["orders"] == 20
