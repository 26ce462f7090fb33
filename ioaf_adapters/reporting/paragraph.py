"""A paragraph for a paper's evaluation section: what was run, with which versions, and found."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from . import epochs, names, wording
from .answer import counted, points
from .data import Evaluation, Run, Verdict
from .indicators import INDICATORS
from .notices import printable
from .table import Overview, Row
from .verdicts import is_too_high

_LISTED = 8  # of anything; the table has the rest
_LIBRARIES = {
    "art": "ART",
    "autoattack": "AutoAttack",
    "cleverhans": "CleverHans",
    "foolbox": "Foolbox",
    "secmlt": "SecML-Torch",
    "torchattacks": "Torchattacks",
    "handwritten": "our own implementation",
}
_SOFTWARE = {"python": "Python", "torch": "PyTorch", "numpy": "NumPy"}
_CHECKS = "the sanity checks of Carlini (2018)", "the binarization test of Zimmermann et al. (2022)"


def paragraph(overview: Overview, run: Run) -> str:
    rows = [row for table in overview.tables for row in table.rows]
    evaluations = [each for row in rows for each in row.evaluations]
    sentences = [f"{wording.NOTHING_SEEN.capitalize()}."] * (not overview.evaluations)
    if rows:
        sentences += [_what_ran(rows, evaluations), *_how_checked(evaluations, run)]
        sentences += [*_verdicts(evaluations), *_lowest(overview)]
    sentences += (each for table in overview.tables for each in epochs.overfitting(table))
    left = [it for it in overview.unlisted if not wording.is_aside(it)]
    if left:
        sentences.append(f"We could not measure {_listed(map(overview.name_of, left))}.")
    if run.partial:
        sentences.append(f"The run is partial: {run.ended_by or 'it did not finish'}.")
    known = [
        f"{name} {run.versions[key]}" for key, name in _SOFTWARE.items() if key in run.versions
    ]
    if known:
        sentences.append(f"We used {_listed(known)}.")
    return printable(" ".join(sentences))


def _listed(items: Iterable[str]) -> str:
    found = list(dict.fromkeys(items))
    if len(found) > _LISTED:
        found[_LISTED - 1 :] = [f"{len(found) - _LISTED + 1} more"]
    separator = "; " if any("," in each for each in found) else ", "
    last = "; and " if separator == "; " and len(found) > 2 else " and "
    return last.join(filter(None, [separator.join(found[:-1]), *found[-1:]]))


def _what_ran(rows: list[Row], evaluations: list[Evaluation]) -> str:
    by_library: defaultdict[str, list[str]] = defaultdict(list)
    for row in rows:
        for label, each in ((name, cell.evaluation) for name, cell in row.cells.items()):
            if not each.is_of_examples and label.startswith(names.attack(each).partition(",")[0]):
                library = _LIBRARIES.get(each.library, each.library)
                source = " ".join(filter(None, [library, each.library_version]))
                by_library[source].append(_with_step(label, each, evaluations))
    sources = [f"{_listed(map(_bracketed, its))} from {name}" for name, its in by_library.items()]
    if any(evaluation.is_of_examples for evaluation in evaluations):
        sources.append("precomputed adversarial examples")
    attacks = ", and with ".join(sources)
    fewest, most = (pick(row.samples for row in rows) for pick in (min, max))
    samples = f"{fewest:,} to " * (fewest < most) + counted(most, "sample")
    threats = _listed(row.threat for row in rows if row.threat)
    setting = f"on {samples}" + f" under {threats}" * bool(threats)
    return f"We attacked {_listed(row.model for row in rows)} {setting} with {attacks}."


def _bracketed(label: str) -> str:
    name, _, settings = label.partition(", ")
    return f"{name} ({settings})" if settings else name


def _with_step(label: str, evaluation: Evaluation, evaluations: list[Evaluation]) -> str:
    size = names.step_size(evaluation)
    if not size or not names.steps(evaluation) or ", step " in label:
        return label
    alike = (it for it in evaluations if names.attack(it) == names.attack(evaluation))
    if evaluation.eps and any(
        it.eps != evaluation.eps and names.step_size(it) != size for it in alike
    ):
        return f"{label}, step {size / evaluation.eps:.3g} eps"
    return f"{label}, step {names.distance(size)}"


def _how_checked(evaluations: list[Evaluation], run: Run) -> Iterator[str]:
    watched = [each for each in evaluations if each.records and not each.is_ours]
    tool = " ".join(filter(None, ["ioaf_adapters", run.versions.get("ioaf_adapters")]))
    if watched:
        yield (
            f"We watched the attacks with {tool} for the Indicators of Attack Failure "
            "(Pintor et al., 2022)."
        )
    if unscored := sum(wording.is_unscored_by_program(attack, run) for attack in watched):
        yield (
            f"For {counted(unscored, 'evaluation')}, the accuracy was computed by {tool}, "
            "and not by the attacking program."
        )
    if fixed := sum(each.fixed for each in watched):
        which = "Each accuracy is" if fixed == len(watched) else f"Of the accuracies, {fixed} are"
        yield f"{which} measured on the best points of the attack's path."
    if again := [it for it in watched if it.overstatement and it.overstatement.samples]:
        which = (
            "each evaluation" if len(again) == len(watched) else counted(len(again), "evaluation")
        )
        yield f"In {which}, a stronger attack was run on surviving samples."
    yield from _how_examples_were_checked(evaluations, tool)
    if any(each.repair or each.remaining is not None for each in evaluations):
        yield (
            f"The repair applies that paper's mitigations, with {tool}."
            if watched
            else (f"The repair applies the mitigations of Pintor et al. (2022), with {tool}.")
        )
    if any(each.search for each in evaluations):
        yield "The search for an adaptive attack follows Yao et al. (2021)."
    checks = [pair for each in evaluations for pair in each.checks.items()]
    for is_planted, what in enumerate(_CHECKS):
        own = (check for name, check in checks if (name == "binarization") == is_planted)
        if statuses := Counter(wording.spaced(check.status) for check in own):
            found = _listed(f"{count} {status}" for status, count in statuses.items())
            yield f"We ran {what}: {found}."


def _how_examples_were_checked(evaluations: list[Evaluation], tool: str) -> Iterator[str]:
    sizes = [evaluation.overstatement for evaluation in evaluations if evaluation.is_of_examples]
    if not sizes:
        return
    yield (
        f"We scored the precomputed examples with {tool}, and tested the model for those "
        "Indicators of Attack Failure (Pintor et al., 2022) that need no record of the attack."
    )
    if any(size and size.samples for size in sizes):
        yield "A stronger attack was run on samples that survived those examples."


def _verdicts(evaluations: list[Evaluation]) -> Iterator[str]:
    counts = Counter(each.verdict for each in evaluations)
    phrases: dict[Verdict, tuple[str, ...]] = {
        "no_known_failure": ("shows no known failure", "show no known failure"),
        "unreliable": ("is unreliable", "are unreliable"),
        "invalid": ("is invalid", "are invalid"),
        "not_checked": ("could not be fully checked",) * 2,
    }
    if len(evaluations) == 1:
        yield f"The evaluation {phrases[evaluations[0].verdict][0]}."
    else:
        found = (f"{counts[it]} {phrases[it][counts[it] > 1]}" for it in phrases if counts[it])
        yield f"Of the {len(evaluations)} evaluations, {_listed(found)}."
    failed = [each for each in evaluations if each.verdict in ("unreliable", "invalid")]
    if codes := sorted({code for each in failed for code in wording.causes(each)}):
        causes = (
            f"{INDICATORS[it]} ({it})" if it in INDICATORS else f"the finding {it}" for it in codes
        )
        yield f"The signs of failure are {_listed(causes)}."
    sizes = [it.overstatement.proved for it in failed if it.overstatement and is_too_high(it)]
    if sizes:
        least, most = points(min(sizes)), points(max(sizes))
        which = "the accuracy" if len(evaluations) == 1 else f"{len(sizes)} of the accuracies"
        amount = f"{least} to " * (least != most) + most
        yield f"Further adversarial examples prove {which} too high, by {amount} points."


def _lowest(overview: Overview) -> Iterator[str]:
    found = []
    for table in overview.tables:
        rows = [it for it in table.rows if it.epoch == table.rows[-1].epoch]
        is_sweep = len({row.threat for row in rows}) > 1
        for row in rows:
            if row.lowest is not None:
                where = f" at epoch {row.epoch}" * table.is_training
                where += f" under {row.threat}" * is_sweep
                where += f" on {counted(row.samples, 'sample')}" * (
                    len({it.samples for it in rows}) > 1
                )
                value = f"{row.lowest:.1%} {wording.interval(row.interval)}"
                found.append(f"{value} for {row.model}{where}")
    if found:
        yield (
            "Counting every adversarial example found, the robust accuracy is at most "
            f"{_listed(found)} (95% Wilson intervals)."
        )
