"""Compares the rows that a batch has read with what the database holds now."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fanfold_shared.sources.positions import Frame
from fanfold_shared.sources.sql.layout import Layout
from fanfold_shared.sources.sql.selects import Column


@dataclass
class RowsSnapshot:
    db: str | None
    layout: Layout
    frame: Frame
    where: Column | None
    items: Sequence[Any]
    rows: Sequence[Any]  # one for each item, with its key columns at `places`
    places: Mapping[str, int]
    is_locked: bool  # whether the rows were read FOR UPDATE
