"""Words a report as one paragraph for the evaluation section of a paper.

The paragraph says which attacks ran on which models, how we checked them, what came of it, and
which software was used. `paragraph_results` words the results. It speaks as the paper's authors
do, so "we" are the user, and it has no codes and no advice.
`Report.to_paragraph`, the LaTeX view and the HTML page all show it.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator

from . import epochs, names, signs, terms, wording
from .answer import counted
from .data import Check, Evaluation, Run
from .library_titles import title_of
from .names import bracketed, listed
from .notices import printable
from .paragraph_results import Results, on_contradictions, on_curves
from .rows import REPAIRED, Row
from .table import Overview

_SOFTWARE = {"python": "Python", "torch": "PyTorch", "numpy": "NumPy"}
_SOFTWARE_OF_FRAMEWORKS = {"tensorflow": "TensorFlow", "jax": "JAX"}  # A model must be of these.
_HANDWRITTEN = "handwritten"
_OUR_METHODS = {"repair": "repair procedure", "search": "search for adaptive attacks"}
_WITH_MITIGATIONS = "that apply the mitigations of Pintor et al. (2022)"


class _StepSizes:
    """This counts the evaluations of each attack by their eps, by their step size, and by both."""

    def __init__(self, evaluations: list[Evaluation]) -> None:
        runs = [_attack_eps_and_size(evaluation) for evaluation in evaluations]
        self._of_attack = Counter(attack for attack, _, _ in runs)
        self._with_eps = Counter((attack, eps) for attack, eps, _ in runs)
        self._with_size = Counter((attack, size) for attack, _, size in runs)
        self._with_both = Counter(runs)
        self._grey_eps = {attack: eps for attack, eps, _ in runs if names.is_in_grey_levels(eps)}

    def eps_in_grey_levels(self, evaluation: Evaluation) -> float | None:
        """Return an eps of this attack that reads as a fraction of 255, if it has any."""
        return self._grey_eps.get(names.attack(evaluation))

    def varies_with_eps(self, evaluation: Evaluation) -> bool:
        """Return whether another run of this attack has both another eps and another step size."""
        attack, eps, size = _attack_eps_and_size(evaluation)
        with_either = self._with_eps[attack, eps] + self._with_size[attack, size]
        with_either -= self._with_both[attack, eps, size]
        return with_either < self._of_attack[attack]


def _attack_eps_and_size(evaluation: Evaluation) -> tuple[str, float | None, float | None]:
    return names.attack(evaluation), evaluation.eps, names.step_size(evaluation)


def paragraph(overview: Overview, run: Run) -> str:
    """Return the paragraph as plain text on one line."""
    rows = overview.rows
    evaluations = [evaluation for row in rows for evaluation in row.evaluations]
    sentences = []
    if not overview.evaluations:
        sentences.append(f"{wording.NOTHING_SEEN.capitalize()}.")
    if rows:
        sentences.append(_what_ran(rows, evaluations))
        sentences += terms.on_measures(evaluations)
        sentences += _how_checked(evaluations, run)
        results = Results(overview)
        sentences += results.failures(of_repairs=False)
        sentences += _how_repaired(rows, evaluations)
        sentences += results.failures(of_repairs=True)
        sentences += results.figures()
        sentences += filter(None, [wording.largest_error(evaluations)])
    sentences += _how_curves_were_found(overview, run)
    sentences += on_curves(overview)
    for table in overview.tables:
        sentences += epochs.overfitting(table)
    unmeasured = [
        evaluation
        for evaluation in overview.unlisted
        if not wording.is_aside(evaluation) and not terms.is_our_curve(evaluation)
    ]
    unread = [evaluation for evaluation in unmeasured if evaluation.is_judged]
    if unread:
        sentences.append(f"We could not measure {listed(map(overview.name_of, unread))}.")
    unjudged = [evaluation for evaluation in unmeasured if not evaluation.is_judged]
    sentences += _not_judged(unjudged, run)
    sentences += on_contradictions(overview)
    if run.partial:
        sentences.append(f"The run is partial: {run.ended_by or 'it did not finish'}.")
    frameworks = " ".join({evaluation.framework or "" for evaluation in overview.evaluations})
    used = {key: name for key, name in _SOFTWARE_OF_FRAMEWORKS.items() if name in frameworks}
    titles = _SOFTWARE | used
    software = [f"{titles[key]} {run.versions[key]}" for key in titles if key in run.versions]
    if software:
        sentences.append(f"We used {listed(software)}.")
    return printable(" ".join(sentences))


def _with_version(name: str, version: str | None) -> str:
    return f"{name} {version}" if version else name


def _tool(run: Run) -> str:
    return _with_version("ioaf_adapters", run.versions.get("ioaf_adapters"))


def _not_judged(evaluations: list[Evaluation], run: Run) -> Iterator[str]:
    """Yield what we saw of the attacks whose success we cannot judge."""
    if not evaluations:
        return
    attacks = []
    codes = set[str]()
    for evaluation in evaluations:
        attack = bracketed(names.attack(evaluation))
        model = evaluation.given_name or evaluation.model_class
        if model:
            attack += f" against {model}"
        attack += f" on {counted(evaluation.samples, 'sample')}"
        if names.threat(evaluation):
            attack += f" under {names.threat(evaluation)}"
        attacks.append(attack)
        codes.update(wording.causes(evaluation))
    yield (
        f"We watched {listed(attacks)} with {_tool(run)}, which could not judge success, and so "
        "gives no accuracy."
    )
    reasons = signs.in_words(sorted(codes), "the attack" if len(evaluations) == 1 else "an attack")
    if reasons:
        yield f"Even so, it showed that {reasons}."


def _how_curves_were_found(overview: Overview, run: Run) -> Iterator[str]:
    curves = [evaluation for evaluation in overview.unlisted if terms.is_our_curve(evaluation)]
    if not curves:
        return
    models = listed(overview.model_of(curve) or "the model" for curve in curves)
    samples = listed(counted(curve.samples, "sample") for curve in curves)
    norms = listed(map(names.threat_without_eps, curves))
    yield (
        f"We computed the robustness curve of {models} on {samples} under {norms}, by searching "
        f"for each sample's nearest adversarial example with {_tool(run)}."
    )


def _what_ran(rows: list[Row], evaluations: list[Evaluation]) -> str:
    """Return the sentence that names the models, the samples, the threat models and the attacks."""
    sources = []
    for library, labels in _attacks_by_library(rows, evaluations).items():
        attacks = listed(map(bracketed, labels))
        if library == _HANDWRITTEN:
            sources.append(f"our own implementation of {attacks}")
        else:
            sources.append(f"{attacks} from {library}")
    if any(evaluation.is_of_examples for evaluation in evaluations):
        sources.append("precomputed adversarial examples")
    attacks = ", and with ".join(sources)

    fewest = min(row.samples for row in rows)
    most = max(row.samples for row in rows)
    are_images = all(row.is_segmentation for row in rows)
    setting = counted(most, "image" if are_images else "sample")
    if fewest < most:
        setting = f"{fewest:,} to {setting}"
    threats = names.threats(row.evaluations[0] for row in rows)
    if threats:
        setting += f" under {threats}"
    return f"We attacked {listed(row.model for row in rows)} on {setting} with {attacks}."


def _attacks_by_library(rows: list[Row], evaluations: list[Evaluation]) -> dict[str, list[str]]:
    """Return the labels of the attacks, under the title and version of their library."""
    labels = defaultdict[str, list[str]](list)
    step_sizes = _StepSizes(evaluations)
    perturbing = {label for row in rows if row.eps != 0 for label in row.cells}
    for row in rows:
        for label, cell in row.cells.items():
            evaluation = cell.evaluation
            if evaluation.is_of_examples or label == REPAIRED:
                continue
            if row.eps == 0 and label in perturbing:  # Its step size may be 0, and tells nothing.
                continue
            label = label.removesuffix(f", {evaluation.library}")
            if evaluation.is_ours:
                label = f"the {_OUR_METHODS.get(label, label)}"
            labels[_library_of(evaluation)].append(_with_step(label, evaluation, step_sizes))
    return labels


def _library_of(evaluation: Evaluation) -> str:
    return _with_version(title_of(evaluation.library), evaluation.library_version)


def _with_step(label: str, evaluation: Evaluation, step_sizes: _StepSizes) -> str:
    """Add the step size to the label. It is given as a share of eps if it varies with eps."""
    size = names.step_size(evaluation)
    if not size or not names.steps(evaluation) or ", step " in label:
        return label
    if evaluation.eps and step_sizes.varies_with_eps(evaluation):
        return f"{label}, step {size / evaluation.eps:.3g} eps"
    return f"{label}, step {names.length(size, step_sizes.eps_in_grey_levels(evaluation))}"


def _how_checked(evaluations: list[Evaluation], run: Run) -> Iterator[str]:
    """Yield a sentence for each of our methods that was used, with the paper behind it."""
    tool = _tool(run)
    watched = [attack for attack in evaluations if attack.records and not attack.is_ours]
    if watched:
        yield from _how_attacks_were_watched(watched, run, tool)
    yield from _how_examples_were_checked(evaluations, tool)
    yield from _checks_that_ran(evaluations)


def _how_repaired(rows: list[Row], evaluations: list[Evaluation]) -> Iterator[str]:
    if any(evaluation.repair or evaluation.remaining is not None for evaluation in evaluations):
        if any(row.has_repair and len(row.cells) > 1 for row in rows):
            yield f"We then repaired the evaluation, with stronger attacks {_WITH_MITIGATIONS}."
        else:
            yield f"The repair is a series of attacks {_WITH_MITIGATIONS}."
    if any(evaluation.search for evaluation in evaluations):
        yield "The search for an adaptive attack follows Yao et al. (2021)."


def _how_attacks_were_watched(watched: list[Evaluation], run: Run, tool: str) -> Iterator[str]:
    attacks = "the attack" if len(set(map(names.attack, watched))) == 1 else "the attacks"
    sentence = (
        f"We tested {attacks} for the Indicators of Attack Failure (Pintor et al., 2022) with "
        f"{tool}"
    )
    countered = sum(map(_was_counter_attacked, watched))
    if countered:
        are_images = all(attack.is_segmentation for attack in watched)
        samples = "some or all of the images" if are_images else "samples that survived"
        sentence += f", which also ran a stronger attack on {samples}{_in_some(countered, watched)}"
    yield f"{sentence}."
    unscored = sum(wording.is_unscored_by_program(attack, run) for attack in watched)
    if unscored:
        yield (
            f"The accuracy was computed by that tool{_in_some(unscored, watched)}, and not by the "
            "attacking program."
        )
    fixed = sum(attack.fixed for attack in watched)
    if fixed:
        where = _in_some(fixed, watched)
        yield f"Each sample was scored at the best point that the attack visited{where}."


def _in_some(count: int, evaluations: list[Evaluation]) -> str:
    """Return the words for a part of the evaluations, after a space, or "" for all of them."""
    if count == len(evaluations):
        return ""
    return f" in {count:,} of the {len(evaluations):,} evaluations"


def _was_counter_attacked(evaluation: Evaluation) -> bool:
    return evaluation.overstatement is not None and evaluation.overstatement.samples > 0


def _how_examples_were_checked(evaluations: list[Evaluation], tool: str) -> Iterator[str]:
    of_examples = [evaluation for evaluation in evaluations if evaluation.is_of_examples]
    if not of_examples:
        return
    yield (
        f"We scored the precomputed examples with {tool}, and tested the model for those "
        "Indicators of Attack Failure (Pintor et al., 2022) that need no record of the attack."
    )
    if any(map(_was_counter_attacked, of_examples)):
        yield "A stronger attack was run on samples that survived those examples."


def _checks_that_ran(evaluations: list[Evaluation]) -> Iterator[str]:
    sanity_checks = []
    binarization_tests = []
    for evaluation in evaluations:
        for name, check in evaluation.checks.items():
            if name == "binarization":
                binarization_tests.append(check)
            else:
                sanity_checks.append(check)
    if sanity_checks:
        yield f"We ran the sanity checks of Carlini (2018): {_outcomes(sanity_checks)}."
    if binarization_tests:
        outcomes = _outcomes(binarization_tests)
        yield f"We ran the binarization test of Zimmermann et al. (2022): {outcomes}."


def _outcomes(checks: list[Check]) -> str:
    statuses = Counter(wording.spaced(check.status) for check in checks)
    return listed(f"{count} {status}" for status, count in statuses.items())
