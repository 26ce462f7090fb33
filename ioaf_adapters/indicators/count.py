"""An indicator's running total."""

from collections import Counter
from dataclasses import dataclass, field

from torch import Tensor


@dataclass
class Count:
    """Held on `count` of `of` samples. `gap` says why others could not be looked at."""

    count: int = 0
    of: int = 0
    gap: str | None = None
    note: str | None = None
    parts: Counter[str] = field(default_factory=Counter)

    @classmethod
    def among(cls, flagged: Tensor) -> "Count":
        return cls(int(flagged.sum()), len(flagged))

    def add(self, other: "Count") -> None:
        self.count += other.count
        self.of += other.of
        self.gap = self.gap or other.gap
        self.note = self.note or other.note
        self.parts.update(other.parts)


def describe_error(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0][:300]
    return f"{type(error).__name__}: {first_line}" if first_line else type(error).__name__
