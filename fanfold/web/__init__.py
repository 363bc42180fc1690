"""The dashboard and the JSON API."""

from fanfold.web.application import check_address, create_app, serve

__all__ = ["check_address", "create_app", "serve"]
