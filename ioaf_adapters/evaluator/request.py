"""Holds what `ioaf evaluate` was asked to do, apart from how the model and the data are read."""

from dataclasses import dataclass
from pathlib import Path

from ..evaluation.task import Reject


class Refusal(Exception):
    """The evaluation cannot go on. The message says why, and what to do."""


@dataclass(frozen=True)
class Request:
    """The options of one evaluation. `ioaf evaluate --help` explains them.

    `eps` is in rising order, and `command` is the command line as a report may show it.
    """

    eps: list[float]
    norm: str
    bounds: tuple[float, float] | None
    reject: Reject
    certified: Path | None
    budget: int
    seed: int
    name: str | None
    pictures: bool
    output: Path
    proof: Path | None
    command: list[str]
    chunk_size: int | None
    checks_clean_accuracy: bool
    restart: bool
    progress: bool
