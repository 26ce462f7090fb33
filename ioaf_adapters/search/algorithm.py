"""Algorithm 1 of Yao et al.: the surrogate, then a greedy sequence of attacks."""

import hashlib
import importlib.util
import math
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..engine.arena import Arena, share
from ..engine.progress import Tell
from ..engine.surrogate import Change, Surrogate
from ..indicators.count import describe_error
from ..indicators.samples import digests
from ..patching.identity import model_id
from ..repair.protocol import Protocol
from ..report.extras import under
from . import attack as saved
from . import space, transformations
from .attack import AdaptiveAttack, Attacked, robust_error
from .backbones import BACKBONES
from .ledger import Ledger, quiet
from .losses import LossChoice
from .space import Budget
from .stage import Runner, Stage

_TIE_BREAK = 1e-3
_LEAST_TO_HOLD_OUT = 200  # samples; with that many, up to half are kept from the search
_MOST_SEARCHED = 1000
_FAILED = -1.0


@dataclass(frozen=True, repr=False)
class Searched(Attacked):
    """`held_out_accuracy` is on the samples that the search did not see, if there were enough."""

    attack: AdaptiveAttack
    held_out_accuracy: float | None
    trials: list[dict[str, Any]]

    def __str__(self) -> str:
        unseen = (
            "" if self.held_out_accuracy is None else f" ({self.held_out_accuracy:.1%} held out)"
        )
        return f"{self.robust_accuracy:.1%} robust accuracy{unseen} {under(str(self.attack))}"


def find(arena: Arena, budget: Budget, steer: bool, storage: Any, tell: Tell) -> Searched:
    rows, unseen = arena.everyone, arena.everyone[:0]
    if len(rows) >= _LEAST_TO_HOLD_OUT:
        order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(arena.seed))
        seen = min(len(rows) // 2, _MOST_SEARCHED)
        rows, unseen = order[:seen], order[seen:]
    part = arena.fork(rows) if len(unseen) else arena
    with quiet():
        search = Search(part, budget, steer, storage, tell)
        attack = search.run()
    if len(unseen):
        rest = arena.fork(unseen)
        attack.apply(rest, tell)
        for where, each in ((rows, part), (unseen, rest)):
            arena.keep(where, each.points, each.standing, each.margin)
    standing = arena.verified()
    error = robust_error(arena, arena.everyone, arena.points, standing)
    held_out = share(standing[unseen]) if len(unseen) else None
    return Searched(arena.points, share(standing), error, attack, held_out, search.trials)


class Search:
    def __init__(self, arena: Arena, budget: Budget, steer: bool, storage: Any, tell: Tell) -> None:
        self.arena, self.trials = arena, list[dict[str, Any]]()
        self._budget, self._steer, self._tell = budget, steer, tell
        self._end = time.monotonic() + budget.total_seconds
        threat = arena.threat
        edges: list[Any] = [
            each if isinstance(each, float) else each[0].tolist()
            for each in (threat.low, threat.high)
        ]
        edges = [None if each in (-math.inf, math.inf) else each for each in edges]
        self._threat = {"eps": threat.largest_eps, "norm": threat.norm, "bounds": edges}
        self._threat |= {"reject": arena.goal.reject, "seed": arena.seed}
        samples = digests(threat.clean), arena.goal.labels.tolist()
        shape = (steer, budget.samples, budget.seconds, self._backbones())
        problem = repr((model_id(arena.anatomy), samples, self._threat, shape))
        self._ledger = Ledger(storage, hashlib.sha256(problem.encode()).hexdigest()[:16])

    def _backbones(self) -> list[str]:
        return [
            name
            for name, each in BACKBONES.items()
            if not (each.needs and importlib.util.find_spec(each.needs) is None)
            and not (each.images_only and self.arena.points.ndim != 4)
        ]

    def run(self) -> AdaptiveAttack:
        arena, names = self.arena, self._backbones()
        if "APGD" not in names:
            raise ModuleNotFoundError("the search needs its extra: pip install '.[search]'")
        repair = (
            saved.repaired(arena, lambda doing, _: self._tell(doing, 0)) if self._steer else None
        )
        changes = self._surrogate(repair) if len(arena.unbroken) else ()
        surrogate, stages = Surrogate(arena, changes), []
        names = _ruled_in(names, repair, arena.random, changes) if repair else names
        for number in range(self._budget.length):
            rows = self._ledger.decide(f"rows {number}", lambda: _shuffled(arena.unbroken))
            stage = self._round(number, torch.tensor(rows), names, surrogate) if rows else None
            if stage is None:
                break
            self._tell(f"running {stage.backbone}", (number + 1) / self._budget.length)
            if arena.attack(Runner(stage, surrogate)) > (0.25 if arena.random else 0):
                stages.append(stage)
            elif stages or repair:
                break  # a further round would meet the same samples
        return AdaptiveAttack(self._threat, self._steer, changes, tuple(stages))

    def _surrogate(self, repair: Protocol | None) -> tuple[Change, ...]:
        arena, start = self.arena, repair.surrogate.changes if repair else ()
        if repair and repair.has_gradients and not {"I1", "I6"} & set(repair.remaining):
            return start  # the indicators find nothing left to mend in it

        def work() -> dict[str, Any]:
            self._tell("choosing the surrogate", 0)
            rows = torch.tensor(_shuffled(arena.unbroken)[: self._budget.samples])
            default = Stage(
                "APGD", {"n_iter": 30, "rho": 0.75}, LossChoice(), seconds=self._budget.seconds
            )

            def score(changes: Sequence[Change]) -> float:
                return self._score(default, Surrogate(arena, changes), rows)["score"]

            changes = tuple(transformations.choose(arena, score, start))
            weights = {key: it.tolist() for key, it in saved.encode_weights(changes).items()}
            return {"changes": saved.encode_changes(changes), "weights": weights}

        chosen = self._ledger.decide("surrogate", work)
        return saved.decode_changes(chosen["changes"], chosen["weights"])

    def _score(self, stage: Stage, surrogate: Surrogate, rows: Tensor) -> dict[str, Any]:
        """The robust test error, with the loss to break ties. A crash is a result too."""
        arena, start = self.arena, time.monotonic()
        try:
            runner = Runner(stage, surrogate)
            points, standing, margin = arena.attempt(runner, rows)
        except Exception as error:
            result = {"score": _FAILED, "state": "crashed", "error": describe_error(error)}
        else:
            tie = _TIE_BREAK * float(margin.nan_to_num(0).atan().mean())
            score = robust_error(arena, rows, points, standing) - tie
            result = {"score": score, "state": "out of time" if runner.timed_out else "finished"}
        return result | {"seconds": round(time.monotonic() - start, 2)}

    def _round(
        self, number: int, rows: Tensor, names: list[str], surrogate: Surrogate
    ) -> Stage | None:
        """TPE on a few samples, then successive halving on more and more of them."""
        budget = self._budget
        study = self._ledger.study(
            f"round-{number}", self.arena.seed + number, max(2, budget.trials // 3)
        )

        def finished() -> list[dict[str, Any]]:
            trials = study.get_trials(deepcopy=False)
            return [
                trial.user_attrs["result"] for trial in trials if trial.state.name == "COMPLETE"
            ]

        while len(finished()) < budget.trials and time.monotonic() < self._end:
            trial = study.ask()
            stage = space.draw(trial, names, self.arena.random, budget.seconds)
            done = (number + len(finished()) / budget.trials) / budget.length
            self._tell(f"attack {number + 1}, trial {trial.number + 1}: {stage.backbone}", done)
            result = self._score(stage, surrogate, rows[: budget.samples])
            trial.set_user_attr("result", result | {"stage": asdict(stage), "round": number})
            study.tell(trial, result["score"])
        results = finished()
        self.trials += [
            each | {"attack": str(saved.decode_stage(each["stage"]))} for each in results
        ]
        if not (results := [each for each in results if each["state"] != "crashed"]):
            return None
        key = f"winner {number} of {budget.trials}"
        winner = self._ledger.decide(key, partial(self._halve, results, rows, surrogate))
        return saved.decode_stage(winner)

    def _halve(self, results: list[dict[str, Any]], rows: Tensor, surrogate: Surrogate) -> Any:
        size = self._budget.samples
        while True:
            results = sorted(results, key=lambda each: -each["score"])[
                : math.ceil(len(results) / 4)
            ]
            if len(results) == 1 or size >= len(rows) or time.monotonic() > self._end:
                return results[0]["stage"]
            size *= 2
            results = [
                each | self._score(saved.decode_stage(each["stage"]), surrogate, rows[:size])
                for each in results
            ]


def _shuffled(rows: Tensor) -> list[int]:
    return rows[torch.randperm(len(rows))].tolist()


def _ruled_in(
    names: list[str], repair: Protocol, random_model: bool, changes: Sequence[Change]
) -> list[str]:
    """Without gradients (I1) only queries are left. On a noisy loss (I2), exact steps are lost."""
    if not repair.has_gradients and tuple(changes) == repair.surrogate.changes:
        return [name for name in names if not BACKBONES[name].gradients]
    if "I2" in repair.remaining:
        names = [name for name in names if not BACKBONES[name].aims]
        return [it for it in names if BACKBONES[it].draws[1] > 1] if random_model else names
    return names
