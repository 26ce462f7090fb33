"""Finds the goal of a hand-written attack on a model that is no classifier.

Such a model's *queries*, which are its forward passes, have an `output` and no class scores. What
that output is judged against lies in one of the program's variables, and `origin` lists each
`SampleVariable` that has an entry for every sample.

- A stated margin gets the variable that is named like its second parameter. Without one, it gets
  nothing if it needs nothing, or else the only candidate that it accepts.
- A segmentation's masks are the candidate with a label for each pixel that came with the inputs.
  If the loss does not show the output to be class scores, as a Dice loss does not, the model must
  also predict those masks.
- In any other case we cannot judge the attack, and say why.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core import (
    CPU,
    BadMargin,
    Criterion,
    References,
    Segmentation,
    StatedMargin,
    as_tensor,
    row_numbers,
    unwatched,
)
from ..core.goals import Unjudged, goal_under
from ..core.goals.segmentation import as_masks, pixel_scores_in
from ..core.references import copied, map_tensors
from ..core.sample_identity import digests_of
from ..evaluation.options import Options
from .frame_variables import Variable
from .matching import MatchedRows
from .observing.query import Query

_AGREEING_SHARE = 0.5  # of the pixels, for masks to be the true ones

_NO_Y = (
    "we could not tell which variable is the margin's y: {}. Name the margin's second parameter "
    "after the attack's variable that holds it"
)
_NO_MASKS = (
    "the model seems to be a segmentation, and we found no masks of labels among the attack's "
    "variables. Pass them to its function, or say what a success is with margin="
)
_TARGETED = (
    "the attack seems to aim at other masks than the true ones, and we judge only untargeted "
    "segmentations. Say what a success is with margin="
)


@dataclass(frozen=True)
class SampleVariable:
    """A variable whose `rows`, or all of whose entries, belong to the attack's samples."""

    variable: Variable
    rows: Tensor | None
    length: int

    def references(self) -> References:
        value = self.variable.value
        if self.rows is None:
            return References.of(value, self.length)
        if isinstance(value, Tensor):  # A whole data set is not copied.
            return References.of(value[self.rows.to(value.device)], len(self.rows))
        return References.of(value, self.length).select(self.rows)


@dataclass(frozen=True)
class OtherGoal:
    """Says how an attack's outputs are judged, and what we `inferred` to do so.

    If they cannot be judged, the criterion is `Unjudged`, and `why_unjudged` may say why. If
    the user's margin is at fault, its `error` does.
    """

    criterion: Criterion
    references: References
    inferred: str = ""
    why_unjudged: str | None = None
    error: BadMargin | None = None

    @classmethod
    def unjudged(cls, why: str | None = None) -> "OtherGoal":
        return cls(Unjudged(), References(None), why_unjudged=why)

    @property
    def is_unjudged(self) -> bool:
        return isinstance(self.criterion, Unjudged)

    def scores_of(self, copies: Sequence[MatchedRows]) -> Tensor:
        """Return the table for a whole query, some of whose rows are `copies` of the samples."""
        query = copies[0].query
        samples = torch.zeros(len(query.points), dtype=torch.long, device=CPU)
        for matched in copies:
            rows = matched.of_query(row_numbers(len(samples)).to(query.points.device)).cpu()
            if matched.samples is None:
                samples[rows] = row_numbers(len(rows))
            else:
                samples[rows] = matched.samples.cpu()
        with torch.no_grad():
            scores = self.criterion(query.output, self.references.select(samples), len(samples))
        return scores.to(query.points.device)


def candidates(
    variables: Sequence[Variable], rows_by_length: Mapping[int, Tensor], count: int
) -> list[SampleVariable]:
    """List the variables with an entry for each of `count` samples, or for each of a data set."""
    listed = []
    for variable in variables:
        length = _length_of(variable.value)
        if length is None:
            continue
        if length in rows_by_length:
            listed.append(SampleVariable(variable, rows_by_length[length], length))
        elif length == count:
            listed.append(SampleVariable(variable, None, count))
    return listed


def _length_of(value: Any) -> int | None:
    """Return the number of samples that a variable may cover, without running any of its code."""
    if issubclass(type(value), Tensor) or type(value) is np.ndarray:
        return len(value) if value.ndim else None
    if type(value) is list:
        return len(value)
    if type(value) is dict and value:
        return _length_of(next(iter(value.values())))
    if type(value) is tuple and value:
        return _length_of(value[0]) or len(value)
    return None


def choose(
    options: Options,
    listed: Sequence[SampleVariable],
    step: tuple[MatchedRows, MatchedRows],
    attack: FrameType,
) -> OtherGoal:
    """Return the goal of the attack in this frame, given its first query and the next."""
    first = step[0]
    groups = _likeliest_first(listed, attack)
    with unwatched():
        if options.margin:
            try:
                return _under_margin(options.margin, groups, first)
            except BadMargin as error:
                return replace(OtherGoal.unjudged(), error=error)
        if first.query.output is not None:
            goal = _on_masks(options.ignore_index, groups, step)
            if first.query.uses.by_pixel or (not goal.is_unjudged and _is_predicted(goal, first)):
                return goal
    return OtherGoal.unjudged()


def _likeliest_first(
    listed: Sequence[SampleVariable], attack: FrameType
) -> list[list[SampleVariable]]:
    """Group them into the attack's arguments, the parts of a loader's batch, and all others."""
    groups: list[list[SampleVariable]] = [[], [], []]
    for candidate in listed:
        variable = candidate.variable
        if variable.frame is attack and variable.argument:
            groups[0].append(candidate)
        elif variable.frame is None:
            groups[1].append(candidate)
        else:
            groups[2].append(candidate)
    return groups


def _under_margin(
    margin: Callable[[Any, Any], Any], groups: list[list[SampleVariable]], first: MatchedRows
) -> OtherGoal:
    criterion = StatedMargin(margin)
    parameter = _second_parameter(margin)
    for candidate in (*groups[0], *groups[2]):
        if candidate.variable.name == parameter:
            return OtherGoal(criterion, candidate.references())
    if _refusal(margin, References(None), first) is None:
        return OtherGoal(criterion, References(None))
    refusals = []
    for group in groups:
        accepted: dict[str, tuple[SampleVariable, References]] = {}
        for candidate in group:
            if _is_like_inputs(candidate, first.query):
                continue
            with suppress(ValueError):
                references = candidate.references()
                refusal = _refusal(margin, references, first)
                if refusal is None:
                    accepted.setdefault(str(digests_of(references)), (candidate, references))
                else:
                    refusals.append(f"with `{candidate.variable.name}`, {refusal}")
        names = [f"`{candidate.variable.name}`" for candidate, _ in accepted.values()]
        if len(accepted) == 1:
            ((_, references),) = accepted.values()
            return OtherGoal(criterion, references, inferred=f"that y is {names[0]}")
        if accepted:
            return OtherGoal.unjudged(_NO_Y.format(f"it accepts {' and '.join(names)}"))
    if refusals:
        raise BadMargin(_NO_Y.format(f"none is named `{parameter}`, and {refusals[0]}"))
    return OtherGoal.unjudged(_NO_Y.format("none has an entry for each sample"))


def _second_parameter(margin: Callable[..., Any]) -> str:
    with suppress(ValueError, IndexError):
        return list(inspect.signature(margin).parameters)[1]
    return "y"


def _is_like_inputs(candidate: SampleVariable, query: Query) -> bool:
    value = candidate.variable.value
    return getattr(value, "shape", ())[1:] == query.points.shape[1:]


def _refusal(
    margin: Callable[[Any, Any], Any], references: References, first: MatchedRows
) -> str | None:
    """Return why the margin does not take these references, or None if it does.

    We try them on the host, since a wrong index on a GPU would end the program's use of it.
    """
    query = first.query
    output = copied(map_tensors(Tensor.cpu, query.output))
    trial = OtherGoal(StatedMargin(margin), references)
    try:
        trial.scores_of([first.with_output(output)])
    except BadMargin as error:
        return str(error)
    return None


def _on_masks(
    stated: int | None, groups: list[list[SampleVariable]], step: tuple[MatchedRows, MatchedRows]
) -> OtherGoal:
    first, then = step
    uses = first.query.uses
    ignore_index = uses.ignore_index if stated is None else stated
    for group in groups:
        goals = []
        for candidate in group:
            masks = _masks_in(candidate, first.query)
            if masks is not None:
                inferred = f"that the masks are `{candidate.variable.name}`"
                goals.append(OtherGoal(Segmentation(ignore_index), References(masks), inferred))
        if goals:
            goal = max(goals, key=lambda goal: _likelihood(goal, first))
            return OtherGoal.unjudged(_TARGETED) if _is_targeted(goal, first, then) else goal
    return OtherGoal.unjudged(_NO_MASKS)


def _masks_in(candidate: SampleVariable, query: Query) -> Tensor | None:
    """Return the candidate's values, if they are a label for each pixel of the query's output."""
    value = candidate.variable.value
    if not isinstance(value, Tensor | np.ndarray) or value.ndim < 2:
        return None
    if getattr(value, "requires_grad", False) or str(value.dtype).startswith(("<", "object")):
        return None
    masks = as_masks(candidate.references().y)
    if masks is None:
        return None
    try:
        scores = pixel_scores_in(query.output, torch.Size([len(query.points), *masks.shape[1:]]))
    except ValueError:
        return None
    # Flags of valid or right pixels are no labels, unless the model has only two classes.
    first_row = as_tensor(value[:1])
    is_integer = not first_row.is_floating_point() and first_row.dtype != torch.bool
    if not is_integer and scores.shape[1] > 2 and int(masks.max()) <= 1:
        return None
    is_filled_in = not candidate.variable.argument and masks.min() == masks.max()
    return None if is_filled_in else masks  # A detector's loss may make a map of zeros to aim at.


def _accuracy(goal: OtherGoal, matched: MatchedRows) -> float:
    scores = matched.of_query(goal.scores_of([matched]))
    ranks = goal_under(goal.criterion, scores).rank(scores)
    return float(ranks.clamp(0, 1).mean())


def _likelihood(goal: OtherGoal, first: MatchedRows) -> tuple[bool, float]:
    """True masks agree well with the model, and its own predictions agree entirely."""
    accuracy = _accuracy(goal, first)
    return accuracy < 1, accuracy


def _is_predicted(goal: OtherGoal, first: MatchedRows) -> bool:
    """Return whether the model predicts these masks, which might otherwise only mark a patch.

    It must get most pixels right, and find two classes at least twice as often as chance would.
    """
    criterion = goal.criterion
    assert isinstance(criterion, Segmentation)
    masks = first.of_samples(goal.references.y)
    if torch.equal(masks.flatten().to(first.points), first.points.flatten().round()):
        return False  # The model only reconstructs its inputs.
    scores = first.of_query(goal.scores_of([first]))
    labelled, right, _ = criterion.counts(scores, References(masks)).sum(0)
    is_found = right > min(_AGREEING_SHARE, 2 / criterion.classes) * labelled
    return bool(right.sum() > _AGREEING_SHARE * labelled.sum() and is_found.sum() >= 2)


def _is_targeted(goal: OtherGoal, first: MatchedRows, then: MatchedRows) -> bool:
    """Return whether the loss takes other masks than these, or the attack approaches these."""
    masks = first.of_samples(goal.references.y)
    uses = first.query.uses
    if uses.pixel_labels is not None and uses.pixel_labels.numel() == masks.numel():
        loss_labels = uses.pixel_labels.reshape(masks.shape).to(masks)
        # The uncounted label is the highest, and a loss may have put some class in its place.
        is_compared = (loss_labels == masks) | (masks < masks.max())
        if (loss_labels == masks)[is_compared].float().mean() < _AGREEING_SHARE:
            return True
    if then.query.output is None or then.query.output is first.query.output:
        return False
    before = _accuracy(goal, first)
    return before < _AGREEING_SHARE and _accuracy(goal, then) > before
