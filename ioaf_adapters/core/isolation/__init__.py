"""Lets us query the user's model without the user's program being able to tell.

A query can leave many traces. BatchNorm updates its statistics, a random defence uses up the
program's random numbers, and a hook collects our features. So all our queries run in a block:

    with isolated(state_of(model), seed):
        scores = model(points)

Afterwards the program finds everything as it left it. We do not query a copy of the model, since a
deep copy would miss closures and globals, and a forked process cannot use CUDA.

`block` takes these steps, and undoes them in reverse order:

| step | module |
| --- | --- |
| Signal handlers are held back, and the other threads are noted. | `signals`, `threads` |
| Prints are dropped, and our draws get their own streams. | `silence`, `random_streams` |
| The model walker finds all that the model can reach. | `core/walker` |
| Hooks that only observe are muted. | `hooks` |
| Compiled code runs eagerly, and no pass waits for another process. | `modules` |
| TensorFlow's random operations and traces are kept apart. | `core/frameworks` |
| Files and iterators get stand-ins. | `stand_ins` |
| The state that a query may write is chosen and copied. | `selection`, `sharing`, `snapshot` |
"""

from .block import (
    Isolation,
    before_query,
    current_isolation,
    is_unwatched,
    isolated,
    repeated_draws,
    unwatched,
)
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
    "repeated_draws",
    "stream_positions",
    "unwatched",
]
