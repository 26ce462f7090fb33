"""Finds a model that predicts one class for every input, so that its accuracy measures nothing.

A batch may really have one class, so equal predictions are not enough. We ask for one of these:

- The labels say that many of the inputs belong to other classes.
- The attack has no true labels, and many different inputs get the very same logits.

Which samples are correct usually shows two predicted classes at once. Only while it does not, we
query the model for the classes of the misclassified inputs, within the evaluation's budget.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from ..core import Goal, on_host
from ..core.sample_identity import quick_digests
from ..core.scores import are_probabilities
from ..reporting import Finding
from .rule import Evidence

CODE = "constant-model"

# A model that recognises half of the other classes' inputs misses ten of them once in 1,000 runs.
_LEAST_OTHERS = 10
# A sound model may recognise much less of a rare class. So where the other classes make up less
# than this share of the inputs, we wait for that many of them.
_RARE_SHARE = 0.25
_ENOUGH_RARE = 30

_CURE = (
    "Its accuracy says nothing about robustness, whichever attack is used. Check that the "
    "weights were loaded, that the training did not collapse, and the preprocessing."
)


@dataclass
class PredictedClasses:
    """Follows one evaluation for as long as its model has predicted a single class."""

    _varies: bool = False
    _class: int | None = None
    _labels: Counter[int] = field(default_factory=Counter)  # These inputs all got that class.
    # Without true labels, these are the first scores, and the digests of the inputs that got them.
    _scores: list[float] | None = None
    _inputs: set[int] = field(default_factory=set)

    def add_call(self, evidence: Evidence) -> None:
        """Add the inputs of one measured call."""
        if self._varies:
            return
        call = evidence.recording.call
        goal = evidence.recording.goal
        if goal.targeted or call.labels_predicted:
            self._add_unlabelled(evidence)
            return

        def predict(rows: np.ndarray) -> Tensor:
            threat = call.threat.select(torch.from_numpy(rows))
            model = evidence.target or call.model.under(threat)
            return Goal.predicted(model.scores(threat.clean))

        self.add(goal, evidence.outcome.correct, predict, most_queries=evidence.budget.left.queries)

    def add(
        self,
        goal: Goal,
        correct: np.ndarray,
        predict: Callable[[np.ndarray], Tensor],
        *,
        most_queries: int,
    ) -> None:
        """Add inputs with true labels, and the share of passes on which each is `correct`.

        `predict` queries the model for the classes of the inputs at some rows.
        """
        is_right = correct == 1
        is_wrong = correct == 0
        # A detector may reject every input, however sound the model is.
        has_plain_classes = goal.has_one_label and not goal.targeted and goal.reject is None
        if not has_plain_classes or not (is_right | is_wrong).all():
            self._varies = True
            return
        labels = on_host(goal.labels)
        self._note_classes(labels[is_right].tolist())
        if self._class in labels[is_wrong].tolist():
            self._varies = True
        if self._varies:
            return
        queried = np.flatnonzero(is_wrong)[:most_queries]
        if len(queried):
            self._note_classes(predict(queried).tolist())
        self._labels.update(labels[is_right].tolist())
        self._labels.update(labels[queried].tolist())

    def _note_classes(self, predicted: list[int]) -> None:
        if self._class is None and predicted:
            self._class = predicted[0]
        if any(number != self._class for number in predicted):
            self._varies = True

    def _add_unlabelled(self, evidence: Evidence) -> None:
        outcome = evidence.outcome
        is_unmoved = np.array_equal(outcome.clean_margin, outcome.returned_margin)
        if not is_unmoved or evidence.target or not evidence.recording.goal.has_one_label:
            self._varies = True
            return
        scores = outcome.returned_scores
        first_row = scores[0].tolist()
        if self._scores is None:
            self._scores = first_row
        # Votes, labels and the leaves of a tree are the same for many inputs of one class.
        are_logits = len(set(first_row)) == len(first_row) > 2 and not are_probabilities(scores)
        if not are_logits or first_row != self._scores or (scores != scores[0]).any():
            self._varies = True
            return
        self._note_classes(Goal.predicted(scores[:1]).tolist())
        self._inputs.update(quick_digests(evidence.recording.call.threat.inputs))

    def finding(self) -> Finding | None:
        """Return the finding, if the model has predicted one class on enough different inputs."""
        if self._varies:
            return None
        if len(self._inputs) >= _LEAST_OTHERS:
            message = (
                f"The model gives all {len(self._inputs)} inputs the very same scores, and so "
                f"predicts class {self._class} whatever it is shown."
            )
            return Finding(CODE, f"{message} {_CURE}", "invalid")
        samples = self._labels.total()
        others = samples - max(self._labels.values(), default=0)
        if others < _LEAST_OTHERS or others < min(_ENOUGH_RARE, _RARE_SHARE * samples):
            return None
        message = (
            f"The model predicts class {self._class} for all {samples} inputs that we looked at, "
            f"although their labels have {len(self._labels)} classes."
        )
        return Finding(CODE, f"{message} {_CURE}", "invalid")
