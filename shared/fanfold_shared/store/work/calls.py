"""Where the processes that make a run's calls add up their figures, and share a ceiling."""

from collections.abc import Callable

from sqlalchemy import select

from fanfold_shared.model.call_figures import CallFigures, Counts, InProcess
from fanfold_shared.model.rows import ClaimRow
from fanfold_shared.store import registry
from fanfold_shared.store.core import Store
from fanfold_shared.store.schema import nodes, runs
from fanfold_shared.store.work import settle


def report(
    store: Store,
    row: ClaimRow,
    node: str,
    added: Counts,
    own_figures: Callable[[list[int]], InProcess | None],
) -> None:
    """`own_figures` gets the shares that others hold, in any run of the job. None lets go."""
    of_job = select(runs.c.id, runs.c.calls).where(
        runs.c.job_id == row.job_id, runs.c.state.in_(("running", "paused"))
    )
    with store.change() as change:
        registry.lock(change, row.job_id)
        stored = {run.id: run.calls for run in change.execute(of_job)}
        if row.run_id not in stored:
            stored[row.run_id] = settle.read_run(change, row.run_id).calls
        alive = set(change.execute(select(nodes.c.id).filter_by(namespace=row.namespace)).scalars())
        by_run = {run_id: CallFigures.of(calls, alive) for run_id, calls in stored.items()}
        figures = by_run[row.run_id]
        figures.processes.pop(node, None)
        others = [each.share for run in by_run.values() for each in run.processes.values()]
        if own := own_figures(others):
            figures.processes[node] = own
        figures.counts = figures.counts.plus(added)
        settle.write_run(change, row.run_id, calls=figures.to_store())
