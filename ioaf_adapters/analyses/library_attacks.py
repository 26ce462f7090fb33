"""The libraries' attacks, run on our surrogate and our loss.

They all see the box as [0, 1], which some of them insist on, and every query that they make is a
candidate for the result.
"""

import importlib
import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..adapters.registry import integrations
from ..attacks import Batch, Surrogate
from ..attacks.bpda import with_gradient_of
from ..core import LossFunction, as_tensor, is_safe_success, precise
from ..recording import Method, Run

LEAST_ROWS = 8  # a pass over fewer takes no less time

# From its default constant of 1e-5, it would spend all its time on the first sample.
_CARLINI_LINF = {"initial_const": 5.0, "decrease_factor": 0.5}
_HOP_SKIP_JUMP = {"gamma": 1000.0}  # a coarser binary search than the default, for few queries


class _Over(Exception):
    """Ends an attack that has broken all its samples, or has used its queries or its time."""


def library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        root = name.partition(".")[0]
        known = (it for each in integrations().values() for it in each.packages if it.name == root)
        package = next((each.distribution for each in known), root)
        raise ModuleNotFoundError(f"this needs pip install {package}", name=name) from error


class LibraryModel(nn.Module):
    """The model that a library is given. `x`, `y` and `eps` are the attack's arguments."""

    def __init__(
        self, surrogate: Surrogate, batch: Batch, draws: int = 1, softness: float = 0.0
    ) -> None:
        super().__init__()
        self.eval()
        threat = batch.threat
        self.anchor = nn.Parameter(threat.clean.new_zeros(1))  # libraries read the device off it
        self.batch, self.y, self.p, self.norm = batch, batch.goal.labels, threat.p, threat.norm
        self.draws, self._surrogate, self._softness = draws, surrogate, softness
        self._run = Run(threat, batch.goal, Method("black_box", aligned=False))
        low, high = threat.edges
        self._low = low if math.isfinite(low) else float(threat.clean.min()) - threat.largest_eps
        high = high if math.isfinite(high) else float(threat.clean.max()) + threat.largest_eps
        self._width = high - self._low
        self.x, self.eps = self.to_unit(threat.clean), threat.largest_eps / self._width
        self._latest: Tensor | None = None  # on a random model, where a low margin is luck

    def to_unit(self, points: Tensor) -> Tensor:
        return ((points - self._low) / self._width).clamp(0, 1)

    def forward(self, unit: Tensor) -> Tensor:
        problem, points = self._surrogate.problem, self._points(unit)
        if problem.spent():
            raise _Over
        # An attack that takes one sample at a time would need a pass for each of its queries.
        problem.last_query -= max(0, min(LEAST_ROWS, len(self.x)) - len(points))
        draws = range(self.draws if unit.requires_grad else 1)
        queried, softness = points, self._softness * unit.requires_grad
        if self._surrogate.inset and unit.requires_grad and points.shape == self.x.shape:
            queried = with_gradient_of(points, self.batch.threat.inset(points))
        passes = [self._surrogate(queried.clone(), softness) for _ in draws]
        scores, output = torch.stack([each for each, _ in passes]).mean(0), passes[0][1]
        if problem.random:
            if unit.requires_grad and points.shape == self.x.shape:
                self._latest = points.detach().clone()
        else:
            judged = output
            if not self._surrogate.faithful and self._seems_broken(output):
                judged = problem.model.scores(points.detach())
            self._run.observe(points.detach(), judged, judged, step=False)
            largest = judged.abs().amax(0, keepdim=True)
            if is_safe_success(self._run.best.rank, largest, problem.model.noise).all():
                raise _Over
        return precise(scores)

    def _seems_broken(self, output: Tensor) -> bool:
        """Until then, a surrogate's own scores rank the points, and save half of the queries."""
        goal = self.batch.goal
        return len(output) != len(goal.labels) or bool(goal.is_adversarial(output).any())

    def _points(self, unit: Tensor) -> Tensor:
        points = (unit * self._width + self._low).to(self.x.dtype)
        return points.reshape(-1, *self.x.shape[1:])

    def loss(self, loss: LossFunction) -> Callable[..., Tensor]:
        """In the libraries' sign: they raise it."""
        return lambda scores, *_: -loss(scores, self.batch.goal)

    def attacked_by(self, attack: Callable[[], Any]) -> Tensor:
        """The best points of the attack's queries and its result, even if it is cut short."""
        with suppress(_Over), torch.enable_grad():
            self.hand_in(attack())
        return self._run.best.points if self._latest is None else self._latest

    def hand_in(self, unit: Any) -> None:
        """Take a library's result, which may be too far away or unscored."""
        points = self._points(as_tensor(unit).to(self.x))
        points = self.batch.threat.project(points)
        if self._surrogate.problem.random:
            self._latest = points if self._latest is None else self._latest
        else:
            judged = self._surrogate.problem.model.scores(points)
            self._run.observe(points, judged, judged, step=False)


def _foolbox(model: LibraryModel, attack: Any, eps: float | None, **options: Any) -> Tensor:
    wrapped = library("foolbox").PyTorchModel(model, (0, 1), device=model.x.device)
    budget = {} if eps is None else {"epsilon": eps}
    return attack.run(wrapped, model.x, model.y, **budget, **options)


def pgd(
    model: LibraryModel, objective: LossFunction, step: int = 1, rel_stepsize: float = 1
) -> Tensor:
    attacks, eagerpy = library("foolbox").attacks, library("eagerpy")
    kind = attacks.SparseL1DescentAttack if model.p == 1 else getattr(attacks, f"{model.norm}PGD")
    attack = kind(rel_stepsize=rel_stepsize, steps=step, random_start=True)
    raised = model.loss(objective)
    attack.get_loss_fn = lambda wrapped, _: lambda x: eagerpy.astensor(raised(wrapped(x).raw).sum())
    return _foolbox(model, attack, model.eps)


def apgd(model: LibraryModel, objective: LossFunction, n_iter: int, rho: float) -> Tensor:
    attack = library("pyautoattack.autopgd_base").APGDAttack(
        model, n_iter, model.norm, eps=model.eps, loss="dlr", rho=rho, device=model.x.device
    )
    attack.dlr_loss = model.loss(objective)
    attack.init_hyperparam(model.x)
    return attack.attack_single_run(model.x, model.y)[0]


def deepfool(model: LibraryModel, candidates: int, loss: str) -> Tensor:
    attacks = library("foolbox").attacks
    kind = attacks.LinfDeepFoolAttack if model.p == math.inf else attacks.L2DeepFoolAttack
    return _foolbox(model, kind(candidates=candidates + 1, loss=loss), None)


def carlini_wagner(model: LibraryModel, **options: Any) -> Any:
    evasion, targets = library("art.attacks.evasion"), model.batch.goal.rivals
    classes, host = model(model.x).shape[1], nn.Module()
    # ART knows only the CPU and the current CUDA device, and moves its model there.
    vars(host)["forward"] = lambda unit: model(unit.to(model.x.device)).cpu()
    wrap = library("art.estimators.classification").PyTorchClassifier
    shapes = model.x.shape[1:], classes
    classifier = wrap(host, nn.CrossEntropyLoss(), *shapes, clip_values=(0, 1), device_type="cpu")
    search = {it: options.pop(it) for it in ("binary_search_steps", "max_halving", "max_doubling")}
    options |= {"targeted": targets is not None, "batch_size": len(model.x), "verbose": False}
    if model.p == math.inf:  # this form has no line search, and no search for its constant
        attack = evasion.CarliniLInfMethod(classifier, **options | _CARLINI_LINF)
    else:
        attack = evasion.CarliniL2Method(classifier, **search | options)
    labels = nn.functional.one_hot(model.y if targets is None else targets, classes)
    return attack.generate(model.x.float().cpu().numpy(), labels.float().cpu().numpy())


def fab(model: LibraryModel, place: int | None, again: bool, **options: Any) -> Tensor:
    kind = library("pyautoattack.fab_pt").FABAttack_PT
    attack = kind(model, model.norm, eps=model.eps, device=model.x.device, **options)
    attack.target_class = place and place + 1
    with torch.no_grad():
        return attack.attack_single_run(model.x, model.y, again, is_targeted=place is not None)


def square(model: LibraryModel, objective: LossFunction, n_queries: int, p_init: float) -> Tensor:
    kind = library("pyautoattack.square").SquareAttack
    attack = kind(model, model.norm, n_queries, model.eps, p_init, device=model.x.device)

    def margin_and_loss(points: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        scores, goal = model(points), model.batch.goal.select(rows)
        return goal.margin(scores), objective(scores, goal)

    if model.x.ndim != 4:
        raise ValueError("Square needs images")
    attack.margin_and_loss = margin_and_loss
    attack.init_hyperparam(model.x)
    # It hands its labels to the loss with each subset, so row numbers stand in for them.
    return attack.attack_single_run(model.x, torch.arange(len(model.x), device=model.x.device))[1]


def spsa(model: LibraryModel, iterations: int, samples: int) -> Tensor:
    if model.p != math.inf:
        raise ValueError("Torchattacks' SPSA is for Linf")
    options = {"nb_iter": iterations, "nb_sample": samples, "max_batch_size": 8}
    attack = library("torchattacks").SPSA(model, model.eps, model.eps / 4, model.eps / 5, **options)
    return attack(model.x, model.y)


def hop_skip_jump(model: LibraryModel, starts: Tensor, steps: int, queries: int) -> Tensor:
    kind = partial(library("foolbox").attacks.HopSkipJumpAttack, steps=steps, **_HOP_SKIP_JUMP)
    effort = {"initial_gradient_eval_steps": queries // 4, "max_gradient_eval_steps": queries}
    attack = kind(constraint="linf" if model.p == math.inf else "l2", **effort)
    return _foolbox(model, attack, None, starting_points=model.to_unit(starts.to(model.x)))
