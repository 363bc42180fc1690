"""What a job runs over, and the walk that reads it and cuts it into shards.

protocol.py says what a kind of source provides, and integers.py is a short example.
contract.py is the other side: what planners and workers get from a walk.
"""

from fanfold_shared.sources.contract import (
    BadParent,
    BatchTransaction,
    Page,
    Piece,
    Position,
    Surroundings,
)
from fanfold_shared.sources.integers import Broadcast, Items, Range
from fanfold_shared.sources.positions import describe
from fanfold_shared.sources.protocol import Source, Survey
from fanfold_shared.sources.sql.source import Rows
from fanfold_shared.sources.walk import Walk

__all__ = [
    "BadParent",
    "BatchTransaction",
    "Broadcast",
    "Items",
    "Page",
    "Piece",
    "Position",
    "Range",
    "Rows",
    "Source",
    "Surroundings",
    "Survey",
    "Walk",
    "describe",
]
