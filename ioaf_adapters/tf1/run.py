"""Describes one run of a session, in whichever way the program has asked for it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from .wiring import GraphTensor, Operation


@dataclass(frozen=True)
class Run:
    """One run of a session that has yet to be made.

    `execute(further)` makes it, and returns the values of the `fetches` and of the further tensors.
    A run is not followed if it is partial, or is fed other tensors. We then ask for no others.
    """

    session: Any
    fetches: list[GraphTensor]
    targets: list[Operation]
    feeds: dict[GraphTensor, np.ndarray]
    execute: Callable[[list[GraphTensor]], list[Any]]
    is_followed: bool
