"""Keeps trained weights and attack results in a benchmark's CACHE folder."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import record
import torch


def cached(folder: str | Path, name: str, make: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Return the entry of this name. If it is not there yet, `make()` gives it.

    The caller's random state is the same afterwards, whether or not the entry had to be made.
    """
    path = Path(folder) / f"{name}.pt"
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        record.fill_cache(path, lambda file: torch.save(make(), file))
    return torch.load(path, weights_only=True)
