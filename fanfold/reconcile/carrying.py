"""What a run takes over from its job's earlier runs: unmatched rows, ages and explanations."""

import json
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from fanfold.files.engine import Engine
from fanfold.reconcile import plan as plans
from fanfold.reconcile.plan import Plan
from fanfold_shared.model.errors import UsageError
from fanfold_shared.store import reconciling
from fanfold_shared.store.core import Store


class Inheritance(NamedTuple):
    """The first three are CSV files, as `Comparison` takes them."""

    carried: Path
    first_seen: Path
    explained: Path
    is_reread: list[bool]
    is_late: bool  # a later period is compared already, so no run would take over from this one


def inherit(
    store: Store, run_id: int, slot: datetime, plan: Plan, is_periodic: bool, engine: Engine
) -> Inheritance:
    """`is_periodic` says that a side's path or filter depends on the run."""

    def as_csv(rows: Iterable[Sequence[object]]) -> Path:
        with (path := engine.new_path()).open("w", encoding="utf-8", newline="") as file:
            file.writelines(",".join(map(_cell, row)) + "\n" for row in rows)
        return path

    def is_same(other: Plan, side: int) -> bool:
        return (other.labels[side], other.filters[side]) == (plan.labels[side], plan.filters[side])

    def predecessor() -> tuple[int, Plan] | None:
        """A second run of one period starts from where the first did.

        If no earlier run read other sides, then a file's name stays and its content changes.
        """
        latest = None
        for run in earlier:
            if run.scheduled_for < slot and (before := plans.load(store, run.run_id)):
                if not (is_periodic and is_same(before, 0) and is_same(before, 1)):
                    return run.run_id, before
                latest = latest or (run.run_id, before)
        return latest

    explained = reconciling.explained_identities(store, run_id)
    earlier = reconciling.compared_before(store, run_id, slot)
    ages = reconciling.first_seen(store, earlier[0].run_id) if earlier else ()
    carried: Iterable[Sequence[object]] = ()
    is_reread = [False, False]
    if found := predecessor():
        is_reread = [is_same(found[1], side) for side in (0, 1)]
        carried = _unmatched(store, *found, plan, explained)
    is_late = reconciling.has_compared_after(store, run_id, slot)
    return Inheritance(
        as_csv(carried), as_csv(ages), as_csv([it] for it in explained), is_reread, is_late
    )


def _unmatched(
    store: Store, run_id: int, before: Plan, plan: Plan, explained: set[str]
) -> Iterator[list[object]]:
    names = [field.name for field in before.fields]
    for lines in reconciling.read_carried(store, run_id):
        for side, since, identity, values in map(json.loads, lines.split("\n")):
            if identity in explained:
                continue
            if {it.name for it in before.key} != {it.name for it in plan.key}:
                raise UsageError(
                    f"Run {run_id} carries rows forward under another key. Explain them with "
                    "`fanfold explain`, or give the job a new name."
                )
            by_name = dict(zip(names, values, strict=True))
            yield [side, since, *(by_name.get(field.name) for field in plan.fields)]


def _cell(value: object) -> str:
    return "" if value is None else '"' + str(value).replace('"', '""') + '"'
