"""The shop as a Django project, with two more jobs that use Django's ORM."""

import time

from tests.with_django import project

# isort: split
from django.db import models, transaction
from django.test.utils import override_settings

from fanfold import Rows
from fanfold.django.application import DjangoApp
from tests.chaos import shop


class Wallet(models.Model):
    state = models.CharField(max_length=10)
    cents = models.BigIntegerField()

    class Meta:
        app_label, db_table, managed = "shop", shop.wallets.name, False


def make_app(database_url, others, namespace, db):
    project.point_at(database_url, **others)
    app = DjangoApp()
    gift = {"params": shop.Gift, "batch_size": 10, "concurrency": 1}
    with override_settings(FANFOLD={"NAMESPACE": namespace}):

        @app.job(over=Rows(Wallet.objects.using(db)), **gift)
        def gift_by_save(batch, ctx):
            for wallet in batch:
                time.sleep(0.003)  # between reading a wallet and writing it
                wallet.cents += ctx.params.cents
                with transaction.atomic(using=db):
                    wallet.save()

        @app.job(over=Rows(Wallet.objects.using(db)), **gift)
        def gift_by_queryset(batch, ctx):
            batch.queryset.update(cents=models.F("cents") + ctx.params.cents)

    return app
