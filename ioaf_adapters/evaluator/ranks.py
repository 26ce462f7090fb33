"""Lets the processes of `torchrun` share the work, and tell each other small results.

They talk through the launcher's key-value store. There is no process group, which would make each
repair try to share its own samples.
"""

import json
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..core.progress import Show, part_of

_POLL_SECONDS = 0.1


class Ranks:
    """This process is number `number` of `count`. Without a launcher, it is the only one."""

    def __init__(self) -> None:
        self.number = 0
        self.count = 1
        self._store: Any = None
        if int(os.environ.get("WORLD_SIZE", 1)) > 1 and {"RANK", "MASTER_ADDR"} <= set(os.environ):
            distributed: Any = torch.distributed
            store, self.number, self.count = next(distributed.rendezvous("env://"))
            # The store outlives the processes that `torchrun --max-restarts` replaces.
            attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
            self._store = distributed.PrefixStore(f"ioaf evaluate {attempt}", store)

    @property
    def is_first(self) -> bool:
        """Whether this is the process that speaks to the user, and writes the result."""
        return self.number == 0

    def share(
        self, title: str, jobs: Sequence[int], work: Callable[[int, Show], Any], show: Show
    ) -> list[Any]:
        """Do this rank's part of the jobs, wait for the other ranks, and return every result.

        All ranks must call this with the same `title` and `jobs`. A result is data for JSON.
        """
        own_jobs = jobs[self.number :: self.count]
        results = {}
        for done, job in enumerate(own_jobs):
            results[job] = work(
                job, part_of(show, done / len(own_jobs), (done + 1) / len(own_jobs))
            )
            if self._store:
                self._store.set(f"{title} {job}", json.dumps(results[job]))
        for job in jobs:
            if job not in results:
                results[job] = self._awaited(f"{title} {job}", show)
        return [results[job] for job in jobs]

    def from_first(self, title: str, work: Callable[[], Any]) -> Any:
        """Return on all ranks what `work` gives on the first."""
        (result,) = self.share(title, [0], lambda _job, _show: work(), _show_nothing)
        return result

    def wait_for_all(self, title: str) -> None:
        """Return once every rank has called this. The first rank's process may hold the store."""
        if not self._store:
            return
        self._store.set(f"{title} {self.number}", "null")
        if self.is_first:
            for number in range(self.count):
                self._awaited(f"{title} {number}", _show_nothing)

    def _awaited(self, key: str, show: Show) -> Any:
        """The store's own waiting has a time limit, and cannot be interrupted."""
        while not self._store.check([key]):
            show("waiting for the other ranks", 1.0)
            time.sleep(_POLL_SECONDS)
        return json.loads(self._store.get(key))


def _show_nothing(activity: str, share_done: float) -> None:
    pass
