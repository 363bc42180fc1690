"""DuckDB's SQL for the value of each field, and for whether two values count as equal."""

from collections.abc import Mapping
from typing import NamedTuple

from fanfold.files import cells
from fanfold.files.cells import Blame, Spelling, let, literal, without_zeros
from fanfold.files.currencies import CURRENCIES
from fanfold.reconcile.plan import Column, Field, Plan

EXACT_TYPE = "DECIMAL(38, 18)"

_DEBITS = "'d', 'dr', 'db', 'dbit', 'debit', 's', 'soll', 'af', 'out', '-', '支出'"
_CREDITS = "'c', 'cr', 'crdt', 'credit', 'h', 'haben', 'bij', 'in', '+', '收入'"


class Relation(NamedTuple):
    """Rows of one side: what to select from, and the SQL of each field."""

    side: int
    source: str
    values: list[str]


def of_side(
    plan: Plan, side: int, label: str, read: Mapping[str, tuple[str, Spelling]], is_file: bool
) -> list[str]:
    """`read` has the SQL for the text of each of the side's columns, and how it is spelt."""

    def of_column(field: Field, column: Column) -> str:
        cell, spelling = read[column.name]
        blame = Blame(label, column.name)
        if field.type in ("text", "json"):
            if is_file and field.is_key:
                rounded = blame.fail(cell, "was rounded by a spreadsheet. Export the file again")
                return (
                    f"CASE WHEN contains({cell}, '+') AND regexp_full_match({cell}, "
                    rf"'\d([.,]\d+)?E\+\d\d') THEN {rounded} ELSE {cells.text(cell)} END"
                )
            return cells.text(cell) if plan.trims_text else cell
        if column.holds == "float" and field.type == "number":
            return _of_float(cell, field, column, blame)
        if not is_file and column.holds not in ("text", "untyped"):
            return _of_typed(cell, field, column, spelling, blame)
        if field.type == "number" and column.holds == "boolean":
            return cells.value(cell, "boolean", spelling, blame)
        if is_file and field.type == "number" and field.is_key:
            rounded = blame.fail(cell, "was rounded by a spreadsheet. Export the file again")
            number = cells.number(cell, spelling, blame)
            return f"CASE WHEN contains({cell}, 'E+') THEN {rounded} ELSE {number} END"
        if field.has_only_days[side]:
            has_time = blame.fail(cell, "has a time, unlike the first rows. Set --type (types=)")
            day = cells.value(cell, "date", spelling, blame)
            return f"CASE WHEN contains({cell}, ':') THEN {has_time} ELSE {day} END"
        takes_words = field.type == "number" and not field.is_amount and not column.terms
        return cells.value(cell, "boolean" if takes_words else field.type, spelling, blame)

    def of_field(field: Field) -> str:
        if (column := field.columns[side]) is None:
            return "NULL::VARCHAR"
        if not column.terms:
            return of_column(field, column)
        terms = [(sign, of_column(field, each)) for sign, each in column.terms]
        total = _negated(terms[0][1]) if terms[0][0] == "-" else terms[0][1]
        for sign, term in terms[1:]:
            total = _added(total, _negated(term) if sign == "-" else term)
        if column.signed_by:
            total = _signed(
                total, read[column.signed_by.name][0], Blame(label, column.signed_by.name)
            )
        return let(total, lambda it: _shifted(it, column.shift)) if column.shift else total

    return list(map(of_field, plan.fields))


def _of_float(cell: str, field: Field, column: Column, blame: Blame) -> str:
    """The shortest decimal that means the float, which is what was written to it."""
    double = f"try_cast({cell} AS DOUBLE)"
    shortest = f"{double}{'::FLOAT' if column.is_single else ''}::VARCHAR"
    if field.is_amount:  # or the noise of a sum, as in 0.30000000000000004, would be in the totals
        shortest = (
            f"CASE WHEN length(split_part({shortest}, '.', 2)) > 9 "
            f"THEN printf('%.15g', {double}) ELSE {shortest} END"
        )
    is_short = "false" if column.is_single else f"strlen({cell}) < 16"
    written = f"""CASE WHEN {double} IS NULL THEN {cell} WHEN isnan({double}) THEN 'NaN'
        WHEN isinf({double}) THEN CASE WHEN {double} > 0 THEN 'Infinity' ELSE '-Infinity' END
        WHEN {is_short} THEN {cell} ELSE {shortest} END"""
    return let(written, lambda it: cells.number(it, Spelling(), blame))


def _of_typed(cell: str, field: Field, column: Column, spelling: Spelling, blame: Blame) -> str:
    """A server writes its own types in the right form. SQLite's may hold anything."""
    if field.type in ("date", "timestamp"):
        if (
            column.holds == field.type
            and column.is_checked
            and (column.is_zoned or not spelling.tz)
        ):
            return cell
        if column.is_zoned:
            spelling, cell = spelling._replace(tz=spelling.tz or "UTC"), f"({cell} || 'Z')"
        if column.is_checked:  # infinity and the zero date equal only themselves
            return cells.moment(cell, field.type, spelling, f"rtrim({cell}, 'Z')")
    elif column.is_checked and (field.type, column.holds) in _AS_WRITTEN:
        return cell
    return cells.value(cell, field.type, spelling, blame)


_AS_WRITTEN = {
    ("number", "integer"), ("number", "decimal"), ("number", "boolean"), ("uuid", "uuid"),
    ("boolean", "boolean"),
}  # fmt: skip


def figure(number: str) -> str:
    return f"split_part({number}, ' ', 1)"


def unit(number: str) -> str:
    return f"nullif(split_part({number}, ' ', 2), '')"


def _negated(number: str) -> str:
    return let(
        number,
        lambda it: (
            rf"""CASE WHEN prefix({it}, '-') THEN substr({it}, 2)
            WHEN regexp_matches({it}, '[1-9]') THEN '-' || {it} ELSE {it} END"""
        ),
    )


def _added(first: str, second: str) -> str:
    """Most rows fill only one of a debit and a credit."""

    def add(it: str) -> str:
        a, b = f"{it}[1]", f"{it}[2]"
        total = f"({figure(a)}::{EXACT_TYPE} + {figure(b)}::{EXACT_TYPE})::VARCHAR"
        units = f"array_to_string(list_sort(list_distinct([{unit(a)}, {unit(b)}])), '+')"
        return f"""CASE WHEN {a} IS NULL THEN {b} WHEN {b} IS NULL THEN {a}
            ELSE {without_zeros(total)} || rtrim(concat(' ', {units})) END"""

    return let(f"[{first}, {second}]", add)


def _signed(number: str, cell: str, blame: Blame) -> str:
    word = f"lower({cells.text(cell)})"
    fail = blame.fail(f"coalesce({cell}, '')", "says neither debit nor credit, as D and C do")
    return let(
        number,
        lambda it: (
            f"""CASE WHEN {it} IS NULL OR {word} IN ({_CREDITS}) THEN {it}
            WHEN {word} IN ({_DEBITS}) THEN {_negated(f"ltrim({it}, '-')")} ELSE {fail} END"""
        ),
    )


def _shifted(number: str, places: int) -> str:
    digits = cells.shifted(f"ltrim({figure(number)}, '-')", str(places))
    sign = f"CASE WHEN prefix({number}, '-') THEN '-' ELSE '' END"
    return f"{sign} || {digits} || coalesce(' ' || {unit(number)}, '')"


def canonical(field: Field, value: str) -> str:
    """The one form of a value, where there are several, as with 1.5 and 1.50."""
    return without_zeros(value) if field.type in ("number", "boolean") else value


def shown(field: Field, side: int, value: str) -> str:
    """An amount with the decimals that its column has, as in 75.90."""
    if not field.is_amount:
        return value
    if digits := min(field.column(side).digits or 0, 6):
        fraction = f"split_part({value}, '.', 2)"
        padded = f"split_part({value}, '.', 1) || '.' || rpad({fraction}, {digits}, '0')"
        is_short = f"length({fraction}) < {digits} AND regexp_full_match({value}, '[-0-9.]+')"
        return f"CASE WHEN {is_short} THEN {padded} ELSE {value} END"
    return rf"regexp_replace({value}, '(\.\d)( |$)', '\10\2')"


def are_equal(field: Field, a: str, b: str, currencies: tuple[str, str]) -> str:
    """A condition that is never NULL. `currencies` are those of the two rows."""
    near = "false"
    if field.type in ("number", "boolean"):
        near = f"({_near_numbers(field, figure(a), figure(b))}) AND {_agree(a, b, *currencies)}"
    elif field.type in ("date", "timestamp", "time"):
        start = "'2000-01-01 ' || " if field.type == "time" else ""
        x, y = (f"epoch_us(try_cast({start}{each} AS TIMESTAMP))" for each in (a, b))
        near = f"abs({x} - {y}) <= {int(field.tolerance.scaleb(6))}"
        if field.precision is not None:  # the coarser side has rounded or cut its value
            step = 10 ** (6 - field.precision)
            near += f" OR (abs({x} - {y}) < {step} AND ({x} % {step} = 0 OR {y} % {step} = 0))"
    elif field.is_currency:
        near = _same_currency(f"upper({a})", f"upper({b})")
    elif field.type == "json":
        # DuckDB reads a number as a double, so long ones must also be equal as text.
        x, y = (f"list_sort(regexp_extract_all({each}, '[0-9.]{{16,}}'))" for each in (a, b))
        near = f"""CASE WHEN json_valid({a}) AND json_valid({b})
            THEN json_normalize({a}) = json_normalize({b}) AND {x} = {y} END"""
    return f"CASE WHEN {a} IS NOT DISTINCT FROM {b} THEN true ELSE coalesce({near}, false) END"


def _near_numbers(field: Field, a: str, b: str) -> str:
    x, y = (f"regexp_replace({without_zeros(each)}, '^-0$', '0')" for each in (a, b))
    ways = [f"{x} = {y}"]
    if field.tolerance:
        gap = f"try(abs({a}::{EXACT_TYPE} - {b}::{EXACT_TYPE}))"
        ways.append(f"{gap} <= {literal(f'{field.tolerance:f}')}::{EXACT_TYPE}")
    if sum(column.holds == "float" for column in field.columns if column) == 1:
        x, y = (f"try_cast({each} AS DOUBLE)" for each in (a, b))  # within a sum's noise
        ways.append(f"abs({x}) < 1e13 AND abs({x} - {y}) <= least(abs({x}) * 1e-14, 1e-6)")
    return " OR ".join(f"({way})" for way in ways)


def _agree(a: str, b: str, currency_a: str, currency_b: str) -> str:
    """Whether two amounts can be in one currency. `€5` and `5 EUR` can, and `€5` and `$5` not."""
    x, y = f"coalesce({unit(a)}, upper({currency_a}))", f"coalesce({unit(b)}, upper({currency_b}))"
    return f"(coalesce({unit(a)}, {unit(b)}) IS NULL OR coalesce({_same_currency(x, y)}, true))"


def _same_currency(x: str, y: str) -> str:
    pairs = ", ".join(literal(f"{s} {code}") for s, codes in CURRENCIES.items() for code in codes)
    return f"{x} = {y} OR {x} || ' ' || {y} IN ({pairs}) OR {y} || ' ' || {x} IN ({pairs})"
