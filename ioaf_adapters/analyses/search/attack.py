"""A found attack: it reads as a description, is saved and loaded, and runs on any samples."""

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...attacks import Change, ChangeKind, Problem, Surrogate, accuracy_of
from ...core import CPU
from ...reporting import Accuracy, Report, Result, files, storage
from ...reporting.data import Found
from ...reporting.notices import encodable
from ..arguments import examples_of, problem_of
from ..baseline import run_baseline
from ..evaluations import joined, with_search_records, without_indicators
from ..library_attacks import library
from ..progress import Show, bar
from ..repair import BUDGET
from ..repair.protocol import Protocol
from . import task
from .stage import Runner, Stage
from .stored import checked_threat, require, require_number
from .stored import decode_stage as decode_stage
from .transformations import substitute_network

FORMAT = 1


@dataclass(frozen=True, repr=False)
class Attacked(Result):
    """`robust_error` is Stutz et al.'s: errors among the samples that the detector accepts."""

    adversarials: Tensor
    robust_accuracy: float
    robust_error: float
    perturbations: Tensor | None = field(default=None, kw_only=True)

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self.robust_accuracy:.1%} robust accuracy>"


def robust_error(problem: Problem, rows: Tensor, points: Tensor, robust: Tensor) -> float:
    """Equation 6 of the paper's appendix C."""
    clean = problem.threat.clean[rows]
    accepted = torch.ones_like(robust)
    if problem.goal.reject is not None:
        shares = (
            problem.share_of_passes(problem.goal.is_accepted, rows, it) for it in (clean, points)
        )
        accepted = torch.maximum(*shares)
    errors = 1 - robust.minimum(problem.verify(rows, clean).robust)
    return float((errors.sum() / accepted.sum().clamp(min=1e-9)).clamp(max=1))


def result_of(
    problem: Problem, attack: object, robust: Tensor, name: str, repair: Protocol | None
) -> Attacked:
    """From the problem's verified `robust`, shape (n,), and the repair that it began with."""
    points, accuracy = problem.best.points, accuracy_of(robust)
    known: dict[str, Any] = {
        "accuracy": Accuracy(repaired=accuracy),
        "search": Found(str(attack), accuracy),
    }
    evaluation = without_indicators(
        problem, name, None, **known, **(repair.doubts if repair else {})
    )
    error = robust_error(problem, problem.all_rows, points, robust)
    report = Report([with_search_records(evaluation, problem, robust)])
    examples = examples_of(problem, points)
    return Attacked(robust_accuracy=accuracy, robust_error=error, report=report, **examples)


def repaired(problem: Problem, show: Show) -> Protocol:
    return Protocol(problem).run(run_baseline(problem, "search"), BUDGET, show)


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
        return encodable(("; then ".join(parts) or "no attack") + surrogate)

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
        problem = problem_of(locals() | task.completed(self.threat, changes))
        with bar("attacking", progress) as show, problem.entered():
            repair = self.apply(problem, show)
            return joined(result_of(problem, self, problem.verified(), "adaptive attack", repair))

    def __call__(self, model: Any, x: Any, y: Any = None, **options: Any) -> Tensor:
        return self.run(model, x, y, **options).adversarials

    def apply(self, problem: Problem, show: Show) -> Protocol | None:
        """Returns the repair that it began with."""
        surrogate = Surrogate(problem, self.changes)
        runners = [Runner(stage, surrogate) for stage in self.stages]
        repair = repaired(problem, show) if self.repairs else None
        for number, runner in enumerate(runners):
            show(self.stages[number].backbone, number / len(runners))
            problem.attack(runner)
        return repair

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it as JSON. Learned weights go beside it, in a file that ends in .safetensors."""
        path = Path(path)
        if weights := encode_weights(self.changes):
            files.write(library("safetensors.torch").save(weights), Path(f"{path}.safetensors"))
        threat = json.loads(
            json.dumps(task.storable(self.threat), default=lambda values: values.tolist())
        )
        document = {
            "attack_format": FORMAT,
            "threat": threat,
            "repairs": self.repairs,
            "changes": encode_changes(self.changes),
            "stages": [asdict(stage) for stage in self.stages],
        }
        files.write(storage.as_json(document) + "\n", path)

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
            repairs = document["repairs"]
            require(isinstance(repairs, bool), "repairs", "true or false", repairs)
            return cls(checked_threat(document["threat"]), repairs, changes, stages)
        except (OSError, ImportError):
            raise
        except Exception as error:
            cause = f"there is no {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"{path} or its weights are damaged: {cause}") from None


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
        network, name = None, f"the {each['kind']} change's"
        require_number(each["width"], f"{name} width", 0, above=each["kind"] == "secant")
        if each["kind"] in ("conv1", "conv2"):
            own = {
                key.partition(".")[2]: torch.as_tensor(values, device=CPU)
                for key, values in weights.items()
                if key.startswith(f"{number}.")
            }
            stored = list(own.values())
            if not stored or not all(it.isfinite().all() for it in stored):
                raise ValueError(f"{name} weights are missing, or hold NaN or infinity")
            *channels, dimensions = each["shape"]
            for count in channels:  # before a network of that size is built
                require_number(count, f"{name} channels", 1, max(it.numel() for it in stored), True)
            require_number(dimensions, f"{name} dimensions", 0, 3, whole=True)
            with torch.random.fork_rng(devices=[]), CPU:
                network = substitute_network(each["kind"], *each["shape"]).requires_grad_(False)
            network.load_state_dict({key: own[key] for key in network.state_dict()})
        changes.append(Change(str(each["layer"]), each["kind"], float(each["width"]), network))
    return tuple(changes)
