"""Algorithm 1 of Yao et al.: the surrogate, then a greedy sequence of attacks."""

import math
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...attacks import Change, Problem, accuracy_of
from ...core import CPU, current_isolation
from ...reporting.extras import under
from ..progress import Show
from ..repair import BUDGET as REPAIR_BUDGET
from ..repair.moves import UNSTABLE
from ..repair.protocol import Protocol
from . import attack as saved
from . import task, transformations
from .attack import AdaptiveAttack, Attacked
from .backbones import BACKBONES, backbones_for
from .budget import KEPT_IN_HALVING, Budget
from .space import Space, fitted
from .stage import Stage
from .state import SearchState, holds, name_of, quiet, storage_of
from .stored import decode_stage, decode_surrogate
from .surrogates import SurrogateChoice, Surrogates
from .trials import Trial, Trials

_GAIN_BY_CHANCE = 0.25  # samples, on a random model
_LEAST_TO_HOLD_OUT = 200  # samples; with that many, up to half are kept from the search
_MOST_SEARCHED = 1000
_REPAIR_SHARE, _SURROGATE_SHARE = 1 / 2, 1 / 5  # of the queries that are left, at most
_LEAST_QUERIES = 15  # per sample and draw, for an attack that is worth running
_ENOUGH_QUERIES = 150  # per sample, for one that tries several targets
_FIRST_ATTACK = 100  # queries per sample that a repair takes beside its budget
_SEEDS = 100_000  # of a round's trials


@dataclass(frozen=True, repr=False)
class Searched(Attacked):
    """`held_out_accuracy` is on the samples that the search did not see, if there were enough.

    `by_trials` counts the samples that a trial broke and the `attack` did not.
    """

    attack: AdaptiveAttack
    held_out_accuracy: float | None
    trials: list[dict[str, Any]]
    by_trials: int = 0
    queries: int = 0

    def __str__(self) -> str:
        held_out = self.held_out_accuracy
        unseen = "" if held_out is None else f" ({held_out:.1%} held out)"
        found = self.report.evaluations[0].search if self.report.evaluations else None
        attack = found.attack if found else str(self.attack)
        return f"{self.robust_accuracy:.1%} robust accuracy{unseen} {under(attack)}"


def find(
    problem: Problem,
    budget: Budget,
    steer: bool,
    storage: Any,
    show: Show,
    former: Budget | None = None,
) -> Searched:
    """The budget counts from the model's first query. `former` is it `as_once_stored`."""
    rows, unseen = problem.all_rows, problem.all_rows[:0]
    if len(rows) >= _LEAST_TO_HOLD_OUT:
        generator = torch.Generator(CPU).manual_seed(problem.seed)
        order = torch.randperm(len(rows), generator=generator, device=CPU)
        seen = min(len(rows) // 2, _MOST_SEARCHED)
        rows, unseen = order[:seen], order[seen:]
    part = problem.fork(rows) if len(unseen) else problem
    with quiet():
        state, budget = _opened(storage, part, steer, budget, former)
        last = budget.queries * len(problem) - saved.result_queries(problem)
        unseen_share = (last - problem.model.queries) * len(unseen) / len(problem)
        last_here = last - unseen_share if math.isfinite(last) else last
        search = Search(part, budget, steer, state, last_here, show)
        attack = search.run()
    if search.is_starved and not steer:
        least = (3 * _LEAST_QUERIES + 5) * problem.draws + problem.model.queries // len(problem)
        raise ValueError(f"the budget's queries pay for no trial: give it {least} or more")
    if len(unseen):
        rest = problem.fork(unseen)
        attack.apply(rest, show, last)
        for where, each in ((rows, part), (unseen, rest)):
            problem.keep(where, each.best)
    robust = problem.verified()
    held_out = accuracy_of(robust[unseen]) if len(unseen) else None
    words = str(attack) + f"; and trials, which broke {search.by_trials} more" * bool(
        search.by_trials
    )
    words += ", which left no queries for a search" * search.is_starved
    found = vars(saved.result_of(problem, words, robust, "search", search.repair))
    found |= {"by_trials": search.by_trials, "queries": problem.model.queries}
    return Searched(**found, attack=attack, held_out_accuracy=held_out, trials=search.trials)


def _opened(
    storage: Any, problem: Problem, steer: bool, budget: Budget, former: Budget | None
) -> tuple[SearchState, Budget]:
    """A search that was stored under the `former` budget, and its backbones, goes on under it."""
    storage, names = storage_of(storage), backbones_for(problem)
    once = [each for each in names if BACKBONES[each].is_ours != problem.is_plain]
    if former and holds(storage, name := name_of(problem, steer, former, once)):
        return SearchState(storage, name), former
    return SearchState(storage, name_of(problem, steer, budget, names)), budget


class Search:
    """It ends before the model's count of queries passes `last_query`."""

    def __init__(
        self,
        problem: Problem,
        budget: Budget,
        steer: bool,
        state: SearchState,
        last_query: float,
        show: Show,
    ) -> None:
        self.problem, self.trials, self.by_trials = problem, list[Trial](), 0
        self.repair: Protocol | None = None
        self.is_starved = False  # there were no queries for a single trial
        self._budget, self._steer, self._state, self._show = budget, steer, state, show
        self._last_query, self._end = last_query, time.monotonic() + budget.total_seconds
        self._scorer, self._scored = Trials(problem, last_query), list[Trial]()
        self._seconds = budget.seconds if math.isfinite(budget.seconds) else None

    @property
    def _left(self) -> float:
        """The queries that are left, less those that other processes spent on this search."""
        others = (it for it in self._scored if not self._scorer.has_run(it) and "broke" in it)
        return self._last_query - self.problem.model.queries - sum(it["queries"] for it in others)

    def run(self) -> AdaptiveAttack:
        problem, names, repair_budget = self.problem, backbones_for(self.problem), REPAIR_BUDGET
        if self._steer:
            left = self._left / len(problem)
            most = min(REPAIR_BUDGET, _REPAIR_SHARE * left, left - _FIRST_ATTACK)
            repair_budget = max(0, int(most))
            self.repair = saved.repaired(problem, repair_budget, lambda it, _: self._show(it, 0))
        changes, choices, has_gradients = self._surrogates()
        surrogates, stages = Surrogates(problem, changes), list[Stage]()
        names = self._ruled_in(names, has_gradients)
        for number in range(self._budget.length):
            order = self._state.decide(f"rows {number}", partial(self._order, number))
            budget = self._affordable(len(order))
            share = partial(self._share, budget, budget.length - number, len(order))
            queries = self._state.decide(f"queries {number}", share)
            if not order or queries == 0:
                self.is_starved = bool(order) and not number
                break
            space = Space(problem, names, choices, queries, self._seconds)
            if not (
                stage := self._round(number, budget, problem.all_rows[order], space, surrogates)
            ):
                break
            self._show(f"running {stage.backbone}", (number + 1) / self._budget.length)
            gain = saved.run_stage(stage, len(stages), surrogates, self._last_query)
            if gain > _GAIN_BY_CHANCE * problem.random:
                stages.append(stage)
            elif (stages or self.repair) and not self._breakable():
                break  # a further round would meet the same samples
        self.by_trials = self._scorer.merge(self._scored, surrogates)
        threat = task.arguments_of(problem)
        return AdaptiveAttack(threat, self._steer, changes, tuple(stages), repair_budget)

    def _ruled_in(self, names: list[str], has_gradients: bool) -> list[str]:
        """With no gradients (I1) only queries are left. On a noisy loss (I2), exact steps fail."""
        if not has_gradients:
            return [name for name in names if not BACKBONES[name].gradients] or names
        if self.repair and UNSTABLE in self.repair.remaining:
            names = [name for name in names if not BACKBONES[name].aims]
            return [it for it in names if BACKBONES[it].draws[1] > 1 or not self.problem.random]
        return names

    def _breakable(self) -> list[int]:
        """The survivors of the sequence that some trial broke."""
        broken = {row for each in self._scored for row in each.get("broke", ())}
        return [row for row in self.problem.unbroken.tolist() if row in broken]

    def _order(self, number: int) -> list[int]:
        """Among survivors, few can be broken. A trial learns nothing unless it meets those."""
        current_isolation().reseed(-_SEEDS - number)
        rows = self.problem.unbroken
        if not (number or self.repair):
            return rows[torch.randperm(len(rows), device=CPU)].tolist()
        first = self._breakable()[: self._budget.samples // 2]
        return list(dict.fromkeys(first + self.problem.closest(len(rows)).tolist()))

    def _affordable(self, survivors: int) -> Budget:
        """With as many trials as the queries allow, which may be none."""
        budget, least = self._budget, _LEAST_QUERIES * self.problem.draws
        while budget.trials and least * budget.runs(survivors) > self._left:
            budget = replace(budget, trials=budget.trials - 1)
        return budget

    def _share(self, budget: Budget, rounds: int, survivors: int) -> int | None:
        """The queries per sample of each attack in this round: None for any, and 0 for too few.

        One round of attacks that can converge is better than several that cannot.
        """
        if math.isinf(self._left):
            return None
        in_one = int(self._left / budget.runs(survivors)) if budget.trials and survivors else 0
        enough = max(_ENOUGH_QUERIES, _LEAST_QUERIES * self.problem.draws)
        return in_one // max(1, min(rounds, in_one // enough))

    def _surrogates(self) -> tuple[tuple[Change, ...], list[SurrogateChoice], bool]:
        problem = self.problem
        if not len(problem.unbroken):
            return (), [], False

        def work() -> dict[str, Any]:
            self._show("choosing the surrogate", 0)
            rows = problem.all_rows[self._order(0)[: self._budget.samples]]
            last = problem.model.queries + _SURROGATE_SHARE * self._left

            def score(changes: Sequence[Change], choice: SurrogateChoice) -> float | None:
                stage = transformations.test_of(problem, choice, self._seconds)
                if problem.model.queries + (stage.queries or 0) * len(rows) > last:
                    return None
                given = fitted(stage, problem), Surrogates(problem, changes), rows
                return Trials(problem, last).score(*given, -_SEEDS)["score"]

            start = self.repair.surrogate.changes if self.repair else ()
            changes, choices, has_gradients = transformations.choose(problem, score, start, rows)
            weights = {key: it.tolist() for key, it in saved.encode_weights(changes).items()}
            found = {"changes": saved.encode_changes(changes), "weights": weights}
            return found | {"choices": list(map(asdict, choices)), "gradients": has_gradients}

        chosen = self._state.decide("surrogate", work)
        choices = list(map(decode_surrogate, chosen.get("choices", [{}])))
        changes = saved.decode_changes(chosen["changes"], chosen["weights"])
        return changes, choices, chosen.get("gradients", True)

    def _round(
        self, number: int, budget: Budget, rows: Tensor, space: Space, surrogates: Surrogates
    ) -> Stage | None:
        """TPE on a few samples, then successive halving on more and more of them."""
        seeds = _SEEDS * (number + 1)
        study = self._state.study(f"round-{number}")
        first = space.first_trials(budget.trials)

        def finished() -> list[Trial]:
            trials = study.get_trials(deepcopy=False)
            return [it.user_attrs["result"] for it in trials if it.state.name == "COMPLETE"]

        while len(finished()) < budget.trials and time.monotonic() < self._end:
            trial = self._state.ask(study, self.problem.seed + seeds, first)
            stage = space.draw(trial)
            done = (number + len(finished()) / budget.trials) / budget.length
            self._show(f"attack {number + 1}, trial {trial.number + 1}: {stage.backbone}", done)
            given = stage, surrogates, rows[: budget.samples], seeds + trial.number
            result = self._scorer.score(*given)
            trial.set_user_attr("result", result | {"round": number})
            study.tell(trial, result["score"])
        self._scored += (results := finished())
        self.trials += [it | {"attack": str(decode_stage(it["stage"]))} for it in results]
        if not (results := [each for each in results if each["state"] != "crashed"]):
            return None
        winner = self._halve(number, results, rows, surrogates)
        return decode_stage(
            self._state.decide(f"winner {number} of {self._budget.trials}", lambda: winner)
        )

    def _halve(
        self, number: int, results: list[Trial], rows: Tensor, surrogates: Surrogates
    ) -> Any:
        size, seed = self._budget.samples, _SEEDS * (number + 1) + _SEEDS // 2
        while True:
            kept = math.ceil(len(results) * KEPT_IN_HALVING)
            results = sorted(results, key=lambda each: -each["score"])[:kept]
            if len(results) == 1 or size >= len(rows) or time.monotonic() > self._end:
                return results[0]["stage"]
            size *= 2
            for place, each in enumerate(results):
                seed += 1
                given = decode_stage(each["stage"]), surrogates, rows[:size], seed
                key = f"halving {seed} of {self._budget.trials}"
                results[place] = self._state.decide(key, partial(self._scorer.score, *given))
            self._scored += results
