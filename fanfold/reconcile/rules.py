"""What users ask to have compared, and how it is matched to the columns that the sides have."""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from decimal import Decimal, InvalidOperation
from typing import cast, get_args

from fanfold.reconcile.files import FileReader, folded
from fanfold.reconcile.plan import Column, Field, Held, Plan, Type
from fanfold.reconcile.tables import TableReader
from fanfold_shared.model.errors import UsageError, unknown

MOST_AMOUNTS = 15  # each amount uses six counters: one for each side and kind of difference

Reader = TableReader | FileReader
Names = str | Sequence[str]
Gap = Decimal | int | str | timedelta

_TYPES: dict[Held, Type] = {
    "integer": "number",
    "decimal": "number",
    "float": "number",
    "boolean": "number",
    "date": "date",
    "timestamp": "timestamp",
    "uuid": "uuid",
}
_MICROSECOND = Decimal("0.000001")


class Rules:
    def __init__(
        self,
        key: Names,
        compare: Names | None,
        amounts: Names | None,
        tolerance: Gap | Mapping[str, Gap] | None,
        types: Mapping[str, str] | None,
    ) -> None:
        self.key = _listed(key)
        if not self.key:
            raise UsageError("A reconciliation needs a key: the columns that identify a row.")
        self._compare = None if compare is None else _listed(compare)
        self._amounts = None if amounts is None else _listed(amounts)
        self._types = dict(types or {})
        for name in {*self._types.values()} - {*get_args(Type)}:
            raise unknown("type", name, get_args(Type))
        by_name = tolerance if isinstance(tolerance, Mapping) else {}
        self._tolerances = {name: _gap(gap) for name, gap in by_name.items()}
        if isinstance(tolerance, timedelta):
            raise UsageError("Name the column of a tolerance in time: tolerance={'at': ...}.")
        self._for_amounts = _gap(0 if isinstance(tolerance, Mapping) else tolerance or 0)

    def plan(self, readers: Sequence[Reader]) -> Plan:
        left, right = sides = [_Columns(reader) for reader in readers]
        key = [(name, (left.find(name), right.find(name))) for name in self.key]
        names = self._compare
        if names is None:
            names = [name for name in left.names() if right.has(name)]
        in_key = [columns[0] for _, columns in key]
        compared: list[tuple[str, tuple[Column, Column]]] = []
        for name in names:
            columns = left.find(name), right.find(name)
            if columns[0] not in in_key and all(columns != other for _, other in compared):
                compared.append((name, columns))
        fields = [self._field(*each, readers, is_key=True) for each in key]
        fields += [self._field(*each, readers, is_key=False) for each in compared]
        left_out = [
            [
                each.name
                for each in side.all
                if all(each != field.columns[place] for field in fields)
            ]
            for place, side in enumerate(sides)
        ]
        if self._compare is None and not compared and all(left_out):
            raise UsageError(
                f"{readers[0].label} and {readers[1].label} share no column but the key. "
                "Pair their columns with --map (columns=), or compare only the key."
            )
        self._check(fields)
        return Plan(
            labels=(readers[0].label, readers[1].label),
            fields=fields,
            left_out=list(dict.fromkeys(left_out[0] + left_out[1])),
            trims_text=any(isinstance(reader, FileReader) for reader in readers),
        )

    def _field(
        self, name: str, columns: tuple[Column, Column], readers: Sequence[Reader], is_key: bool
    ) -> Field:
        holds = {column.holds for column in columns}
        is_amount = not is_key and bool(holds & {"decimal"} or holds == {"float", "untyped"})
        if not is_key and all(isinstance(reader, FileReader) for reader in readers):
            files = cast(Sequence[FileReader], readers)
            is_amount = any(map(FileReader.holds_amounts, files, columns))
        is_number = is_amount or name in (self._amounts or ())
        type_ = cast(Type, self._types.get(name)) or _type_of(name, columns, is_number)
        if self._amounts is not None:
            is_amount = name in self._amounts
        is_amount = is_amount and type_ == "number" and not is_key
        tolerance = self._tolerances.get(name, self._for_amounts if is_amount else Decimal(0))
        digits = {_second_digits(column) for column in columns}
        if type_ == "timestamp" and len(digits) > 1:
            # The less precise column has rounded its values, so allow a gap just under its last
            # digit: under 1 s between DATETIME(0) and DATETIME(6).
            tolerance = max(tolerance, Decimal(1).scaleb(-min(digits)) - _MICROSECOND)
        return Field(
            name=name,
            type=type_,
            columns=columns,
            is_key=is_key,
            is_amount=is_amount,
            tolerance=tolerance,
        )

    def _check(self, fields: list[Field]) -> None:
        compared = {field.name: field for field in fields if not field.is_key}
        for name in self._types.keys() - {field.name for field in fields}:
            raise unknown("column to give a type:", name, [field.name for field in fields])
        for name in [*self._tolerances, *(self._amounts or ())]:
            if name not in compared:
                raise unknown("compared column", name, compared)
            if compared[name].type in ("text", "uuid"):
                raise UsageError(
                    f"{name!r} is compared as text, so it has no tolerance or total. "
                    "Give it another type with --type (types=)."
                )
        amounts = sum(field.is_amount for field in fields)
        if amounts > MOST_AMOUNTS:
            raise UsageError(
                f"At most {MOST_AMOUNTS} columns are totalled, and there are {amounts}. "
                "Choose some with --amounts (amounts=)."
            )
        if self._for_amounts and not amounts:
            raise UsageError("No column is an amount. Name the one that the tolerance is for.")


class _Columns:
    """One side's columns, under the reconciliation's names."""

    def __init__(self, reader: Reader) -> None:
        self.all = reader.describe()
        self._label = reader.label
        self._renamed = reader.side.columns
        for name in self._renamed:
            self.find(name)

    def names(self) -> list[str]:
        ours = {self.find(name).name: name for name in self._renamed}
        taken = set(map(folded, self._renamed))  # a column of such a name is not compared
        return [
            ours.get(column.name, column.name)
            for column in self.all
            if column.name in ours or folded(column.name) not in taken
        ]

    def has(self, name: str) -> bool:
        return folded(name) in map(folded, self.names())

    def find(self, name: str) -> Column:
        renamed = {folded(ours): theirs for ours, theirs in self._renamed.items()}
        name = renamed.get(folded(name), name)
        found = [column for column in self.all if column.name == name]
        found = found or [column for column in self.all if folded(column.name) == folded(name)]
        if not found:
            raise unknown(f"column of {self._label}:", name, [each.name for each in self.all])
        if len(found) > 1:
            raise UsageError(f"{self._label} has two columns named {name!r}. Rename one.")
        return found[0]


def _type_of(name: str, columns: tuple[Column, Column], is_number: bool) -> Type:
    types = {_TYPES[column.holds] for column in columns if column.holds in _TYPES}
    if types == {"date", "timestamp"}:
        return "date"
    if len(types) > 1:
        raise UsageError(
            f"{name!r} is of type {columns[0].holds} on the left and {columns[1].holds} on the "
            "right. Say how to compare them with --type (types=)."
        )
    return types.pop() if types else "number" if is_number else "text"


def _second_digits(column: Column) -> int:
    return column.digits if column.holds == "timestamp" and column.digits is not None else 6


def _listed(names: Names) -> list[str]:
    listed = [names] if isinstance(names, str) else list(names)
    if not all(isinstance(name, str) and name for name in listed):
        raise UsageError(f"Name each column with text, not as in {names!r:.80}.")
    return list(dict.fromkeys(listed))


def _gap(given: Gap) -> Decimal:
    if isinstance(given, timedelta):
        given = given // timedelta(microseconds=1) * _MICROSECOND
    try:
        if (gap := Decimal(str(given))).is_finite() and gap >= 0:
            return gap
    except InvalidOperation:
        pass
    raise UsageError(f"A tolerance is a number from 0, such as 0.01, not {given!r:.60}.")
