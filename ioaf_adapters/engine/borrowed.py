"""The libraries' attacks, run on our surrogate and our loss.

They all see the box as [0, 1], which some of them insist on, and every query that they make is a
candidate for the result.
"""

import contextlib
import importlib
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..tracing.call import Method
from ..tracing.run import Run
from ..tracing.threat import precise
from . import geometry
from .arena import Task
from .objectives import Objective
from .surrogate import Surrogate

_PACKAGES = {"art": "adversarial-robustness-toolbox"}


class OutOfTime(Exception):
    """Ends an attack that has used its time."""


class _AllBroken(Exception):
    pass


def library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        package = _PACKAGES.get(name.partition(".")[0], name.partition(".")[0])
        raise ModuleNotFoundError(f"this needs pip install {package}", name=name) from error


class Bench(nn.Module):
    """The model that a library is given. `x`, `y` and `eps` are the attack's arguments."""

    def __init__(
        self, surrogate: Surrogate, task: Task, draws: int = 1, deadline: float = math.inf
    ) -> None:
        super().__init__()
        self.eval()
        threat = task.threat
        self.anchor = nn.Parameter(threat.clean.new_zeros(1))  # libraries read the device off it
        self.task, self.y, self.p, self.norm = task, task.goal.labels, threat.p, threat.norm
        self.draws, self.timed_out = draws, False
        self._surrogate, self._deadline = surrogate, deadline
        self._run = Run(threat, task.goal, Method("black_box", aligned=False))
        low = float(torch.as_tensor(threat.low).min())
        high = float(torch.as_tensor(threat.high).max())
        self._low = low if math.isfinite(low) else float(threat.clean.min()) - threat.largest_eps
        high = high if math.isfinite(high) else float(threat.clean.max()) + threat.largest_eps
        self._width = high - self._low
        self.x = ((threat.clean - self._low) / self._width).clamp(0, 1)
        self.eps = threat.largest_eps / self._width
        self._results: list[Tensor] = []

    def forward(self, unit: Tensor) -> Tensor:
        if time.monotonic() > self._deadline:
            raise OutOfTime
        arena, points = self._surrogate.arena, self._points(unit)
        passes = [
            self._surrogate(points.clone()) for _ in range(self.draws if unit.requires_grad else 1)
        ]
        scores, output = torch.stack([each for each, _ in passes]).mean(0), passes[0][1]
        if arena.random:
            if unit.requires_grad and points.shape == self.x.shape:
                self._results[-1:] = [points.detach().clone()]
        else:
            judged = output if self._surrogate.faithful else arena.model.scores(points.detach())
            self._run.observe(points.detach(), judged, judged, step=False)
            if (self._run.best.rank < 0).all():
                raise _AllBroken
        return precise(scores)

    def _points(self, unit: Tensor) -> Tensor:
        points = (unit * self._width + self._low).to(self.x.dtype)
        return points.reshape(-1, *self.x.shape[1:])

    def loss(self, objective: Objective) -> Callable[..., Tensor]:
        """In the libraries' sign: they raise it."""
        return lambda scores, *_: -objective(scores, self.task)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        try:
            with torch.enable_grad():
                yield
        except OutOfTime:
            self.timed_out = True
        except _AllBroken:
            pass

    def hand_in(self, unit: Any) -> None:
        """Take a library's result, which may be too far away or unscored."""
        points = self._points(torch.as_tensor(unit).detach().to(self.x))
        points = geometry.project(self.task.threat, points)
        if self._surrogate.arena.random:
            self._results[-1:] = self._results[-1:] or [points]
        else:
            judged = self._surrogate.arena.model.scores(points)
            self._run.observe(points, judged, judged, step=False)

    def best(self) -> Tensor:
        return self._results[-1] if self._results else self._run.best.points


def _foolbox(bench: Bench, attack: Any, eps: float | None, **options: Any) -> Tensor:
    model = library("foolbox").PyTorchModel(bench, (0, 1), device=bench.x.device)
    budget = {} if eps is None else {"epsilon": eps}
    return attack.run(model, bench.x, bench.y, **budget, **options)


def pgd(bench: Bench, objective: Objective, step: int, rel_stepsize: float) -> Tensor:
    attacks, eagerpy = library("foolbox").attacks, library("eagerpy")
    kind = attacks.SparseL1DescentAttack if bench.p == 1 else getattr(attacks, f"{bench.norm}PGD")
    attack = kind(rel_stepsize=rel_stepsize, steps=step, random_start=True)
    loss = bench.loss(objective)
    attack.get_loss_fn = lambda model, _: lambda x: eagerpy.astensor(loss(model(x).raw).sum())
    return _foolbox(bench, attack, bench.eps)


def fgsm(bench: Bench, objective: Objective) -> Tensor:
    return pgd(bench, objective, 1, 1.0)


def apgd(bench: Bench, objective: Objective, n_iter: int, rho: float) -> Tensor:
    attack = library("pyautoattack.autopgd_base").APGDAttack(
        bench, n_iter, bench.norm, eps=bench.eps, loss="dlr", rho=rho, device=bench.x.device
    )
    attack.dlr_loss = bench.loss(objective)
    attack.init_hyperparam(bench.x)
    return attack.attack_single_run(bench.x, bench.y)[0]


def deepfool(bench: Bench, objective: Objective | None, candidates: int, loss: str) -> Tensor:
    attacks = library("foolbox").attacks
    kind = attacks.LinfDeepFoolAttack if bench.p == math.inf else attacks.L2DeepFoolAttack
    return _foolbox(bench, kind(candidates=candidates + 1, loss=loss), None)


def carlini_wagner(
    bench: Bench,
    targets: Tensor | None,
    binary_search_steps: int,
    max_halving: int,
    max_doubling: int,
    **options: Any,
) -> Any:
    evasion = library("art.attacks.evasion")
    classes = bench(bench.x).shape[1]
    classifier = library("art.estimators.classification").PyTorchClassifier(
        bench,
        nn.CrossEntropyLoss(),
        bench.x.shape[1:],
        classes,
        clip_values=(0, 1),
        device_type="gpu" if bench.x.is_cuda else "cpu",
    )
    options |= {"targeted": targets is not None, "batch_size": len(bench.x), "verbose": False}
    if bench.p == math.inf:  # this form has no line search, and no search for its constant
        # From its default constant of 1e-5, it would spend all its time on the first sample.
        attack = evasion.CarliniLInfMethod(
            classifier, initial_const=5.0, decrease_factor=0.5, **options
        )
    else:
        search = {"max_halving": max_halving, "max_doubling": max_doubling}
        attack = evasion.CarliniL2Method(
            classifier, binary_search_steps=binary_search_steps, **search | options
        )
    labels = nn.functional.one_hot(bench.y if targets is None else targets, classes)
    return attack.generate(bench.x.float().cpu().numpy(), labels.float().cpu().numpy())


def fab(bench: Bench, place: int | None, again: bool, **options: Any) -> Tensor:
    attack = library("pyautoattack.fab_pt").FABAttack_PT(
        bench, bench.norm, eps=bench.eps, device=bench.x.device, **options
    )
    attack.target_class = place and place + 1
    with torch.no_grad():
        return attack.attack_single_run(bench.x, bench.y, again, is_targeted=place is not None)


def square(bench: Bench, objective: Objective, n_queries: int, p_init: float) -> Tensor:
    attack = library("pyautoattack.square").SquareAttack(
        bench, bench.norm, n_queries, bench.eps, p_init, device=bench.x.device
    )

    def margin_and_loss(points: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        scores, task = bench(points), bench.task.select(rows)
        return task.goal.margin(scores), objective(scores, task)

    if bench.x.ndim != 4:
        raise ValueError("Square needs images")
    attack.margin_and_loss = margin_and_loss
    attack.init_hyperparam(bench.x)
    # It hands its labels to the loss with each subset, so row numbers stand in for them.
    return attack.attack_single_run(bench.x, torch.arange(len(bench.x), device=bench.x.device))[1]


def spsa(bench: Bench, iterations: int, samples: int) -> Tensor:
    if bench.p != math.inf:
        raise ValueError("Torchattacks' SPSA is for Linf")
    options = {"nb_iter": iterations, "nb_sample": samples, "max_batch_size": 8}
    attack = library("torchattacks").SPSA(bench, bench.eps, bench.eps / 4, bench.eps / 5, **options)
    return attack(bench.x, bench.y)


def hop_skip_jump(bench: Bench, starts: Tensor, steps: int, evaluations: int) -> Tensor:
    attack = library("foolbox").attacks.HopSkipJumpAttack(
        steps=steps,
        initial_gradient_eval_steps=evaluations // 4,
        max_gradient_eval_steps=evaluations,
        constraint="linf" if bench.p == math.inf else "l2",
        gamma=1000.0,
    )
    unit = ((starts.to(bench.x) - bench._low) / bench._width).clamp(0, 1)
    return _foolbox(bench, attack, None, starting_points=unit)
