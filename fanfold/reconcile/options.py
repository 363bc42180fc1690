"""What users ask to have compared, checked when the job is defined."""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from decimal import Decimal, InvalidOperation
from typing import cast, get_args

from fanfold.files.cells import Type
from fanfold_shared.model.errors import UsageError, unknown

Names = str | Sequence[str]
Gap = Decimal | int | str | timedelta

_MICROSECOND = Decimal("0.000001")


class Options:
    def __init__(
        self,
        key: Names,
        compare: Names | None = None,
        amounts: Names | None = None,
        tolerance: Gap | Mapping[str, Gap] | None = None,
        types: Mapping[str, str] | None = None,
        ignore: Names = (),
        context: Names = (),
        currency: str | None = None,
    ) -> None:
        self.key = _listed(key)
        if not self.key:
            raise UsageError("A reconciliation needs a key: the columns that identify a row.")
        self.compare = None if compare is None else _listed(compare)
        self.amounts = None if amounts is None else _listed(amounts)
        self.ignore, self.context, self.currency = _listed(ignore), _listed(context), currency
        for name in {*(types or {}).values()} - {*get_args(Type)}:
            raise unknown("type", name, get_args(Type))
        self.types = cast(dict[str, Type], dict(types or {}))
        by_name = tolerance if isinstance(tolerance, Mapping) else {}
        self.tolerances = {name: _gap(gap) for name, gap in by_name.items()}
        if isinstance(tolerance, timedelta):
            raise UsageError("Name the column of a tolerance in time: tolerance={'at': ...}.")
        self.for_money = _gap(0 if isinstance(tolerance, Mapping) else tolerance or 0)


def _listed(names: Names) -> list[str]:
    listed = [names] if isinstance(names, str) else list(names)
    if not all(isinstance(name, str) and name for name in listed):
        raise UsageError(f"Name each column with text, not as in {names!r:.80}.")
    return list(dict.fromkeys(listed))


def _gap(given: Gap) -> Decimal:
    if isinstance(given, timedelta):
        given = given // timedelta(microseconds=1) * _MICROSECOND
    try:
        if (gap := Decimal(str(given))).is_finite() and 0 <= gap < 10**12:
            return gap
    except InvalidOperation:
        pass
    raise UsageError(f"A tolerance is a number from 0, such as 0.01, not {given!r:.60}.")
