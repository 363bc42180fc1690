"""A row as one line of text, key first. Rows whose lines are equal are equal.

The text loses nothing: NULL has a mark of its own, and separators inside values are escaped.
`sql_lines` writes the same text in SQL.
"""

import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import UTC, datetime, tzinfo
from decimal import Decimal, InvalidOperation
from functools import reduce
from operator import itemgetter
from uuid import UUID

from fanfold.reconcile.plan import Plan, Type
from fanfold_shared.model.counters import EXACT

END, BETWEEN, NULL = "\x1e", "\x1f", "\x1b"
ESCAPES = ((NULL, f"{NULL}0"), (BETWEEN, f"{NULL}1"), (END, f"{NULL}2"))

Chunks = Iterable[list[str]]  # lines, some thousands at a time
CHUNK_ROWS = 2000

_BOOLEANS = {"true": "1", "false": "0", "t": "1", "f": "0"}
_LARGEST_EXPONENT = 1000


def escaped(text: str) -> str:
    if not text.isprintable():
        for character, escape in ESCAPES:
            text = text.replace(character, escape)
    return text


def value_of(cell: str) -> str | None:
    if NULL not in cell:
        return cell
    if cell == NULL:
        return None
    for character, escape in reversed(ESCAPES):
        cell = cell.replace(escape, character)
    return cell


def values_of(line: str) -> Sequence[str | None]:
    cells = line.split(BETWEEN)
    return list(map(value_of, cells)) if NULL in line else cells


def keys_of(lines: Iterable[str], plan: Plan) -> Iterator[str]:
    key = re.compile(BETWEEN.join([f"[^{BETWEEN}]*"] * len(plan.key)))
    return map(itemgetter(0), map(key.match, lines))  # type: ignore[arg-type]


def totals_of(lines: Iterable[str], plan: Plan) -> list[Decimal]:
    """The sum of each amount. NULL, NaN and infinity count for nothing."""
    amounts = plan.amounts
    rows = [line.split(BETWEEN) for line in lines] if amounts else []
    columns = ([Decimal(row[place]) for row in rows if row[place] != NULL] for place in amounts)
    return [reduce(EXACT.add, filter(Decimal.is_finite, each), Decimal(0)) for each in columns]


def writer(type_: Type, zone: tzinfo, trims: bool) -> Callable[[str], str]:
    """A function from a value's text to its canonical cell. That raises ValueError on bad text."""
    if type_ == "text":
        return _trimmed if trims else escaped
    if type_ == "number":
        return _number
    if type_ == "uuid":
        return lambda text: str(UUID(text))

    def moment(text: str) -> datetime:
        read = datetime.fromisoformat(text)
        return read if read.tzinfo else read.replace(tzinfo=zone)

    if type_ == "date":
        return lambda text: moment(text).astimezone(zone).date().isoformat()
    return lambda text: _without_zeros(moment(text).astimezone(UTC).isoformat(" ")[:-6])


def _trimmed(text: str) -> str:
    # Saving a file can change how an accent or a space is encoded, so both are normalised.
    if not text.isascii():
        text = unicodedata.normalize("NFC", text).replace("\u00a0", " ")
    return escaped(text.strip().replace("\r\n", "\n")) or NULL


def _number(text: str) -> str:
    try:
        number = Decimal(_BOOLEANS.get(text.lower(), text))
    except InvalidOperation:
        raise ValueError from None
    if "_" in text or abs(number.adjusted()) > _LARGEST_EXPONENT or number.is_snan():
        raise ValueError
    return _without_zeros(f"{number:f}") if number else "0"


def _without_zeros(text: str) -> str:
    return text.rstrip("0").removesuffix(".") if "." in text else text
