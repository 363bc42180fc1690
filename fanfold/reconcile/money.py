"""Finds the money and its currency among a side's columns, so that none goes uncompared."""

import re
from collections.abc import Callable, Sequence

from fanfold.files import guessing
from fanfold.files.currencies import CURRENCIES, UNIT
from fanfold.files.guessing import folded, names_money
from fanfold.reconcile.columns import Columns, Reader
from fanfold.reconcile.plan import Column, Field
from fanfold_shared.model.errors import UsageError


def currency_of(side: Columns, asked: str | None) -> str | None:
    """The name of the side's column of currencies. A plain `currency` beats a `fee_currency`."""
    if asked and side.has(asked):
        return asked

    def holds_codes(column: Column) -> bool:  # in German, Valuta is a date
        if column.holds in ("text", "untyped"):
            return not any(re.search(r"\d.{3}", cell) for cell in side.reader.sample(column))
        return column.holds == "integer"

    named = (
        it for it in side.names() if guessing.names_currency(it) and holds_codes(side.find(it))
    )
    return min(named, key=lambda name: "_" in folded(name), default=None)


def refuse_other_currencies(
    fields: list[Field], readers: Sequence[Reader], ignored: set[str]
) -> None:
    """A name such as `Amount (USD)` gives a currency, which no comparison of cells would see."""
    currency = next((it for it in fields if it.is_currency), None)
    for field in (it for it in fields if it.is_amount):
        names = [field.column(side).name for side in (0, 1)]
        for side, other in ((0, 1), (1, 0)):
            ours, theirs = _in_name(names[side]), [_in_name(names[other])]
            holder, cure = names[other], "Pair amounts of one currency."
            column = currency and currency.is_context and currency.columns[other]
            if column and column.holds != "integer" and not theirs[0]:
                if folded(column.name) in ignored:
                    continue
                theirs = [_codes(cell.upper()) for cell in set(readers[other].sample(column))]
                holder = column.name
                cure = f"Filter by it, or leave it out with --ignore {holder!r} (ignore=)."
            if ours and (wrong := [it for it in theirs if it and it.isdisjoint(ours)]):
                raise UsageError(
                    f"{names[side]!r} of {readers[side].label} is in another currency than "
                    f"{holder!r} of {readers[other].label}, which has {min(wrong[0])}. {cure}"
                )


def _in_name(name: str) -> set[str]:
    # In lower case only a last word counts, as in `amount_usd`, and not as in `top_up`.
    *words, last = name.split("_")
    return _codes(" ".join([*words, last.upper() if words else last]))


def _codes(text: str) -> set[str]:
    return {code for unit in re.findall(UNIT, text) for code in CURRENCIES.get(unit, [unit])}


def refuse_lone_amounts(
    left_out: list[list[Column]], readers: Sequence[Reader], fields: list[Field]
) -> None:
    def those(test: Callable[[Column, Reader], bool]) -> list[list[str]]:
        sides = zip(left_out, readers, strict=True)
        return [[column.name for column in own if test(column, reader)] for own, reader in sides]

    left, right = those(_could_be_money)
    if not (left or right):
        # With no amount compared, figures on both sides are money under names that nobody listed.
        left, right = those(_holds_figures)
        if not (left and right) or any(field.is_amount for field in fields):
            return
    found = " and ".join(
        f"{', '.join(map(repr, names))} of {reader.label}"
        for names, reader in zip((left, right), readers, strict=True)
        if names
    )
    raise UsageError(
        f"No money may go uncompared, and nothing on the other side pairs with {found}. Pair the "
        f"columns, as in {_mapping(left, right)} (columns=), or leave them out on purpose with "
        f"--ignore {','.join([*left, *right])!r} (ignore=)."
    )


def _mapping(left: list[str], right: list[str]) -> str:
    for names, other, option in ((right, left, "--map"), (left, right, "--left-map")):
        credit, debit = (
            next((name for name in names if re.search(words, name, re.IGNORECASE)), None)
            for words in (r"cr[eé]dit|haben|deposit|\bin\b", r"d[eé]bit|soll|withdraw|\bout\b")
        )
        if credit and debit and other:
            return f"{option} {f'{other[0]}={credit} - {debit}'!r}"
    return f"--map {'='.join((names or ['COLUMN'])[0] for names in (left, right))!r}"


def _could_be_money(column: Column, reader: Reader) -> bool:
    name = column.name
    if column.holds in ("decimal", "float"):
        return not guessing.rules_out_money(name)
    if column.holds == "untyped" or (column.holds == "text" and names_money(name)):
        cells = reader.sample(column)  # a Debit column can be empty for many rows
        return guessing.could_be_money(name, cells) if cells else names_money(name)
    return column.holds == "integer" and names_money(name)


def _holds_figures(column: Column, reader: Reader) -> bool:
    if guessing.names_label(column.name):
        return False
    if column.holds in ("text", "untyped"):
        return guessing.are_figures(reader.sample(column))
    return column.holds in ("integer", "decimal", "float")
