"""A found attack: it reads as a description, is saved and loaded, and runs on any samples."""

import json
import math
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..._interruptions import raise_if_interruption
from ...attacks import Change, ChangeKind, Problem, accuracy_of
from ...core import CPU, current_isolation
from ...reporting import Accuracy, Report, Result, files, storage
from ...reporting.data import Found
from ...reporting.notices import encodable, printable
from ..arguments import examples_of, problem_of
from ..baseline import run_baseline
from ..evaluations import joined, with_search_records, without_indicators
from ..library_attacks import library
from ..progress import Show, bar
from ..repair import BUDGET
from ..repair.protocol import Protocol
from . import task
from .stage import Runner, Stage, check_fit
from .stored import checked_threat, decode_stage, require, require_number
from .surrogates import Surrogates
from .transformations import substitute_network

FORMAT = 1

_FIRST_SEED = -10  # of the stages. Those above it are a repair's
_STATE_QUERIES = 20  # to tell whether the model keeps a state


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
    clean, accepted = problem.threat.clean[rows], torch.ones_like(robust)
    if problem.goal.reject is not None:
        shares = (
            problem.share_of_passes(problem.goal.is_accepted, rows, it) for it in (clean, points)
        )
        accepted = torch.maximum(*shares)
    errors = (1 - robust).maximum(problem.wrong[rows])
    return float((errors.sum() / accepted.sum().clamp(min=1e-9)).clamp(max=1))


def result_queries(problem: Problem) -> int:
    """What it takes to verify the best points and to make a result of them, at most."""
    passes = 2 + 2 * (problem.goal.reject is not None)
    return len(problem) * (passes * problem.draws + 1) + _STATE_QUERIES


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


def repaired(problem: Problem, budget: int, show: Show) -> Protocol:
    return Protocol(problem).run(run_baseline(problem, "search"), budget, show)


def run_stage(stage: Stage, place: int, surrogates: Surrogates, last_query: float) -> float:
    """On the survivors, with draws that depend on its `place` alone. Returns how many it broke."""
    runner = Runner(stage, surrogates, last_query)
    current_isolation().reseed(_FIRST_SEED - place)
    return surrogates.problem.attack(runner)


@dataclass(frozen=True, repr=False)
class AdaptiveAttack:
    """With `repairs`, it begins as `repair` does. Each stage then attacks the survivors."""

    threat: dict[str, Any]
    repairs: bool
    changes: tuple[Change, ...]
    stages: tuple[Stage, ...]
    repair_budget: int = BUDGET

    def __str__(self) -> str:
        parts = ["repair"] * self.repairs + [str(stage) for stage in self.stages]
        changes = ", ".join(map(str, self.changes))
        is_used = changes and any(not each.surrogate.opening for each in self.stages)
        surrogate = f" [{changes}]" if is_used else ""
        return encodable(printable(("; then ".join(parts) or "no attack") + surrogate))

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

    def apply(self, problem: Problem, show: Show, last_query: float = math.inf) -> Protocol | None:
        """Returns the repair that it began with."""
        surrogates = Surrogates(problem, self.changes)
        for stage in self.stages:  # what does not fit is refused before any time is spent
            check_fit(stage, surrogates)
        repair = repaired(problem, self.repair_budget, show) if self.repairs else None
        for number, stage in enumerate(self.stages):
            show(stage.backbone, number / len(self.stages))
            run_stage(stage, number, surrogates, last_query)
        return repair

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it as JSON. Learned weights go beside it, in a file that ends in .safetensors."""
        path = Path(path)
        if weights := encode_weights(self.changes):
            content = library("safetensors.torch").save(weights)
            files.write(content, Path(f"{path}.safetensors"), permissions_from=path)
        threat = json.loads(
            json.dumps(task.storable(self.threat), default=lambda values: values.tolist())
        )
        if "bounds" in threat.get(task.NEEDS, ()):
            threat["bounds"] = None  # These are the first sample's, and may equal its features.
        document = {
            "attack_format": FORMAT,
            "threat": threat,
            "repairs": self.repairs,
            "repair_budget": self.repair_budget,
            "changes": encode_changes(self.changes),
            "stages": [asdict(stage) for stage in self.stages],
        }
        files.write(storage.as_json(document) + "\n", path)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "AdaptiveAttack":
        path = Path(path)
        name = printable(path)
        try:
            document = json.loads(path.read_bytes())
            version = document["attack_format"]
        except (ValueError, KeyError, TypeError, RecursionError):
            raise ValueError(f"{name} is damaged, or is not a saved attack") from None
        if version != FORMAT:
            raise ValueError(f"{name} has attack format {version!r}; this release reads {FORMAT}")
        try:
            learned = any(each["shape"] for each in document["changes"])
            beside = Path(f"{path}.safetensors")
            weights = library("safetensors.torch").load(beside.read_bytes()) if learned else {}
            changes = decode_changes(document["changes"], weights)
            stages = tuple(map(decode_stage, document["stages"]))
            repairs = document["repairs"]
            require(isinstance(repairs, bool), "repairs", "true or false", repairs)
            budget = document.get("repair_budget", BUDGET)
            require_number(budget, "repair_budget", 0, whole=True)
            return cls(checked_threat(document["threat"]), repairs, changes, stages, budget)
        except (OSError, ImportError):
            raise
        except Exception as error:
            raise_if_interruption(error)
            cause = f"there is no {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"{name} or its weights are damaged: {printable(cause)}") from None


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
