"""Tells whether a hand-written attack has written into the arrays that held its clean inputs.

`origin` lists each variable that had the clean inputs at the first query. One of them may be the
attack's own copy, which it is free to change. So the inputs count as overwritten only if an
argument of the attack has changed, or if none of the attack's variables still has them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from types import FrameType

from torch import Tensor

from ..core import is_same
from ..core.tensors import count_changed_rows
from .frame_variables import Variable
from .input_candidates import InputGuess, batches_in
from .matching import is_near


@dataclass(frozen=True)
class CleanVariable:
    """The array of this `variable` had the inputs of the `guess` in these `rows`.

    It `is_data_set` if it has further rows.
    """

    variable: Variable
    rows: Tensor
    guess: InputGuess
    is_data_set: bool

    def perturbed(self) -> Tensor | None:
        """Return what those rows hold now, if that is a perturbed copy of what they held."""
        given = self.guess.given
        for _, batch in batches_in([self.variable], given):
            if len(batch) <= int(self.rows.max()):
                return None
            values = batch.detach()[self.rows.to(batch.device)].to(given).reshape(given.shape)
            # A buffer that the program has filled with its next batch is not near.
            if not is_same(values, given) and is_near(values, given):
                return values
        return None


@dataclass(frozen=True)
class Overwrite:
    """Says that so many `samples` of the clean inputs have become these `points`.

    The points are in the model's units. The attack `has_spoiled_callers` inputs if its callers had
    them too, and have no intact copy left.
    """

    points: Tensor
    samples: int
    has_spoiled_callers: bool


def find_overwrite(
    variables: Sequence[CleanVariable], attack: FrameType, callers: Sequence[FrameType]
) -> Overwrite | None:
    """Return what the function in the frame `attack` has written into its inputs, if anything."""
    own = [held for held in variables if held.variable.frame is attack and not held.is_data_set]
    arguments = [held for held in own if held.variable.argument]
    suspects = arguments
    if not arguments and all(held.perturbed() is not None for held in own):
        suspects = own
    for held in suspects:
        values = held.perturbed()
        if values is None:
            continue
        outer = [other for other in variables if other.variable.frame in callers]
        is_spoiled = bool(outer) and all(other.perturbed() is not None for other in outer)
        samples = count_changed_rows(values, held.guess.given)
        return Overwrite(held.guess.space.to_model(values), samples, is_spoiled)
    return None
