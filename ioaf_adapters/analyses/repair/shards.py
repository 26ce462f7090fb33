"""Under `torchrun`, the ranks that ask for the same repair share its samples."""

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

_WAIT, _POLL = 30.0, 0.05  # seconds, for the other ranks to call too
_SLOWEST_SHARD = timedelta(days=7)
_IDLE, _SHARED, _ALONE = b"-", b"shared", b"alone"
_calls: Counter[str] = Counter()


@dataclass(frozen=True)
class Shards:
    """This process has shard `number` of `count`."""

    number: int = 0
    count: int = 1
    group: Any = None

    def gather(self, own: T) -> list[T]:
        parts = [own] * self.count
        if self.count > 1:
            distributed.all_gather_object(parts, own, self.group)
        return parts


def is_distributed() -> bool:
    """Whether the program has a process group of several ranks."""
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_world_size() > 1
    if "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1":
        warn("each rank repairs all its samples. To share them, call init_process_group() first")
    return False


@contextmanager
def shared(name: str) -> Iterator[Shards]:
    """One shard for each rank, if all of them come here with this name. Otherwise one in all.

    A program may repair on one rank alone, or give each its own samples. So the ranks agree
    through the group's store, where waiting for one that never comes does no harm.
    """
    c10d: Any = distributed.distributed_c10d
    store = c10d.PrefixStore("ioaf", c10d._get_default_store())
    rank, ranks = distributed.get_rank(), distributed.get_world_size()
    _calls[name] += 1
    call, shards = f"{name} {_calls[name]}", Shards()
    store.set(f"rank {rank}", call)
    try:
        if _agree(store, call, ranks):  # on the host, which has room for all the points
            shards = Shards(rank, ranks, distributed.new_group(None, _SLOWEST_SHARD, "gloo"))
        yield shards
    finally:
        store.set(f"rank {rank}", _IDLE.decode())
        if shards.group:
            distributed.destroy_process_group(shards.group)


def _agree(store: Any, call: str, ranks: int) -> bool:
    """The first rank to have seen enough decides for all."""
    deadline = time.monotonic() + _WAIT
    while (decision := store.compare_set(call, "", _IDLE)) == _IDLE:
        calls = {store.compare_set(f"rank {each}", "", _IDLE) for each in range(ranks)}
        if calls == {call.encode()}:
            store.compare_set(call, _IDLE, _SHARED)
        elif calls - {call.encode(), _IDLE} or time.monotonic() > deadline:
            store.compare_set(call, _IDLE, _ALONE)
        else:
            time.sleep(_POLL)
    return decision == _SHARED
