"""The mitigations M1 to M6 as small parts. Each wrapper is a model that any library can attack.

All but `BPDA`, which wraps one layer, map inputs (n, ...) to scores (n, classes). A single output
keeps its shape and its kind, except under `Margin`, which makes two classes of it.
"""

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
from .core.tensors import nearest_rows, normalised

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

_LARGEST_GAP = 4  # between the top two logits: cross-entropy's gradient is then 2% of its largest
_FLOOR = -20  # the logit of a class that no loss should notice


class _Wrapper(nn.Module):
    def __init__(self, model: Callable[..., Any]) -> None:
        super().__init__()
        if not callable(model):
            raise TypeError(f"{type(self).__name__} wraps a module or function, not {model!r:.60}")
        self.model = model
        self.training = getattr(model, "training", False)

    def _scores(self, x: Tensor) -> Tensor:
        """Return a copy, since a CUDA graph writes the scores of each pass into the same memory."""
        return scores_in(self.model(x), len(x)).clone()

    def _classes(self, x: Tensor) -> Tensor:
        return Readout()(self.model(x), len(x))


class BPDA(_Wrapper):
    """M1: the layer or function as it is, with another gradient (Athalye et al., 2018).

    That is `substitute`'s; or finite differences over `width`, for a layer that maps each feature
    to several; or else the identity.
    """

    def __init__(
        self, layer: _Function, substitute: _Function | None = None, width: float | None = None
    ) -> None:
        super().__init__(layer)
        self.substitute, self.width = substitute, width

    def forward(self, x: Tensor) -> Tensor:
        return bpda(self.model, x, self.substitute, self.width)


class Differentiable(_Wrapper):
    """M1: the model or function as it is, with a gradient through whatever it does inline.

    Behind a vote, that is the gradient of the networks that voted. With `inner`, their mean
    log-probabilities are returned in any case. `unroll` differentiates an inner `autograd.grad`.
    """

    def __init__(self, model: _Function, inner: bool = False, unroll: bool = False) -> None:
        super().__init__(model)
        self.inner, self.unroll = inner, unroll

    def forward(self, x: Tensor) -> Tensor:
        needs_gradient = x.requires_grad and torch.is_grad_enabled()
        if not (needs_gradient or self.inner):
            with torch.no_grad():
                return self._scores(x.detach())
        shapes = []

        def table(x: Tensor) -> Tensor:
            shapes.append((scores := self._scores(x)).shape)
            return scores.reshape(len(x), -1)

        traced = trace(table, x, unroll=self.unroll)
        if is_single(traced.output):  # which has no class scores inside
            traced = replace(traced, inner=None)
        found = [traced.inner] if self.inner or traced.decides else []
        found += [] if self.inner else [traced.through, traced.inner]
        if (scores := next((each for each in found if each is not None), None)) is None:
            lost = "no class scores inside the model" if self.inner else "no way to its output"
            raise NoGradient(f"Differentiable found {lost}, so there is no gradient")
        if self.inner:
            return scores if needs_gradient else scores.detach()
        return with_gradient_of(scores.nan_to_num(0, 0, 0), traced.output).view(shapes[0])


class SoftBackward(_Wrapper, Reweighting):
    """M1: the model, with a sigmoid for each ReLU's derivative, so units that are off count too.

    Its `width` is a share of the typical output of a sample's active units.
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
    """M1: the output of the named layer, without the softmax or other squash that follows it."""

    def __init__(self, model: nn.Module, layer: str) -> None:
        super().__init__(model)
        model.get_submodule(layer)
        self.layer = layer

    def forward(self, x: Tensor) -> Tensor:
        assert isinstance(self.model, nn.Module)
        with taking_output(self.model.get_submodule(self.layer)) as taken:
            self.model(x)
        return taken(x)


class Rescaled(_Wrapper, Reweighting):
    """M1: each sample's logits, shrunk until cross-entropy cannot saturate. Labels are kept.

    They are first divided by `temperature`, which enlarges those that are too small.
    """

    temperature: float | None = None  # for one that was pickled without it

    def __init__(self, model: Callable[..., Any], temperature: float | None = None) -> None:
        super().__init__(model)
        if temperature is not None and not temperature > 0:
            raise ValueError(f"temperature must be above 0, not {temperature!r}")
        self.temperature = temperature

    def forward(self, x: Tensor) -> Tensor:
        given, readout = self._scores(x), Readout()
        scores = as_logits(readout(given, len(x))) / (self.temperature or 1)
        scores = scores / (-scores.detach().topk(2).values.diff() / _LARGEST_GAP).clamp(min=1)
        if not readout.is_single:
            return scores
        logit = scores.diff().view_as(given)
        return logit if readout.is_probability is False else logit.sigmoid()


class EOT(_Wrapper):
    """M2: the mean over `draws` passes, each with Gaussian input `noise` of that size."""

    def __init__(self, model: Callable[..., Any], draws: int = 16, noise: float = 0.0) -> None:
        super().__init__(model)
        if draws < 1 or noise < 0:
            raise ValueError(f"draws must be 1 or more and noise 0 or more: {draws} and {noise}")
        self.draws, self.noise = draws, noise

    def forward(self, x: Tensor) -> Tensor:
        noisy = (x + self.noise * torch.randn_like(x) for _ in range(self.draws))
        points = noisy if self.noise else [x] * self.draws
        return torch.stack([self._scores(each) for each in points]).mean(0)


class Margin(_Wrapper, Reweighting):
    """M5 and M6: scores on which any library's loss descends the margin.

    They name the true label until a wrong class beats both it and `reject`. With `place`, that
    is the first, second or later wrong class on the clean input. A query is known by the nearest
    of the inputs `x`, whose labels are `y`.
    """

    def __init__(
        self, model: Any, x: Tensor, y: Tensor, reject: int | None = None, place: int | None = None
    ) -> None:
        super().__init__(model)
        self.clean, self.goal = precise(flat(x.detach())), Goal(y.long(), reject=reject)
        if place is not None:
            with torch.no_grad():
                rivals = self.goal.likeliest_rivals(self._classes(x), max(place, 1))
            if not 1 <= place <= len(rivals):
                raise ValueError(f"place must lie between 1 and the number of rivals, not {place}")
            self.goal = replace(self.goal, rivals=rivals[-1])

    def forward(self, x: Tensor) -> Tensor:
        goal = self.goal.select(nearest_rows(x.detach(), self.clean.to(x.device)), x.device)
        scores = as_logits(self._classes(x))
        likeliest = goal.likeliest_rivals(scores.detach(), 1)[0]
        rivals = likeliest if goal.rivals is None else goal.rivals
        lead = losses.logit_lead(scores, replace(goal, rivals=rivals), past_reject=True)[:, None]
        labels, rivals = goal.labels[:, None], rivals[:, None]
        floor = _FLOOR - torch.arange(scores.shape[1], device=x.device).to(scores).expand_as(scores)
        return floor.scatter(1, rivals, 0).scatter(1, labels, lead / (1 + lead.detach().abs()))


class NormalisedGradient(_Wrapper, Reweighting):
    """M6: the model, with each sample's input gradient scaled to length one."""

    def forward(self, x: Tensor) -> Any:
        if x.requires_grad:
            x = x.clone()
            x.register_hook(_unit)
        return self.model(x)


def _unit(gradient: Tensor) -> Tensor:
    is_moving = per_row(flat(gradient).any(1), gradient)
    return normalised(gradient).to(gradient.dtype).where(is_moving, gradient)


def more_steps(attack: Attack, steps: int = 200) -> Attack:
    """M4: a copy of a library's attack, or of a `partial`, with that many steps to fit its ball."""
    longer: Attack | None = with_steps(attack, steps, fit_size=True)
    if longer is None:
        raise TypeError(f"{type(attack).__name__} has no number of steps that we know how to set")
    return longer
