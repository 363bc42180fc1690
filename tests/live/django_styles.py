"""The same accounts as Django models, and ways to write a handler with Django's ORM."""

import functools
from collections import Counter

from tests.with_django import project  # noqa: F401 - sets Django up

# isort: split
from django.db import connection, models, transaction
from django.db.models import F, Prefetch, Sum

from fanfold import Rows
from tests.live import styles
from tests.live.styles import OFFSPRING, TOP_TIER, Style, grown
from tests.live.tables import OWNERS

_KEY_FIELDS = {
    "rising": lambda: {"id": models.IntegerField(primary_key=True)},
    "scattered": lambda: {"id": models.BigIntegerField(primary_key=True)},
    "text": lambda: {"id": models.CharField(max_length=30, primary_key=True)},
    "uuid": lambda: {"id": models.UUIDField(primary_key=True)},
    "composite": lambda: {
        "pk": models.CompositePrimaryKey("region", "id"),
        "region": models.CharField(max_length=5),
        "id": models.IntegerField(),
    },
}
KEYS = tuple(_KEY_FIELDS)


class Wallet(models.JSONField):
    """On PostgreSQL the column is json and not jsonb, so the driver has read it already."""

    def from_db_value(self, value, *rest):
        return value if isinstance(value, dict) else super().from_db_value(value, *rest)


@functools.cache
def models_for(tables):
    def model(table, **fields):
        meta = type("Meta", (), {"db_table": table.name, "app_label": "shop", "managed": False})
        members = {"__module__": __name__, "Meta": meta, **fields}
        return type(table.name.title().replace("_", ""), (models.Model,), members)

    owner = model(
        tables.owners, id=models.IntegerField(primary_key=True), cents=models.BigIntegerField()
    )
    account = model(
        tables.accounts,
        **_KEY_FIELDS[tables.accounts.name.removeprefix("accounts_")](),
        number=models.IntegerField(),
        owner=models.ForeignKey(owner, models.DO_NOTHING, related_name="accounts"),
        tier=models.IntegerField(),
        state=models.CharField(max_length=10),
        cents=models.BigIntegerField(),
        wallet=Wallet(),
    )
    return account, owner


def source(case, tables):
    Account, Owner = models_for(tables)
    accounts = Account.objects.all()
    of = {
        "queryset": accounts,
        "only": accounts.only("number", "owner"),
        "filtered by a join": accounts.filter(owner__cents__gte=0),
        "select_related": accounts.select_related("owner"),
        "prefetch_related": accounts.prefetch_related(Prefetch("owner", Owner.objects.all())),
        "values": accounts.values_list("number", "cents", "owner_id", named=True),
        "joined values": accounts.values_list("number", "owner_id", "owner__cents", named=True),
        "annotated": accounts.annotate(owner__cents=F("owner__cents") + 0),
    }[case.form]
    of = of.filter(state="due") if case.has_where else of
    options = {"by": {"by": ["tier"]}, "keep_together": {"keep_together": "owner"}}
    if case.walk == "then":
        return Rows(Owner).then(lambda owner: Rows(of.filter(owner=owner)))
    return Rows(of, **options.get(case.walk, {}))


def _row(tables, row):
    return models_for(tables)[0].objects.filter(number=row.number)


def _owners(tables):
    return models_for(tables)[1].objects


def _read(batch, pause):
    for account in batch:
        account.cents  # noqa: B018 - a deferred one is read now
        pause([account.number])
        yield account


def save(tables, batch, ctx, pause):
    for account in _read(batch, pause):
        account.cents = grown(account.cents)
        account.save()


def save_json(tables, batch, ctx, pause):
    for account in _read(batch, pause):
        account.wallet["cents"] = grown(account.wallet["cents"])
        account.save(update_fields=["wallet"])


def bulk_update(tables, batch, ctx, pause):
    for account in _read(batch, pause):
        account.cents = grown(account.cents)
    models_for(tables)[0].objects.bulk_update(batch, ["cents"])


def ctx_update(tables, batch, ctx, pause):
    rows = [tables.key(each.number) | {"cents": grown(each.cents)} for each in _read(batch, pause)]
    ctx.update(models_for(tables)[0], rows)


def write_back(tables, batch, ctx, pause):
    for row in _read(batch, pause):
        _row(tables, row).update(cents=grown(row.cents))


def cursor(tables, batch, ctx, pause):
    values = [(grown(row.cents), row.number) for row in _read(batch, pause)]
    with connection.cursor() as own:
        own.executemany(f"UPDATE {tables.accounts.name} SET cents = %s WHERE number = %s", values)


def save_related(tables, batch, ctx, pause):
    for account in batch:
        owner = account.owner
        pause([account.number])
        owner.cents += account.number
        owner.save()


def joined_write_back(tables, batch, ctx, pause):
    paid = Counter()
    for row in batch:
        pause([row.number])
        paid[row.owner_id, row.owner__cents] += row.number
    for (owner_id, cents), more in sorted(paid.items()):
        _owners(tables).filter(id=owner_id).update(cents=cents + more)


def save_parent(tables, batch, ctx, pause):
    (owner,) = ctx.parents
    owner.cents += sum(row.number for row in _read(batch, pause))
    owner.save()


def aggregate(tables, batch, ctx, pause):
    for row in batch:
        owner = _owners(tables).filter(id=row.owner_id)
        cents = owner.aggregate(cents=Sum("cents"))["cents"]
        pause([row.number])
        owner.update(cents=cents + row.number)


def delete(tables, batch, ctx, pause):
    for account in _read(batch, pause):
        if account.state == "due":
            account.delete()


def in_atomic(tables, batch, ctx, pause):
    """The first write is undone, and its lock with it."""
    for row in batch:
        with transaction.atomic():
            _row(tables, row).update(cents=0)
            transaction.set_rollback(True)
        pause([row.number])
        with transaction.atomic():
            _row(tables, row).update(cents=grown(row.cents))


def read_again(tables, batch, ctx, pause):
    save(tables, batch.queryset.iterator(), ctx, pause)


def set_update(tables, batch, ctx, pause):
    pause(batch.where)
    batch.queryset.update(state="closed")
    batch.queryset.update(cents=grown(F("cents")))


def set_delete(tables, batch, ctx, pause):
    pause(batch.where)
    batch.queryset.delete()


def move_by_column(tables, batch, ctx, pause):
    for account in _read(batch, pause):
        account.tier, account.cents = min(account.tier + 1, TOP_TIER), grown(account.cents)
        account.save()


def create_in_source(tables, batch, ctx, pause):
    for row in _read(batch, pause):
        _row(tables, row).update(cents=grown(row.cents))
        if row.number < 3 * OFFSPRING:
            models_for(tables)[0].objects.create(**tables.new_account(row.number + OFFSPRING))


def move_to_next_owner(tables, batch, ctx, pause):
    for account in _read(batch, pause):
        account.owner_id, account.cents = (account.owner_id + 1) % OWNERS, grown(account.cents)
        account.save()


OBJECTS = ("queryset", "filtered by a join", "select_related", "prefetch_related")
_ANY = (*OBJECTS, "values")
_ON_OWNER = {"deposit": "owner", "writes_source": False}
_REFUSED = {"may_be_refused": True}
STYLES = {
    "save": Style(save, styles.grow, (*OBJECTS, "only")),
    "save JSON": Style(save_json, styles.grow_wallet, OBJECTS, "wallet"),
    "bulk_update": Style(bulk_update, styles.grow, OBJECTS),
    "ctx.update": Style(ctx_update, styles.grow, _ANY),
    "write-back": Style(write_back, styles.grow, _ANY),
    "cursor": Style(cursor, styles.grow, _ANY),
    "lazy": Style(save_related, styles.pay_owner, ("queryset",), **_ON_OWNER),
    "select_related": Style(save_related, styles.pay_owner, ("select_related",), **_ON_OWNER),
    "prefetched": Style(save_related, styles.pay_owner, ("prefetch_related",), **_ON_OWNER),
    "joined values": Style(joined_write_back, styles.pay_owner, ("joined values",), **_ON_OWNER),
    "annotation": Style(joined_write_back, styles.pay_owner, ("annotated",), **_ON_OWNER),
    "parent": Style(save_parent, styles.pay_owner, _ANY, walk="then", **_ON_OWNER),
    "aggregate": Style(aggregate, styles.pay_owner, _ANY, **_ON_OWNER),
    "delete": Style(delete, styles.delete_if_due, OBJECTS),
    "atomic": Style(in_atomic, styles.grow, _ANY),
    "read again": Style(read_again, styles.grow, _ANY),
    "set update": Style(set_update, styles.close_and_grow, _ANY),
    "set delete": Style(set_delete, styles.delete, _ANY),
    "move by= column": Style(move_by_column, styles.promote, OBJECTS, walk="by", **_REFUSED),
    "insert into source": Style(create_in_source, styles.beget, _ANY, **_REFUSED),
    "move to another parent": Style(move_to_next_owner, styles.hand_on, OBJECTS, **_REFUSED),
}
