"""Measures work on a model in the two units that its time depends on.

A *query* is one row through the model, and a *pass* is one call of the model on a batch of rows. On
a CPU the time goes mostly by queries. On a GPU a small batch takes as long as a full one, so there
it goes by passes.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Cost:
    """So many `queries` in so many `passes`, which were spent or may be spent."""

    queries: int = 0
    passes: int = 0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(self.queries + other.queries, self.passes + other.passes)

    def __sub__(self, other: "Cost") -> "Cost":
        return Cost(self.queries - other.queries, self.passes - other.passes)

    def __mul__(self, factor: float) -> "Cost":
        """Return a multiple or a share, rounded towards zero."""
        return Cost(int(self.queries * factor), int(self.passes * factor))

    def covers(self, other: "Cost") -> bool:
        """Return whether this pays for the other in both units."""
        return self.queries >= other.queries and self.passes >= other.passes

    def at_most(self, other: "Cost") -> "Cost":
        """Return the lower of the two in each unit."""
        return Cost(min(self.queries, other.queries), min(self.passes, other.passes))

    def at_least(self, other: "Cost") -> "Cost":
        """Return the higher of the two in each unit."""
        return Cost(max(self.queries, other.queries), max(self.passes, other.passes))
