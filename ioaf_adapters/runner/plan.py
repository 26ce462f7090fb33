"""What `ioaf run` was asked to do. Child processes get it through their environment."""

import os
from dataclasses import asdict, dataclass, field

from ..reporting import Scalar


@dataclass(frozen=True)
class Plan:
    output: str
    command: list[str]  # as the report shows it, since programs log their environment
    examples: str | None = None
    name: str | None = None
    check: bool = False
    fix: bool = False
    cpu: bool = False
    legacy: bool = False
    repair: bool = False
    checks: bool = False
    search: bool = False
    no_probes: bool = False
    pictures: bool = False
    threshold: dict[str, float] = field(default_factory=dict)
    max_samples: int | None = None
    reject: int | None = None
    norm: str | None = None
    eps: float | None = None
    bounds: list[float] | None = None
    watch: list[str] = field(default_factory=list)  # each an absolute path, a colon and a name

    def options(self) -> dict[str, Scalar]:
        """As the report records them."""
        found = asdict(self)
        del found["output"], found["command"], found["examples"], found["check"]
        found["bounds"] = self.bounds and ",".join(f"{each:g}" for each in self.bounds)
        found["watch"] = " ".join(map(os.path.basename, self.watch)) or None
        found["threshold"] = " ".join(f"{name}={it}" for name, it in self.threshold.items()) or None
        return found
