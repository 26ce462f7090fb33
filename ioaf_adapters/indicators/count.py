"""An indicator's running total."""

from collections import Counter
from dataclasses import dataclass, field

import torch
from torch import Tensor


@dataclass
class Count:
    """Held on `count` of `of` samples. `gap` says why others could not be looked at.

    A count of one call also has the `rows` that it looked at, with their `flags`.
    """

    count: int = 0
    of: int = 0
    gap: str | None = None
    note: str | None = None
    parts: Counter[str] = field(default_factory=Counter)
    rows: Tensor = field(default_factory=lambda: torch.zeros(0, dtype=torch.long))
    flags: Tensor = field(default_factory=lambda: torch.zeros(0, dtype=torch.bool))

    @classmethod
    def among(cls, flagged: Tensor, looked_at: Tensor | None = None) -> "Count":
        rows, flags = torch.arange(len(flagged)), flagged.cpu()
        if looked_at is not None:
            rows = rows[looked_at.cpu()]
        return cls(int(flags[rows].sum()), len(rows), rows=rows, flags=flags[rows])

    def add(self, other: "Count") -> None:
        self.count += other.count
        self.of += other.of
        self.gap = self.gap or other.gap
        self.note = self.note or other.note
        self.parts.update(other.parts)


def describe_error(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0][:300]
    return f"{type(error).__name__}: {first_line}" if first_line else type(error).__name__
