"""Matches what users ask to have compared to the columns that the sides have."""

import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Literal

from fanfold.files import guessing
from fanfold.files.cells import Type
from fanfold.files.guessing import folded, names_money
from fanfold.reconcile.files import FileReader
from fanfold.reconcile.options import Options
from fanfold.reconcile.plan import VERSION, Column, Field, Held, Plan
from fanfold.reconcile.tables import TableReader
from fanfold_shared.model.errors import UsageError, unknown

Reader = TableReader | FileReader
Pair = tuple[Column, Column]

_TYPES: dict[Held, Type] = {
    "integer": "number",
    "decimal": "number",
    "float": "number",
    "boolean": "number",
    "date": "date",
    "timestamp": "timestamp",
    "time": "time",
    "uuid": "uuid",
    "json": "json",
}
_FORMULA = re.compile(
    r"(?P<minus>-\s*)?(?P<terms>.+?)(\s+\*\s+(?P<sign>.+?))?(\s*(?P<by>[/*])\s*1(?P<zeros>0+))?"
)


def plan_for(options: Options, readers: Sequence[Reader]) -> Plan:
    left, right = sides = [_Columns(reader) for reader in readers]
    for name in [*options.ignore, *options.context]:
        if not (left.has(name) or right.has(name)):
            raise unknown("column", name, [*left.names(), *right.names()])
    unjudged = set(map(folded, [*options.ignore, *options.context]))
    names = options.compare
    if names is None:
        names = [name for name in left.names() if right.has(name) and folded(name) not in unjudged]
    fields: list[Field] = []
    for place, name in enumerate([*options.key, *names]):
        pair = left.find(name), right.find(name)
        is_key = place < len(options.key)
        if not any(
            pair[0] == each.columns[0] and (each.is_key or pair[1] == each.columns[1])
            for each in fields
        ):
            fields.append(_field(options, name, pair, readers, is_key))
    left_out = [side.unused(fields, place) for place, side in enumerate(sides)]
    if options.compare is None:
        unasked = [[it for it in own if folded(side.our(it)) not in unjudged]
                   for own, side in zip(left_out, sides, strict=True)]  # fmt: skip
        _refuse_lone_amounts(unasked, readers)
        if all(each.is_key for each in fields) and all(unasked):
            raise UsageError(
                f"{readers[0].label} and {readers[1].label} share no column but the key. "
                "Pair their columns with --map (columns=), or compare only the key."
            )
    _check(options, fields, readers)
    _add_context(options, fields, sides)
    return Plan(
        version=VERSION,
        labels=(readers[0].label, readers[1].label),
        filters=(readers[0].filter, readers[1].filter),
        grouped=(readers[0].side.grouped, readers[1].side.grouped),
        fields=fields,
        left_out=list(dict.fromkeys(each.name for own in left_out for each in own)),
        trims_text=any(isinstance(reader, FileReader) for reader in readers),
    )


def _field(
    options: Options, name: str, pair: Pair, readers: Sequence[Reader], is_key: bool
) -> Field:
    is_listed = name in (options.amounts or ())
    is_worked_out = any(column.terms for column in pair)
    type_ = options.types.get(name) or _declared_type(name, pair)
    if type_ is None and (is_listed or is_worked_out):
        type_ = "number"
    type_ = type_ or _guessed_type(name, pair, readers, is_key, name in options.tolerances)
    if is_worked_out and type_ != "number":
        raise UsageError(f"{name!r} is worked out as an amount, so it cannot be a {type_}.")
    is_amount = is_listed if options.amounts is not None else _is_amount(name, pair)
    is_amount = is_amount and type_ == "number" and not is_key
    # A tolerance that names no column is for money, and not for a rate that is a decimal too.
    is_money = is_amount and (is_listed or any(map(names_money, (name, *(it.name for it in pair)))))
    digits = {_second_digits(*each) for each in zip(pair, readers, strict=True)
              if type_ in ("timestamp", "time")}  # fmt: skip
    return Field(
        name=name,
        type=type_,
        columns=pair,
        is_key=is_key,
        is_amount=is_amount,
        tolerance=options.tolerances.get(name, options.for_money if is_money else Decimal(0)),
        precision=min(digits) if len(digits) > 1 else None,
    )


def _is_amount(name: str, pair: Pair) -> bool:
    """Whether a column of numbers is worth a total, as a rate or an account's number is not."""
    holds = {column.holds for column in pair}
    if guessing.names_measure(name) or guessing.names_label(name) or "boolean" in holds:
        return False
    has_decimals = any(it.holds == "decimal" or it.digits or it.terms for it in pair)
    return has_decimals or names_money(name) or holds in ({"untyped"}, {"float", "untyped"})


def _declared_type(name: str, pair: Pair) -> Type | None:
    types = {_TYPES[column.holds] for column in pair if column.holds in _TYPES}
    if types == {"date", "timestamp"}:
        return "date"
    if len(types) > 1:
        raise UsageError(
            f"{name!r} is of type {pair[0].holds} on the left and {pair[1].holds} on the "
            "right. Say how to compare them with --type (types=)."
        )
    return types.pop() if types else None


def _guessed_type(
    name: str, pair: Pair, readers: Sequence[Reader], is_key: bool, has_tolerance: bool
) -> Type:
    holds = {column.holds for column in pair}
    if "binary" in holds or (is_key and "text" in holds):
        return "text"
    samples = [(it.sample(own), it.date_format) for own, it in zip(pair, readers, strict=True)]
    telling = next((each.name for each in pair if names_money(each.name)), name)
    guess = guessing.type_of(telling, samples, is_key)
    if holds == {"text"}:
        return "json" if guess == "json" else "text"
    if guess == "text" and has_tolerance and all(guessing.are_figures(it) for it, _ in samples):
        return "number"
    return guess


def _second_digits(column: Column, reader: Reader) -> int:
    if column.holds in ("text", "untyped") or isinstance(reader, FileReader):
        return guessing.second_digits(reader.sample(column))
    return 6 if column.digits is None else column.digits


def _refuse_lone_amounts(left_out: list[list[Column]], readers: Sequence[Reader]) -> None:
    left, right = lone = [
        [column.name for column in own if _could_be_money(column, reader)]
        for own, reader in zip(left_out, readers, strict=True)
    ]
    if not (left or right):
        return
    found = " and ".join(
        f"{', '.join(map(repr, names))} of {reader.label}"
        for names, reader in zip(lone, readers, strict=True)
        if names
    )
    mapping = f"{(left or ['COLUMN'])[0]}={(right or ['COLUMN'])[0]}"
    for names, other, option in ((right, left, "--map"), (left, right, "--left-map")):
        credit, debit = (
            next((name for name in names if re.search(words, name, re.IGNORECASE)), None)
            for words in (r"cr[eé]dit|haben|deposit|\bin\b", r"d[eé]bit|soll|withdraw|\bout\b")
        )
        if credit and debit and other:
            mapping = f"{other[0]}={credit} - {debit}"
            break
        option = "--map"
    raise UsageError(
        f"No money may go uncompared, and nothing on the other side pairs with {found}. Pair the "
        f"columns, as in {option} {mapping!r} (columns=), or leave one out on purpose with "
        f"--ignore {(right or left)[-1]!r} (ignore=)."
    )


def _could_be_money(column: Column, reader: Reader) -> bool:
    name = column.name
    if column.holds in ("decimal", "float"):
        return not (guessing.names_measure(name) or guessing.names_label(name))
    if column.holds == "untyped" or (column.holds == "text" and names_money(name)):
        cells = reader.sample(column)  # a Debit column can be empty for many rows
        return guessing.could_be_money(name, cells) if cells else names_money(name)
    return column.holds == "integer" and names_money(name)


def _check(options: Options, fields: list[Field], readers: Sequence[Reader]) -> None:
    compared = {field.name: field for field in fields if not field.is_key}
    for name in options.types.keys() - {field.name for field in fields}:
        raise unknown("column to give a type:", name, [field.name for field in fields])
    for name in [*options.tolerances, *(options.amounts or ())]:
        if name not in compared:
            raise unknown("compared column", name, compared)
        if compared[name].type in ("text", "uuid", "json"):
            raise UsageError(
                f"{name!r} is compared as text, so it has no tolerance or total. "
                "Give it another type with --type (types=)."
            )
    if options.for_money and not any(field.tolerance for field in fields):
        raise UsageError(
            "No column is plainly money. Name the one that the tolerance is for, as in "
            f"--tolerance {next(iter(compared), 'COLUMN')}={options.for_money}."
        )
    if any(it.side.grouped for it in readers) and not any(field.is_amount for field in fields):
        raise UsageError("A grouped side needs an amount to add up. Name it with --amounts.")


def _add_context(options: Options, fields: list[Field], sides: list["_Columns"]) -> None:
    """Add the columns that are shown but not compared. The currency is one, if it is neither."""
    names = [field.name for field in fields] + [name for side in sides for name in side.names()]
    currency = options.currency
    if currency is None and any(field.is_amount for field in fields):
        named = [name for name in names if guessing.names_currency(name)]
        currency = next((it for it in named if len(folded(it).split("_")) == 1), None)
        currency = currency or next(iter(named), None)
    if currency and folded(currency) not in map(folded, names):
        raise unknown("column for the currency:", currency, names)
    for name in [*options.context, *([currency] if currency else [])]:
        if not any(folded(name) == folded(field.name) for field in fields):
            left, right = (side.find(name) if side.has(name) else None for side in sides)
            fields.append(
                Field(name=name, type="text", columns=(left, right), is_key=False, is_context=True)
            )
    for field in fields:
        field.is_currency = folded(field.name) == folded(currency or "")


class _Columns:
    """One side's columns, under the reconciliation's names."""

    def __init__(self, reader: Reader) -> None:
        self._all = reader.describe()
        self._label = reader.label
        self._renamed = reader.side.columns
        self._ours = {self.find(name).name: name for name in self._renamed}

    def our(self, column: Column) -> str:
        return self._ours.get(column.name, column.name)

    def names(self) -> list[str]:
        taken = set(map(folded, self._renamed))  # a column of such a name is not compared
        used = {each.name for name in self._renamed for each in self.find(name).sources}
        own = [
            self.our(column)
            for column in self._all
            if column.name in self._ours
            or not (folded(column.name) in taken or column.name in used)
        ]
        return list(dict.fromkeys([*own, *self._renamed]))

    def has(self, name: str) -> bool:
        return folded(name) in map(folded, self.names())

    def unused(self, fields: list[Field], place: int) -> list[Column]:
        used = {each.name for field in fields for each in field.column(place).sources}
        return [column for column in self._all if column.name not in used]

    def find(self, name: str) -> Column:
        renamed = {folded(ours): theirs for ours, theirs in self._renamed.items()}
        own = renamed.get(folded(name))
        return self._named(name) if own is None else self._named_or_worked_out(own)

    def _named(self, name: str) -> Column:
        found = [column for column in self._all if column.name == name]
        found = found or [column for column in self._all if folded(column.name) == folded(name)]
        if not found:
            raise unknown(f"column of {self._label}:", name, [each.name for each in self._all])
        if len(found) > 1:
            raise UsageError(f"{self._label} has two columns named {name!r}. Rename one.")
        return found[0]

    def _named_or_worked_out(self, text: str) -> Column:
        """A column, or a formula such as `Credit - Debit`, `-Amount` or `cents / 100`."""
        names = {folded(column.name) for column in self._all}
        formula = _FORMULA.fullmatch(text.strip())
        if folded(text) in names or not formula:
            return self._named(text)
        parts = re.split(r"\s+([-+])\s+", formula["terms"])
        if folded(formula["terms"]) in names:
            parts = [formula["terms"]]
        elif len(parts) == 1 and {*map(folded, tight := re.split(r"([-+])", parts[0]))} <= {
            *names,
            "-",
            "+",
        }:
            parts = tight
        signs: list[Literal["+", "-"]] = ["-" if formula["minus"] else "+"]
        signs += ["-" if sign == "-" else "+" for sign in parts[1::2]]
        terms = list(zip(signs, map(self._named, parts[::2]), strict=True))
        return Column(
            name=text,
            holds="untyped",
            terms=terms,
            shift=len(formula["zeros"] or "") * (-1 if formula["by"] == "/" else 1),
            signed_by=self._named(formula["sign"]) if formula["sign"] else None,
        )
