"""What Django does with Fanfold at start-up, and after `manage.py migrate`."""

from typing import Any

from django.apps import AppConfig
from django.db import connections
from django.db.models.signals import post_migrate
from django.utils.module_loading import autodiscover_modules

from fanfold.django import app
from fanfold.django.databases import is_in_memory
from fanfold_shared.store import migrate


class FanfoldConfig(AppConfig):
    name = "fanfold.django"
    label = "fanfold"

    def ready(self) -> None:
        post_migrate.connect(_migrate, sender=self)
        app.deployment  # noqa: B018 - reads the settings, and so reports a mistake at once
        autodiscover_modules("jobs")


def _migrate(using: str, **_: Any) -> None:
    if using != app.alias or is_in_memory(connections.settings[using]):
        return
    database = app.deployment.databases.own
    with database.reading() as connection:
        version = migrate.version_of(connection)
    # Django's older code may be migrating back, and the tables are then left as they are.
    if version in (None, *migrate.KNOWN[:-1]):
        migrate.upgrade(database)
    database.close()
