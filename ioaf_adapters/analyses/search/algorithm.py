"""Algorithm 1 of Yao et al.: the surrogate, then a greedy sequence of attacks."""

import hashlib
import importlib.util
import math
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...attacks import Change, Problem, Surrogate, accuracy_of
from ...core import CPU, is_out_of_memory
from ...core.tensors import digests
from ...reporting import describe_error
from ...reporting.extras import under
from ..evaluations import digest_of, sample_keys
from ..progress import Show
from ..repair.moves import NO_GRADIENTS, UNBOUNDED, UNSTABLE
from ..repair.protocol import Protocol
from . import attack as saved
from . import space, task, transformations
from .attack import AdaptiveAttack, Attacked, robust_error
from .backbones import BACKBONES
from .space import Budget
from .stage import Runner, Stage
from .state import SearchState, quiet

_TIE_BREAK = 1e-3  # the weight of the margin beside the error
_GAIN_BY_CHANCE = 0.25  # samples, on a random model
_KEPT_IN_HALVING = 1 / 4  # as in the paper
_LEAST_TO_HOLD_OUT = 200  # samples; with that many, up to half are kept from the search
_MOST_SEARCHED = 1000
_FAILED = -1.0
_SURROGATE_TEST = Stage("APGD", {"n_iter": 30, "rho": 0.75})
_OWN_SURROGATE_TEST = Stage("Descent", {"steps": 30, "first": 2.0})


@dataclass(frozen=True, repr=False)
class Searched(Attacked):
    """`held_out_accuracy` is on the samples that the search did not see, if there were enough."""

    attack: AdaptiveAttack
    held_out_accuracy: float | None
    trials: list[dict[str, Any]]

    def __str__(self) -> str:
        held_out = self.held_out_accuracy
        unseen = "" if held_out is None else f" ({held_out:.1%} held out)"
        return f"{self.robust_accuracy:.1%} robust accuracy{unseen} {under(str(self.attack))}"


def find(problem: Problem, budget: Budget, steer: bool, storage: Any, show: Show) -> Searched:
    rows, unseen = problem.all_rows, problem.all_rows[:0]
    if len(rows) >= _LEAST_TO_HOLD_OUT:
        generator = torch.Generator(CPU).manual_seed(problem.seed)
        order = torch.randperm(len(rows), generator=generator, device=CPU)
        seen = min(len(rows) // 2, _MOST_SEARCHED)
        rows, unseen = order[:seen], order[seen:]
    part = problem.fork(rows) if len(unseen) else problem
    with quiet():
        search = Search(part, budget, steer, storage, show)
        attack = search.run()
    if len(unseen):
        rest = problem.fork(unseen)
        attack.apply(rest, show)
        for where, each in ((rows, part), (unseen, rest)):
            problem.keep(where, each.best)
    robust = problem.verified()
    held_out = accuracy_of(robust[unseen]) if len(unseen) else None
    found = vars(saved.result_of(problem, attack, robust, "search", search.repair))
    return Searched(**found, attack=attack, held_out_accuracy=held_out, trials=search.trials)


class Search:
    def __init__(
        self, problem: Problem, budget: Budget, steer: bool, storage: Any, show: Show
    ) -> None:
        self.problem, self.trials = problem, list[dict[str, Any]]()
        self.repair: Protocol | None = None
        self._budget, self._steer, self._show = budget, steer, show
        self._end = time.monotonic() + budget.total_seconds
        threat, self._threat = problem.threat, task.arguments_of(problem)
        samples: Any = digests(threat.clean), problem.goal.labels.tolist()
        samples, stated = (
            samples if problem.is_plain else sample_keys(problem),
            task.storable(self._threat),
        )
        shape = (steer, budget.samples, budget.seconds, self._backbones())
        identity = repr((digest_of(problem), samples, stated, shape))  # stored states hold it
        self._state = SearchState(storage, hashlib.sha256(identity.encode()).hexdigest()[:16])

    def _backbones(self) -> list[str]:
        return [
            name
            for name, each in BACKBONES.items()
            if each.is_ours != self.problem.is_plain
            and not (each.needs and importlib.util.find_spec(each.needs) is None)
            and not (each.images_only and self.problem.threat.clean.ndim != 4)
        ]

    def run(self) -> AdaptiveAttack:
        problem, names = self.problem, self._backbones()
        if problem.is_plain and "APGD" not in names:
            raise ModuleNotFoundError("the search needs its extra: pip install '.[search]'")
        if self._steer:
            self.repair = saved.repaired(problem, lambda it, _: self._show(it, 0))
        repair = self.repair
        changes = self._surrogate(repair) if len(problem.unbroken) else ()
        surrogate, stages = Surrogate(problem, changes), []
        names = _ruled_in(names, repair, problem.random, changes) if repair else names
        for number in range(self._budget.length):
            rows = self._state.decide(f"rows {number}", lambda: _shuffled(problem.unbroken))
            stage = self._round(number, problem.all_rows[rows], names, surrogate) if rows else None
            if stage is None:
                break
            self._show(f"running {stage.backbone}", (number + 1) / self._budget.length)
            if problem.attack(Runner(stage, surrogate)) > _GAIN_BY_CHANCE * problem.random:
                stages.append(stage)
            elif stages or repair:
                break  # a further round would meet the same samples
        return AdaptiveAttack(self._threat, self._steer, changes, tuple(stages))

    def _surrogate(self, repair: Protocol | None) -> tuple[Change, ...]:
        problem, start = self.problem, repair.surrogate.changes if repair else ()
        is_sound = repair and not {NO_GRADIENTS, UNBOUNDED} & set(repair.remaining)
        if repair and repair.has_gradients and is_sound:
            return start  # the indicators find nothing left to fix in it

        def work() -> dict[str, Any]:
            self._show("choosing the surrogate", 0)
            rows = problem.all_rows[_shuffled(problem.unbroken)[: self._budget.samples]]
            test = _SURROGATE_TEST if problem.is_plain else _OWN_SURROGATE_TEST
            default = replace(test, seconds=self._budget.seconds)

            def score(changes: Sequence[Change]) -> float:
                return self._score(default, Surrogate(problem, changes), rows)["score"]

            changes = tuple(transformations.choose(problem, score, start))
            weights = {key: it.tolist() for key, it in saved.encode_weights(changes).items()}
            return {"changes": saved.encode_changes(changes), "weights": weights}

        chosen = self._state.decide("surrogate", work)
        return saved.decode_changes(chosen["changes"], chosen["weights"])

    def _score(self, stage: Stage, surrogate: Surrogate, rows: Tensor) -> dict[str, Any]:
        """The robust test error, with the loss to break ties. A crash is a result too."""
        problem, start = self.problem, time.monotonic()
        try:
            runner = Runner(stage, surrogate)
            found = problem.attempt(runner, rows)
        except Exception as error:
            if is_out_of_memory(error):  # even on one sample: that says nothing of this attack
                raise
            result = {"score": _FAILED, "state": "crashed", "error": describe_error(error)}
        else:
            tie = _TIE_BREAK * float(found.rank.nan_to_num(0).atan().mean())
            score = robust_error(problem, rows, found.points, found.robust) - tie
            result = {"score": score, "state": "out of time" if runner.timed_out else "finished"}
        return result | {"seconds": round(time.monotonic() - start, 2)}

    def _round(
        self, number: int, rows: Tensor, names: list[str], surrogate: Surrogate
    ) -> Stage | None:
        """TPE on a few samples, then successive halving on more and more of them."""
        budget = self._budget
        seed, startup = self.problem.seed + number, max(2, budget.trials // 3)
        study = self._state.study(f"round-{number}", seed, startup)

        def finished() -> list[dict[str, Any]]:
            trials = study.get_trials(deepcopy=False)
            return [it.user_attrs["result"] for it in trials if it.state.name == "COMPLETE"]

        while len(finished()) < budget.trials and time.monotonic() < self._end:
            trial = study.ask()
            stage = space.draw(trial, names, self.problem.random, budget.seconds)
            done = (number + len(finished()) / budget.trials) / budget.length
            self._show(f"attack {number + 1}, trial {trial.number + 1}: {stage.backbone}", done)
            result = self._score(stage, surrogate, rows[: budget.samples])
            trial.set_user_attr("result", result | {"stage": asdict(stage), "round": number})
            study.tell(trial, result["score"])
        results = finished()
        self.trials += [it | {"attack": str(saved.decode_stage(it["stage"]))} for it in results]
        if not (results := [each for each in results if each["state"] != "crashed"]):
            return None
        key = f"winner {number} of {budget.trials}"
        winner = self._state.decide(key, partial(self._halve, results, rows, surrogate))
        return saved.decode_stage(winner)

    def _halve(self, results: list[dict[str, Any]], rows: Tensor, surrogate: Surrogate) -> Any:
        size = self._budget.samples
        while True:
            kept = math.ceil(len(results) * _KEPT_IN_HALVING)
            results = sorted(results, key=lambda each: -each["score"])[:kept]
            if len(results) == 1 or size >= len(rows) or time.monotonic() > self._end:
                return results[0]["stage"]
            size *= 2
            score = partial(self._score, surrogate=surrogate, rows=rows[:size])
            results = [each | score(saved.decode_stage(each["stage"])) for each in results]


def _shuffled(rows: Tensor) -> list[int]:
    return rows[torch.randperm(len(rows), device=CPU)].tolist()


def _ruled_in(
    names: list[str], repair: Protocol, random_model: bool, changes: Sequence[Change]
) -> list[str]:
    """Without gradients (I1) only queries are left. On a noisy loss (I2), exact steps are lost."""
    if not repair.has_gradients and tuple(changes) == repair.surrogate.changes:
        return [name for name in names if not BACKBONES[name].gradients]
    if UNSTABLE in repair.remaining:
        names = [name for name in names if not BACKBONES[name].aims]
        return [it for it in names if BACKBONES[it].draws[1] > 1] if random_model else names
    return names
