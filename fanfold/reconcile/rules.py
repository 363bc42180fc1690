"""Matches what users ask to have compared to the columns that the sides have."""

from collections.abc import Sequence
from decimal import Decimal

from fanfold.files import guessing
from fanfold.files.cells import Type
from fanfold.files.guessing import folded, names_money
from fanfold.reconcile import money
from fanfold.reconcile.columns import Columns, Reader
from fanfold.reconcile.files import FileReader
from fanfold.reconcile.options import Options
from fanfold.reconcile.plan import VERSION, Column, Field, Held, Plan
from fanfold_shared.model.errors import UsageError, unknown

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


def plan_for(options: Options, readers: Sequence[Reader]) -> Plan:
    left, right = sides = [Columns(reader) for reader in readers]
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
    _pair_currencies(options, fields, sides)
    money.refuse_other_currencies(fields, readers, unjudged)
    left_out = [side.unused(fields, place) for place, side in enumerate(sides)]
    if options.compare is None:
        unasked = [[it for it in own if folded(side.our(it)) not in unjudged]
                   for own, side in zip(left_out, sides, strict=True)]  # fmt: skip
        money.refuse_lone_amounts(unasked, readers, fields)
        if all(each.is_key or each.is_context for each in fields) and all(unasked):
            raise UsageError(
                f"{readers[0].label} and {readers[1].label} share no column but the key. "
                "Pair their columns with --map (columns=), or compare only the key."
            )
    _check(options, [field for field in fields if not field.is_context], readers)
    for name in options.context:
        if not any(folded(name) == folded(field.name) for field in fields):
            ours, theirs = (side.find(name) if side.has(name) else None for side in sides)
            fields.append(
                Field(name=name, type="text", columns=(ours, theirs), is_key=False, is_context=True)
            )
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
    days = [False, False]
    if type_ in ("date", "timestamp") and name not in options.types:
        if all(column.holds != "date" for column in pair):
            days = [_has_only_days(*each) for each in zip(pair, readers, strict=True)]
        type_ = "date" if any(days) else type_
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
        has_only_days=(days[0], days[1]),
    )


def _has_only_days(column: Column, reader: Reader) -> bool:
    cells = reader.sample(column) if column.holds in ("text", "untyped") else []
    return bool(cells) and not any(":" in cell for cell in cells)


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


def _pair_currencies(options: Options, fields: list[Field], sides: list[Columns]) -> None:
    """An amount equals only one in the same currency, so that is compared unless it is left out."""
    if options.currency and not any(side.has(options.currency) for side in sides):
        names = [name for side in sides for name in side.names()]
        raise unknown("column for the currency:", options.currency, names)
    has_amounts = any(field.is_amount for field in fields)
    left, right = found = [money.currency_of(side, options.currency) for side in sides]
    if not (name := left or right) or not (has_amounts or options.currency):
        return
    named = {folded(each) for each in found if each}
    if field := next((it for it in fields if folded(it.name) in named), None):
        field.is_currency = True
        return
    is_wanted = named.isdisjoint(map(folded, [*options.ignore, *options.context]))
    ours, theirs = (side.find(it) if it else None for side, it in zip(sides, found, strict=True))
    is_compared = bool(ours and theirs and has_amounts and is_wanted)
    fields.append(
        Field(
            name=name,
            type="text",
            columns=(ours, theirs),
            is_key=False,
            is_context=not is_compared,
            is_currency=True,
        )
    )
