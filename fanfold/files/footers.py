"""Tells a total or a note at the end of a file from a row. What could be a payment is a row."""

import re
from collections.abc import Iterable, Sequence
from decimal import Decimal, InvalidOperation

from fanfold.files import guessing

Row = Sequence[str]

_TOTAL = re.compile(
    r"((grand|sub|net|end|gesamt|zwischen)[ -]?)?(total(s|e|es|t)?|totaal|sum(me|ma|a)?|somme|"
    r"gesamt(betrag)?|saldo|solde|razem|toplam|(closing|ending) balance|итого|всего|合计|总计|合計)"
    r"( (?-i:[A-Z]{3})| amount| general| g\u00e9n\u00e9ral)? ?:?",
    re.IGNORECASE,
)


class Footers:
    def __init__(self, names: Row, key_place: int, rows: Sequence[Row], decimal: str) -> None:
        """`rows` are some that are no footer. All rows have a cell for each name."""
        self._key_place, self._decimal = key_place, decimal
        columns = [[row[place] for row in rows if row[place]] for place in range(len(names))]
        self._keys = columns[key_place]
        self._amounts = [
            place
            for place, (name, cells) in enumerate(zip(names, columns, strict=True))
            if place != key_place
            and (guessing.names_money(name) or guessing.could_be_money(name, cells))
        ]

    def is_one(self, row: Row, above: Iterable[Row] = ()) -> bool:
        """`above` are all the rows before it. They are read only if it may be their sum."""
        key = row[self._key_place]
        if _TOTAL.fullmatch(key or next(filter(None, row))):
            return True
        if key and not self._is_label(key):
            return False
        if filled := [place for place in self._amounts if re.search(r"\d", row[place])]:
            return self._is_sum(row, above, filled)
        return len(row) > 1 and (bool(self._amounts and self._keys) or sum(map(bool, row)) == 1)

    def _is_label(self, key: str) -> bool:
        """Whether it lacks the digits that all other keys have, or is the only one with words."""
        keys, words = self._keys, re.compile(r"[\s:]")
        lacks_digits = not re.search(r"\d", key) and all(re.search(r"\d", it) for it in keys)
        return bool(
            keys and (lacks_digits or (words.search(key) and not any(map(words.search, keys))))
        )

    def _is_sum(self, row: Row, above: Iterable[Row], places: list[int]) -> bool:
        """This shows a total in any language. A sum of one row, or of 0, could be chance."""
        sums, count = [Decimal(0)] * len(places), 0
        try:
            for each in above:
                sums = [it + self._number(each[n]) for it, n in zip(sums, places, strict=True)]
                count += 1
            return count > 1 and any(sums) and sums == [self._number(row[n]) for n in places]
        except InvalidOperation:
            return False

    def _number(self, cell: str) -> Decimal:
        digits = re.sub(rf"[^\d{self._decimal}]", "", cell).replace(",", ".")
        return Decimal(digits or 0) * (-1 if re.search(r"[-(\u2212]|DR", cell) else 1)
