"""The tables of an evaluation's repair, search, checks, metrics and tags."""

from collections.abc import Iterator

from .data import Evaluation, Metric
from .grids import Entry, Grid, percent
from .wording import spaced

MASKING_SHOWS_AS = {
    "gradient_norm": "near zero or very large",
    "fgsm_pgd_cosine": "low",
    "robustness_information": "low",
    "linearization_error": "high",
    "pgd_collinearity": "low",
}
_LISTED_TAGS = 20


def under(attack: str) -> str:
    """The words that follow a search's accuracy."""
    if attack == "repair":
        return "under repair: the search found nothing stronger"
    return f"under: {attack}"


def grids(evaluation: Evaluation) -> Iterator[Grid]:
    """Those that it has."""
    found = (make(evaluation) for make in (_tags, _repair, _search, _checks, _metrics))
    return (each for each in found if each.rows)


def _tags(evaluation: Evaluation) -> Grid:
    tags = {spaced(name): shares for name, shares in evaluation.tags.items() if shares}
    count = min(map(len, tags.values()), default=0)
    rows = [[str(tag), *(percent(it[tag]) for it in tags.values())] for tag in range(count)]
    means = [["mean", *(percent(sum(it) / len(it)) for it in tags.values())]] * bool(tags)
    title = "Tags at their targets" if evaluation.targeted else "Accuracy of each tag"
    title += f" (the first {_LISTED_TAGS} of {count})" * (count > _LISTED_TAGS)
    entries = [list(map(Entry, row)) for row in (*rows[:_LISTED_TAGS], *means)]
    return Grid(title, ["tag", *tags], entries, range(1, len(tags) + 1))


def _repair(evaluation: Evaluation) -> Grid:
    rows = []
    for step in evaluation.repair:
        cause = f"{step.indicator} -> " if step.indicator else ""
        action = f"{step.action}. {step.how}" if step.gain > 0 else f"{step.action}."
        cells = cause + step.mitigation, f"{step.gain:g}", percent(step.accuracy), action
        rows.append([Entry(each, "" if step.gain > 0 else "clear") for each in cells])
    return Grid("Repair", ["step", "broke", "accuracy", "what it did"], rows, range(1, 3))


def _search(evaluation: Evaluation) -> Grid:
    found = [evaluation.search] if evaluation.search else []
    rows = [[Entry(percent(it.accuracy)), Entry(under(it.attack))] for it in found]
    return Grid("Search", ["accuracy", "attack"], rows, range(1))


def _checks(evaluation: Evaluation) -> Grid:
    title = "Sanity checks"
    if evaluation.checked_accuracy is not None:
        title += f": the worst case over their attacks is {evaluation.checked_accuracy:.1%}"
        if evaluation.checked_samples not in (None, evaluation.samples):
            title += f", on {evaluation.checked_samples} of the {evaluation.samples} samples"
    rows = [
        [
            Entry(spaced(name)),
            Entry(spaced(check.status), check.status),
            Entry(f"{check.seconds:.1f}"),
            Entry(check.reason),
        ]
        for name, check in evaluation.checks.items()
    ]
    return Grid(title, ["check", "result", "seconds", "evidence"], rows, range(2, 3))


def _metrics(evaluation: Evaluation) -> Grid:
    def spread(mean: float | None, deviation: float | None) -> list[str]:
        return ["undefined", ""] if mean is None else [f"{mean:.3g}", f"{deviation or 0:.2g}"]

    def row(name: str, metric: Metric) -> list[Entry]:
        reference = spread(metric.reference, metric.reference_std) * has_reference
        remarks = MASKING_SHOWS_AS.get(name, ""), metric.reason and f"({metric.reason})"
        own = spread(metric.mean, metric.std)
        return list(map(Entry, [spaced(name), *own, *reference, " ".join(filter(None, remarks))]))

    has_reference = any(each.reference is not None for each in evaluation.metrics.values())
    heading = ["metric", "mean", "spread", *["reference", "spread"] * has_reference, "if masked"]
    rows = [row(*each) for each in evaluation.metrics.items()]
    title = "Masking metrics: they give no verdict, so compare them with a sound model's"
    return Grid(title, heading, rows, range(1, len(heading) - 1))
