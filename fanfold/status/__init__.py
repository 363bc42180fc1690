"""The one read model behind the terminal, the JSON API and the dashboard.

Each view is a function of a `Store`, and gives a bounded answer made of `models`. An unknown run,
job or state is a UsageError.
"""

from fanfold.status.of_fleet import overview, workers
from fanfold.status.of_jobs import job, jobs, unregistered
from fanfold.status.of_runs import failed_rows, run, runs, why
from fanfold.status.of_shards import timeline, tree

__all__ = [
    "failed_rows",
    "job",
    "jobs",
    "overview",
    "run",
    "runs",
    "timeline",
    "tree",
    "unregistered",
    "why",
    "workers",
]
