"""Takes a safeguard out, to show that a check fails without it or to see what it costs."""

from unittest import mock

_TARGETS = {"guard": "fanfold_workers.guard.Guard.check"}
SAFEGUARDS = tuple(_TARGETS)


def without(safeguard):
    return mock.patch(_TARGETS[safeguard], lambda *args, **kwargs: None)


def take_out(safeguard):
    """For the rest of this process."""
    without(safeguard).start()
