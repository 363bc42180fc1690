"""Slows the guessing of tokens, with a line for each address.

Delaying only the answers to wrong guesses would not slow a guesser who does not wait for them. So
once an address has guessed wrongly too often, it is the check that waits, right or wrong.
"""

import asyncio
import ipaddress
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from starlette.exceptions import HTTPException

FREE_GUESSES = 10
SECONDS_A_GUESS = 1.0
LONGEST_WAIT = 30.0
_REMEMBERED = 10_000

Found = TypeVar("Found")


class Guesses:
    """Used on one event loop only, so it needs no lock."""

    def __init__(self) -> None:
        self._paid_at: OrderedDict[str, float] = OrderedDict()  # when an address's guesses lapse
        self._trusted: OrderedDict[Hashable, None] = OrderedDict()

    def trust(self, proof: Hashable) -> None:
        """Let it pass the line from now on. It must be something that nobody could guess."""
        _remember(self._trusted, proof, None)

    async def check(
        self, address: str, proof: Hashable, find: Callable[[], Found | None]
    ) -> Found | None:
        """Call `find` in the address's turn. If it finds nothing, that was a wrong guess."""
        if proof in self._trusted:
            return find()
        line, now = _network_of(address), time.monotonic()
        paid_at = max(self._paid_at.get(line, now), now) + SECONDS_A_GUESS
        wait = paid_at - now - FREE_GUESSES * SECONDS_A_GUESS
        if wait > LONGEST_WAIT:
            reason = "Too many wrong tokens have come from your address. Try again in a moment."
            raise HTTPException(429, reason, {"retry-after": f"{SECONDS_A_GUESS:.0f}"})
        _remember(self._paid_at, line, paid_at)
        if wait > 0:
            await asyncio.sleep(wait)
        if (found := find()) is not None and line in self._paid_at:
            self._paid_at[line] -= SECONDS_A_GUESS
        return found


def _remember(recent: OrderedDict[Any, Any], key: Hashable, value: object) -> None:
    recent[key] = value
    recent.move_to_end(key)
    if len(recent) > _REMEMBERED:
        recent.popitem(last=False)


def _network_of(address: str) -> str:
    """With IPv6, one machine has a whole /64 to choose from."""
    try:
        parsed = ipaddress.IPv6Address(address)
    except ValueError:
        return address
    return str(parsed.ipv4_mapped or ipaddress.IPv6Network((int(parsed), 64), strict=False))
