"""A Django project inside the test's own process, which can be pointed at any databases."""

from contextlib import closing, contextmanager

import django
import pymysql
import sqlalchemy as sa
from django.conf import settings
from django.db import connections

pymysql.install_as_MySQLdb()
if not settings.configured:
    settings.configure(
        INSTALLED_APPS=[
            *(f"django.contrib.{name}" for name in ("auth", "contenttypes", "sessions")),
            "fanfold.django",
            "tests.with_django.shop",
        ],
        MIDDLEWARE=[
            "django.contrib.sessions.middleware.SessionMiddleware",
            "django.middleware.csrf.CsrfViewMiddleware",
            "django.contrib.auth.middleware.AuthenticationMiddleware",
        ],
        ROOT_URLCONF="tests.with_django.shop.urls",
        ALLOWED_HOSTS=["testserver"],
        SECRET_KEY="for tests",
        DEFAULT_AUTO_FIELD="django.db.models.BigAutoField",
        TIME_ZONE="Europe/Berlin",
        LOGGING_CONFIG=None,
    )
    django.setup()


def entry_for(url):
    """Of DATABASES."""
    url = sa.make_url(url)
    engine = url.get_backend_name().replace("sqlite", "sqlite3")
    parts = {"USER": url.username, "PASSWORD": url.password, "HOST": url.host, "PORT": url.port}
    given = {name: value for name, value in parts.items() if value}
    return {"ENGINE": f"django.db.backends.{engine}", "NAME": url.database, **given}


def point_at(default, **others):
    for each in connections.all(initialized_only=True):
        each.close()
        del connections[each.alias]
    entries = {alias: entry_for(url) for alias, url in {"default": default, **others}.items()}
    connections.settings = connections.configure_settings(entries)


@contextmanager
def app_on(default, **others):
    """A new app, so that each test has its own jobs."""
    from fanfold.django.application import DjangoApp

    point_at(default, **others)
    try:
        with closing(DjangoApp()) as app:
            yield app
    finally:
        connections.close_all()
