"""The mitigations M1 to M6 of Pintor et al. (2022), as small parts for a user's own script.

Each class wraps a model and is a model itself, so an attack of any library can be run on it. The
attack's results are then to be scored on the original model. `more_steps` changes an attack.

All wrappers but `BPDA`, which wraps one layer, map inputs (n, ...) to scores (n, classes). A single
output keeps its shape and its kind, except under `Margin`, which makes two classes of it.

Only `Rescaled` and `Margin` need classes. The others pass any tensor through, such as embeddings or
a segmentation's scores. Of an output with several parts, `EOT` and `Differentiable` return only the
class scores, so give them a function that picks the tensor if the model is no classifier.
"""

# Stored reports identify a model by digests, which hash this module's path and the names of its
# classes, attributes and constants. Renaming any of them would change those digests.

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .adapters.reconfigure import with_steps
from .attacks.bpda import bpda, with_gradient_of
from .attacks.overriding import taking_output
from .attacks.soft_relu import soft_relus
from .attacks.surrogate import Reweighting
from .attacks.tracing import trace
from .core import Goal, NoGradient, Readout, as_logits, flat, losses, per_row, precise
from .core.scores import is_single, scores_in
from .core.tensors import as_tensor, nearest_rows, normalised

__all__ = [
    "BPDA",
    "EOT",
    "Differentiable",
    "Logits",
    "Margin",
    "NormalisedGradient",
    "Rescaled",
    "SoftBackward",
    "more_steps",
]

Attack = TypeVar("Attack")
_Function = Callable[..., Any]

# At this gap between the top two logits, cross-entropy's gradient is 2% of its largest.
_LARGEST_GAP = 4
_FLOOR = -20  # No loss notices a class with this logit.


class _Wrapper(nn.Module):
    """Holds a module or a function as `model`, and starts in the same mode, training or not."""

    def __init__(self, model: Callable[..., Any]) -> None:
        super().__init__()
        if not callable(model):
            raise TypeError(f"{type(self).__name__} wraps a module or function, not {model!r:.60}")
        self.model = model
        self.training = getattr(model, "training", False)

    def _scores(self, x: Tensor) -> Tensor:
        """Return the model's tensor in its own shape, or the class scores among several parts.

        They are a copy, since a CUDA graph writes the scores of each pass into the same memory.
        """
        output = self.model(x)
        output = getattr(output, "logits", output)
        if getattr(output, "ndim", 0) > 2 and len(output) == len(x):
            dense = output if isinstance(output, Tensor) else as_tensor(output)
            return dense.clone() if dense.is_floating_point() else dense.float()
        try:
            return scores_in(output, len(x)).clone()
        except ValueError:
            raise ValueError(
                "this mitigation needs one tensor with a row for each input. If the model "
                'returns several parts, wrap a function such as lambda x: model(x)["out"]'
            ) from None

    def _class_scores(self, x: Tensor) -> Tensor:
        """Return the `_scores`, which must be a table of classes or a single output."""
        scores = self._scores(x)
        if scores.ndim > 2 and scores.numel() != len(x):
            raise ValueError(
                "Rescaled and Margin need a row of class scores for each input, and the model "
                f"returned shape {tuple(scores.shape)}. Attack such a model with ioaf.repair"
            )
        return scores

    def _classes(self, x: Tensor) -> Tensor:
        """Return the model's scores in the shape (n, classes). A single output becomes two."""
        return Readout()(self._class_scores(x), len(x))


class BPDA(_Wrapper):
    """M1: Keeps the values of one layer, and gives it another gradient (Athalye et al., 2018).

    With neither `substitute` nor `width`, the gradient is that of the identity.

    Args:
        layer: The module or function that has no useful gradient, such as a rounding.
        substitute: A differentiable function that is close to the layer, and has the same output
            shape. Its gradient is used.
        width: If given, the gradient is the layer's own slope from x - width to x + width, and
            `substitute` is not used. This suits a layer that maps each feature to several, such
            as a thermometer code.
    """

    def __init__(
        self, layer: _Function, substitute: _Function | None = None, width: float | None = None
    ) -> None:
        super().__init__(layer)
        self.substitute = substitute
        self.width = width

    def forward(self, x: Tensor) -> Tensor:
        return bpda(self.model, x, self.substitute, self.width)


class Differentiable(_Wrapper):
    """M1: Keeps a model's scores, and gives them a gradient through whatever the model does inline.

    That includes rounding, comparisons, `no_grad` and detours through NumPy. Behind a vote, the
    gradient is that of the networks that voted.

    Args:
        model: The module or function that maps inputs to scores.
        inner: Whether to return the log of the inner networks' mean probabilities, instead of the
            model's own scores.
        unroll: Whether to differentiate through the gradients that the model takes itself, as in
            a purification by gradient descent.
    """

    def __init__(self, model: _Function, inner: bool = False, unroll: bool = False) -> None:
        super().__init__(model)
        self.inner = inner
        self.unroll = unroll

    def forward(self, x: Tensor) -> Tensor:
        needs_gradient = x.requires_grad and torch.is_grad_enabled()
        if not (needs_gradient or self.inner):
            with torch.no_grad():
                return self._scores(x.detach())
        shapes = []

        def as_table(x: Tensor) -> Tensor:
            scores = self._scores(x)
            shapes.append(scores.shape)
            return scores.reshape(len(x), -1)

        traced = trace(as_table, x, unroll=self.unroll)
        has_classes = len(shapes[0]) == 2 and not is_single(traced.output)
        inner_scores = traced.inner if has_classes else None
        if self.inner:
            if inner_scores is None:
                raise NoGradient(
                    "Differentiable found no class scores inside the model, so there is no gradient"
                )
            return inner_scores if needs_gradient else inner_scores.detach()

        scores = traced.through
        if inner_scores is not None and (traced.decides or scores is None):
            scores = inner_scores
        if scores is None:
            raise NoGradient("Differentiable found no way to its output, so there is no gradient")
        return with_gradient_of(scores.nan_to_num(0, 0, 0), traced.output).view(shapes[0])


class SoftBackward(_Wrapper, Reweighting):
    """M1: Keeps a model's scores, and takes a sigmoid for the derivative of each of its ReLUs.

    The gradient then also shows the units that are off, and that a small move would switch on.

    Args:
        model: The module or function that maps inputs to scores.
        width: The width of the sigmoid, as a share of the typical output of a sample's active
            units. It must be above 0, and a smaller one is closer to the exact gradient.
    """

    def __init__(self, model: _Function, width: float = 0.3) -> None:
        super().__init__(model)
        if not width > 0:
            raise ValueError(f"width must be above 0, not {width!r}")
        self.width = width

    def forward(self, x: Tensor) -> Any:
        with soft_relus(self.width):
            return self.model(x)


class Logits(_Wrapper):
    """M1: Returns the output of an inner layer, without the softmax or other squash after it.

    Args:
        model: The module that contains the layer.
        layer: The name of the layer that gives the logits, as `model.named_modules()` has it.
    """

    def __init__(self, model: nn.Module, layer: str) -> None:
        super().__init__(model)
        model.get_submodule(layer)  # This raises at once if there is no such layer.
        self.layer = layer

    def forward(self, x: Tensor) -> Tensor:
        assert isinstance(self.model, nn.Module)
        with taking_output(self.model.get_submodule(self.layer)) as output_for:
            self.model(x)
        return output_for(x)


class Rescaled(_Wrapper, Reweighting):
    """M1: Shrinks each sample's logits until cross-entropy cannot saturate. Predictions stay.

    Args:
        model: The module or function that maps inputs to logits or to probabilities.
        temperature: If given, the logits are first divided by this. It must be above 0, and one
            below 1 enlarges logits that are too small.
    """

    temperature: float | None = None  # A stored pickle of this class may lack the attribute.

    def __init__(self, model: Callable[..., Any], temperature: float | None = None) -> None:
        super().__init__(model)
        if temperature is not None and not temperature > 0:
            raise ValueError(f"temperature must be above 0, not {temperature!r}")
        self.temperature = temperature

    def forward(self, x: Tensor) -> Tensor:
        output = self._class_scores(x)
        readout = Readout()
        logits = as_logits(readout(output, len(x))) / (self.temperature or 1)
        gap = Goal.top_gap(logits.detach())[:, None]
        logits = logits / (gap / _LARGEST_GAP).clamp(min=1)
        if not readout.is_single:
            return logits
        # The readout has made two classes of a single output, which we turn back into one.
        logit = logits.diff().view_as(output)
        return logit if readout.is_probability is False else logit.sigmoid()


class EOT(_Wrapper):
    """M2: Returns the mean scores of several passes, to average out a random model's noise.

    This is the expectation over transformation of Athalye et al. (2018).

    Args:
        model: The module or function that maps inputs to scores.
        draws: The number of passes, which is at least 1.
        noise: The standard deviation of Gaussian noise that is added to the inputs of each pass.
            This also smooths a model that is deterministic but jagged.
    """

    def __init__(self, model: Callable[..., Any], draws: int = 16, noise: float = 0.0) -> None:
        super().__init__(model)
        if draws < 1 or noise < 0:
            raise ValueError(f"draws must be 1 or more and noise 0 or more: {draws} and {noise}")
        self.draws = draws
        self.noise = noise

    def forward(self, x: Tensor) -> Tensor:
        scores = []
        for _ in range(self.draws):
            points = x
            if self.noise:
                points = x + self.noise * torch.randn_like(x)
            scores.append(self._scores(points))
        return torch.stack(scores).mean(0)


class Margin(_Wrapper, Reweighting):
    """M5 and M6: Returns scores on which the loss of any library descends the model's margin.

    These scores predict the true label until a wrong class, the *rival*, beats both it and the
    reject class. The margin needs each query's label, which we take from the nearest of `x`.

    Args:
        model: The module or function that maps inputs to scores.
        x: The clean inputs that will be attacked, shape (n, ...).
        y: Their labels, shape (n,).
        reject: The class by which the model rejects an input, if it has one.
        place: If given, the rival is fixed: 1 means the likeliest wrong class on the clean input,
            2 the next, and so on. Otherwise it is the likeliest wrong class at each query.
    """

    def __init__(
        self, model: Any, x: Tensor, y: Tensor, reject: int | None = None, place: int | None = None
    ) -> None:
        super().__init__(model)
        if y.ndim > 2 or (y != y.long()).any():
            raise ValueError(
                "Margin needs a class label for each input as y. For another task, descend your "
                "own margin, or pass it to ioaf.repair as margin="
            )
        self.clean = precise(flat(x.detach()))
        self.goal = Goal(y.long(), reject=reject)
        if place is not None:
            with torch.no_grad():
                rivals = self.goal.likeliest_rivals(self._classes(x), max(place, 1))
            if not 1 <= place <= len(rivals):
                raise ValueError(f"place must lie between 1 and the number of rivals, not {place}")
            self.goal = replace(self.goal, rivals=rivals[-1])

    def forward(self, x: Tensor) -> Tensor:
        goal = self.goal.select(nearest_rows(x.detach(), self.clean.to(x.device)), x.device)
        logits = as_logits(self._classes(x))
        likeliest = goal.likeliest_rivals(logits.detach(), 1)[0]
        rivals = likeliest if goal.rivals is None else goal.rivals
        lead = losses.logit_lead(logits, replace(goal, rivals=rivals), past_reject=True)[:, None]
        # The rival scores 0, and the label its lead, scaled into (-1, 1) so that no loss saturates.
        # The other classes lie far below, each with its own value, since some losses need no ties.
        floor = _FLOOR - torch.arange(logits.shape[1], device=x.device).to(logits).expand_as(logits)
        scores = floor.scatter(1, rivals[:, None], 0)
        return scores.scatter(1, goal.labels[:, None], lead / (1 + lead.detach().abs()))


class NormalisedGradient(_Wrapper, Reweighting):
    """M6: Keeps a model's scores, and scales each sample's input gradient to an L2 length of one.

    Args:
        model: The module or function that maps inputs to scores.
    """

    def forward(self, x: Tensor) -> Any:
        if x.requires_grad:
            x = x.clone()
            x.register_hook(_unit)
        return self.model(x)


def _unit(gradient: Tensor) -> Tensor:
    """Scale each row to length one, except a row of zeros."""
    is_nonzero = per_row(flat(gradient).any(1), gradient)
    return normalised(gradient).to(gradient.dtype).where(is_nonzero, gradient)


def more_steps(attack: Attack, steps: int = 200) -> Attack:
    """M4: Return a copy of an attack with more steps, and with a step size that fits them.

    Args:
        attack: An attack object of a library, or a `functools.partial` of an attack function. It
            is left as it is.
        steps: The copy's number of steps.

    Raises:
        TypeError: If the attack has no number of steps under a name that we know.
    """
    longer: Attack | None = with_steps(attack, steps, fit_size=True)
    if longer is None:
        raise TypeError(f"{type(attack).__name__} has no number of steps that we know how to set")
    return longer
