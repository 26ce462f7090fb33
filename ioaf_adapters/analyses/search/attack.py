"""A found attack: it reads as a description, is saved and loaded, and runs on any samples."""

import json
import os
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...attacks import Change, ChangeKind, Problem, Surrogate, accuracy_of
from ...reporting import Accuracy, Result, storage
from ...reporting.data import Found
from ..arguments import problem_of
from ..baseline import run_baseline
from ..evaluations import offered_as_proof, with_search_records, without_indicators
from ..library_attacks import library
from ..progress import Show, bar
from ..repair import BUDGET
from ..repair.protocol import Protocol
from .losses import AIMS, FORMULAS, LossChoice
from .stage import Runner, Stage
from .transformations import substitute_network

FORMAT = 1


@dataclass(frozen=True, repr=False)
class Attacked(Result):
    """`robust_error` is Stutz et al.'s: errors among the samples that the detector accepts."""

    adversarials: Tensor
    robust_accuracy: float
    robust_error: float

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self.robust_accuracy:.1%} robust accuracy>"


def robust_error(problem: Problem, rows: Tensor, points: Tensor, robust: Tensor) -> float:
    """Equation 6 of the paper's appendix C."""
    clean = problem.threat.clean[rows]
    accepted = torch.ones_like(robust)
    if problem.goal.reject is not None:
        shares = (problem.share_of_passes(problem.goal.is_accepted, it) for it in (clean, points))
        accepted = torch.maximum(*shares)
    errors = 1 - robust.minimum(problem.verify(rows, clean).robust)
    return float((errors.sum() / accepted.sum().clamp(min=1e-9)).clamp(max=1))


def result_of(problem: Problem, attack: object, robust: Tensor, name: str) -> Attacked:
    """From the problem's verified `robust`, shape (n,)."""
    points, accuracy = problem.best.points, accuracy_of(robust)
    known = {"accuracy": Accuracy(repaired=accuracy), "search": Found(str(attack), accuracy)}
    evaluation = without_indicators(problem, name, "nobody reported an accuracy to judge", **known)
    error = robust_error(problem, problem.all_rows, points, robust)
    report = offered_as_proof(with_search_records(evaluation, problem, robust))
    return Attacked(points, accuracy, error, report=report)


def repaired(problem: Problem, show: Show) -> Protocol:
    return Protocol(problem, run_baseline(problem, "search"), BUDGET, show).run()


@dataclass(frozen=True, repr=False)
class AdaptiveAttack:
    """With `repairs`, it begins as `repair` does. Each stage then attacks the survivors."""

    threat: dict[str, Any]
    repairs: bool
    changes: tuple[Change, ...]
    stages: tuple[Stage, ...]

    def __str__(self) -> str:
        parts = ["repair"] * self.repairs + [str(stage) for stage in self.stages]
        changes = ", ".join(map(str, self.changes))
        surrogate = f" [{changes}]" if changes and self.stages else ""
        return ("; then ".join(parts) or "no attack") + surrogate

    def __repr__(self) -> str:
        return f"<AdaptiveAttack: {self}>"

    def run(
        self,
        model: Any,
        x: Any,
        y: Any = None,
        *,
        batch_size: int = 256,
        progress: bool = True,
        **changes: Any,
    ) -> Attacked:
        """Attack under the search's threat model and seed, or with `changes` to them."""
        problem = problem_of(model, x, y, batch_size=batch_size, **self.threat | changes)
        with bar("attacking", progress) as show, problem.entered():
            self.apply(problem, show)
            return result_of(problem, self, problem.verified(), "adaptive attack")

    def __call__(self, model: Any, x: Any, y: Any = None, **options: Any) -> Tensor:
        return self.run(model, x, y, **options).adversarials

    def apply(self, problem: Problem, show: Show) -> None:
        surrogate = Surrogate(problem, self.changes)
        runners = [Runner(stage, surrogate) for stage in self.stages]
        if self.repairs:
            repaired(problem, show)
        for number, runner in enumerate(runners):
            show(self.stages[number].backbone, number / len(runners))
            problem.attack(runner)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it as JSON. Learned weights go beside it, in a file that ends in .safetensors."""
        path = Path(path)
        if weights := encode_weights(self.changes):
            storage.write(library("safetensors.torch").save(weights), Path(f"{path}.safetensors"))
        threat = json.loads(json.dumps(self.threat, default=lambda values: values.tolist()))
        document = {
            "attack_format": FORMAT,
            "threat": threat,
            "repairs": self.repairs,
            "changes": encode_changes(self.changes),
            "stages": [asdict(stage) for stage in self.stages],
        }
        storage.write(storage.as_json(document) + "\n", path)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "AdaptiveAttack":
        path = Path(path)
        try:
            document = json.loads(path.read_bytes())
            version = document["attack_format"]
        except (ValueError, KeyError, TypeError, RecursionError):
            raise ValueError(f"{path} is damaged, or is not a saved attack") from None
        if version != FORMAT:
            raise ValueError(f"{path} has attack format {version!r}; this release reads {FORMAT}")
        try:
            learned = any(each["shape"] for each in document["changes"])
            beside = Path(f"{path}.safetensors")
            weights = library("safetensors.torch").load(beside.read_bytes()) if learned else {}
            changes = decode_changes(document["changes"], weights)
            stages = tuple(map(decode_stage, document["stages"]))
            keys = ("eps", "norm", "bounds", "reject", "seed")
            threat = {key: document["threat"][key] for key in keys}
            return cls(threat, bool(document["repairs"]), changes, stages)
        except (OSError, ImportError):
            raise
        except Exception as error:
            raise ValueError(f"{path} or its weights are damaged: {error!r}") from None


def encode_weights(changes: tuple[Change, ...]) -> dict[str, Tensor]:
    return {
        f"{number}.{key}": value.float().cpu().contiguous()
        for number, change in enumerate(changes)
        if change.network
        for key, value in change.network.state_dict().items()
    }


def encode_changes(changes: tuple[Change, ...]) -> list[dict[str, Any]]:
    def shape(change: Change) -> list[int] | None:
        parameters = change.network.parameters() if change.network else ()
        weights = [it for it in parameters if it.ndim > 1]
        return [weights[0].shape[1], weights[-1].shape[0], weights[0].ndim - 2] if weights else None

    plain = ({name: vars(it)[name] for name in ("layer", "kind", "width")} for it in changes)
    return [each | {"shape": shape(it)} for each, it in zip(plain, changes, strict=True)]


def decode_changes(encoded: list[dict[str, Any]], weights: dict[str, Any]) -> tuple[Change, ...]:
    changes = []
    for number, each in enumerate(encoded):
        if each["kind"] not in vars(ChangeKind)["__args__"]:
            raise ValueError(f"unknown change {each['kind']!r}")
        network = None
        if each["shape"]:
            with torch.random.fork_rng(devices=[]):
                network = substitute_network(each["kind"], *each["shape"]).requires_grad_(False)
            own = {key: torch.as_tensor(weights[f"{number}.{key}"]) for key in network.state_dict()}
            network.load_state_dict(own)
        changes.append(Change(str(each["layer"]), each["kind"], float(each["width"]), network))
    return tuple(changes)


def decode_stage(encoded: dict[str, Any]) -> Stage:
    stage = replace(Stage(**encoded), loss=LossChoice(**encoded["loss"]))
    counts = (stage.draws, stage.repeat, stage.loss.targets, stage.seconds)
    if stage.loss.formula not in FORMULAS or stage.loss.aim not in AIMS or min(counts) <= 0:
        raise ValueError(f"no such stage: {encoded}")
    return stage
