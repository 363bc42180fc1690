"""DuckDB's SQL from a cell's text to its value, as statements write them. Ambiguous ones fail.

A value is text too, in one form for each type, so that no digit is lost. A number keeps the
currency that its cell named, as in `-12.50 EUR`. Each expression first tests for the usual
spelling, so that few cells take the long way.
"""

import re
from collections.abc import Callable
from datetime import timezone
from itertools import count
from typing import Literal, NamedTuple

from fanfold.files.currencies import UNIT
from fanfold_shared.schedules.zones import find_zone

Type = Literal["number", "boolean", "date", "timestamp", "time", "uuid", "json", "text"]

EMPTY = ("", "-", "--", "\u2013", "\u2014")  # in a column that is not text

_bindings = count()
_MARK = "\x1f"
_SPACES = " \t\r\n\v\f\x1c\x1d\x1e\x1f\x85\u2002\u2003\u2007\u2009\u202f\u3000\ufeff"
_WIDE = "".join(map(chr, range(0xFF01, 0xFF20))) + "\u2212\u2013\u2019\u00a0\u202f\u2009\uffe5"
_NARROW = "".join(map(chr, range(0x21, 0x40))) + "--'   \u00a5"
_NUMBER = r"^(\D*?)([.,]?\d(?:[\d.,' ]*\d)?[.,]?)(?:[eE]([-+]?\d{1,3}))?(\D*)$"
_CLOCK = r"(\d\d?):?(\d\d)(?::?(\d\d)(?:[.,](\d+))?)? ?([AaPp][Mm])?"
MOMENT = (
    r"^(?:(\d{4})[-/.年](\d\d?)[-/.月](\d\d?)日?|(\d{4})(\d\d)(\d\d))"
    rf"(?:[T ]+{_CLOCK} ?(?:(Z|UTC|GMT)|([-+])(\d\d):?(\d\d)?)?)?$"
)
_CLOCK_PARTS = ["hour", "minute", "second", "fraction", "half"]
_MOMENT_PARTS = ["y", "m", "d", "y8", "m8", "d8", *_CLOCK_PARTS, "utc", "sign", "zh", "zm"]


class Spelling(NamedTuple):
    decimal: str = "."
    doubtful: str = ""  # the marks that could group thousands, or start three decimals
    date_format: str | None = None
    tz: str | None = None


class Blame(NamedTuple):
    """Whose cell it is, for an error."""

    label: str
    column: str

    def fail(self, cell: str, fault: str) -> str:
        start = literal(_MARK.join(["", self.label, self.column, fault, ""]))
        return f"error({start} || left({cell}, 1000) || '{_MARK}')"


class Fault(NamedTuple):
    label: str
    column: str
    fault: str
    value: str

    def message(self, place: str) -> str:
        return f"{place}: {self.value!r:.80} in {self.column!r} {self.fault}."


def literal(value: object) -> str:
    """The value as a string in SQL."""
    return "'" + str(value).replace("'", "''").replace("\0", "' || chr(0) || '") + "'"


def fault_in(message: str) -> Fault | None:
    parts = message.split(_MARK)
    return Fault(parts[1], parts[2], parts[3], parts[4].strip()) if len(parts) > 5 else None


def value(cell: str, type_: Type, spelling: Spelling, blame: Blame) -> str:
    match type_:
        case "number":
            return number(cell, spelling, blame)
        case "boolean":
            return number(cell, spelling, blame, takes_words=True)
        case "date" | "timestamp":
            return moment(cell, type_, spelling, blame.fail(cell, _date_fault(spelling)))
        case "time":
            return time(cell)
        case "uuid":
            fail = blame.fail(cell, "is not a UUID")
            return _filled(cell, lambda it: f"coalesce(try_cast({it} AS UUID)::VARCHAR, {fail})")
    return text(cell)


def let(bound: str, body: Callable[[str], str]) -> str:
    """`body` of a value that is worked out only once."""
    name = f"v{next(_bindings)}"
    return f"list_transform([{bound}], lambda {name}: {body(name)})[1]"


def text(cell: str) -> str:
    """Trimmed and in NFC, without what exports add to keep a leading zero. Empty is NULL."""
    ends = " OR ".join(f"suffix({cell}, chr({code}))" for code in (32, 9, 10))
    return (
        f"CASE WHEN strlen({cell}) = length({cell}) AND {cell} >= '!' AND NOT ({ends} OR "
        f"prefix({cell}, '=') OR prefix({cell}, '`') OR contains({cell}, chr(13))) THEN {cell} "
        f"ELSE nullif({_cleaned(cell)}, '') END"
    )


def _cleaned(cell: str) -> str:
    normal = f"replace(replace(nfc_normalize({cell}), '\u00a0', ' '), chr(13) || chr(10), chr(10))"
    return f"""regexp_replace(trim({normal}, '{_SPACES}'), '^(?:`|="(.*)"$)', '\\1')"""


def _filled(cell: str, read: Callable[[str], str]) -> str:
    """`read` of the cell in plain ASCII signs, or NULL if it stands for nothing."""
    plain = f"ltrim(translate({_cleaned(cell)}, {literal(_WIDE)}, {literal(_NARROW)}), '''')"
    empty = ", ".join(map(literal, EMPTY))
    return let(plain, lambda it: f"CASE WHEN {it} NOT IN ({empty}) THEN {read(it)} END")


def number(cell: str, spelling: Spelling, blame: Blame, takes_words: bool = False) -> str:
    mark = spelling.decimal
    other = "," if mark == "." else "."
    fraction = r"(\d\d?|\d{4,})" if mark in spelling.doubtful else r"\d+"
    # Groups are of three digits, or of two before the last, as in India.
    form = rf"([1-9]\d{{0,2}}([{other}' ]\d{{2,3}})*[{other}' ]\d{{3}}|\d*)([{mark}]\d*)?"
    no_number = blame.fail(cell, "is not a number")
    other_mark = blame.fail(
        cell, f"is not a number. If {other!r} is the decimal mark, set --decimal (decimal=) to it"
    )
    two_ways = blame.fail(cell, "can be read in two ways. Set --decimal (decimal=) to '.' or ','")
    doubtful = literal(rf"[1-9]\d{{0,2}}[{spelling.doubtful or 'x'}]\d{{3}}")

    def from_parts(it: str) -> str:
        around = f"{it}.before || ' ' || {it}.after"
        unit = f"regexp_extract({around}, {literal(UNIT)})"
        sign = f"upper(replace(regexp_replace({around}, {literal(UNIT)}, ''), ' ', ''))"
        digits = f"replace(regexp_replace({it}.body, '[^0-9{mark}]', '', 'g'), ',', '.')"
        return f"""CASE
            WHEN {it}.body = '' THEN {no_number}
            WHEN {it}.power = '' AND regexp_full_match({it}.body, {doubtful}) THEN {two_ways}
            WHEN NOT regexp_full_match({it}.body, {literal(form)}) THEN
                CASE WHEN contains({it}.body, '{other}') THEN {other_mark} ELSE {no_number} END
            ELSE CASE WHEN {sign} IN ('-', '()', 'DR') THEN '-'
                    WHEN {sign} IN ('', '+', 'CR') THEN '' ELSE {no_number} END
                || {shifted(digits, f"coalesce(try_cast({it}.power AS INTEGER), 0)")}
                || rtrim(' ' || {unit}) END"""

    def read(it: str) -> str:
        parts = f"regexp_extract({it}, {literal(_NUMBER)}, ['before', 'body', 'power', 'after'])"
        words = (
            f"WHEN lower({it}) IN ('true', 't', 'yes', 'y') THEN '1' "
            f"WHEN lower({it}) IN ('false', 'f', 'no', 'n') THEN '0' "
        )
        return f"""CASE {words if takes_words else ""}
            WHEN {it} IN ('NaN', 'Infinity', '-Infinity') THEN {it}
            ELSE {let(parts, from_parts)} END"""

    usual = literal(rf"-?(0|[1-9]\d*)([{mark}]{fraction})?")
    plain = cell if mark == "." else f"replace({cell}, ',', '.')"
    return (
        f"CASE WHEN regexp_full_match({cell}, {usual}) THEN {plain} "
        f"WHEN {cell} <> '' THEN {_filled(cell, read)} END"
    )


def shifted(digits: str, places: str) -> str:
    """Digits with no sign and at most one point, times ten to the power of `places`."""
    start = (
        f"{{run: replace({digits}, '.', ''), "
        f"point: length(split_part({digits}, '.', 1)) + {places}}}"
    )

    def placed(it: str) -> str:
        whole = (
            f"left({it}.run, greatest({it}.point, 0)) || repeat('0', {it}.point - length({it}.run))"
        )
        rest = f"repeat('0', -{it}.point) || substr({it}.run, greatest({it}.point, 0) + 1)"
        return f"coalesce(nullif(ltrim({whole}, '0'), ''), '0') || rtrim('.' || {rest}, '.')"

    return let(start, placed)


def without_zeros(number: str) -> str:
    """The one form that equal numbers share. `number` is worked out several times."""
    trimmed = f"rtrim(rtrim({number}, '0'), '.')"
    has_zeros = f"suffix({number}, '0') AND contains({number}, '.')"
    return f"CASE WHEN {has_zeros} THEN {trimmed} ELSE {number} END"


def time(cell: str) -> str:
    """A time of day. What is not one, such as MariaDB's 100:00:00, stays as it is."""

    def read(it: str) -> str:
        parts = f"regexp_extract({it}, {literal(f'^{_CLOCK}$')}, {_CLOCK_PARTS})"
        return f"coalesce(try_cast({let(parts, _clock)} AS TIME)::VARCHAR, {it})"

    return _filled(cell, read)


def _clock(it: str) -> str:
    hour = f"try_cast({it}.hour AS INTEGER)"
    after_noon = f"CASE WHEN lower({it}.half) = 'pm' THEN 12 ELSE 0 END"
    return (
        f"CASE WHEN {it}.half = '' THEN {hour} WHEN {hour} <= 12 THEN {hour} % 12 + {after_noon}"
        f" END || ':' || {it}.minute || ':' || lpad({it}.second, 2, '0')"
        f" || '.' || {it}.fraction || '0'"
    )


def moment(cell: str, type_: Type, spelling: Spelling, otherwise: str) -> str:
    """A date, or an instant in UTC. A date is the one written, unless the side names its zone."""

    def from_parts(it: str) -> str:
        day = f"{it}.y || {it}.y8 || '-' || {it}.m || {it}.m8 || '-' || {it}.d || {it}.d8"
        clock = f"CASE WHEN {it}.hour = '' THEN '00:00:00' ELSE {_clock(it)} END"
        local = f"try_cast({day} || ' ' || {clock} AS TIMESTAMP)"
        minutes = f"({it}.sign || '1')::INT * (('0' || {it}.zh)::INT * 60 + ('0' || {it}.zm)::INT)"
        instant, is_zoned = f"({local} - to_minutes({minutes}))", f"{it}.utc || {it}.sign <> ''"
        if type_ == "timestamp":
            in_utc = let(local, lambda wall: _to_utc(wall, spelling.tz))
            return f"(CASE WHEN {is_zoned} THEN {instant} ELSE {in_utc} END)::VARCHAR"
        moved = _from_utc(instant, spelling.tz) if spelling.tz else local
        return f"(CASE WHEN {is_zoned} THEN {moved} ELSE {local} END)::DATE::VARCHAR"

    def read(it: str) -> str:
        if form := spelling.date_format:
            forms = (
                [form] if re.search("%[HI]", form) else [form, f"{form} %H:%M:%S", f"{form} %H:%M"]
            )
            # Another column may be in the ISO form.
            local = f"try_strptime({it}, [{', '.join(map(literal, forms))}])"
            it = f"coalesce(CASE WHEN year({local}) > 99 THEN {local}::VARCHAR END, {it})"
        parts = f"regexp_extract({it}, {literal(MOMENT)}, {_MOMENT_PARTS})"
        return f"coalesce({let(parts, from_parts)}, {otherwise})"

    long_way = _filled(cell, read)
    if spelling.date_format or (type_ == "timestamp" and spelling.tz not in (None, "UTC")):
        return long_way
    if type_ == "date":
        usual, as_written = (
            f"{cell} LIKE '____-__-__' AND try_cast({cell} AS DATE) IS NOT NULL",
            cell,
        )
    else:
        form = r"'\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d(\.\d+)?Z?'"
        usual = f"regexp_full_match({cell}, {form})"
        as_written = f"coalesce(try_cast({cell} AS TIMESTAMP)::VARCHAR, {otherwise})"
    return f"CASE WHEN {usual} THEN {as_written} WHEN {cell} <> '' THEN {long_way} END"


def _date_fault(spelling: Spelling) -> str:
    if spelling.date_format:
        return f"does not fit the date format {spelling.date_format!r}"
    return "is not a date like 2024-01-31. Set --date-format (date_format=), as in %d/%m/%Y"


def _from_utc(instant: str, tz: str | None) -> str:
    if isinstance(zone := find_zone(tz), timezone):
        return f"({instant} + to_seconds({zone.utcoffset(None).total_seconds()}))"
    return f"timezone({literal(zone)}, timezone('UTC', {instant}))"


def _to_utc(wall: str, tz: str | None) -> str:
    if isinstance(zone := find_zone(tz), timezone):
        return f"({wall} - to_seconds({zone.utcoffset(None).total_seconds()}))"
    # In an hour that repeats, DuckDB takes the second pass. Python and Fanfold take the first.
    late = f"timezone('UTC', timezone({literal(zone)}, {wall}))"
    early = f"({late} - INTERVAL 1 HOUR)"
    return f"CASE WHEN {_from_utc(early, tz)} = {wall} THEN {early} ELSE {late} END"
