"""This module defines the adversarial examples that an evaluation holds while it is in memory.

They lie close to the user's inputs, so they never go into a report's JSON. `examples_file` and
`proof_file` write them on request. A point is a NumPy array, or an object that becomes one when it
is needed. Samples are known by their keys, so the examples stay right when records are reordered,
merged or joined.
"""

import math
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple


class Example(NamedTuple):
    """The `point` lies within `distance` of its input, and leaves a `robust` share of the passes.

    It is in the units of eps, even if the program normalises its inputs. Its sample's `limits` are
    arrays, for those of "eps", "low", "high", "mask" and "integer" that one number cannot state.
    """

    point: Any
    robust: float
    distance: float
    limits: Mapping[str, Any]

    def beats(self, other: "Example | None") -> bool:
        """Return whether this fools more passes than the other, or as many from nearer."""
        return other is None or (self.robust, self.distance) < (other.robust, other.distance)


@dataclass(frozen=True)
class Examples:
    """These are the examples of one evaluation.

    Attributes:
        best: The strongest example of each sample, which is what a proof holds.
        recovered: The points that we found and the program's attack did not return, as the
            program's own tensors would hold them. `save_examples` writes these.
        has_all_recovered: Whether the memory sufficed for all of those.
        box: The lowest and the highest value that the threat model allows any feature.
        why_no_proof: Why a proof cannot state the task, if it cannot.
        records: For an analysis without records, each sample's "id", "label", "clean" and "robust".
    """

    best: Mapping[Hashable, Example] = field(default_factory=dict)
    recovered: Mapping[Hashable, Any] = field(default_factory=dict)
    has_all_recovered: bool = True
    box: tuple[float, float] = (math.inf, -math.inf)  # Without any sample, it is empty.
    why_no_proof: str | None = None
    records: Mapping[str, list[Any]] = field(default_factory=dict)

    @property
    def bytes(self) -> int:
        """The memory that the arrays take. One that is in several places counts once."""
        arrays = list(self.recovered.values())
        for example in self.best.values():
            arrays += [example.point, *example.limits.values()]
        return sum({id(array): array.nbytes for array in arrays}.values())

    def without_points(self) -> "Examples":
        """Return what is left if the points do not fit into memory."""
        has_all_recovered = self.has_all_recovered and not self.recovered
        return replace(self, best={}, recovered={}, has_all_recovered=has_all_recovered)

    def renamed(self, new_keys: Mapping[Any, Any]) -> "Examples":
        """Return the examples with each sample's key replaced by its new one."""
        return replace(
            self,
            best={new_keys.get(key, key): example for key, example in self.best.items()},
            recovered={new_keys.get(key, key): point for key, point in self.recovered.items()},
        )


def joined(parts: Iterable[Examples | None]) -> Examples | None:
    """Return the examples of all the parts, or None if a part has none, as a loaded one has not."""
    best: dict[Hashable, Example] = {}
    recovered: dict[Hashable, Any] = {}
    whole = Examples(best, recovered)
    for part in parts:
        if part is None:
            return None
        whole = replace(
            whole,
            has_all_recovered=whole.has_all_recovered and part.has_all_recovered,
            box=(min(whole.box[0], part.box[0]), max(whole.box[1], part.box[1])),
            why_no_proof=whole.why_no_proof or part.why_no_proof,
        )
        for key, example in part.best.items():
            if example.beats(best.get(key)):
                best[key] = example
        recovered.update(part.recovered)
    return whole
