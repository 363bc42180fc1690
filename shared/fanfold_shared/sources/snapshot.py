"""What a source offers so that a batch overwrites nobody."""

from typing import Protocol


class Snapshot(Protocol):
    """Items as they were read, to tell later whether another writer has changed their rows."""
