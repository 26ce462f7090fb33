"""Traces a query to its clean inputs and possible labels, and notices when the program moves on.

A *query* is one forward pass of a model by the program's own code. `find_origin` searches the
variables of the running functions, and a data loader's latest batch, for the samples that the
query's rows are copies of. The resulting `Origin` remembers those variables, so that we can tell a
later step on the same samples from the first step on the next batch.

The program has moved on when the variables that held the clean inputs hold other samples, or when
their functions have returned. A variable that keeps some of the same samples has not changed.
"""

from collections.abc import Container, Sequence
from dataclasses import replace
from types import FrameType

from torch import Tensor

from ..core import flat, is_same
from . import labels, other_goals
from .clean_variables import CleanVariable
from .frame_variables import Variable, is_readable, loaded, variables
from .input_candidates import (
    Candidate,
    InputGuess,
    batches_in,
    input_candidates,
    normalisation,
    rows_of,
)
from .matching import are_all_copies, match
from .observing import threads
from .observing.query import Frames, Query
from .space import fitted

_MOST_GUESSES = 4  # At most this many guesses at the clean inputs are kept.


class Origin:
    """Holds the `clean` inputs of some samples in the model's units, and their possible `labels`.

    `guesses` are guesses at the inputs as the program has them, likeliest first. The attack's
    result decides among those. `clean_variables` held the inputs at the first query.
    A model that is no classifier has possible `references` in the place of labels.
    """

    def __init__(
        self,
        candidates: Sequence[Candidate],
        options: list[labels.Labels],
        references: Sequence[other_goals.SampleVariable] = (),
    ) -> None:
        self.clean = candidates[0].guess.clean
        self.labels = options
        self.references = references
        self.guesses: list[InputGuess] = []
        for candidate in candidates:
            is_new = not any(is_same(candidate.guess.given, kept.given) for kept in self.guesses)
            if is_new and len(self.guesses) < _MOST_GUESSES:
                self.guesses.append(candidate.guess)
        self.clean_variables: list[CleanVariable] = []
        self._frames: list[FrameType | None] = []  # Their variables hold the clean inputs.
        self._receivers: list[FrameType | None] = []  # These were called on exactly the samples.
        self._variables: list[Variable] = []
        self._data_sets: list[Candidate] = []  # These hold further samples too.
        for candidate in candidates:
            if not is_same(candidate.guess.clean, self.clean):
                continue
            self._frames.append(candidate.variable.frame)
            if candidate.is_passed_batch:
                self._receivers.append(candidate.variable.frame)
            if not candidate.variable.part:
                self._variables.append(candidate.variable)
            is_data_set = len(candidate.batch) > len(candidate.rows)
            if is_data_set:
                self._data_sets.append(candidate)
            for guess in self.guesses:
                if guess is candidate.guess or is_same(candidate.guess.given, guess.given):
                    held = CleanVariable(candidate.variable, candidate.rows, guess, is_data_set)
                    self.clean_variables.append(held)
                    break

    def is_held_by(self, frames: Frames) -> bool:
        """Return whether a data loader, or one of these functions, holds the clean inputs."""
        return not {None, *(frame for frame, _ in frames)}.isdisjoint(self._frames)

    def was_given_to(self, frame: FrameType) -> bool:
        """Return whether that function was called on exactly these samples."""
        return frame in self._receivers

    def refit_normalisation(self, query: Query) -> None:
        """Fit the normalisation again on this query, if a noisy one has shown it only roughly."""
        guess = self.guesses[0]
        if not guess.space.is_exact and query.points.shape == self.clean.shape:
            batches = [batch for _, batch in batches_in(_variables_around(query), query.points)]
            space = normalisation(query, batches) or guess.space
            self.guesses[0] = InputGuess(guess.given, space)
            self.clean.copy_(self.guesses[0].clean)

    def forget_iterates(self) -> None:
        """Drop the variables that have changed by now, since they hold the attack's iterate."""
        self._variables = [kept for kept in self._variables if not self._has_changed(kept)]

    def is_replaced(self, query: Query, *, by_all: bool = False) -> bool:
        """Return whether any of the variables now holds other samples.

        With `by_all`, every one of them must, apart from those that hold a whole data set.
        """
        live = [kept for kept in self._variables if query.depth_of(kept.frame) is not None]
        if not by_all:
            return any(map(self._has_changed, live))
        data_sets = [candidate.variable for candidate in self._data_sets]
        batches = [variable for variable in live if variable not in data_sets]
        return bool(batches) and all(map(self._has_changed, batches))

    def is_gone(self, query: Query) -> bool:
        """Return whether all variables that held the samples have ended or hold others."""
        if not self._variables:
            return False
        return not self.is_held(query) or self.is_replaced(query, by_all=True)

    def is_held(self, query: Query) -> bool:
        """Return whether a function that is still running has a variable for the samples."""
        return any(query.depth_of(variable.frame) is not None for variable in self._variables)

    def has_nearer(self, points: Tensor) -> bool:
        """Return whether the points are copies of other samples from the same data set."""
        if not self._data_sets:
            return False
        data_set = self._data_sets[0]
        rows, costs = rows_of(data_set.guess.space.from_model(points), data_set.batch)
        return are_all_copies(costs) and not (rows[:, None] == data_set.rows).any()

    def _has_changed(self, variable: Variable) -> bool:
        value = variable.now()
        if value is variable.value:
            return False
        if not is_readable(value):
            return True
        for _, batch in batches_in([replace(variable, value=value)], self.clean):
            for known in (self.guesses[0].given, self.clean):
                rows = batch.detach().to(known).reshape(-1, *known.shape[1:])
                if len(rows) <= len(known) and is_same(rows, known[match(rows, known)[0]]):
                    return False
        return True


def _variables_around(query: Query) -> list[Variable]:
    return [*variables(query.frames), *loaded(threads.thread.loaded)]


def find_origin(
    query: Query, known: Container[int], named: Variable | None = None
) -> Origin | None:
    """Return the origin of a query, or None if no variable seems to hold its clean inputs.

    `known` has the quick digests of inputs that were attacked before. If the user has named the
    attack, `named` is its batch, and all of its rows are samples.
    """
    around = _variables_around(query)
    candidates = input_candidates(query, around, known, named)
    if not candidates:
        return None
    likely = [
        candidate
        for candidate in candidates
        if candidate is candidates[0] or not candidate.is_distant
    ]
    rows_by_length = {len(candidate.batch): candidate.rows for candidate in reversed(likely)}
    count = len(candidates[0].rows)
    if not query.of_classes:
        return Origin(candidates, [], other_goals.candidates(around, rows_by_length, count))
    return Origin(candidates, labels.candidates(around, rows_by_length, count, query))


def label_options(query: Query) -> list[labels.Labels]:
    """Return the possible labels of a query of clean inputs, which may be rows of a data set."""
    around = _variables_around(query)
    points = query.points
    lengths = labels.lengths(around) - {len(points)}
    rows_by_length: dict[int, Tensor] = {}
    batches = batches_in(around, points) if lengths else ()
    for _, batch in batches:
        if len(batch) in lengths and len(batch) not in rows_by_length:
            rows, costs = rows_of(points.reshape(-1, *batch.shape[1:]), batch)
            if are_all_copies(costs):
                source = batch.detach()[rows.to(batch.device)].to(points)
                if is_same(flat(source), flat(points)) or fitted(source, points):
                    rows_by_length[len(batch)] = rows
    return labels.candidates(around, rows_by_length, len(points), query)
