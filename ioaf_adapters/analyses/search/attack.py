"""The attack that a search finds, which prints as a description, is saved, and runs on any samples.

An `AdaptiveAttack` may begin with `repair`. It then runs a sequence of stages, each of which is one
attack algorithm with its parameters, on the samples that are still unbroken. The search itself
runs its stages and makes its result with the functions here, so a found attack does on the same
samples what it did during the search.
"""

import json
import math
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..._interruptions import raise_if_interruption
from ...attacks import LayerChange, Problem, accuracy_of
from ...core import current_isolation
from ...core.progress import Show, bar
from ...evaluation.task import ARGUMENTS, Task
from ...reporting import Accuracy, Report, Result, files, storage
from ...reporting.data import SearchOutcome
from ...reporting.notices import encodable, printable
from ...reporting.verdicts import with_variances
from .. import migration
from ..arguments import examples_of, problem_of
from ..baseline import run_baseline
from ..checks.coverage import refuse_segmentation
from ..evaluations import joined, with_search_records, without_indicators
from ..library_attacks import library
from ..repair import BUDGET
from ..repair.protocol import Protocol
from . import stored
from .stage import Runner, Stage, check_fit
from .surrogates import Surrogates

FORMAT = 1

_FIRST_SEED = -10  # The stages count down from this seed. Those above it are a repair's.
_STATE_QUERIES = 20  # It takes at most so many queries to tell whether the model keeps a state.


@dataclass(frozen=True, repr=False)
class Attacked(Result):
    """The result of running an adaptive attack.

    adversarials: the best point of each sample, as the model takes it, in the shape of x.
    robust_accuracy: the model's accuracy on those points. A rejection counts for the defence.
    robust_error: the errors among the samples that the detector accepts, as in Stutz et al.
    perturbations: under a manipulation, the delta of each sample.
    """

    adversarials: Tensor
    robust_accuracy: float
    robust_error: float
    perturbations: Tensor | None = field(default=None, kw_only=True)

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self.robust_accuracy:.1%} robust accuracy>"


@dataclass(frozen=True, repr=False)
class AdaptiveAttack:
    """An attack that `search` has found.

    threat: the arguments of the task that it was found for, and the seed.
    repairs: whether it begins as `repair` does.
    changes: the changes to the model's layers that give its stages a gradient.
    stages: the attacks that it runs in turn, each on the samples that are still unbroken.
    repair_budget: the queries for each sample that its repair may take.
    """

    threat: dict[str, Any]
    repairs: bool
    changes: tuple[LayerChange, ...]
    stages: tuple[Stage, ...]
    repair_budget: int = BUDGET

    def __str__(self) -> str:
        steps = [str(stage) for stage in self.stages]
        if self.repairs:
            steps.insert(0, "repair")
        if not steps:
            return "no attack"
        description = "; then ".join(steps)
        uses_changes = any(not stage.surrogate.opening for stage in self.stages)
        if self.changes and uses_changes:
            description += f" [{', '.join(map(str, self.changes))}]"
        return encodable(printable(description))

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
        """Attack these samples, under the task and the seed of the search.

        model: a function from inputs to scores, or to what the margin judges. It is not altered.
        x: the inputs, of shape (n, ...), or a DataLoader of inputs and labels.
        y: the labels, or what the margin needs. Leave it out if `x` is a DataLoader.
        batch_size: the most rows that the model gets at once.
        progress: show on stderr how far the work is, once it has taken a few seconds.
        changes: other values for `seed`, or for the task's arguments as `search` takes them. An
            attack keeps nothing that belongs to single samples, such as `targets`, and a saved one
            keeps no function, such as `margin`. Those must be given again.
        """
        seed = changes.pop("seed", self.threat["seed"])
        unknown = changes.keys() - set(ARGUMENTS)
        if unknown:
            raise TypeError(
                f"unknown argument {min(unknown)!r}: choose from {', '.join(ARGUMENTS)}, seed"
            )
        task = Task.from_dict(self.threat).completed(changes)
        problem = problem_of(model, x, y, task, seed=seed, batch_size=batch_size)
        refuse_segmentation(problem, "an attack from search")
        with bar("attacking", shown=progress) as show, problem.entered():
            repair = self.apply(problem, show)
            return joined(result_of(problem, self, problem.verified(), "adaptive attack", repair))

    def __call__(self, model: Any, x: Any, y: Any = None, **options: Any) -> Tensor:
        """Return the adversarial examples alone. The arguments are those of `run`."""
        return self.run(model, x, y, **options).adversarials

    def apply(self, problem: Problem, show: Show, last_query: float = math.inf) -> Protocol | None:
        """Attack a problem that has been entered, and return the repair that it began with, if any.

        The stages end once the model's count of queries reaches `last_query`.
        """
        surrogates = Surrogates(problem, self.changes)
        for stage in self.stages:  # What does not fit is refused before any time is spent.
            check_fit(stage, surrogates)
        repair = None
        if self.repairs:
            repair = repaired(problem, self.repair_budget, show)
        for position, stage in enumerate(self.stages):
            show(stage.backbone, position / len(self.stages))
            run_stage(stage, position, surrogates, last_query)
        return repair

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the attack to `path` as JSON. Learned weights go beside it, in PATH.safetensors."""
        path = Path(path)
        weights = stored.encode_weights(self.changes)
        if weights:
            content = library("safetensors.torch").save(weights)
            files.write(content, _weights_file(path), permissions_from=path)
        task = Task.from_dict(self.threat)
        threat = stored.with_seed(task.to_dict(), self.threat["seed"])
        if "bounds" in task.needs:
            threat["bounds"] = None  # These are the first sample's, and may equal its features.
        document = {
            "attack_format": FORMAT,
            "threat": threat,
            "repairs": self.repairs,
            "repair_budget": self.repair_budget,
            "changes": stored.encode_changes(self.changes),
            "stages": [asdict(stage) for stage in self.stages],
        }
        files.write(storage.as_json(document) + "\n", path)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "AdaptiveAttack":
        """Read the attack that `save` wrote to `path`. A ValueError names any senseless value."""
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
            return cls._decode(migration.saved_attack(document), _weights_file(path))
        except (OSError, ImportError):
            raise
        except Exception as error:
            raise_if_interruption(error)
            cause = f"there is no {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"{name} or its weights are damaged: {printable(cause)}") from None

    @classmethod
    def _decode(cls, document: dict[str, Any], weights_file: Path) -> "AdaptiveAttack":
        weights = {}
        if any(change["shape"] for change in document["changes"]):
            weights = library("safetensors.torch").load(weights_file.read_bytes())
        changes = stored.decode_changes(document["changes"], weights)
        stages = tuple(map(stored.decode_stage, document["stages"]))
        repairs = document["repairs"]
        stored.require(isinstance(repairs, bool), "repairs", "true or false", repairs)
        repair_budget = document["repair_budget"]
        stored.require_number(repair_budget, "repair_budget", 0, whole=True)
        threat = stored.decode_threat(document["threat"])
        return cls(threat, repairs, changes, stages, repair_budget)


def _weights_file(path: Path) -> Path:
    return Path(f"{path}.safetensors")


def threat_of(problem: Problem) -> dict[str, Any]:
    """Return the `threat` of an `AdaptiveAttack` that was found on this problem."""
    return stored.encode_threat(problem, keep_functions=True)


def repaired(problem: Problem, budget: int, show: Show) -> Protocol:
    """Run a repair of so many queries for each sample, which leaves its points in the problem."""
    return Protocol(problem).run(run_baseline(problem, "search"), budget, show)


def run_stage(stage: Stage, position: int, surrogates: Surrogates, last_query: float) -> float:
    """Run a stage on the unbroken samples, and return how many it broke.

    Its random draws depend only on the problem's seed and on its `position` in the sequence.
    """
    runner = Runner(stage, surrogates, last_query)
    current_isolation().reseed(_FIRST_SEED - position)
    return surrogates.problem.attack(runner)


def robust_error(problem: Problem, rows: Tensor, points: Tensor, robust: Tensor) -> float:
    """Return the errors on these rows, as a share of the samples that the detector accepts.

    This is equation 6 in appendix C of Yao et al. A sample counts if its input or its point is
    accepted. `robust` has the share of passes in which each point is no success, shape (rows,).
    """
    accepted = torch.ones_like(robust)
    if problem.goal.reject is not None:
        is_accepted = problem.goal.is_accepted
        accepted_clean = problem.share_of_passes(is_accepted, rows, problem.threat.clean[rows])
        accepted_attacked = problem.share_of_passes(is_accepted, rows, points)
        accepted = torch.maximum(accepted_clean, accepted_attacked)
    errors = (1 - robust).maximum(problem.wrong[rows])
    return float((errors.sum() / accepted.sum().clamp(min=1e-9)).clamp(max=1))


def result_queries(problem: Problem, draws: int) -> int:
    """Return the most queries for verifying the best points on so many draws, and `result_of`."""
    further_passes = 1 if problem.goal.reject is None else 3
    return len(problem) * (draws + further_passes * problem.draws + 1) + _STATE_QUERIES


def result_of(
    problem: Problem, attack: object, robust: Tensor, name: str, repair: Protocol | None
) -> Attacked:
    """Return the problem's best points as a result, whose report calls the analysis `name`.

    `attack` prints as the description of what ran. `robust` is `problem.verified()`, shape (n,).
    The report takes its verdict from the `repair` that the attack began with.
    """
    points = problem.best.points
    accuracy = accuracy_of(robust)
    doubts = repair.doubts if repair else {}
    evaluation = without_indicators(
        problem,
        name,
        None,
        accuracy=Accuracy(repaired=accuracy),
        search=SearchOutcome(str(attack), accuracy),
        **doubts,
    )
    error = robust_error(problem, problem.all_rows, points, robust)
    evaluation = with_search_records(evaluation, problem, robust)
    report = Report([with_variances(evaluation, **problem.variances)])
    examples = examples_of(problem, points)
    return Attacked(robust_accuracy=accuracy, robust_error=error, report=report, **examples)
