"""Takes a safeguard out, to show that a check fails without it or to see what it costs."""

from unittest import mock

# The function to replace, and what it then always returns.
_TARGETS = {
    "guard": ("fanfold_workers.sql.guard.Guard.check", None),
    "wait": ("fanfold_shared.db.writers.open_since", []),  # of a window, for late writers
}
SAFEGUARDS = tuple(_TARGETS)


def without(safeguard):
    target, answer = _TARGETS[safeguard]
    return mock.patch(target, lambda *args, **kwargs: answer)


def take_out(safeguard):
    """For the rest of this process."""
    without(safeguard).start()
