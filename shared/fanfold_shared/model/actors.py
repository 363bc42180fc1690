"""Who asks for a change, from where, and why.

The command line and the dashboard each say so once, for everything that they go on to do.
"""

import getpass
import os
import socket
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import cache
from typing import NamedTuple

from fanfold_shared.model import limits
from fanfold_shared.model.error_text import without_passwords
from fanfold_shared.model.errors import UsageError


class Actor(NamedTuple):
    name: str
    via: str  # such as "the dashboard at 192.0.2.7"
    note: str | None = None
    request: str | None = None  # the same for every repeat of one request over HTTP


_current: ContextVar[Actor | None] = ContextVar("fanfold_actor", default=None)


def current(note: str | None = None) -> Actor:
    """Fit to be stored. Unless somebody has said otherwise, it is this process's user."""
    actor = _current.get() or on_this_machine("Python")
    note = actor.note if note is None else note
    if note is not None and (not isinstance(note, str) or len(note) > limits.LABEL_CHARACTERS):
        raise UsageError(f"A note is text of at most {limits.LABEL_CHARACTERS:,} characters.")
    return actor._replace(
        name=limits.storable(actor.name, limits.NAME_CHARACTERS),
        via=limits.storable(actor.via, limits.NAME_CHARACTERS),
        note=limits.storable(without_passwords(note or "").strip(), limits.LABEL_CHARACTERS)
        or None,
    )


@contextmanager
def acting(actor: Actor) -> Iterator[None]:
    token = _current.set(actor)
    try:
        yield
    finally:
        _current.reset(token)


def noting(note: str | None) -> AbstractContextManager[None]:
    return acting(current(note))


@cache
def on_this_machine(program: str) -> Actor:
    try:
        user = os.environ.get("SUDO_USER") or getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        user = f"uid {os.getuid()}"
    return Actor(user, f"{program} on {socket.gethostname()}")
