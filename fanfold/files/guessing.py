"""What a column's name and first cells say about it, where nothing declares its type."""

import re
import unicodedata
from collections.abc import Sequence
from datetime import datetime

from fanfold.files.cells import EMPTY, MOMENT, Type
from fanfold.files.currencies import UNIT

Sample = tuple[Sequence[str], str | None]  # the cells that are filled, and the side's date format


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_MONEY = _words(
    "amount amounts amt balance betrag bedrag belopp bel\u00f8p brutto cents charge commission "
    "cost credit credito cr\u00e9dit debit debito deposit deposits discount d\u00e9bit fee fees "
    "geb\u00fchr gross haben importe importo interest kwota money montant monto net netto paid "
    "payout pence refund revenue saldo solde soll subtotal sum summe tax total umsatz valor value "
    "vat withdrawal withdrawals \u0441\u0443\u043c\u043c\u0430"
)
_MEASURES = _words(
    "count fx kurs pct percent percentage price qty quantity rate ratio shares units weight"
)
_LABELS = _words(
    "acct account at by center centre code date day id iban key konto name no nr number ref "
    "reference status time type version"
)
_CURRENCY = _words("ccy cur curr currency devise divisa moeda moneda valuta waehrung w\u00e4hrung")
_DECORATION = re.compile(rf"{UNIT}|\b[A-Z]{{3}}\b|(?i:[CD]R)\b|^[`'=]|[\"\s]")
_FIGURE = re.compile(r"[-+(\u2212]?(\d[\d.,'\u2019]*|[.,]\d+)([eE][-+]?\d+)?[-)]?")
_WITH_FRACTION = re.compile(r"[-+(\u2212]?(?!0\d)([^.]*\.\d+|[^,]*,\d+)[-)]?")
_QUANTITY = re.compile(r"^[-+(\u2212]|-$|\d[,']\d{3}\.\d|\d\.\d{3},\d")
_YEAR_FIRST = re.compile(r"\d{4}([-/.])\d\d?\1\d\d?(?!\d|\.\d)|\d{4}年")
# With the year last, in eight digits, or as a spreadsheet's count of days
_OTHER_DATE = re.compile(r"\d\d?([-/. ])(\d\d?|[^\W\d]{3,9})\1\d{2,4}(?!\d|\.\d)|(\d{8}|\d{5})$")
_FORMS: dict[Type, re.Pattern[str]] = {
    "time": re.compile(r"\d\d?:\d\d(:\d\d(\.\d+)?)?( ?[AP]M)?", re.IGNORECASE),
    "uuid": re.compile(r"\{?[\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12}\}?", re.IGNORECASE),
    "json": re.compile(r'\{\s*(".*)?\}|\[.*\]', re.DOTALL),
}
_TRUTHS = _words("true false yes no y n t f")


def folded(name: str) -> str:
    """Names match whatever their case, and with spaces for underscores."""
    return re.sub(r"[\s_]+", "_", unicodedata.normalize("NFKC", name).strip().casefold())


def _words_in(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", folded(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)))


def names_label(name: str) -> bool:
    """As `account` and `fee_code` do, and `account_balance` does not."""
    return bool(_LABELS.intersection(_words_in(name)[-1:]))


def names_measure(name: str) -> bool:
    return not _MEASURES.isdisjoint(_words_in(name)) and not names_label(name)


def names_money(name: str) -> bool:
    is_money = not _MONEY.isdisjoint(_words_in(name)) or re.search("金额|金額|余额|betrag", name)
    return bool(is_money) and not (names_label(name) or names_measure(name) or names_currency(name))


def rules_out_money(name: str) -> bool:
    """As `account` and `tax_rate` do, and `fx_amount` and `unit_price` do not."""
    ends_in_money = (_MONEY | {"price"}).intersection(_words_in(name)[-1:])
    return (names_label(name) or names_measure(name)) and not ends_in_money


def names_currency(name: str) -> bool:
    words = [word for word in _words_in(name) if word not in ("code", "iso")]
    return name in ("币种", "通貨") or bool(_CURRENCY.intersection(words[-1:]))


def _bare(cells: Sequence[str]) -> list[str]:
    normal = (unicodedata.normalize("NFKC", cell) for cell in cells)
    return [_DECORATION.sub("", cell) for cell in normal if cell not in EMPTY]


def are_figures(cells: Sequence[str]) -> bool:
    return bool(bare := _bare(cells)) and all(map(_FIGURE.fullmatch, bare))


def could_be_money(name: str, cells: Sequence[str]) -> bool:
    if names_money(name):
        return any(map(_FIGURE.fullmatch, _bare(cells)))
    if rules_out_money(name) or not are_figures(cells):
        return False
    return any(map(_WITH_FRACTION.fullmatch, _bare(cells))) or _are_quantities(cells)


def _are_quantities(cells: Sequence[str]) -> bool:
    """Whether figures show what no account number has: a sign, a currency or grouped digits."""
    has_unit = any(re.search(UNIT, cell) and re.search(r"[.,]\d|[^\w\s-]", cell) for cell in cells)
    return are_figures(cells) and (has_unit or any(map(_QUANTITY.search, _bare(cells))))


def shows_point(cells: Sequence[str]) -> bool:
    """Whether some cell proves that a point is the decimal mark, as 12.50 does and 1.250 not."""
    return any(re.search(r"\.(\d\d?|\d{4,})\D*$|(?<![\d.])(0|\d{4,})\.\d", cell) for cell in cells)


def type_of(name: str, samples: Sequence[Sample], is_key: bool = False) -> Type:
    """The type of columns of text. In doubt it is text, under which 4000.10 is not 4000.1."""
    filled = [
        (own, form) for cells, form in samples if (own := [c for c in cells if c not in EMPTY])
    ]
    cells = [cell for own, _ in filled for cell in own]
    if not filled:
        return "number" if names_money(name) and not is_key else "text"
    readable = [all(_is_date(cell, form) for cell in own) for own, form in filled]
    if any(readable) and all(
        is_read or all(_YEAR_FIRST.match(cell) or _OTHER_DATE.match(cell) for cell in own)
        for is_read, (own, _) in zip(readable, filled, strict=True)
    ):
        has_times = all(any(":" in cell for cell in own) for own, _ in filled)
        return "timestamp" if has_times else "date"
    for type_, form in _FORMS.items():
        if all(map(form.fullmatch, cells)) and not (is_key and type_ == "json"):
            return type_
    if is_key or names_label(name):
        return "text"
    if {cell.lower() for cell in cells} <= _TRUTHS:
        return "boolean"
    if names_money(name) or names_measure(name):
        return "number" if any(are_figures(own) for own, _ in filled) else "text"
    return "number" if are_figures(cells) and _are_quantities(cells) else "text"


def _is_date(cell: str, date_format: str | None) -> bool:
    for text in (cell, cell.rpartition(" ")[0]) if date_format else ():
        try:
            return bool(datetime.strptime(text, date_format or ""))  # noqa: DTZ007
        except (ValueError, re.error):
            pass
    # A time needs its colon, or the invoice number `2024-01-31 0017` would be only a day.
    is_whole = ":" in cell or not re.search("[T ]", cell)
    return bool(_YEAR_FIRST.match(cell) and re.match(MOMENT, cell) and is_whole)


def second_digits(cells: Sequence[str]) -> int:
    """The precision of the times in these cells: seconds, milliseconds or microseconds."""
    most = max(
        (len(it[1]) for cell in cells if (it := re.search(r":\d\d[.,](\d+)", cell))), default=0
    )
    return 0 if not most else 3 if most <= 3 else 6
