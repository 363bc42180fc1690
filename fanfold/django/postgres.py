"""Django's statements need psycopg's cursor to behave as it does under Django."""

from typing import Any, Self

import psycopg
from django.db.backends.postgresql.psycopg_any import get_adapters_template
from psycopg.pq import Format
from psycopg.types.range import Range

from fanfold.django.cursor import NamedParameters, Parameters


def adapt(connection: Any, use_tz: bool, zone: Any) -> None:
    """It goes by the type of the parameters, so the guard's repeat of a query is treated alike."""
    django = get_adapters_template(use_tz, zone)
    # The session is in Django's zone, so the driver's quicker loader gives the same aware times.
    names = ["jsonb", "inet", "cidr", *([] if use_tz else ["timestamptz"])]
    oids = [django.types[name].oid for name in names]
    loaders = {oid: django.get_loader(oid, Format.TEXT) for oid in oids}
    ranges = django.get_dumper(Range, psycopg.adapt.PyFormat.TEXT)
    connection.adapters.register_dumper(Range, ranges)

    class Cursor(psycopg.Cursor[Any]):
        def execute(self, query: Any, params: Any = None, **options: Any) -> Self:
            if not isinstance(params, Parameters | NamedParameters):
                return super().execute(query, params, **options)
            for oid, loader in loaders.items():
                self.adapters.register_loader(oid, loader)
            filled = psycopg.ClientCursor(self.connection).mogrify(query, params)
            return super().execute(filled, prepare=False)

    connection.cursor_factory = Cursor
