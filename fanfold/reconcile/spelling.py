"""Parses numbers and dates as bank statements write them, and refuses ambiguous ones."""

import re
from collections.abc import Callable
from datetime import datetime

_PLAIN = re.compile(r"-?\d+(\.\d{1,2}|\.\d{4,})?")
_CURRENCY = re.compile(r"[$€£¥₹\uffe5]")
_SIGNED = re.compile(r"\((?P<bracketed>.+)\)|(?P<trailing>.+)-|(?P<sign>[-+]?)(?P<body>.+)")
_GAPS = " '\u2019\u00a0\u202f"
_EXPONENT = re.compile(r"\d(\.\d+)?e[-+]?\d+", re.IGNORECASE)
_YEAR_FIRST = re.compile(r"(\d{4})[-/.年](\d\d?)[-/.月](\d\d?)日?(?!\d)")
_TO_ASCII = {0x2212: "-"} | {wide: chr(wide - 0xFEE0) for wide in range(0xFF01, 0xFF20)}
_WORDS = ("true", "false", "t", "f")


class Unreadable(ValueError):
    """Says what is wrong with a cell, and the cure."""


def number_reader(decimal: str | None, delimiter: str) -> Callable[[str], str]:
    mark = decimal or "."
    other = "," if mark == "." else "."
    # Groups are of three digits, or of two before the last, as in India.
    grouped = rf"[1-9]\d{{0,2}}(?:[{other}{_GAPS}]\d{{2,3}})*[{other}{_GAPS}]\d{{3}}"
    form = re.compile(rf"(?P<whole>{grouped}|\d*)(?:[{mark}](?P<fraction>\d*))?")
    # Files with semicolons often come from countries where 1.234 means 1234.
    ambiguous = re.compile(rf"[1-9]\d{{0,2}}[,{'.' if delimiter == ';' else ''}]\d{{3}}")

    def read(text: str) -> str:
        if (mark == "." and _PLAIN.fullmatch(text)) or text.lower() in _WORDS:
            return text
        signed = _SIGNED.fullmatch(_CURRENCY.sub("", text.translate(_TO_ASCII)).strip())
        if not signed:
            raise Unreadable("is not a number")
        negative = signed["bracketed"] or signed["trailing"]
        sign, body = (
            ("-", negative.strip()) if negative else (signed["sign"], signed["body"].strip())
        )
        if _EXPONENT.fullmatch(body):
            return sign + body
        if decimal is None and ambiguous.fullmatch(body):
            raise Unreadable("can be read in two ways. Set --decimal (decimal=) to '.' or ','")
        if not (parts := form.fullmatch(body)) or not (parts["whole"] or parts["fraction"]):
            cure = f". If {other!r} is the decimal mark, set --decimal (decimal=) to it"
            raise Unreadable(f"is not a number{cure if other in body else ''}")
        whole = "".join(filter(str.isdecimal, parts["whole"]))
        return f"{sign}{whole}.{parts['fraction'] or 0}"

    return read


def moment_reader(date_format: str | None) -> Callable[[str], str]:
    def read(text: str) -> str:
        try:
            if date_format:
                return datetime.strptime(text, date_format).isoformat()  # noqa: DTZ007
        except ValueError:
            if not _YEAR_FIRST.match(text):  # another column may be in that form
                raise Unreadable(f"does not fit the date format {date_format!r}") from None
        if start := _YEAR_FIRST.match(text):
            text = f"{start[1]}-{start[2]:0>2}-{start[3]:0>2}{text[start.end() :]}"
        try:
            return datetime.fromisoformat(text).isoformat()
        except ValueError:
            raise Unreadable(
                "is not a date like 2024-01-31. Set --date-format (date_format=), as in %d/%m/%Y"
            ) from None

    return read


def looks_like_amounts(cells: list[str]) -> bool:
    """Whether a column is of figures, some with a fraction. Codes such as 007 are not."""
    filled = [cell for cell in cells if cell]
    figure = re.compile(rf"[-+(\u2212]?(?!0\d)\d[\d.,{_GAPS}]*[-)]?")
    fraction = re.compile(r"[^.]*\.\d+[-)]?|[^,]*,\d+[-)]?")
    bare = [_CURRENCY.sub("", cell).strip() for cell in filled]
    return all(map(figure.fullmatch, bare)) and any(map(fraction.fullmatch, bare))
