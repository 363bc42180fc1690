"""The app for a process that manage.py did not start: `--app fanfold.django.main:app`."""

import django
from django.apps import apps

from fanfold.django import app

if not apps.ready:
    django.setup()

__all__ = ["app"]
