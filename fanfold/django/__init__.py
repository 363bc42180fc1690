"""Fanfold as a Django app. Add "fanfold.django" to INSTALLED_APPS."""

from fanfold.django.application import DjangoApp

app = DjangoApp()

__all__ = ["app"]
