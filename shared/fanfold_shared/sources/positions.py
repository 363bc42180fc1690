"""A position is a path with one step for each level: a key, and the frame that explains it.

A shorter path, or a prefix of a key, lies past everything under it. So `account 7` comes after
`account 7, order 123`, and stands for the end of that account.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from fanfold_shared.model import codec
from fanfold_shared.sources.contract import Position

Key = tuple[Any, ...]


class StampRange(NamedTuple):
    """The changes that a run over `since=` answers for. None lies below every stamp."""

    is_first: bool
    after: Any
    upto: Any


class Frame(NamedTuple):
    """What gives a level's keys their meaning. A walk adopts it from its bounds."""

    source: str
    columns: tuple[str, ...]
    end: Any  # what stays fixed for the run, such as the highest key when it began
    stamps: StampRange | None = None


class Step(NamedTuple):
    frame: Frame
    key: Key


Path = tuple[Step, ...]


def encode(path: Path) -> str:
    return codec.dumps(
        [
            [frame.source, list(frame.columns), frame.end, list(key), *(frame.stamps or ())]
            for frame, key in path
        ]
    )


def decode(position: Position) -> Path:
    if position is None:
        return ()
    return tuple(
        Step(
            Frame(source, tuple(columns), end, StampRange(*stamps) if stamps else None), tuple(key)
        )
        for source, columns, end, key, *stamps in codec.loads(position)
    )


def first_key(path: Path) -> Key:
    """The outermost key. It is empty where the range is open on that side."""
    return path[0].key if path else ()


def describe(position: Position) -> str:
    """A position for people, such as "carrier='UA', tailnum=NULL". None gives ""."""
    return " / ".join(describe_key(frame.columns, key) for frame, key in decode(position))


def describe_key(columns: Sequence[str], key: Key) -> str:
    return ", ".join(f"{name}={shown(value)}" for name, value in zip(columns, key, strict=False))


def shown(value: Any) -> str:
    if value is None:
        return "NULL"
    text = repr(value) if isinstance(value, str | bytes) else str(value)
    return text if len(text) <= 200 else f"{text[:200]}..."
