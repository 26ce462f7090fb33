"""Lets us query the user's model without the user's program being able to tell."""

from .block import Isolation, before_query, current_isolation, is_unwatched, isolated, unwatched
from .modules import Sharded, refuse_sharded
from .random_streams import stream_positions
from .snapshot import Changes
from .stand_ins import Unrestorable

__all__ = [
    "Changes",
    "Isolation",
    "Sharded",
    "Unrestorable",
    "before_query",
    "current_isolation",
    "is_unwatched",
    "isolated",
    "refuse_sharded",
    "stream_positions",
    "unwatched",
]
