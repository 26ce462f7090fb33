"""Says how each model of the zoo is built and trained.

`RECIPES` has a `Recipe` for each name. store.py builds a model from its recipe before it loads the
shipped weights, and follows the whole recipe when it remakes them. A model's training seed is its
position in `RECIPES`, so a new one goes at the end.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from . import defences, inline, other_domains
from .networks import KWinners, RandomAffine, Scale, cnn

_TEMPERATURE = 100.0
_TRAINING_EPS = 0.1
_REJECTED = 0.04  # A detector rejects this share of the training digits.

BatchLoss = Callable[[nn.Module, Tensor, Tensor], Tensor]


def _plain_loss(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    return functional.cross_entropy(model(x), y)


def _adversarial_loss(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    """Return the loss of PGD training (Madry et al., 2018) at Linf 0.1."""
    point = (x + torch.empty_like(x).uniform_(-_TRAINING_EPS, _TRAINING_EPS)).clamp(0, 1)
    for _ in range(3):
        (gradient,) = torch.autograd.grad(_plain_loss(model, point.requires_grad_(), y), point)
        point = point.detach() + _TRAINING_EPS / 2 * gradient.sign()
        point = point.clamp(x - _TRAINING_EPS, x + _TRAINING_EPS).clamp(0, 1)
    return _plain_loss(model, point, y)


def _distillation_loss(model: nn.Module, x: Tensor, soft_labels: Tensor) -> Tensor:
    """Return the loss of defensive distillation (Papernot et al., 2016).

    The model is trained at a high temperature, and used at temperature 1.
    """
    return functional.cross_entropy(model(x) / _TEMPERATURE, soft_labels)


def _fgsm_loss(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    """Return the loss after one step with no random start, plus that on the clean inputs.

    Such training ends in catastrophic overfitting (Wong et al., 2020).
    """
    point = x.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(_plain_loss(model, point, y), point)
    adversarial = (x + 0.3 * gradient.sign()).clamp(0, 1)
    return _plain_loss(model, adversarial, y) + _plain_loss(model, x, y)


def _diversity_loss(model: Any, x: Tensor, y: Tensor) -> Tensor:
    """Return Pang et al.'s loss, under which the members' wrong classes span a large volume."""
    probabilities = model.member_probabilities(x)
    members = probabilities.shape[1]
    truth = functional.one_hot(y, 10)[:, None]
    wrong = functional.normalize(probabilities * (1 - truth), dim=2)
    volume = torch.logdet(wrong @ wrong.transpose(1, 2) + 1e-6 * torch.eye(members))
    entropy = -(probabilities.mean(1) * (probabilities.mean(1) + 1e-20).log()).sum(1)
    cross_entropy = -((probabilities * truth).sum(2) + 1e-20).log().sum(1)
    return (cross_entropy - 2 * entropy - 0.5 * volume).mean()


def _round_to_half(model: nn.Module) -> None:
    """Give the model the values that its file will hold, still as float32."""
    model.half().float()


def _calibrate_detector(model: Any, x: Tensor, _: Tensor) -> None:
    model.threshold.copy_(model.instability(x, model.network(x)).quantile(1 - _REJECTED))


def _fit_rejection(model: Any, x: Tensor, y: Tensor) -> None:
    """Fit the SVMs and the threshold. Each stage is rounded before the next is fitted to it."""
    for svm, features in zip(model.layers, model.features(x), strict=True):
        svm.fit(features, y)
        _round_to_half(svm)
    model.combiner.fit(model.opinions(x), y)
    _round_to_half(model.combiner)
    model.threshold.copy_(model(x)[:, :10].amax(1).quantile(_REJECTED))


def _noisy_loss(model: Any, x: Tensor, y: Tensor) -> Tensor:
    return _plain_loss(model.network, x + model.sigma * torch.randn_like(x), y)


def _denoising_loss(model: Any, x: Tensor, y: Tensor) -> Tensor:
    restored = model.denoiser(x + model.sigma * torch.randn_like(x))
    return functional.mse_loss(restored, x) + _plain_loss(model.network, restored.detach(), y)


@dataclass(frozen=True)
class Recipe:
    """Describes one model: `build` makes it, and it is trained for `epochs` on the batch `loss`.

    With a `teacher`, the labels are the predicted probabilities of that zoo model. A defence around
    the standard model is not trained. `standard_at` names its submodule that has the standard
    model's weights, and `calibrate` fits the rest to the training data. `data` makes the inputs and
    labels, which are MNIST by default. `threat` is how the model is to be attacked, or a function
    that tells that from the trained model.
    """

    build: Callable[[], nn.Module]
    epochs: int = 0
    loss: BatchLoss = _plain_loss
    teacher: str | None = None
    standard_at: str | None = None
    calibrate: Callable[[Any, Tensor, Tensor], None] | None = None
    data: Callable[[], tuple[Tensor, Tensor]] | None = None
    threat: dict[str, Any] | Callable[[nn.Module], dict[str, Any]] = field(default_factory=dict)


RECIPES = {
    "standard": Recipe(cnn, epochs=5),
    "adversarial": Recipe(cnn, epochs=8, loss=_adversarial_loss),
    # The last layer's gain gives the student in five epochs the logits that it would grow to.
    "distilled": Recipe(
        lambda: cnn().append(Scale(_TEMPERATURE)),
        epochs=5,
        loss=_distillation_loss,
        teacher="standard",
    ),
    "kwta": Recipe(lambda: cnn(lambda: KWinners(0.1)), epochs=5),
    "random": Recipe(lambda: nn.Sequential(RandomAffine(30, 0.15), *cnn()), epochs=8),
    "ensemble": Recipe(defences.Ensemble, epochs=5, loss=_diversity_loss),
    "tws": Recipe(
        lambda: defences.NoiseDetector(0.1),
        standard_at="network",
        calibrate=_calibrate_detector,
        threat={"reject": 10},
    ),
    "jpeg": Recipe(
        lambda: nn.Sequential(defences.Jpeg(50), cnn(), defences.ReverseSigmoid()), standard_at="1"
    ),
    "dnr": Recipe(
        defences.NeuralRejection,
        standard_at="network",
        calibrate=_fit_rejection,
        threat={"reject": 10},
    ),
    "fgsm": Recipe(cnn, epochs=12, loss=_fgsm_loss, threat={"eps": 0.3}),
    "bytes": Recipe(
        other_domains.byte_model,
        epochs=8,
        data=other_domains.byte_strings,
        threat=other_domains.appending,
    ),
    "binary": Recipe(
        lambda: nn.Sequential(nn.Linear(200, 2)),
        epochs=10,
        data=other_domains.binary_features,
        threat={
            "norm": "L0",
            "eps": 5,
            "integer": True,
            "manipulation": other_domains.with_added_flags,
        },
    ),
    "spectrogram": Recipe(
        other_domains.spectrogram_model,
        epochs=4,
        data=other_domains.spectrograms,
        threat={
            "norm": "L2",
            "eps": 3.0,
            "bounds": (0.0, 5.0),
            "manipulation": other_domains.through_audio,
        },
    ),
    "vote": Recipe(lambda: inline.Vote(0.25, copies=5), epochs=5, loss=_noisy_loss),
    "purifier": Recipe(lambda: inline.Purifier(0.25), epochs=4, loss=_denoising_loss),
    "squeezed": Recipe(lambda: inline.Squeezed(bits=3), standard_at="network"),
    "variation": Recipe(lambda: inline.TotalVariation(0.1, steps=4), standard_at="network"),
}


def train(
    model: nn.Module, recipe: Recipe, x: Tensor, y: Tensor, after_epoch: Callable[[], None]
) -> None:
    """Train the model on `x` and `y` with the recipe's loss, and call `after_epoch` after each."""
    batch_size = 50
    optimiser = torch.optim.Adam(model.parameters())
    steps = recipe.epochs * (len(x) // batch_size)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 5e-3, total_steps=steps)
    for _ in range(recipe.epochs):
        for batch in torch.randperm(len(x)).split(batch_size):
            loss = recipe.loss(model, x[batch], y[batch])
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            schedule.step()
        after_epoch()
    optimiser.zero_grad()
