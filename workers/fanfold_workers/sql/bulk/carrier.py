"""What each database has to offer, so that many rows travel in one statement."""

from collections.abc import Sequence
from itertools import repeat
from operator import is_
from typing import Any, NamedTuple, Protocol


class Packed(NamedTuple):
    """The values of each slot."""

    texts: list[list[str]]  # as they are written in the statement
    types: list[str]  # SQL that gives them their type, where the text does not


class Carrier(Protocol):
    """Made for one `Template`, and only where one statement does what one for each row would."""

    def pack(self, values: list[list[Any]], driver: Any) -> Packed | None:
        """None if the server would take these values otherwise together than one by one."""

    def send(self, cursor: Any, packed: Packed, values: list[list[Any]]) -> None: ...


def is_constant(values: Sequence[Any]) -> bool:
    """Whether all are one object, as a default or the run's date is."""
    return all(map(is_, values, repeat(values[0])))


def kinds_of(values: Sequence[Any]) -> set[type]:
    return set(map(type, values)) - {type(None)}


def are_exact_as_floats(values: Sequence[Any]) -> bool:
    """Whether the whole numbers among them keep every digit."""
    return all(abs(value) < 10**15 for value in values if type(value) is int)
