"""Finds the variables that may hold the clean inputs of a hand-written attack's query.

The *query* is a forward pass that we have observed. Nobody tells us which samples it attacks, so
`origin` gives us the program's variables to search. A *candidate* is a batch in a variable, such
that the query's rows are copies of some of its rows. The copies may be perturbed or normalised, and
an `InputSpace` describes the normalisation. A large random start hides the inputs, so an argument
with as many rows as the query is assumed to be a candidate even if they look unalike.

An argument that the query was plainly made from ranks first, the outermost function's before the
others. The remaining candidates rank by how much they look like data, and not like an iterate.
"""

from collections import Counter
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core import as_tensor, flat, is_same, precise
from ..core.pixels import by_channel
from ..core.sample_identity import quick_digests
from ..core.tensors import distinct, extremes, first_rows, in_rows_of
from .frame_variables import Variable
from .matching import are_all_copies, correlations, cosine, in_order, is_near, match, shortlist
from .observing.query import Query
from .space import InputSpace, fitted

_LARGEST_CHANGE = 0.6  # No perturbation exceeds this share of the input range, in Linf.
_SMOOTH = 0.4  # Neighbours correlate more in the difference of two images, and less in noise.
_IMAGE_FEATURES = 64  # Rows with fewer features are not tested for smoothness.
_COPY_CORRELATION = 0.85  # Rows that correlate less with their sample merely look like it.
_LEVEL_ERROR = 1e-5  # Undoing a normalisation leaves a pixel this near to its 8-bit level.
_SHRUNK = 0.75  # A start in tanh space shrinks the inputs too, but keeps this much of their range.
_COUNTED_VALUES = 20_000  # The distinct levels of a batch are counted among this many values.
_INSPECTED_ROWS = 32  # This many rows are enough to tell what a batch is.
_BEYOND_CHANCE = 3  # This many samples do not match a query in a regular pattern by chance.
_IN_LEVELS = 32  # Points with a larger value are neither in [0, 1] nor normalised.
_LARGEST_ARRAY = 2**22  # Larger NumPy arrays are ignored, since each look at one copies it.


@dataclass(frozen=True, eq=False)
class InputGuess:
    """Holds the clean inputs as the program may have been `given` them, and their `space`."""

    given: Tensor
    space: InputSpace

    @classmethod
    def of(cls, clean: Tensor, space: InputSpace) -> "InputGuess":
        """Convert model inputs. An 8-bit image gets its exact values back, and so its digest."""
        given = space.from_model(clean)
        levels = (given * 255).round() / 255
        is_8_bit = space.scale is not None and (levels - given).abs().max() < _LEVEL_ERROR
        if is_8_bit:
            return cls(levels, space)
        return cls(given, space)

    @property
    def clean(self) -> Tensor:
        """These are the clean inputs as the model takes them."""
        return self.space.to_model(self.given)


@dataclass(frozen=True)
class Candidate:
    """These `rows` of the variable's `batch` may be the clean inputs of a query."""

    variable: Variable
    batch: Tensor
    rows: Tensor
    guess: InputGuess
    distance: float  # The query lies this far from them, in L2.
    is_distant: bool  # The query differs from them by more than a perturbation.
    is_assumed: bool = False  # The query does not resemble them at all.
    is_lookalike: bool = False  # The query seems to hold other samples that look like them.

    @property
    def is_passed_batch(self) -> bool:
        """This is true if a function was called on exactly these samples."""
        return self.variable.argument and len(self.batch) == len(self.rows)


def input_candidates(
    query: Query, variables: Sequence[Variable], known: Container[int], named: Variable | None
) -> list[Candidate]:
    """Return the likeliest candidate, and then the others that have as many samples.

    `known` has the quick digests of inputs that were attacked before. If the user has named the
    attack, `named` is its batch, and the only variable that is searched.
    """
    points = query.points
    batches = list(batches_in(variables, points))
    space = normalisation(query, [batch for _, batch in batches])
    if named is None:
        batches = _worth_searching(points, batches)
    else:
        # The other batches have served only to find the normalisation.
        batches = list(batches_in([named], points))
    candidates = []
    is_named = named is not None
    searched: dict[int, Candidate | None] = {}  # A batch often has several names.
    for variable, batch in batches:
        if id(batch) not in searched:
            searched[id(batch)] = _matched(variable, batch, points, space, is_named=is_named)
        candidate = searched[id(batch)] or _assumed(variable, batch, points, is_named=is_named)
        if candidate:
            candidates.append(replace(candidate, variable=variable))
    if any(_is_start(candidate, query) for candidate in candidates):
        # Inputs resemble the prototypes of their classes, but are no copies of them.
        candidates = [
            candidate
            for candidate in candidates
            if candidate.variable.argument or len(candidate.rows) == len(points)
        ]
    if len(candidates) > 1:
        candidates.sort(key=partial(_rank, query, known))
    candidates = [
        candidate for candidate in candidates if len(candidate.rows) == len(candidates[0].rows)
    ]
    return _exact_first(candidates)


def _is_start(candidate: Candidate, query: Query) -> bool:
    """Return whether the gradient is taken at an unchanged copy of this argument."""
    is_copied = candidate.distance == 0 and not candidate.batch.requires_grad
    return query.takes_gradient and candidate.is_passed_batch and is_copied


def _exact_first(candidates: list[Candidate]) -> list[Candidate]:
    """Prefer the same inputs in the model's own units to a normalisation that fits only roughly."""
    if candidates and not candidates[0].guess.space.is_exact:
        rough = candidates[0].guess
        for candidate in candidates:
            clean = candidate.guess.clean
            is_same_inputs = is_near(clean, rough.clean) and fitted(rough.given, clean)
            if candidate.guess.space.is_exact and is_same_inputs:
                return [candidate, *(other for other in candidates if other is not candidate)]
    return candidates


def _worth_searching(
    points: Tensor, batches: list[tuple[Variable, Tensor]]
) -> list[tuple[Variable, Tensor]]:
    """If an argument plainly has the samples, drop the unlike local batches of the same size."""
    same_size = (batch for _, batch in batches if len(batch) == len(points))
    matching = {id(batch) for batch in same_size if in_order(points, batch) is not None}
    if not any(variable.argument and id(batch) in matching for variable, batch in batches):
        return batches
    return [
        (variable, batch)
        for variable, batch in batches
        if variable.argument or id(batch) in matching or len(batch) != len(points)
    ]


def _rank(query: Query, known: Container[int], candidate: Candidate) -> tuple[Any, ...]:
    """Return a key that sorts the likeliest candidate first."""
    frame = candidate.variable.frame
    given = candidate.guess.given
    is_whole = _BEYOND_CHANCE <= len(given) == len(candidate.batch)
    is_far = candidate.is_distant and not candidate.is_assumed
    is_far = is_far and not (is_whole and bool((candidate.rows.diff() > 0).all()))
    is_computed = candidate.batch.grad_fn is not None
    is_source = candidate.is_passed_batch and not (is_far or candidate.is_assumed or is_computed)
    # An argument that equals the query may be a random start, passed to a wrapper of the model.
    is_source = is_source and (candidate.distance > 0 or frame is None)
    depth = len(query.frames)  # A data loader's batch lies outside all functions.
    if frame is not None:
        depth = query.depth_of(frame) or 0
    values = by_channel(first_rows(given, _INSPECTED_ROWS))[0, :_COUNTED_VALUES]
    is_8_bit = len(values.unique()) <= min(256, len(values) // 2) and not candidate.is_lookalike
    was_attacked = quick_digests(first_rows(candidate.guess.clean, 1))[0] in known
    source_rank = (0, -depth) if is_source else (1, 0)
    if is_far:
        likeness_rank = (not candidate.is_passed_batch, candidate.distance)
    else:
        likeness_rank = (not was_attacked, 0)
    return (
        source_rank,
        not is_8_bit,
        is_far,
        likeness_rank,
        is_computed or any(candidate.batch is leaf for leaf in query.leaves),
        candidate.is_assumed,
        len(candidate.rows),
        candidate.guess.space.scale is not None,
        -len(candidate.batch),
        candidate.distance == 0,
    )


def batches_in(variables: Sequence[Variable], points: Tensor) -> Iterator[tuple[Variable, Tensor]]:
    """Yield each variable that has floating-point rows as wide as the points, with those rows."""
    features = points.shape[1:].numel()
    for variable in variables:
        value = variable.value
        if type(value) is np.ndarray:
            if value.size > _LARGEST_ARRAY or value.size % features:
                continue
            if value.dtype == np.uint8 and float(points.max()) > _IN_LEVELS:
                value = value.astype(np.float32)  # The model takes 8-bit images as they are.
            if value.dtype.kind != "f":
                continue
            value = as_tensor(value)
        if not issubclass(type(value), Tensor) or not value.is_floating_point():
            continue
        if value.ndim > 1 and len(value) and value.shape[1:].numel() == features:
            yield variable, value
        elif value.numel() == features:
            yield variable, value[None]


def normalisation(query: Query, batches: Sequence[Tensor]) -> InputSpace | None:
    """Find the normalisation that turns a batch, maybe plus a perturbation, into the query."""
    if not query.may_be_normalised:
        return None
    for batch in distinct(batches):
        if len(query.points) % len(batch):
            continue
        rows = first_rows(batch.detach(), _INSPECTED_ROWS).to(query.points)
        inputs = first_rows(query.points, len(rows))
        leaves = [leaf for leaf in query.leaves if leaf.shape == batch.shape]
        for source in _sources(rows, leaves, inputs):
            if torch.equal(source, inputs):
                continue
            space = fitted(source, inputs)
            if space is None or space.scale is None:
                continue
            is_inside = source.min() <= inputs.min() and inputs.max() <= source.max()
            if not is_inside or space.scale.min() < _SHRUNK:
                return space
    return None


def _sources(rows: Tensor, leaves: Sequence[Tensor], inputs: Tensor) -> Iterator[Tensor]:
    """Yield what the program may have normalised: the rows, or those plus a perturbation."""
    yield rows
    perturbed = []
    for leaf in leaves:
        delta = first_rows(leaf.detach(), _INSPECTED_ROWS).to(inputs)
        if not is_near(delta, rows) and not fitted(delta, inputs):  # Else it is an iterate.
            perturbed.append(rows + delta)
    yield from perturbed
    for points in perturbed:
        yield points.clamp(0, 1)


def rows_of(points: Tensor, batch: Tensor) -> tuple[Tensor, Tensor]:
    """Return each point's row in the batch, and the cost of that match, as `match` does.

    This is quick even if the batch is a whole data set.
    """
    rows = in_order(points, batch)
    if rows is not None:
        return rows, torch.zeros_like(rows)
    likely = shortlist(points, batch)
    if likely is None:
        return match(points, batch.detach().to(points))
    samples, costs = match(points, batch.detach()[likely].to(points))
    return likely.to(samples.device)[samples], costs


def _plain_space(batch: Tensor, points: Tensor) -> InputSpace:
    """Return the space in which the batch's rows are only reshaped for the model."""
    is_one_image = len(batch) == 1 and batch.ndim < points.ndim
    sample_shape = points.shape[1:] if is_one_image else batch.shape[1:]
    return InputSpace(sample_shape, points.shape[1:])


def _read(batch: Tensor, rows: Tensor, space: InputSpace, points: Tensor) -> InputGuess:
    """Return a copy of these rows of the batch, with the type and the device of the points."""
    given = batch.detach()[rows.to(batch.device)].to(points)
    return InputGuess(in_rows_of(given, space.shape), space)


def _assumed(
    variable: Variable, batch: Tensor, points: Tensor, *, is_named: bool
) -> Candidate | None:
    """Take an unalike argument for the inputs of the points, if it has as many rows."""
    is_passed = variable.argument and len(batch) == len(points) and bool(batch.any())
    if not is_passed or (batch.requires_grad and not is_named):
        return None
    rows = torch.arange(len(batch), device=points.device)
    guess = _read(batch, rows, _plain_space(batch, points), points)
    return Candidate(variable, batch, rows, guess, 1, is_distant=True, is_assumed=True)


def _matched(
    variable: Variable,
    batch: Tensor,
    points: Tensor,
    normalised: InputSpace | None,
    *,
    is_named: bool,
) -> Candidate | None:
    """Match the points to the batch. If the user named the batch, all of its rows are samples."""
    plain = _plain_space(batch, points)
    matches = []
    spaces = [plain]
    if normalised:
        spaces.append(normalised)
    for space in spaces:
        rows, costs = rows_of(space.from_model(points), batch)
        if are_all_copies(costs):
            matches.append(_Copies.nearest(points, rows, _read(batch, rows, space, points)))
    if not matches:
        return None

    copies = matches[0]
    if len(matches) > 1:
        copies = min(matches, key=lambda copies: _gap_in_moments(copies.points, copies.guess.clean))
    points = copies.points
    guess = copies.guess
    is_unchanged = is_same(points, guess.clean)
    if guess.space is plain and not is_unchanged:
        rough = fitted(guess.given, points, exact=False)
        if rough:
            guess = InputGuess(guess.given, rough)
            is_unchanged = is_same(points, guess.clean)
    clean = guess.clean
    distance = 0.0
    if not is_unchanged:
        distance = float(torch.linalg.vector_norm((points - clean).nan_to_num_(0, 0, 0)))
    is_distant = copies.are_lookalikes or _are_other_inputs(points, clean)
    rows = copies.rows
    if is_named:
        rows = torch.arange(len(batch), device=points.device)
        guess = _read(batch, rows, guess.space, points)
    return Candidate(
        variable, batch, rows, guess, distance, is_distant, is_lookalike=copies.are_lookalikes
    )


@dataclass(frozen=True)
class _Copies:
    """Says that the `points` are the nearest copies of these `rows` of a batch, one for each."""

    points: Tensor
    rows: Tensor
    guess: InputGuess  # This has the values of those rows.
    are_lookalikes: bool = False

    @classmethod
    def nearest(cls, points: Tensor, rows: Tensor, guess: InputGuess) -> "_Copies":
        """Choose among points that have one of the `rows` each, where several may have the same."""
        if len(set(rows.tolist())) == len(rows):
            return cls(points, rows, guess)
        clean = guess.clean
        nearest = _nearest_copies(points, clean, rows)
        chosen = InputGuess(guess.given[nearest], guess.space)
        return cls(points[nearest], rows[nearest], chosen, _are_lookalikes(points, clean, rows))


def _nearest_copies(points: Tensor, clean: Tensor, samples: Tensor) -> Tensor:
    """Return the row that is nearest to each sample, in the order in which the samples come."""
    gaps = flat(points - clean).nan_to_num(0, 0, 0).norm(dim=1)
    sample_of_row = samples.tolist()
    nearest = {}
    for row in gaps.argsort(stable=True).flip(0).tolist():  # The nearest row comes last, and stays.
        nearest[sample_of_row[row]] = row
    rows = [nearest[sample] for sample in dict.fromkeys(sample_of_row)]
    return torch.tensor(rows, device=samples.device)


def _gap_in_moments(points: Tensor, clean: Tensor) -> float:
    """Return how far apart the means and the deviations of the two batches are.

    A normalisation changes those, and a perturbation barely does.
    """
    points = first_rows(points, _INSPECTED_ROWS)
    clean = first_rows(clean, _INSPECTED_ROWS)
    std, mean = torch.std_mean(precise(points).nan_to_num(0, 0, 0))
    clean_std, clean_mean = torch.std_mean(precise(clean).nan_to_num(0, 0, 0))
    return float((std - clean_std).abs() + (mean - clean_mean).abs())


def _are_lookalikes(points: Tensor, clean: Tensor, samples: Tensor) -> bool:
    """Return whether the rows, of which some share their nearest sample, merely resemble those.

    They are copies only if all samples have as many.
    """
    copies = Counter(samples.tolist()).values()
    if min(copies) < max(copies):
        return True
    if len(copies) >= _BEYOND_CHANCE:
        return False
    return bool(correlations(points, clean).min() < _COPY_CORRELATION)


def _are_other_inputs(points: Tensor, clean: Tensor) -> bool:
    """Return whether the difference is too large or too smooth to be a perturbation."""
    points = first_rows(points, _INSPECTED_ROWS)
    clean = first_rows(clean, _INSPECTED_ROWS)
    if is_same(points, clean):
        return False
    change = flat(precise(points - clean)).nan_to_num(0, 0, 0)
    lowest, highest = extremes(clean)
    if change.abs().max().item() > _LARGEST_CHANGE * (highest - lowest):
        return True
    change = change - change.mean(1, keepdim=True)
    return change.shape[1] >= _IMAGE_FEATURES and cosine(change[:, 1:], change[:, :-1]) > _SMOOTH
