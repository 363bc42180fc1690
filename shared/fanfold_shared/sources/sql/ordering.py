"""Chooses the columns to walk by, so that a page costs the same wherever it lies."""

from collections.abc import Callable, Sequence
from itertools import takewhile

from fanfold_shared.model.errors import UsageError
from fanfold_shared.sources.sql.catalog import Index
from fanfold_shared.sources.sql.layout import Layout
from fanfold_shared.sources.sql.selects import Column

# Up to this many rows, sorting them all for each page does no harm.
SMALL_TABLE = 10_000


def key_columns(
    layout: Layout, by: Sequence[str], pinned: frozenset[str], is_small: Callable[[], bool]
) -> tuple[str, ...]:
    """As much of `by` as can be walked cheaply and safely, then the unique key."""
    usable = steady_columns(layout, by)
    for length in range(len(usable), 0, -1):
        columns = with_unique_key(layout, usable[:length])
        if columns == layout.unique or serving_index(layout, columns, pinned) or is_small():
            return columns
    return layout.unique


def steady_columns(layout: Layout, by: Sequence[str]) -> list[str]:
    """A row whose key changes, or sorts otherwise than it compares, is met twice or never."""
    keys = map(layout.key, by)
    return [key.name for key in keys if key.sorts_exactly and not key.changes_on_update]


def check_grouping(
    layout: Layout, group: Sequence[str], pinned: frozenset[str], is_small: Callable[[], bool]
) -> None:
    """`keep_together` cannot fall back on the primary key, as `by` does."""
    for name in group:
        if layout.key(name).changes_on_update:
            raise UsageError(
                f"keep_together cannot use {name}, which changes when a row is updated. "
                "Group by a column that keeps its value."
            )
        if not layout.key(name).sorts_exactly:
            raise UsageError(
                f"keep_together cannot use {name}, whose type the database does not sort exactly. "
                "Group by a number, a date, a DATETIME or text of up to 255 characters."
            )
    if not serving_index(layout, group, pinned) and not is_small():
        cure = create_index(layout, with_unique_key(layout, group), pinned)
        raise UsageError(
            f"keep_together needs an index on {', '.join(group)}, or every batch would sort more "
            f"than {SMALL_TABLE:,} rows. Run: {cure}"
        )


def check_whole_items(
    layout: Layout, group: Sequence[str], walked: Sequence[str], where: Column | None
) -> None:
    """Walking by a column outside a GROUP BY or DISTINCT repeats items, or splits their sums."""
    if outside := ", ".join(layout.splitting(group, where)):
        raise UsageError(
            f"keep_together cannot use {outside}, which is not in the select's GROUP BY or "
            "DISTINCT, so one item would fall into several groups. Add it there, or group by a "
            "column that is."
        )
    if outside := ", ".join(layout.splitting(walked, where)):
        raise UsageError(
            f"This run is walked by {outside}, which is not in the select's GROUP BY or DISTINCT, "
            "so its items are repeated or partial. Check what it wrote, and start a new run."
        )


def with_unique_key(layout: Layout, columns: Sequence[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys([*columns, *layout.unique]))


def serving_index(layout: Layout, columns: Sequence[str], pinned: frozenset[str]) -> Index | None:
    """An index that gives the rows in this order, narrowed by the most pinned columns."""
    table = layout.columns[columns[0]].table
    if any(layout.columns[name].table is not table for name in columns):
        return None
    constant = {layout.columns[name].name for name in pinned if layout.columns[name].table is table}
    wanted = [layout.key(name).reflected.name for name in columns if name not in pinned]
    serving = [
        index
        for index in layout.key(columns[0]).facts.indexes
        if [name for name in index.columns if name not in constant][: len(wanted)] == wanted
    ]
    return max(
        serving,
        key=lambda index: len(list(takewhile(constant.__contains__, index.columns))),
        default=None,
    )


def index_for_key(layout: Layout, pinned: frozenset[str]) -> str | None:
    """The CREATE INDEX without which each page scans the table that the unique key starts in."""
    first, *_ = keys = list(map(layout.key, layout.unique))
    in_first = takewhile(lambda key: key.table is first.table and key.facts is first.facts, keys)
    leading = [key.name for key in in_first]
    if first.facts.is_view or serving_index(layout, leading, pinned):
        return None
    return create_index(layout, leading, pinned)


def create_index(layout: Layout, columns: Sequence[str], pinned: frozenset[str]) -> str:
    first = layout.key(columns[0])
    names = [
        layout.key(name).reflected.name
        for name in dict.fromkeys([*sorted(pinned), *columns])
        if layout.columns[name].table is first.table
    ]
    table, preparer = first.facts.table, layout.dialect.identifier_preparer
    index = preparer.quote("_".join(["ix", table.name, *names])[:60])
    listed = ", ".join(map(preparer.quote, names))
    return f"CREATE INDEX {index} ON {preparer.format_table(table)} ({listed})"
