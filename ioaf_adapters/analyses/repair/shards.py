"""Under `torchrun`, lets the ranks that ask for the same repair share its samples.

A program may also repair on one rank alone, or give each rank samples of its own. A collective
operation would then wait for ever. So the ranks first agree through the process group's key-value
store, where waiting for one that never comes does no harm. Each rank writes there which call it is
in. They share the samples only if all are in the same call, and otherwise each works alone.
"""

import os
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

from torch import distributed

from ...reporting import warn

T = TypeVar("T")

_WAIT = 30.0  # A rank waits so many seconds for the others to call too.
_POLL = 0.05  # It looks at the store after every so many seconds.
_SLOWEST_SHARD = timedelta(days=7)
# These are values in the store. The first marks a rank that is in no call, or an undecided call.
_IDLE = b"-"
_SHARED = b"shared"
_ALONE = b"alone"

_calls: Counter[str] = Counter()  # This tells a repeated call from the first one of its name.


@dataclass(frozen=True)
class Shards:
    """A division of the samples into `count` shards, of which this process has shard `number`."""

    number: int = 0
    count: int = 1
    group: Any = None

    def gather(self, value: T) -> list[T]:
        """Send this value to the other ranks, and return the values of all, in their order."""
        values = [value] * self.count
        if self.count > 1:
            distributed.all_gather_object(values, value, self.group)
        return values


def is_distributed() -> bool:
    """Return whether the program has a process group of several ranks."""
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_world_size() > 1
    if "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1":
        warn("each rank repairs all its samples. To share them, call init_process_group() first")
    return False


@contextmanager
def shared(name: str) -> Iterator[Shards]:
    """Yield one shard for each rank if all of them come here with this name, or else one in all."""
    c10d: Any = distributed.distributed_c10d
    store = c10d.PrefixStore("ioaf", c10d._get_default_store())
    rank = distributed.get_rank()
    ranks = distributed.get_world_size()
    _calls[name] += 1
    call = f"{name} {_calls[name]}"
    shards = Shards()
    store.set(f"rank {rank}", call)
    try:
        if _agree_to_share(store, call, ranks):
            # Gloo gathers on the host, which has room for all the points.
            shards = Shards(rank, ranks, distributed.new_group(None, _SLOWEST_SHARD, "gloo"))
        yield shards
    finally:
        store.set(f"rank {rank}", _IDLE.decode())
        if shards.group:
            distributed.destroy_process_group(shards.group)


def _agree_to_share(store: Any, call: str, ranks: int) -> bool:
    """Return whether all ranks are in this call. The first rank that can tell decides for all."""
    deadline = time.monotonic() + _WAIT
    while True:
        decision = _read(store, call)
        if decision != _IDLE:
            return decision == _SHARED
        calls = {_read(store, f"rank {rank}") for rank in range(ranks)}
        other_calls = calls - {call.encode(), _IDLE}
        if calls == {call.encode()}:
            store.compare_set(call, _IDLE, _SHARED)
        elif other_calls or time.monotonic() > deadline:
            store.compare_set(call, _IDLE, _ALONE)
        else:
            time.sleep(_POLL)


def _read(store: Any, key: str) -> bytes:
    """Return the key's value, which starts as `_IDLE`. The store's `get` would wait for one."""
    value: bytes = store.compare_set(key, "", _IDLE)
    return value
