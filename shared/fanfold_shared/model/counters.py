"""A run's named totals. They are integers or Decimals, and add up exactly."""

import decimal
import threading
from collections.abc import Collection, Mapping
from decimal import Decimal

from fanfold_shared.model import limits
from fanfold_shared.model.errors import UsageError

Amount = int | Decimal
Counters = dict[str, Amount]

# The thread's own context would round sums to 28 digits, or to fewer if a handler changed it.
EXACT = decimal.Context(prec=decimal.MAX_PREC)
_MOST_DIGITS = 1_000
_TOO_LARGE = 10**_MOST_DIGITS


def add_to(counters: Counters, name: str, amount: Amount) -> None:
    before = counters.get(name, 0)
    if isinstance(before, int) and isinstance(amount, int):
        counters[name] = before + amount
    else:
        counters[name] = EXACT.add(before, amount)


def total(*parts: Mapping[str, Amount]) -> Counters:
    counters: Counters = {}
    for part in parts:
        for name, amount in part.items():
            add_to(counters, name, amount)
    return counters


def check_amount(name: str, amount: object) -> None:
    if isinstance(amount, Decimal):
        fits = amount.is_finite() and abs(amount.adjusted()) < _MOST_DIGITS
    else:
        fits = isinstance(amount, int) and abs(amount) < _TOO_LARGE
    if not fits:
        raise UsageError(
            f"ctx.add({name!r}, ...) takes an int or a finite Decimal of under {_MOST_DIGITS} "
            f"digits, and this {type(amount).__name__} is not one. Floats do not add up exactly: "
            "use Decimal(str(value))."
        )


def check_names(names: Collection[str]) -> None:
    if len(names) > limits.COUNTERS:
        raise UsageError(
            f"A run has at most {limits.COUNTERS} counters. Write totals per key to a table "
            "through ctx.db instead."
        )
    for name in names:
        if not isinstance(name, str) or not 0 < len(name) <= limits.NAME_CHARACTERS:
            raise UsageError(
                f"A counter's name is text of 1 to {limits.NAME_CHARACTERS} characters, "
                f"not {name!r:.80}."
            )


class Tally:
    """What one batch has added. Like the batch's writes, it goes back with a savepoint."""

    def __init__(self) -> None:
        self.counters: Counters = {}
        self._saved: dict[str, Counters] = {}
        self._adding = threading.Lock()  # for a handler's own threads

    def add(self, name: str, amount: Amount) -> None:
        check_amount(name, amount)
        with self._adding:
            is_new = name not in self.counters
            add_to(self.counters, name, amount)
            if is_new:
                check_names(self.counters)

    def save(self, savepoint: str) -> None:
        self._saved[savepoint] = self.counters.copy()

    def restore(self, savepoint: str) -> None:
        with self._adding:
            self.counters = self._saved.get(savepoint, self.counters).copy()


class Zeroed(Counters):
    """Counters in which one that nothing was added to reads as 0, as after a run with no rows."""

    def __missing__(self, name: str) -> Amount:
        return 0
