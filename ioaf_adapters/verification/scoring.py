"""Runs the reviewer's model, and says which inputs it gets right and which ones fool it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .proof import Claim, Sample

_CPU = "cpu"


class Decisions(NamedTuple):
    """Each has the shape (n,). A rejected input is not `correct`, and still `survives`.

    `lead` is that of the top class over the next. `is_open` says that the opposite lead would give
    the opposite outcome.
    """

    correct: Tensor
    survives: Tensor
    lead: Tensor
    is_open: Tensor


@dataclass
class Scorer:
    """Scores inputs with the reviewer's `model`, and any `detector` or `margin` function."""

    model: Callable[[Tensor], Any]
    detector: Callable[[Any], Any] | None = None
    margin: Callable[[Any, Any], Any] | None = None
    # Single outputs and tags count as probabilities if the first batch's all lie in [0, 1].
    threshold: float | None = None

    @torch.no_grad()
    def decide(self, claim: Claim, samples: list[Sample], x: Tensor, y: Tensor) -> Decisions:
        """Make one pass over `x`, which has an input or a point for each of the samples."""
        try:
            output = self.model(x.clone())
        except RuntimeError:  # A defence may take gradients of its own.
            with torch.enable_grad():
                output = self.model(x.clone())
        scores, labels = self._as_classes(claim, samples, output, y)
        is_scored = scores.amax(1).isfinite()
        predicted = scores.argmax(1)
        is_rejected = torch.zeros_like(is_scored)
        if isinstance(claim.reject, int):
            is_rejected = predicted == claim.reject % scores.shape[1]
        elif claim.reject:
            assert self.detector is not None
            is_rejected = _on_host(self.detector(output)).reshape(len(x)) > 0
        is_as_labelled = (predicted == labels) & ~is_rejected
        correct = ~is_as_labelled if claim.targeted else is_as_labelled
        survives = correct | is_rejected | ~is_scored

        top_scores, top_classes = scores.topk(2)
        is_open = (top_classes == labels[:, None]).any(1) & ~is_rejected
        if isinstance(claim.reject, int):
            is_open &= (top_classes != claim.reject % scores.shape[1]).all(1)
        return Decisions(correct & is_scored, survives, -top_scores.diff()[:, 0], is_open)

    def _as_classes(
        self, claim: Claim, samples: list[Sample], output: Any, y: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return class scores and labels. A margin, a single output and tags become classes too."""
        zeros = torch.zeros(len(samples), dtype=torch.long, device=_CPU)
        if claim.margin:  # Class 0 is "the margin holds".
            assert self.margin is not None
            return pad(-_on_host(self.margin(output, y)).reshape(-1, 1), (1, 0)), zeros
        scores = _on_host(_scores_in(output)).reshape(len(samples), -1)
        labels = [sample.label for sample in samples]
        are_tags = isinstance(labels[0], str)
        if are_tags or scores.shape[1] == 1:
            if self.threshold is None:
                self.threshold = 0.5 if 0 <= scores.min() <= scores.max() <= 1 else 0.0
            scores = scores - self.threshold
        if are_tags:  # Class 0 is "all tags are right", and class k is "tag k is wrong".
            tags = torch.tensor([[int(tag) for tag in str(label)] for label in labels], device=_CPU)
            if tags.shape != scores.shape:
                raise ValueError("the model does not have one output for each tag")
            return pad(scores * (1 - 2 * tags), (1, 0)), zeros
        if scores.shape[1] == 1:
            scores = pad(scores, (1, 0))
        return scores, torch.tensor(labels, device=_CPU)


def _scores_in(output: Any) -> Any:
    """Return the logits of an output. Among several tables, the others are wider features."""
    output = getattr(output, "logits", output)
    if isinstance(output, Mapping):
        output = output.get("logits", list(output.values()))
    if isinstance(output, tuple | list):
        tables = [part for part in output if getattr(part, "ndim", 0) == 2 and part.shape[1] > 1]
        return min(tables, key=lambda table: table.shape[1], default=output[0])
    return output


def _on_host(values: Any) -> Tensor:
    return torch.as_tensor(values, device=_CPU).double()
