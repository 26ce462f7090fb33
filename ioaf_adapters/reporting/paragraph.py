"""Words a report as one paragraph for the evaluation section of a paper.

The paragraph says which attacks ran on which models, how we checked them, what the verdicts are,
and which software was used. It speaks as the paper's authors do, so "we" are the user.
`Report.to_paragraph`, the LaTeX view and the HTML page all show it.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from . import advice, epochs, names, terms, wording
from .answer import counted, in_points, is_below_our_mean, points
from .data import Check, Evaluation, Run, Verdict
from .indicators import INDICATORS
from .library_titles import title_of
from .notices import printable
from .table import Overview, Row
from .verdicts import is_too_high

_LONGEST_LIST = 8  # A longer list is cut short, since the table has the rest.
_SOFTWARE = {"python": "Python", "torch": "PyTorch", "numpy": "NumPy"}

# Each verdict has a phrase for one evaluation, and a phrase for several.
_VERDICT_PHRASES: dict[Verdict, tuple[str, str]] = {
    "no_known_failure": ("shows no known failure", "show no known failure"),
    "unreliable": ("is unreliable", "are unreliable"),
    "invalid": ("is invalid", "are invalid"),
    "not_checked": ("could not be fully checked", "could not be fully checked"),
}


class _StepSizes:
    """This counts the evaluations of each attack by their eps, by their step size, and by both."""

    def __init__(self, evaluations: list[Evaluation]) -> None:
        runs = [_attack_eps_and_size(evaluation) for evaluation in evaluations]
        self._of_attack = Counter(attack for attack, _, _ in runs)
        self._with_eps = Counter((attack, eps) for attack, eps, _ in runs)
        self._with_size = Counter((attack, size) for attack, _, size in runs)
        self._with_both = Counter(runs)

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
    rows = [row for table in overview.tables for row in table.rows]
    evaluations = [evaluation for row in rows for evaluation in row.evaluations]
    sentences = []
    if not overview.evaluations:
        sentences.append(f"{wording.NOTHING_SEEN.capitalize()}.")
    if rows:
        sentences.append(_what_ran(rows, evaluations))
        sentences += terms.on_measures(evaluations)
        sentences += _how_checked(evaluations, run)
        sentences.append(_verdicts(evaluations))
        sentences += _failures(evaluations)
        sentences += _lowest_accuracies(overview)
        sentences += filter(None, [wording.largest_error(evaluations)])
    for table in overview.tables:
        sentences += epochs.overfitting(table)
    unmeasured = [unlisted for unlisted in overview.unlisted if not wording.is_aside(unlisted)]
    unread = [evaluation for evaluation in unmeasured if evaluation.is_judged]
    if unread:
        sentences.append(f"We could not measure {_listed(map(overview.name_of, unread))}.")
    unjudged = [evaluation for evaluation in unmeasured if not evaluation.is_judged]
    sentences += _not_judged(unjudged, run)
    if run.partial:
        sentences.append(f"The run is partial: {run.ended_by or 'it did not finish'}.")
    software = [
        f"{name} {run.versions[key]}" for key, name in _SOFTWARE.items() if key in run.versions
    ]
    if software:
        sentences.append(f"We used {_listed(software)}.")
    return printable(" ".join(sentences))


def _listed(phrases: Iterable[str]) -> str:
    """Join the distinct phrases as in "a, b and c", with semicolons if any has a comma."""
    items = list(dict.fromkeys(phrases))
    if len(items) > _LONGEST_LIST:
        shown = items[: _LONGEST_LIST - 1]
        items = [*shown, f"{len(items) - len(shown)} more"]
    if len(items) <= 2:
        return " and ".join(filter(None, items))
    *leading, last = items
    if any("," in item for item in items):
        return f"{'; '.join(leading)}; and {last}"
    return f"{', '.join(leading)} and {last}"


def _with_version(name: str, version: str | None) -> str:
    return f"{name} {version}" if version else name


def _tool(run: Run) -> str:
    return _with_version("ioaf_adapters", run.versions.get("ioaf_adapters"))


def _not_judged(evaluations: list[Evaluation], run: Run) -> Iterator[str]:
    """Yield what we saw of the attacks whose success we cannot judge, and what to do about it."""
    if not evaluations:
        return
    attacks = []
    codes = set[str]()
    remedies = []
    for evaluation in evaluations:
        attack = _bracketed(names.attack(evaluation))
        model = evaluation.given_name or evaluation.model_class
        if model:
            attack += f" against {model}"
        attack += f" on {counted(evaluation.samples, 'sample')}"
        if names.threat(evaluation):
            attack += f" under {names.threat(evaluation)}"
        attacks.append(attack)
        codes.update(wording.causes(evaluation))
        remedies += [wording.cure(code, evaluation) for code in evaluation.triggered]
        remedies += [finding.message for finding in wording.findings(evaluation)]
    yield (
        f"We watched {_listed(attacks)} with {_tool(run)}, which could not judge success, and so "
        "gives no accuracy."
    )
    if codes:
        yield f"Even so, it found {_listed(map(_sign_of_failure, sorted(codes)))}."
    for remedy in list(dict.fromkeys(remedies))[:_LONGEST_LIST]:
        prose, code = advice.split(remedy)
        yield f"{prose} {code}." if code else prose


def _what_ran(rows: list[Row], evaluations: list[Evaluation]) -> str:
    """Return the sentence that names the models, the samples, the threat models and the attacks."""
    sources = []
    for library, labels in _attacks_by_library(rows, evaluations).items():
        sources.append(f"{_listed(map(_bracketed, labels))} from {library}")
    if any(evaluation.is_of_examples for evaluation in evaluations):
        sources.append("precomputed adversarial examples")
    attacks = ", and with ".join(sources)

    fewest = min(row.samples for row in rows)
    most = max(row.samples for row in rows)
    are_images = all(row.is_segmentation for row in rows)
    setting = counted(most, "image" if are_images else "sample")
    if fewest < most:
        setting = f"{fewest:,} to {setting}"
    threats = _listed(row.threat for row in rows if row.threat)
    if threats:
        setting += f" under {threats}"
    return f"We attacked {_listed(row.model for row in rows)} on {setting} with {attacks}."


def _attacks_by_library(rows: list[Row], evaluations: list[Evaluation]) -> dict[str, list[str]]:
    """Return the labels of the attacks, under the title and version of their library."""
    labels = defaultdict[str, list[str]](list)
    step_sizes = _StepSizes(evaluations)
    for row in rows:
        for label, cell in row.cells.items():
            evaluation = cell.evaluation
            attack = names.attack(evaluation).partition(",")[0]
            # A column with another label, such as that of a repair, is no attack of the library.
            if not evaluation.is_of_examples and label.startswith(attack):
                labels[_library_of(evaluation)].append(_with_step(label, evaluation, step_sizes))
    return labels


def _library_of(evaluation: Evaluation) -> str:
    if evaluation.library == "handwritten":
        title = "our own implementation"
    else:
        title = title_of(evaluation.library)
    return _with_version(title, evaluation.library_version)


def _bracketed(label: str) -> str:
    """Turn "PGD, 10 steps" into "PGD (10 steps)"."""
    name, _, settings = label.partition(", ")
    return f"{name} ({settings})" if settings else name


def _with_step(label: str, evaluation: Evaluation, step_sizes: _StepSizes) -> str:
    """Add the step size to the label. It is given as a share of eps if it varies with eps."""
    size = names.step_size(evaluation)
    if not size or not names.steps(evaluation) or ", step " in label:
        return label
    if evaluation.eps and step_sizes.varies_with_eps(evaluation):
        return f"{label}, step {size / evaluation.eps:.3g} eps"
    return f"{label}, step {names.distance(size)}"


def _how_checked(evaluations: list[Evaluation], run: Run) -> Iterator[str]:
    """Yield a sentence for each of our methods that was used, with the paper behind it."""
    tool = _tool(run)
    watched = [attack for attack in evaluations if attack.records and not attack.is_ours]
    if watched:
        yield from _how_attacks_were_watched(watched, run, tool)
    yield from _how_examples_were_checked(evaluations, tool)
    if any(evaluation.repair or evaluation.remaining is not None for evaluation in evaluations):
        if watched:
            yield f"The repair applies that paper's mitigations, with {tool}."
        else:
            yield f"The repair applies the mitigations of Pintor et al. (2022), with {tool}."
    if any(evaluation.search for evaluation in evaluations):
        yield "The search for an adaptive attack follows Yao et al. (2021)."
    yield from _checks_that_ran(evaluations)


def _how_attacks_were_watched(watched: list[Evaluation], run: Run, tool: str) -> Iterator[str]:
    yield (
        f"We watched the attacks with {tool} for the Indicators of Attack Failure "
        "(Pintor et al., 2022)."
    )
    unscored = sum(wording.is_unscored_by_program(attack, run) for attack in watched)
    if unscored:
        yield (
            f"For {counted(unscored, 'evaluation')}, the accuracy was computed by {tool}, "
            "and not by the attacking program."
        )
    fixed = sum(attack.fixed for attack in watched)
    if fixed:
        which = "Each accuracy is" if fixed == len(watched) else f"Of the accuracies, {fixed} are"
        yield f"{which} measured on the best points of the attack's path."
    countered = sum(map(_was_counter_attacked, watched))
    if countered:
        which = "each evaluation" if countered == len(watched) else counted(countered, "evaluation")
        are_images = all(attack.is_segmentation for attack in watched)
        samples = "some or all of the images" if are_images else "surviving samples"
        yield f"In {which}, a stronger attack was run on {samples}."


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
    return _listed(f"{count} {status}" for status, count in statuses.items())


def _verdicts(evaluations: list[Evaluation]) -> str:
    """Return the sentence that counts the evaluations by their verdict."""
    if len(evaluations) == 1:
        singular, _ = _VERDICT_PHRASES[evaluations[0].verdict]
        return f"The evaluation {singular}."
    counts = Counter(evaluation.verdict for evaluation in evaluations)
    phrases = []
    for verdict, (singular, plural) in _VERDICT_PHRASES.items():
        if counts[verdict] == 1:
            phrases.append(f"1 {singular}")
        elif counts[verdict] > 1:
            phrases.append(f"{counts[verdict]} {plural}")
    return f"Of the {len(evaluations)} evaluations, {_listed(phrases)}."


def _failures(evaluations: list[Evaluation]) -> Iterator[str]:
    """Yield why the failed evaluations failed, and by how much they are too high or too low."""
    codes = set[str]()
    overstatements = []
    of_segmenters = []
    for evaluation in evaluations:
        if evaluation.verdict in ("unreliable", "invalid"):
            codes.update(wording.causes(evaluation))
            overstatement = evaluation.overstatement
            # Examples lower the mean over many passes, which the program's own draws may be below.
            is_proved = is_too_high(evaluation) and not is_below_our_mean(evaluation)
            if is_proved and overstatement and evaluation.is_segmentation:
                of_segmenters.append((overstatement.proved, evaluation.miou_overstatement or 0))
            elif is_proved and overstatement and overstatement.proved:
                overstatements.append(overstatement.proved)
    if codes:
        yield f"The signs of failure are {_listed(map(_sign_of_failure, sorted(codes)))}."
    if overstatements:
        amount = _range_in_points(overstatements)
        count = len(overstatements)
        which = "the accuracy" if len(evaluations) == 1 else f"{count} of the accuracies"
        yield f"Further adversarial examples prove {which} too high, by {amount} points."
    if of_segmenters:
        of_pixels, of_miou = map(_range_in_points, zip(*of_segmenters, strict=True))
        count = len(of_segmenters)
        which = "the results" if len(evaluations) == 1 else counted(count, "evaluation")
        yield (
            f"Further adversarial examples prove {which} too high, by {of_pixels} points of pixel "
            f"accuracy and {of_miou} points of mIoU."
        )
    too_low = [other.understatement for other in evaluations if other.understatement]
    if too_low:
        which = "the accuracy" if len(evaluations) == 1 else f"{len(too_low)} of the accuracies"
        amount = "about" if len(too_low) == 1 else "up to"
        yield (
            f"Counting samples as broken after one unlucky draw makes {which} too low, by "
            f"{amount} {in_points(max(too_low))}."
        )


def _range_in_points(shares: Sequence[float]) -> str:
    least = points(min(shares))
    most = points(max(shares))
    return most if least == most else f"{least} to {most}"


def _sign_of_failure(code: str) -> str:
    if code in INDICATORS:
        return f"{INDICATORS[code]} ({code})"
    return f"the finding {code}"


def _lowest_accuracies(overview: Overview) -> Iterator[str]:
    """Yield the lowest accuracy of each model, and for a segmenter also its lowest mIoU."""
    accuracies = []
    pixel_accuracies = []
    mious = []
    for row, subject in _rows_to_quote(overview):
        phrase = f"{row.best_known:.1%} {wording.interval(row.interval)} for {subject}"
        if not row.is_segmentation:
            accuracies.append(phrase)
            continue
        pixel_accuracies.append(phrase)
        if row.best_known_miou is not None:
            mious.append(f"{row.best_known_miou:.1%} for {subject}")
    opening = "Counting every adversarial example found, the robust"
    if accuracies:
        yield f"{opening} accuracy is at most {_listed(accuracies)} (95% Wilson intervals)."
    if pixel_accuracies:
        yield (
            f"{opening} pixel accuracy is at most {_listed(pixel_accuracies)} (95% intervals over "
            "images)."
        )
    if mious:
        yield f"The robust mIoU is at most {_listed(mious)}."


def _rows_to_quote(overview: Overview) -> Iterator[tuple[Row, str]]:
    """Yield each row that proves an accuracy, with its name. A training gives its last epoch."""
    for table in overview.tables:
        rows = [row for row in table.rows if row.epoch == table.rows[-1].epoch]
        threats_differ = len({row.threat for row in rows}) > 1
        sizes_differ = len({row.samples for row in rows}) > 1
        for row in rows:
            if row.best_known is None:
                continue
            subject = row.model
            if table.is_training:
                subject += f" at epoch {row.epoch}"
            if row.evaluations[0].has_margin and len(rows) > 1:  # Each attack has its own row.
                subject += f" against {_bracketed(next(iter(row.cells)))}"
            if threats_differ:
                subject += f" under {row.threat}"
            if sizes_differ:
                subject += f" on {row.counted_samples}"
            yield row, subject
