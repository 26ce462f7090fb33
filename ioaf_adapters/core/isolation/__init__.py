"""Lets us query the user's model without the user's program being able to tell."""

from .block import Isolation, before_query, current_isolation, is_unwatched, isolated, unwatched
from .snapshot import Changes
from .stand_ins import Unrestorable
from .streams import stream_positions

__all__ = [
    "Changes",
    "Isolation",
    "Unrestorable",
    "before_query",
    "current_isolation",
    "is_unwatched",
    "isolated",
    "stream_positions",
    "unwatched",
]
