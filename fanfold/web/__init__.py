"""The dashboard and the JSON API."""

from fanfold.web.application import check_address, create_app, serve
from fanfold.web.tokens import User

__all__ = ["User", "check_address", "create_app", "serve"]
