"""Reads JSON that a person wrote, so that a Decimal param gets its number digit for digit."""

import json
from decimal import Decimal
from typing import Any


class _Typed(float):
    """A number that remembers its digits. Pydantic makes a Decimal from the `str` of a float."""

    def __init__(self, digits: str) -> None:
        self._digits = digits

    def __str__(self) -> str:
        return self._digits


def loads(text: str | bytes, *, has_model: bool = True) -> Any:
    """With no model to say which numbers are Decimals, one that a float would change is text."""
    return json.loads(text, parse_float=_Typed if has_model else _float_if_exact)


def _float_if_exact(digits: str) -> float | str:
    return float(digits) if Decimal(repr(float(digits))) == Decimal(digits) else digits
