"""This module picks the evaluations that need a reader's attention, and words notes on the rest.

A report may hold hundreds of evaluations. Those that need attention get details, and the rest only
a cell in the table. The notes here make sure that a reader still learns what matters about the
rest, such as who computed their accuracies. A sweep over eps counts as one `Experiment`. `sections`
puts all of this in order.
"""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

from . import alerts, extras, standing, terms, wording
from .answer import rank_of
from .data import Evaluation, Run
from .sweeps import Experiment
from .table import Overview

_MOST_NAMES = 3  # A note that many evaluations share names only this many.
_NUMBERED_MODEL = re.compile(r" #\d+$")


def needing_attention(experiments: Sequence[Experiment], overview: Overview) -> list[Experiment]:
    """Return the experiments that have anything to tell, with the worst that stand first."""
    representatives = _representative_epochs(overview)
    chosen = []
    for experiment in experiments:
        worst = experiment.worst
        is_other_epoch = worst.epoch and id(worst) not in representatives
        if is_other_epoch and not alerts.has_any([worst]):
            continue
        if any(map(_needs_attention, experiment.evaluations)):
            chosen.append(experiment)

    def most_urgent_first(experiment: Experiment) -> tuple[bool, int]:
        return not is_a_problem(experiment, overview), rank_of(experiment.worst.verdict)

    return sorted(chosen, key=most_urgent_first)


def is_a_problem(experiment: Experiment, overview: Overview) -> bool:
    """Return whether the experiment has an alert, or a failure that nothing supersedes."""
    for evaluation in experiment.evaluations:
        has_failed = evaluation.verdict != "no_known_failure" and not wording.is_aside(evaluation)
        if has_failed and not standing.is_superseded(evaluation, overview):
            return True
    return alerts.has_any(experiment.evaluations)


def _needs_attention(evaluation: Evaluation) -> bool:
    if wording.is_trained_on(evaluation):
        return False
    if evaluation.verdict != "no_known_failure" or extras.grids(evaluation):
        return True
    if terms.is_our_curve(evaluation) or evaluation.certified is not None:
        return True
    findings = wording.findings(evaluation)
    return not all(wording.is_harmless(finding.code, evaluation) for finding in findings)


def _representative_epochs(overview: Overview) -> set[int]:
    """Return the ids of each training run's last evaluations, and of its first invalid one."""
    chosen: list[Evaluation] = []
    for table in overview.tables:
        if not table.is_training:
            continue
        chosen += [evaluation for row in table.last_rows for evaluation in row.evaluations]
        invalid = []
        for row in table.rows:
            invalid += [
                evaluation for evaluation in row.evaluations if evaluation.verdict == "invalid"
            ]
        chosen += invalid[:1]
    return set(map(id, chosen))


def distinct(experiments: list[Experiment]) -> list[Experiment]:
    """Leave out the evaluations that fail on the same model in the same way as an earlier one."""
    seen: set[Hashable] = set()
    kept = []
    for experiment in experiments:
        evaluation = experiment.worst
        codes = frozenset([*evaluation.triggered, *evaluation.finding_codes])
        failure = (evaluation.model, evaluation.verdict, codes)
        has_more_to_show = experiment.sweep or extras.grids(evaluation)
        if evaluation.model is None or has_more_to_show or terms.is_our_curve(evaluation):
            kept.append(experiment)
        elif failure not in seen:
            seen.add(failure)
            kept.append(experiment)
    return kept


def without(experiments: Sequence[Experiment], others: Sequence[Experiment]) -> list[Experiment]:
    """Return the experiments that are not among the `others`. An equal one is not the same."""
    other_ids = set(map(id, others))
    return [experiment for experiment in experiments if id(experiment) not in other_ids]


def notes(
    overview: Overview, experiments: Sequence[Experiment], detailed: Sequence[Experiment]
) -> Iterator[str]:
    """Yield the notes on the experiments that are not `detailed`, with each remark said once."""
    names_by_remark: defaultdict[str, list[str]] = defaultdict(list)
    undetailed = without(experiments, detailed)
    for experiment in undetailed:
        latest = experiment.evaluations[-1]  # In a sweep, this has the largest eps.
        if wording.is_trained_on(latest):
            yield wording.trained_on(latest)
        for remark in wording.remarks(latest):
            names_by_remark[remark].append(experiment.name)
    evaluations = [evaluation for experiment in undetailed for evaluation in experiment.evaluations]
    on_errors = wording.largest_error(evaluations)
    if on_errors:
        yield on_errors
    if _has_numbered_models(overview):
        yield (
            "Models of one class are numbered in the order of their attacks. To name a model, "
            'call ioaf.patch_all(name="...") before you attack it.'
        )
    for remark, subjects in names_by_remark.items():
        if len(subjects) == len(experiments):
            yield remark
        elif len(subjects) > _MOST_NAMES:
            named = "; ".join(subjects[:_MOST_NAMES])
            yield f"{named} and {len(subjects) - _MOST_NAMES} more: {remark}"
        else:
            yield f"{'; '.join(subjects)}: {remark}"


def _has_numbered_models(overview: Overview) -> bool:
    for table in overview.tables:
        for row in table.rows:
            if _NUMBERED_MODEL.search(row.model) and not row.evaluations[0].given_name:
                return True
    return False


def scoring_notes(
    experiments: Sequence[Experiment], run: Run, detailed: Sequence[Experiment]
) -> Iterator[str]:
    """Say who scored the experiments that are not `detailed`, and name them if that differs."""
    detailed_ids = set(map(id, detailed))
    names_by_sentence: dict[str, dict[str, None]] = {}
    for experiment in experiments:
        for evaluation in experiment.evaluations:
            sentence = wording.scoring(evaluation, run)
            if sentence is None:
                continue
            subjects = names_by_sentence.setdefault(sentence, {})
            if id(experiment) not in detailed_ids:
                subjects[experiment.name] = None
    for sentence, subjects in names_by_sentence.items():
        if not subjects:
            continue
        if len(names_by_sentence) == 1:
            yield sentence
        else:
            yield f"{'; '.join(subjects)}: {sentence}"
