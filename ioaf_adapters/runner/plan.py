"""Holds what `ioaf run` was asked to do.

`cli/run.py` makes the `Plan` from the command line, whose options have the names of its fields.
Child processes get it as JSON through their environment, so every field is plain data.
"""

import os
from dataclasses import asdict, dataclass, field

from ..reporting import Scalar

# A report leaves these fields out of its options, since they do not change what is measured.
_NOT_AMONG_OPTIONS = ("output", "command", "examples", "proof", "check", "no_progress")


@dataclass(frozen=True)
class Plan:
    """The options of one run. `ioaf run --help` explains them."""

    output: str
    # This is the command as the report shows it, with no secret: programs log their environment.
    command: list[str]
    examples: str | None = None
    proof: str | None = None
    name: str | None = None
    check: bool = False
    fix: bool = False
    cpu: bool = False
    legacy: bool = False
    repair: bool = False
    checks: bool = False
    search: bool = False
    no_probes: bool = False
    no_progress: bool = False
    pictures: bool = False
    threshold: dict[str, float] = field(default_factory=dict)
    max_samples: int | None = None
    reject: int | None = None
    margin: str | None = None  # This is an absolute path, a colon and a name.
    ignore_index: int | None = None
    norm: str | None = None
    eps: float | None = None
    bounds: list[float] | None = None
    watch: list[str] = field(default_factory=list)  # Each is an absolute path, a colon and a name.

    def options(self) -> dict[str, Scalar]:
        """Return the options as the report records them, with each list as one text."""
        options = asdict(self)
        for name in _NOT_AMONG_OPTIONS:
            del options[name]
        if self.bounds:
            options["bounds"] = ",".join(f"{edge:g}" for edge in self.bounds)
        options["watch"] = " ".join(map(os.path.basename, self.watch)) or None
        if self.margin:
            options["margin"] = os.path.basename(self.margin)
        thresholds = [f"{name}={value}" for name, value in self.threshold.items()]
        options["threshold"] = " ".join(thresholds) or None
        return options
