"""Runs the attack libraries' algorithms on our surrogate of a model, and with our loss.

The search uses them as its backbones, and the sanity checks as their gradient-free attacks. Each
function here runs one algorithm on a `LibraryModel`, and its further arguments keep the library's
names. The libraries all see the box as [0, 1], which some of them insist on. Every query that they
make is a candidate for the result, so an attack that is cut short still hands in its best points.
"""

import importlib
import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from ..adapters.registry import integrations
from ..attacks import Batch, Surrogate
from ..attacks.bpda import with_gradient_of
from ..attacks.problem import LEAST_ROWS
from ..core import Goal, LossFunction, Model, Threat, as_tensor, is_safe_success, precise
from ..core.image_layout import in_layout_of, with_channels_first
from ..recording import AttackRun, Method

# From its default constant of 1e-5, ART's attack would spend all its time on the first sample.
_CARLINI_LINF = {"initial_const": 5.0, "decrease_factor": 0.5}
# Its Linf form has no line search, and no search for its constant, so it takes none of these.
_CARLINI_L2_ONLY = ("binary_search_steps", "max_halving", "max_doubling")
_HOP_SKIP_JUMP_GAMMA = 1000.0  # This makes its binary search coarse, to save queries.


class _AttackOver(Exception):
    """Ends an attack that has broken all its samples, or has used its queries or its time."""


def library(name: str) -> Any:
    """Import this module of an optional package, or raise an error that says what to install."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        distribution = _distribution_of(name.partition(".")[0])
        raise ModuleNotFoundError(f"this needs pip install {distribution}", name=name) from error


def _distribution_of(package_name: str) -> str:
    for integration in integrations().values():
        for package in integration.packages:
            if package.name == package_name:
                return package.distribution
    return package_name


class LibraryModel(nn.Module):
    """The model that a library is given to attack one batch. Its inputs are in [0, 1].

    `x`, `y`, `eps`, `p` and `norm` are the attack's arguments, in those units. A pass whose
    gradient is taken is the mean of so many `draws`, with the ReLUs smoothed by `softness`.
    """

    def __init__(
        self, surrogate: Surrogate, batch: Batch, draws: int = 1, softness: float = 0.0
    ) -> None:
        super().__init__()
        self.eval()
        threat = batch.threat
        self.anchor = nn.Parameter(threat.clean.new_zeros(1))  # Libraries read the device off it.
        self.batch = batch
        self.draws = draws
        self._surrogate = surrogate
        self._softness = softness
        self._low, high = _finite_box(threat)
        self._width = high - self._low
        self.x = self.to_unit(threat.clean)
        self.y = batch.goal.labels
        self.eps = threat.largest_eps / self._width
        self.p = threat.p
        self.norm = threat.norm
        self._run = AttackRun(threat, batch.goal, Method("black_box", aligned=False))
        # On a random model a low margin is luck, so the result is the attack's latest iterate.
        self._latest: Tensor | None = None

    def to_unit(self, points: Tensor) -> Tensor:
        """Return the points in the units that the library sees."""
        return ((points - self._low) / self._width).clamp(0, 1)

    def _from_unit(self, unit: Tensor) -> Tensor:
        points = (unit * self._width + self._low).to(self.x.dtype)
        return points.reshape(-1, *self.x.shape[1:])

    def forward(self, unit: Tensor) -> Tensor:
        """Return the surrogate's scores, and keep the points if they are the best so far."""
        problem = self._surrogate.problem
        points = self._from_unit(unit)
        if problem.spent():
            raise _AttackOver
        # A small pass is charged as one of `LEAST_ROWS`. Otherwise an attack that takes one sample
        # at a time would get a whole pass for each of its queries.
        problem.last_query -= max(0, min(LEAST_ROWS, len(self.x)) - len(points))

        is_differentiated = Model.is_differentiated(unit)
        is_iterate = is_differentiated and points.shape == self.x.shape
        queried = points
        if is_iterate and self._surrogate.inset:
            queried = with_gradient_of(points, self.batch.threat.inset(points))
        if is_differentiated:
            passes = [self._surrogate(queried.clone(), self._softness) for _ in range(self.draws)]
        else:
            passes = [self._surrogate(queried.clone(), 0.0)]
        scores = torch.stack([pass_scores for pass_scores, _ in passes]).mean(0)

        if not problem.random:
            _, output = passes[0]
            self._keep_best(points.detach(), output)
        elif is_iterate:
            self._latest = points.detach().clone()
        return precise(scores)

    def _keep_best(self, points: Tensor, output: Tensor) -> None:
        """Offer the points of a query, and end the attack once all its samples are broken."""
        model = self._surrogate.problem.model
        # A surrogate's own scores rank the points until one seems broken. That saves half of the
        # queries.
        if not self._surrogate.faithful and self._may_be_broken(output):
            output = model.scores(points)
        self._run.observe(points, output, output, step=False)
        largest = output.abs().amax(0, keepdim=True)
        if is_safe_success(self._run.best.rank, largest, model.noise).all():
            raise _AttackOver

    def _may_be_broken(self, output: Tensor) -> bool:
        goal = self.batch.goal
        if len(output) != len(goal.labels):  # We cannot tell which samples these rows belong to.
            return True
        return bool(goal.is_adversarial(output).any())

    def loss(self, loss: LossFunction) -> Callable[..., Tensor]:
        """Return our loss as a function of the scores, negated: the libraries raise theirs."""
        return lambda scores, *_: -loss(scores, self.batch.goal)

    def attacked_by(self, attack: Callable[[], Any]) -> Tensor:
        """Run an attack on this model, and return the best of its queries and its result."""
        with suppress(_AttackOver), Model.with_gradients():
            self.hand_in(attack())
        if self._latest is not None:
            return self._latest
        return self._run.best.points

    def hand_in(self, unit: Any) -> None:
        """Take a library's result, which may be too far away, or may never have been scored."""
        problem = self._surrogate.problem
        points = self.batch.threat.project(self._from_unit(as_tensor(unit).to(self.x)))
        if not problem.random:
            scores = problem.model.scores(points)
            self._run.observe(points, scores, scores, step=False)
        elif self._latest is None:
            self._latest = points


def _finite_box(threat: Threat) -> tuple[float, float]:
    """Return the box's edges. An open one is closed where no ball reaches beyond it."""
    low, high = threat.edges
    if not math.isfinite(low):
        low = float(threat.clean.min()) - threat.largest_eps
    if not math.isfinite(high):
        high = float(threat.clean.max()) + threat.largest_eps
    return low, high


def _run_foolbox(model: LibraryModel, attack: Any, **options: Any) -> Tensor:
    wrapped = library("foolbox").PyTorchModel(model, (0, 1), device=model.x.device)
    return attack.run(wrapped, model.x, model.y, **options)


def pgd(
    model: LibraryModel, objective: LossFunction, step: int = 1, rel_stepsize: float = 1
) -> Tensor:
    """Run Foolbox's PGD from a random start, for `step` steps of `rel_stepsize` times eps."""
    attacks = library("foolbox").attacks
    eagerpy = library("eagerpy")
    class_name = "SparseL1DescentAttack" if model.p == 1 else f"{model.norm}PGD"
    attack = getattr(attacks, class_name)(rel_stepsize=rel_stepsize, steps=step, random_start=True)
    loss = model.loss(objective)

    def get_loss_fn(wrapped: Any, _labels: Any) -> Callable[[Any], Any]:
        return lambda points: eagerpy.astensor(loss(wrapped(points).raw).sum())

    attack.get_loss_fn = get_loss_fn
    return _run_foolbox(model, attack, epsilon=model.eps)


def apgd(model: LibraryModel, objective: LossFunction, n_iter: int, rho: float) -> Tensor:
    """Run AutoAttack's APGD once, with our loss in the place of its DLR loss."""
    attack = library("pyautoattack.autopgd_base").APGDAttack(
        model, n_iter, model.norm, eps=model.eps, loss="dlr", rho=rho, device=model.x.device
    )
    attack.dlr_loss = model.loss(objective)
    attack.init_hyperparam(model.x)
    return attack.attack_single_run(model.x, model.y)[0]


def deepfool(model: LibraryModel, candidates: int, loss: str) -> Tensor:
    """Run Foolbox's DeepFool towards so many wrong classes, with its loss of this name."""
    attacks = library("foolbox").attacks
    attack_class = attacks.LinfDeepFoolAttack if model.p == math.inf else attacks.L2DeepFoolAttack
    return _run_foolbox(model, attack_class(candidates=candidates + 1, loss=loss))


def carlini_wagner(model: LibraryModel, **options: Any) -> Any:
    """Run ART's attack of Carlini and Wagner, towards the batch's rival classes if it has any."""
    evasion = library("art.attacks.evasion")
    class_count = Goal.class_count(model(model.x))
    classifier = _art_classifier(model, class_count)
    targets = model.batch.goal.rivals
    options.update(targeted=targets is not None, batch_size=len(model.x), verbose=False)
    if model.p == math.inf:
        for name in _CARLINI_L2_ONLY:
            del options[name]
        attack = evasion.CarliniLInfMethod(classifier, **options | _CARLINI_LINF)
    else:
        attack = evasion.CarliniL2Method(classifier, **options)
    labels = model.y if targets is None else targets
    one_hot = nn.functional.one_hot(labels, class_count)
    return attack.generate(model.x.float().cpu().numpy(), one_hot.float().cpu().numpy())


def _art_classifier(model: LibraryModel, class_count: int) -> Any:
    # ART knows only the CPU and the current CUDA device, and moves its model there. So it gets an
    # empty module, which calls the real one on its own device.
    on_host = nn.Module()
    vars(on_host)["forward"] = lambda unit: model(unit.to(model.x.device)).cpu()
    return library("art.estimators.classification").PyTorchClassifier(
        on_host,
        nn.CrossEntropyLoss(),
        model.x.shape[1:],
        class_count,
        clip_values=(0, 1),
        device_type="cpu",
    )


def fab(model: LibraryModel, rival: int | None, again: bool, **options: Any) -> Tensor:
    """Run AutoAttack's FAB once, from a random start if it is being run `again`.

    It aims at the likeliest wrong class if `rival` is 1, at the next if 2, and at any if None.
    """
    attack_class = library("pyautoattack.fab_pt").FABAttack_PT
    attack = attack_class(model, model.norm, eps=model.eps, device=model.x.device, **options)
    attack.target_class = None if rival is None else rival + 1  # FAB counts the label as the first.
    with Model.without_gradients():
        return attack.attack_single_run(model.x, model.y, again, is_targeted=rival is not None)


def square(model: LibraryModel, objective: LossFunction, n_queries: int, p_init: float) -> Tensor:
    """Run AutoAttack's Square attack, whose first square covers the share `p_init` of an image."""
    attack_class = library("pyautoattack.square").SquareAttack
    attack = attack_class(model, model.norm, n_queries, model.eps, p_init, device=model.x.device)
    if model.x.ndim != 4:
        raise ValueError("Square needs images")

    def margin_and_loss(points: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        scores = model(in_layout_of(model.x, points))
        goal = model.batch.goal.select(rows)
        return goal.margin(scores), objective(scores, goal)

    attack.margin_and_loss = margin_and_loss
    images = with_channels_first(model.x).contiguous()
    attack.init_hyperparam(images)
    # It hands its labels to the loss with each subset, so row numbers stand in for them.
    rows = torch.arange(len(model.x), device=model.x.device)
    return in_layout_of(model.x, attack.attack_single_run(images, rows)[1])


def spsa(model: LibraryModel, iterations: int, samples: int) -> Tensor:
    """Run Torchattacks' SPSA, which estimates each iteration's gradient from so many samples."""
    if model.p != math.inf:
        raise ValueError("Torchattacks' SPSA is for Linf")
    attack = library("torchattacks").SPSA(
        model,
        eps=model.eps,
        delta=model.eps / 4,
        lr=model.eps / 5,
        nb_iter=iterations,
        nb_sample=samples,
        max_batch_size=8,
    )
    return attack(model.x, model.y)


def hop_skip_jump(model: LibraryModel, starts: Tensor, steps: int, queries: int) -> Tensor:
    """Run Foolbox's HopSkipJump from adversarial `starts`, with at most so many queries a step."""
    constraint = "linf" if model.p == math.inf else "l2"
    attack = library("foolbox").attacks.HopSkipJumpAttack(
        steps=steps,
        gamma=_HOP_SKIP_JUMP_GAMMA,
        constraint=constraint,
        initial_gradient_eval_steps=queries // 4,
        max_gradient_eval_steps=queries,
    )
    return _run_foolbox(model, attack, starting_points=model.to_unit(starts.to(model.x)))
