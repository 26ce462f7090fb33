"""Searches for an adaptive attack, by Algorithm 1 of Yao et al. (2021).

The search first chooses the surrogates, and then builds a sequence of attacks greedily. In each
round it tries candidate attacks, or "stages", on a few of the samples that still survive. A TPE
sampler proposes them, and successive halving picks the winner, which then attacks all survivors.

A steered search begins with a repair, and skips the attacks that the indicators rule out. Every
decision goes through the `SearchState`, so that a search can resume, and be shared by processes.
"""

import math
import time
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...attacks import LayerChange, Problem, accuracy_of
from ...attacks.surrogates import Effort, choose_surrogates
from ...core import CPU, current_isolation
from ...core.progress import Show, part_of
from ...core.time_limit import OutOfTime, TimeLimit
from ...reporting import Finding, Indicator, Report, Thresholds, with_findings
from ..checks.coverage import refuse_segmentation
from ..repair import BUDGET as REPAIR_BUDGET
from ..repair.protocol import Protocol
from . import attack as saved
from .attack import AdaptiveAttack
from .backbones import BACKBONES, backbones_for
from .budget import KEPT_IN_HALVING, Budget
from .held_out import split
from .result import Searched
from .space import Space
from .stage import Stage
from .state import SearchState, open_search, quiet
from .stored import decode_changes, decode_stage, decode_surrogate, encode_changes, encode_weights
from .surrogates import SurrogateChoice, Surrogates
from .trials import Trial, Trials

_GAIN_BY_CHANCE = 0.25  # samples, which a useless stage may seem to break on a random model
# Where a batch's rows share their draws, the final accuracy may take this share of the budget.
_SHARE_FOR_ACCURACY = 0.2
_REPAIR_SHARE = 1 / 2  # of the queries that are left, at most
_SURROGATE_SHARE = 1 / 5  # likewise
_LEAST_QUERIES = 15  # per sample and draw, for an attack that is worth running
_ENOUGH_QUERIES = 150  # per sample, for one that tries several targets
_FIRST_ATTACK_QUERIES = 100  # per sample, which a repair takes beside its budget
_SEEDS_PER_ROUND = 100_000
_TIME_OF_REPAIR = 1 / 3  # The progress bar expects a steered search to spend this share on it.


def find(
    problem: Problem, budget: Budget, steer: bool, storage: Any, show: Show, limit: TimeLimit
) -> Searched:
    """Search on an entered problem, and attack all its samples with what is found.

    The budget counts from the model's first query. `storage` is as `ioaf.search` takes it. Samples
    that are held out keep their share of the time `limit`, and of the queries.
    """
    refuse_segmentation(problem, "search")
    searched_rows, held_out_rows = split(problem)
    searched = problem.fork(searched_rows) if len(held_out_rows) else problem
    searched_share = len(searched) / len(problem)
    with quiet():
        state, budget = open_search(storage, searched, steer, budget)
        final_draws = _final_draws(problem, budget)
        last_query = budget.queries * len(problem) - saved.result_queries(problem, final_draws)
        last_search_query = last_query
        if math.isfinite(last_query):
            queries_left = last_query - problem.model.queries
            last_search_query -= queries_left * len(held_out_rows) / len(problem)
        show_search = part_of(show, 0, searched_share)
        search = Search(searched, budget, steer, state, last_search_query, show_search)
        attack = search.run(limit, searched_share)
    if search.is_starved and not steer:
        least = (3 * _LEAST_QUERIES + 5) * problem.draws + problem.model.queries // len(problem)
        raise ValueError(f"the budget's queries pay for no trial: give it {least} or more")
    has_attacked_held_out = False
    if len(held_out_rows):
        held_out = problem.fork(held_out_rows)
        with limit.enforced():
            attack.apply(held_out, part_of(show, searched_share, 1), last_query)
            has_attacked_held_out = True
        problem.keep(searched_rows, searched.best)
        problem.keep(held_out_rows, held_out.best)
    spare_draws = max(0, last_query - problem.model.queries) / len(problem)
    robust = problem.verified(int(min(Thresholds.most_draws, final_draws + spare_draws)))
    held_out_accuracy = accuracy_of(robust[held_out_rows]) if has_attacked_held_out else None
    description = _describe(attack, search, limit)
    attacked = saved.result_of(problem, description, robust, "search", search.repair)
    if limit.was_reached:
        attacked = replace(attacked, report=_as_cut_short(attacked.report, limit))
    return Searched(
        **vars(attacked),
        attack=attack,
        held_out_accuracy=held_out_accuracy,
        trials=search.trials,
        by_trials=search.by_trials,
        queries=problem.model.queries,
        passes=problem.model.passes,
        cut_short=limit.was_reached,
    )


def _as_cut_short(report: Report, limit: TimeLimit) -> Report:
    (evaluation,) = report.evaluations
    message = f"The search was cut short by {limit}, so its accuracy may be too high."
    finding = Finding("not-measured", message, "not_checked")
    return Report([with_findings(evaluation, [*evaluation.findings, finding])])


def _final_draws(problem: Problem, budget: Budget) -> int:
    """Return how many passes to set aside for the final accuracy."""
    if not problem.shares_draws:
        return problem.draws
    affordable = min(Thresholds.most_draws, _SHARE_FOR_ACCURACY * budget.queries)
    return max(problem.draws, int(affordable))


def _describe(attack: AdaptiveAttack, search: "Search", limit: TimeLimit) -> str:
    description = str(attack)
    if search.by_trials:
        description += f"; and trials, which broke {search.by_trials} more"
    if search.is_starved:
        description += ", which left no queries for a search"
    if limit.was_reached:
        description += f", cut short by {limit}"
    return description


class Search:
    """One run of the search. It ends before the model's count of queries passes `last_query`."""

    def __init__(
        self,
        problem: Problem,
        budget: Budget,
        steer: bool,
        state: SearchState,
        last_query: float,
        show: Show,
    ) -> None:
        self.problem = problem
        self.repair: Protocol | None = None
        self.trials: list[Trial] = []  # those that the sampler proposed, for the user
        self.by_trials = 0  # samples that only a trial broke
        self.is_starved = False  # whether there were no queries for a single trial
        self._budget = budget
        self._steer = steer
        self._state = state
        self._show = show
        self._last_query = last_query
        self._deadline = time.monotonic() + budget.total_seconds
        self._scorer = Trials(problem, last_query)
        self._all_trials: list[Trial] = []  # with those of the halving
        self._changes: tuple[LayerChange, ...] = ()
        self._stages: list[Stage] = []  # the winners so far that broke something

    @property
    def _queries_left(self) -> float:
        """The queries that are left, less those that other processes spent on this search."""
        spent_elsewhere = sum(
            trial["queries"]
            for trial in self._all_trials
            if "broke" in trial and not self._scorer.has_run(trial)
        )
        return self._last_query - self.problem.model.queries - spent_elsewhere

    def run(self, limit: TimeLimit, share_of_time: float) -> AdaptiveAttack:
        """Return the best attack. The problem's best points are then all that were found.

        If the search's share of the `limit` runs out, the attack has the stages that had won by
        then. Nothing that was cut off is stored, so a later call can resume the search.
        """
        problem = self.problem
        backbones = backbones_for(problem)
        repair_budget = self._repair_budget() if self._steer else REPAIR_BUDGET
        surrogates = None
        with limit.enforced(share_of_time):
            if self._steer:
                show_repair = part_of(self._show, 0, _TIME_OF_REPAIR)
                self.repair = saved.repaired(problem, repair_budget, show_repair)
                self._show = part_of(self._show, _TIME_OF_REPAIR, 1)
            self._changes, choices, has_gradients = self._surrogates()
            surrogates = Surrogates(problem, self._changes)
            self._play_rounds(self._ruled_in(backbones, has_gradients), choices, surrogates)
        if surrogates is not None:
            trials = self._all_trials
            if limit.was_reached:  # There is no time to run those of other processes again.
                trials = list(filter(self._scorer.has_run, trials))
            self.by_trials = self._scorer.merge(trials, surrogates)
        threat = saved.threat_of(problem)
        stages = tuple(self._stages)
        return AdaptiveAttack(threat, self._steer, self._changes, stages, repair_budget)

    def _repair_budget(self) -> int:
        per_sample = self._queries_left / len(self.problem)
        most = min(REPAIR_BUDGET, _REPAIR_SHARE * per_sample, per_sample - _FIRST_ATTACK_QUERIES)
        return max(0, int(most))

    def _surrogates(self) -> tuple[tuple[LayerChange, ...], list[SurrogateChoice], bool]:
        """Return the changes to layers, the surrogates to try, and whether those have gradients."""
        if not len(self.problem.unbroken):
            return (), [], False
        chosen = self._state.decide("surrogate", self._choose_surrogates)
        changes = decode_changes(chosen["changes"], chosen["weights"])
        choices = [decode_surrogate(choice) for choice in chosen["choices"]]
        return changes, choices, chosen["gradients"]

    def _choose_surrogates(self) -> dict[str, Any]:
        """Ask the chooser, and return its answer as the search's state stores it."""
        self._show("choosing the surrogate", 0)
        rows = self.problem.all_rows[self._survivors_in_order(0)[: self._budget.samples]]
        self.problem.trial_seconds = self._budget.seconds
        choice = choose_surrogates(
            self.problem,
            rows,
            Effort.HIGH,
            queries=_SURROGATE_SHARE * self._queries_left,
            known_changes=self.repair.surrogate.changes if self.repair else (),
        )
        changes = choice.by_layers.surrogate.changes
        weights = encode_weights(changes)
        return {
            "changes": encode_changes(changes),
            "weights": {key: values.tolist() for key, values in weights.items()},
            "choices": [
                asdict(SurrogateChoice.of(landscape.surrogate, changes))
                for landscape in choice.landscapes
            ],
            "gradients": choice.best.has_gradients,
        }

    def _ruled_in(self, backbones: list[str], has_gradients: bool) -> list[str]:
        """Return the names of the backbones that the indicators leave a chance."""
        if not has_gradients:  # I1
            return [name for name in backbones if not BACKBONES[name].gradients] or backbones
        if self.repair and Indicator.UNSTABLE_PREDICTIONS in self.repair.remaining:
            # The backbones that keep their library's loss take exact steps, which noise defeats.
            backbones = [name for name in backbones if not BACKBONES[name].aims]
            if self.problem.random:
                backbones = [name for name in backbones if BACKBONES[name].draws[1] > 1]
        return backbones

    def _play_rounds(
        self, backbones: list[str], choices: list[SurrogateChoice], surrogates: Surrogates
    ) -> None:
        """Play the rounds, and keep the winners that broke something."""
        problem = self.problem
        rounds = self._budget.length
        seconds = self._budget.seconds if math.isfinite(self._budget.seconds) else None
        least_gain = _GAIN_BY_CHANCE if problem.random else 0
        stages = self._stages
        for number in range(rounds):
            order = self._state.decide(f"rows {number}", partial(self._survivors_in_order, number))
            budget = self._affordable(len(order))
            share = partial(self._queries_per_attack, budget, rounds - number, len(order))
            queries = self._state.decide(f"queries {number}", share)
            if not order or queries == 0:
                self.is_starved = bool(order) and number == 0
                break
            space = Space(problem, backbones, choices, queries, seconds)
            stage = self._round(number, budget, problem.all_rows[order], space, surrogates)
            if stage is None:
                break
            self._show(f"running {stage.backbone}", (number + 1) / rounds)
            gain = saved.run_stage(stage, len(stages), surrogates, self._last_query)
            if gain > least_gain:
                stages.append(stage)
            elif (stages or self.repair) and not self._breakable():
                break  # A further round would meet the same samples.

    def _breakable(self) -> list[int]:
        """Return the survivors of the sequence so far that some trial broke."""
        broken = {row for trial in self._all_trials for row in trial.get("broke", ())}
        return [row for row in self.problem.unbroken.tolist() if row in broken]

    def _survivors_in_order(self, round_number: int) -> list[int]:
        """Return the survivors in the order in which trials meet them.

        Once anything has run, few of them can be broken, and a trial learns nothing unless it meets
        those. So the ones that are known to be breakable come first, and then the closest misses.
        """
        current_isolation().reseed(-_SEEDS_PER_ROUND - round_number)
        rows = self.problem.unbroken
        if round_number == 0 and not self.repair:
            return rows[torch.randperm(len(rows), device=CPU)].tolist()
        breakable = self._breakable()[: self._budget.samples // 2]
        closest = self.problem.closest(len(rows)).tolist()
        return list(dict.fromkeys(breakable + closest))

    def _affordable(self, survivors: int) -> Budget:
        """Return the budget with as many trials as the queries allow, which may be none."""
        budget = self._budget
        least_per_run = _LEAST_QUERIES * self.problem.draws
        while budget.trials and least_per_run * budget.runs(survivors) > self._queries_left:
            budget = replace(budget, trials=budget.trials - 1)
        return budget

    def _queries_per_attack(self, budget: Budget, rounds_left: int, survivors: int) -> int | None:
        """Return each attack's queries per sample in this round: None for any, and 0 for too few.

        One round of attacks that can converge is better than several rounds that cannot.
        """
        if math.isinf(self._queries_left):
            return None
        if not budget.trials or not survivors:
            return 0
        if_only_round = int(self._queries_left / budget.runs(survivors))
        enough = max(_ENOUGH_QUERIES, _LEAST_QUERIES * self.problem.draws)
        rounds = max(1, min(rounds_left, if_only_round // enough))
        return if_only_round // rounds

    def _round(
        self, number: int, budget: Budget, rows: Tensor, space: Space, surrogates: Surrogates
    ) -> Stage | None:
        """Return the round's winner, or None if every trial crashed or none ran."""
        study = self._state.study(f"round-{number}")
        try:
            results = self._sample(number, study, budget, rows, space, surrogates)
        except OutOfTime:
            self._note_trials(self._state.finished_trials(study))
            raise
        self._note_trials(results)
        candidates = [result for result in results if result["state"] != "crashed"]
        if not candidates:
            return None
        winner = self._halve(number, candidates, rows, surrogates)
        key = f"winner {number} of {self._budget.trials}"
        return decode_stage(self._state.decide(key, lambda: winner))

    def _note_trials(self, results: list[Trial]) -> None:
        self._all_trials += results
        for result in results:
            self.trials.append(result | {"attack": str(decode_stage(result["stage"]))})

    def _sample(
        self,
        number: int,
        study: Any,
        budget: Budget,
        rows: Tensor,
        space: Space,
        surrogates: Surrogates,
    ) -> list[Trial]:
        """Score what the sampler proposes on a few samples, and return all the round's trials."""
        first_seed = _SEEDS_PER_ROUND * (number + 1)
        first_trials = space.first_trials(budget.trials)
        while True:
            finished = self._state.finished_trials(study)  # Other processes may add to them.
            if len(finished) >= budget.trials or time.monotonic() >= self._deadline:
                return finished
            trial = self._state.ask(study, self.problem.seed + first_seed, first_trials)
            stage = space.draw(trial)
            share_done = (number + len(finished) / budget.trials) / budget.length
            message = f"attack {number + 1}, trial {trial.number + 1}: {stage.backbone}"
            self._show(message, share_done)
            seed = first_seed + trial.number
            result = self._scorer.score(stage, surrogates, rows[: budget.samples], seed)
            trial.set_user_attr("result", result | {"round": number})
            study.tell(trial, result["score"])

    def _halve(
        self, number: int, results: list[Trial], rows: Tensor, surrogates: Surrogates
    ) -> dict[str, Any]:
        """Score ever fewer candidates on ever more samples, and return the best one's stage."""
        sample_count = self._budget.samples
        seed = _SEEDS_PER_ROUND * (number + 1) + _SEEDS_PER_ROUND // 2
        while True:
            kept = math.ceil(len(results) * KEPT_IN_HALVING)
            best = sorted(results, key=lambda result: -result["score"])[:kept]
            if len(best) == 1 or sample_count >= len(rows) or time.monotonic() > self._deadline:
                return best[0]["stage"]
            sample_count *= 2
            results = []
            for candidate in best:
                seed += 1
                stage = decode_stage(candidate["stage"])
                score = partial(self._scorer.score, stage, surrogates, rows[:sample_count], seed)
                result = self._state.decide(f"halving {seed} of {self._budget.trials}", score)
                results.append(result)
                self._all_trials.append(result)
