"""`Rows(queryset)`. The SQL walk finds each page's keys, and Django loads those rows."""

from copy import copy
from dataclasses import replace
from functools import cache, cached_property, partial
from itertools import accumulate, compress
from typing import Any

import sqlalchemy as sa
from django.db import models, router
from django.db.models.expressions import Col, RawSQL
from django.db.models.lookups import LessThanOrEqual
from django.db.models.query import RawQuerySet

from fanfold.django import lending
from fanfold.django.filters import HasKey, condition_of
from fanfold.django.loading import Loaded, QuerySetSnapshot, load, raising_originals
from fanfold_shared.model.errors import UsageError
from fanfold_shared.sources import BatchTransaction, Rows
from fanfold_shared.sources.contract import KeysOnly
from fanfold_shared.sources.positions import Frame, Key
from fanfold_shared.sources.protocol import Site
from fanfold_shared.sources.sql.changes import ChangesLevel
from fanfold_shared.sources.sql.columns import AS_STORED, canonical
from fanfold_shared.sources.sql.layout import Layout
from fanfold_shared.sources.sql.row_slice import RowSlice
from fanfold_shared.sources.sql.rows import RowsLevel
from fanfold_shared.sources.sql.snapshot import RowsSnapshot


class QuerySetRows(Rows):
    """What `Rows(...)` makes of a queryset, a manager or a Django model."""

    @staticmethod
    def takes(source: Any) -> bool:
        kinds = models.QuerySet | models.Manager | models.base.ModelBase | RawQuerySet
        return isinstance(source, kinds)

    def __init__(self, source: Any, *arguments: Any, **options: Any) -> None:
        super().__init__(source, *arguments, **options)
        self.source = queryset = _walkable(source)
        if self.where is not None:
            raise UsageError("Leave where= out, and narrow the queryset with .filter().")
        self.db = self.db or queryset._db or router.db_for_write(queryset.model, **queryset._hints)
        self.by = tuple(map(self.column_of, self.by))
        self.keep_together = tuple(map(self.column_of, self.keep_together))
        self.since = self.since and self.column_of(self.since)

    def column_of(self, name: Any) -> str:
        fields = self.source.model._meta.concrete_model._meta.local_concrete_fields
        for field in fields:
            if name in (field.name, field.attname) or (name == "pk" and field.primary_key):
                return str(field.column)
        raise UsageError(
            f"{name!r} is not a field in the table of {self.source.model.__name__}. "
            f"Use one of {', '.join(field.name for field in fields)}."
        )

    @cached_property
    def table_names(self) -> str:
        return table_of(self.source.model).fullname

    def layout_in(self, site: Site) -> Layout:
        table, tables = table_of(self.source.model), site.tables

        def of_keys() -> Layout:
            whole = tables.layout(site.db, table)
            layout = tables.layout(site.db, sa.select(*table.primary_key))
            layout.widths, layout.is_by_name = whole.widths, True
            return layout

        return tables.once(("layout of keys", site.db, table), of_keys)

    def open(self, site: Site, frame: Frame | None) -> RowsLevel:
        walked = copy(self)
        assert site.db
        with (
            raising_originals(),
            lending.lend(site.db, partial(site.tables.reading, site.db)) as db,
        ):
            walked.where = condition_of(self.source, table_of(self.source.model), db)
        level: RowsLevel = Rows.open(walked, site, frame)
        level._stride = site.tables.stride(self)
        return level

    @property
    def level_class(self) -> type[RowsLevel]:
        return QuerySetLevel if self.since is None else QuerySetChanges


class QuerySetLevel(RowsLevel):
    db: str

    def fetch(self, after: Key, upto: Key, size: int, txn: BatchTransaction | None) -> RowSlice:
        while (listed := super().fetch(after, upto, size, txn)).items:
            found = self._load(listed, self._source.source, txn)
            if found.items or found.ended:
                return found
            after = listed.key(-1)  # all have left the source since their keys were read
        return listed

    def fetch_one(self, key: Key) -> RowSlice:
        listed, queryset = super().fetch_one(key), self._source.source
        if not listed.items or (found := self._load(listed, queryset, None)).items:
            return found if listed.items else listed
        found = self._load(listed, _unfiltered(queryset), None)
        # A filter on related rows decides which of them are counted.
        found.has_wrong_totals = queryset.query.group_by is not None and _filters_a_join(queryset)
        return found

    def _load(self, listed: RowSlice, queryset: Any, txn: BatchTransaction | None) -> RowSlice:
        places = [listed._places[name] for name in self.layout.unique]
        columns = ([row[place] for row in listed._rows] for place in places)
        keys = list(zip(*(_canonical(each) for each in columns), strict=True))
        queryset, source = queryset.using(self.db), self._source
        is_plain = not (self._is_inner or source.call or source.since)
        if txn and is_plain and self._tables.keys_will_do:
            return QuerySetSlice(listed, queryset, keys, None)
        in_transaction = txn if txn and self.reads_in(txn) else None
        loaded = load(queryset, keys, self._tables, in_transaction)
        return QuerySetSlice(listed, queryset, keys, loaded)


class QuerySetChanges(QuerySetLevel, ChangesLevel):
    def _load(self, listed: RowSlice, queryset: Any, txn: BatchTransaction | None) -> RowSlice:
        """A row that has changed again since its key was read is the next run's."""
        if (stamps := self.frame.stamps) and stamps.upto is not None:
            fields = queryset.model._meta.concrete_model._meta.local_concrete_fields
            [name] = [each.attname for each in fields if each.column == self._source.since]
            is_within = LessThanOrEqual(models.F(name), RawSQL("%s", [stamps.upto]))
            queryset = queryset.filter(is_within | models.Q((f"{name}__isnull", True)))
        return super()._load(listed, queryset, txn)


def _canonical(values: list[Any]) -> list[Any]:
    return values if isinstance(values[0], int | str) else list(map(canonical, values))


class QuerySetSlice(RowSlice):
    def __init__(
        self, listed: RowSlice, queryset: Any, keys: list[Key], loaded: Loaded | None
    ) -> None:
        if loaded and len(loaded.items) < len(keys):
            stays = [key in loaded.rows for key in keys]
            keys, counts = list(compress(keys, stays)), list(accumulate(stays))
            listed = copy(listed)  # a parent that has left its filter is loaded from it again
            listed.keep(stays)
            if listed.group_ends:
                listed.group_ends = sorted({counts[end - 1] for end in listed.group_ends} - {0})
        vars(self).update(vars(listed))
        self._listed, self._queryset, self._keys, self._loaded = listed, queryset, keys, loaded
        self.items = loaded.items if loaded else KeysOnly(listed.items)

    def queryset(self, count: int) -> Any:
        source = self._queryset
        # Without the source's filter, which the handler's first statement may make untrue.
        rows = type(source)(source.model, using=source.db)
        return rows.filter(HasKey(source.model, self._keys[:count]))

    def snapshot(self, part: slice) -> RowsSnapshot:
        of_keys = self._listed.snapshot(part)
        if not self._loaded:
            return replace(of_keys, has_keys_only=True)
        return QuerySetSnapshot(of_keys, self._loaded, self._keys[part])


@cache
def table_of(model: Any) -> sa.Table:
    """With the model's primary key, which a view does not show."""
    meta = model._meta.concrete_model._meta
    *schema, name = meta.db_table.strip('"`').split('"."')
    columns = [sa.Column(field.column, _type_of(field)) for field in meta.local_concrete_fields]
    key = sa.PrimaryKeyConstraint(*(field.column for field in meta.pk_fields))
    return sa.Table(name, sa.MetaData(), *columns, key, schema=schema[0] if schema else None)


def _type_of(field: Any) -> Any:
    stored = field.target_field if field.is_relation else field
    return sa.BigInteger() if isinstance(stored, models.IntegerField) else AS_STORED


def _walkable(source: Any) -> Any:
    if isinstance(source, RawQuerySet):
        raise UsageError("Rows cannot walk raw(). Give it a queryset, or the table's name.")
    queryset = (
        source._default_manager if isinstance(source, models.base.ModelBase) else source
    ).all()
    query = queryset.query
    if query.is_sliced or query.distinct_fields or query.combinator:
        raise UsageError(
            "Rows cannot walk a queryset with a slice, distinct(field) or union(), since it reads "
            "page by page. Write Model.objects.filter(pk__in=that_queryset.values('pk'))."
        )
    if query.select_for_update:
        raise UsageError("Leave select_for_update() off the queryset, and pass lock=True to Rows.")
    if query.where.contains_over_clause or any(
        each.contains_over_clause for each in query.annotation_select.values()
    ):
        raise UsageError(
            "Rows cannot walk a queryset with a Window, which would see one page at a time. "
            "Compute it in a Subquery, or walk with keep_together= and compute it in the handler."
        )
    _check_one_item_a_row(queryset)
    return queryset.order_by()


def _check_one_item_a_row(queryset: Any) -> None:
    query, name = queryset.query, queryset.model.__name__
    key = set(queryset.model._meta.concrete_model._meta.pk_fields)
    grouping = query.group_by if isinstance(query.group_by, tuple) else None
    if grouping is None and query.distinct and queryset._fields:
        grouping = (*query.select, *query.annotation_select.values())
    if grouping is not None:
        columns = query._gen_cols(grouping, resolve_refs=True)
        if not key <= {each.target for each in columns if each.alias == query.base_table}:
            raise UsageError(
                f"Rows walks {name} by its primary key, which this queryset's values() group away. "
                "Annotate the model that you group by, as in Customer.objects.annotate(total="
                'Sum("order__cents")), or walk the rows with keep_together="customer".'
            )
    shown = (*query.select, *query.annotation_select.values())
    many = _joined_to_many(query)
    if any(each.alias in many for expression in shown for each in _plain_columns(expression)):
        raise UsageError(
            f"This queryset shows a field of several related rows for each {name}, so the handler "
            "would get it several times. Use prefetch_related() or an aggregate, or walk the "
            "related model."
        )


def _plain_columns(expression: Any) -> list[Col]:
    """Those outside any aggregate."""
    if isinstance(expression, Col):
        return [expression]
    if isinstance(expression, models.Aggregate):
        return []
    parts: Any = getattr(expression, "get_source_expressions", list)()
    outer: Any = getattr(expression, "get_external_cols", list)()
    return [*outer, *(each for part in parts for each in _plain_columns(part))]


def _joined_to_many(query: Any) -> set[str]:
    many: set[str] = set()
    for alias, join in query.alias_map.items():
        field = getattr(join, "join_field", None)
        if join.parent_alias in many or (field and (field.one_to_many or field.many_to_many)):
            many.add(alias)
    return many


def _filters_a_join(queryset: Any) -> bool:
    query = queryset.query
    tested = query._gen_cols([query.where.split_having_qualify()[0] or models.Value(1)])
    return bool(_joined_to_many(query) & {each.alias for each in tested})


def _unfiltered(queryset: Any) -> Any:
    queryset = queryset.all()
    query = queryset.query
    query.clear_where()
    joins = {alias: each for alias, each in query.alias_map.items() if each.join_type}
    query.alias_map |= {alias: join.promote() for alias, join in joins.items()}
    return queryset
