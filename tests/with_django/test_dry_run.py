from django.db import transaction

from fanfold import Rows
from tests.with_django.shop.models import Order, Receipt


def test_a_dry_run_shows_the_orms_writes_and_commits_none(app):
    committed, before = [], list(Order.objects.order_by("pk").values())

    @app.job(over=Rows(Order.objects.all()))
    def close(batch, ctx):
        for order in batch:
            with transaction.atomic():
                order.state = "closed"
                order.save(update_fields=["state"])
                Receipt.objects.create(order=order)
        transaction.on_commit(lambda: committed.append(1))

    report = app.run(close, dry_run=True)
    orders, receipts = report.tables
    assert (orders.in_words(), receipts.in_words()) == ("20 updated", "20 inserted")
    assert orders.examples[0].columns() == ["state: due -> closed"]
    assert len(receipts.examples) == 3

    over = Rows(Order.objects.all()).map(lambda order, ctx: order.delete())
    report = app.run(app.job(name="calls", over=over)(lambda batch, ctx: None), dry_run=True)
    assert "outside its batch's transaction" in report.error
    assert list(Order.objects.order_by("pk").values()) == before
    assert not committed and not Receipt.objects.exists()
