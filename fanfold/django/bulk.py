"""`ctx.insert` and `ctx.update` on a Django model: its fields' values become its table's."""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from django.db import models

from fanfold_shared.model.errors import UsageError, unknown
from fanfold_workers.bulk_rows import Columns, length_of, runs_of

# Fields that give a value of this type to the driver as it is.
_UNCHANGED = {models.CharField: str, models.TextField: str, models.BooleanField: bool}
_UNCHANGED |= dict.fromkeys(
    (models.IntegerField, models.BigIntegerField, models.AutoField, models.BigAutoField), int
)


def stored_runs(model: Any, rows: Any, is_update: bool, wrapper: Any) -> Iterator[Columns]:
    """As `bulk_create` and `bulk_update` would store them, by the names of the columns."""
    meta = model._meta.concrete_model._meta
    if meta.concrete_fields != meta.local_concrete_fields:
        raise UsageError(
            f"{model.__name__} is stored in several tables, and ctx.insert and ctx.update write "
            "to one. Use save(), or name the table."
        )
    fields = {name: each for each in meta.concrete_fields for name in (each.name, each.attname)}
    fields |= {"pk": meta.pk} if meta.pk.concrete else {}
    for run in runs_of(rows):
        for name in run.keys() - fields.keys():
            raise unknown(f"field of {model.__name__}", name, fields)
        given = {fields[name]: values for name, values in run.items()}
        if not is_update:
            given |= _defaults(meta, given, length_of(run))
        yield {field.column: _stored(field, values, wrapper) for field, values in given.items()}


def _defaults(meta: Any, given: dict[Any, list[Any]], count: int) -> dict[Any, list[Any]]:
    defaults = {}
    for field in meta.concrete_fields:
        is_databases = field is meta.auto_field or field.generated or field.has_db_default()
        if field in given or (is_databases and not field.has_default()):
            continue
        if getattr(field, "auto_now", False) or getattr(field, "auto_now_add", False):
            defaults[field] = [field.pre_save(SimpleNamespace(), add=True)] * count
        else:
            defaults[field] = [field.get_default() for _ in range(count)]
    return defaults


def _stored(field: Any, values: list[Any], wrapper: Any) -> list[Any]:
    kinds = set(map(type, values))
    if any(hasattr(kind, "resolve_expression") for kind in kinds):
        raise UsageError(
            f"ctx.insert and ctx.update take values, and {field.name} was given an expression. "
            "Use batch.queryset.update() for that."
        )
    if field.is_relation:
        if any(issubclass(kind, models.Model) for kind in kinds):
            values = [_key_of(each, field) for each in values]
        elif kinds == {_UNCHANGED.get(type(field.target_field))}:
            return values
    elif kinds - {type(None)} == {_UNCHANGED.get(type(field))}:
        return values
    return [field.get_db_prep_save(each, wrapper) for each in values]


def _key_of(related: Any, field: Any) -> Any:
    if not isinstance(related, models.Model):
        return related
    if not isinstance(related, field.related_model._meta.concrete_model) or related.pk is None:
        raise UsageError(
            f"{field.name} takes a saved {field.related_model.__name__}, not {related!r:.60}."
        )
    return related.prepare_database_save(field)
