"""The one read model behind the terminal, the JSON API and the dashboard.

Each view is a function of a `Store`, and gives a bounded answer made of `models`. An unknown run,
job or state is a UsageError.
"""

from fanfold.status.fleet_views import losses, overview, workers
from fanfold.status.job_views import job, jobs, unregistered
from fanfold.status.pace_view import pace
from fanfold.status.run_views import failed_rows, run, runs, timeline, tree, why
from fanfold.status.slot_views import calendar
from fanfold.status.stories import job_events, run_events

__all__ = [
    "calendar",
    "failed_rows",
    "job",
    "job_events",
    "jobs",
    "losses",
    "overview",
    "pace",
    "run",
    "run_events",
    "runs",
    "timeline",
    "tree",
    "unregistered",
    "why",
    "workers",
]
