"""This module makes the small tables in the details of one evaluation.

They show the accuracy of each tag, the steps of a repair, the result of a search, the sanity
checks and the masking metrics, wherever the evaluation has them.
"""

from . import terms
from .answer import points
from .data import CheckFields, Evaluation
from .grids import Grid, GridCell, percent
from .wording import spaced

# This says what each metric is like on a model that masks its gradients.
MASKING_SHOWS_AS = {
    "gradient_norm": "near zero or very large",
    "fgsm_pgd_cosine": "low",
    "robustness_information": "low",
    "linearization_error": "high",
    "pgd_collinearity": "low",
}
_LISTED_TAGS = 20


def under(attack: str) -> str:
    """Return the words that follow the accuracy under the attack that a search found."""
    if attack == "repair":
        return "under repair: the search found nothing stronger"
    return f"under: {attack}"


def grids(evaluation: Evaluation) -> list[Grid]:
    """Return those of the tables for which the evaluation has any results."""
    candidates = [
        _tags(evaluation),
        repair_grid(evaluation),
        _search(evaluation),
        _checks(evaluation),
        _metrics(evaluation),
    ]
    return [grid for grid in candidates if grid.rows]


def _tags(evaluation: Evaluation) -> Grid:
    columns = {spaced(name): shares for name, shares in evaluation.tags.items() if shares}
    tag_count = min(map(len, columns.values()), default=0)
    rows = []
    for tag in range(min(tag_count, _LISTED_TAGS)):
        cells = [GridCell(percent(shares[tag])) for shares in columns.values()]
        rows.append([GridCell(str(tag)), *cells])
    if columns:
        means = [GridCell(percent(sum(shares) / len(shares))) for shares in columns.values()]
        rows.append([GridCell("mean"), *means])
    title = "Tags at their targets" if evaluation.targeted else "Accuracy of each tag"
    if tag_count > _LISTED_TAGS:
        title += f" (the first {_LISTED_TAGS} of {tag_count})"
    return Grid(title, ["tag", *columns], rows, numeric=range(1, len(columns) + 1))


def repair_grid(evaluation: Evaluation) -> Grid:
    """Return a row for each step of the evaluation's repair."""
    rows = []
    for step in evaluation.repair:
        name = f"{step.indicator} -> {step.mitigation}" if step.indicator else step.mitigation
        if step.gain > 0:
            action = f"{step.action}. {step.how}"
            status = ""
        else:
            action = f"{step.action}."
            status = "clear"  # The views dim such a row.
        gain = points(step.gain) if evaluation.is_segmentation else f"{step.gain:g}"
        cells = [name, gain, percent(step.accuracy), action]
        rows.append([GridCell(text, status) for text in cells])
    gained = "points" if evaluation.is_segmentation else "broke"
    heading = ["step", gained, terms.measure(evaluation), "what it did"]
    return Grid("Repair", heading, rows, numeric=range(1, 3))


def _search(evaluation: Evaluation) -> Grid:
    rows = []
    if evaluation.search:
        accuracy = percent(evaluation.search.accuracy)
        rows.append([GridCell(accuracy), GridCell(under(evaluation.search.attack))])
    return Grid("Search", [terms.measure(evaluation), "attack"], rows, numeric=range(1))


def _checks(evaluation: Evaluation) -> Grid:
    title = "Sanity checks"
    if evaluation.checked_accuracy is not None:
        title += f": the worst case over their attacks is {evaluation.checked_accuracy:.1%}"
        if evaluation.checked_samples not in (None, evaluation.samples):
            noun = terms.sample(evaluation)
            title += f", on {evaluation.checked_samples} of the {evaluation.samples} {noun}s"
    rows = []
    for name, check in evaluation.checks.items():
        result = GridCell(spaced(check.status), check.status)
        seconds = GridCell(f"{check.seconds:.1f}")
        rows.append([GridCell(spaced(name)), result, seconds, GridCell(check.reason)])
    return Grid(title, ["check", "result", "seconds", "evidence"], rows, numeric=range(2, 3))


def _metrics(evaluation: CheckFields) -> Grid:
    has_reference = any(metric.reference is not None for metric in evaluation.metrics.values())
    heading = ["metric", "mean", "spread"]
    if has_reference:
        heading += ["reference", "spread"]
    heading.append("if masked")

    rows = []
    for name, metric in evaluation.metrics.items():
        cells = [spaced(name), *_mean_and_spread(metric.mean, metric.std)]
        if has_reference:
            cells += _mean_and_spread(metric.reference, metric.reference_std)
        remark = MASKING_SHOWS_AS.get(name, "")
        if metric.reason:
            remark = f"{remark} ({metric.reason})".lstrip()
        rows.append([GridCell(text) for text in [*cells, remark]])
    title = "Masking metrics: they give no verdict, so compare them with a sound model's"
    return Grid(title, heading, rows, numeric=range(1, len(heading) - 1))


def _mean_and_spread(mean: float | None, deviation: float | None) -> list[str]:
    if mean is None:
        return ["undefined", ""]
    return [f"{mean:.3g}", f"{deviation or 0:.2g}"]
