"""This module names attacks and threat models as a paper does.

An attack reads "PGD-20, step 2/255", and a threat model "Linf eps=8/255". Each library has its own
names for the same attack and the same setting, so they are recognised by the patterns below. The
names head the columns of the report's table, and appear in every view.
"""

import math
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence

from . import terms
from .data import MARGIN, SEGMENTATION, AttackFields, Evaluation, Scalar, ThreatFields

GREY_LEVELS = 255
LONGEST_LIST = 8  # A longer list is cut short, since the table has the rest.

_LEVEL_TOLERANCE = 1e-3  # This share of a level covers an eps that was read off float32 points.
_SINGLE_STEP_PASSES = 3  # FGSM may query for the labels, for the gradient and for the result.

_ABBREVIATIONS = {
    "autoprojectedgradientdescent": "APGD",
    "projectedgradientdescent": "PGD",
    "fastgradient": "FGM",
    "basiciterative": "BIM",
    "apgd": "APGD",
}
_SPELLED_OUT = re.compile(rf"(?:l1|l2|linf)?({'|'.join(_ABBREVIATIONS)})(?:attack|method|pytorch)?")
_IN_BRACKETS = re.compile(r"\[[^][]*\]|\([^()]*\)")

# These match the names of settings.
_STEP_COUNT = re.compile(r"(n|nb|num|max|attack|pgd|perturb)?_?(steps|iter|iters|iterations)")
_STEP_SIZE = re.compile(r"alpha|eps_step|eps_iter|abs_stepsize|(pgd_|attack_)?step_?size")
_RADIUS = re.compile(r"(.*\.)?(max_)?(eps|epsilon)")


def distance(value: float, digits: int = 4) -> str:
    """Return a distance as "8/255" if it is a whole or half number of grey levels.

    A round decimal stays one: 0.2 does not become 51/255. A decimal has at most so many `digits`.
    """
    is_round_decimal = math.isclose(value, float(f"{value:.2g}"), rel_tol=1e-5)
    if 0 < value < 1 and not is_round_decimal:
        levels = round(2 * value * GREY_LEVELS) / 2
        if levels and abs(value * GREY_LEVELS - levels) < _LEVEL_TOLERANCE:
            return f"{levels:g}/{GREY_LEVELS}"
    return f"{value:.{digits}g}"


def length(value: float, eps: float | None) -> str:
    """Return a length such as a step's size, as a fraction of 255 wherever eps reads as one."""
    if value and is_in_grey_levels(eps):
        return f"{float(f'{value * GREY_LEVELS:.3g}'):g}/{GREY_LEVELS}"
    return distance(value)


def setting(name: str, value: object, eps: float | None) -> str:
    """Return the value of an attack's setting. Its eps and step size read as `length`s do."""
    if not isinstance(value, float) or not math.isfinite(value):
        return str(value)
    if _RADIUS.fullmatch(name):
        return distance(value)
    if _STEP_SIZE.fullmatch(name):
        return length(value, eps)
    return f"{value:.7g}"


def listed(phrases: Iterable[str], *, most: int = LONGEST_LIST) -> str:
    """Join the distinct phrases as in "a, b and c", with semicolons if any has a comma."""
    items = list(dict.fromkeys(filter(None, phrases)))
    if len(items) > most:
        shown = items[: most - 1]
        items = [*shown, f"{len(items) - len(shown)} more"]
    if len(items) <= 2:
        return " and ".join(items)
    *leading, last = items
    if any(", " in _IN_BRACKETS.sub("", item) for item in items):
        return f"{'; '.join(leading)}; and {last}"
    return f"{', '.join(leading)} and {last}"


def bracketed(label: str) -> str:
    """Turn "PGD, 10 steps" into "PGD (10 steps)"."""
    name, _, settings = label.partition(", ")
    return f"{name} ({settings})" if settings else name


def is_in_grey_levels(eps: float | None) -> bool:
    """Return whether this eps reads as a fraction of 255."""
    return eps is not None and math.isfinite(eps) and "/" in distance(eps)


def threat(evaluation: ThreatFields) -> str:
    """Return the threat model and the goal in words, or "" if nothing of them is known."""
    ball = evaluation.norm
    if evaluation.norm and evaluation.eps is not None:
        eps_varies = any(feature.startswith("eps by") for feature in evaluation.task)
        relation = " up to " if eps_varies else "="
        ball = f"{evaluation.norm} eps{relation}{distance(evaluation.eps)}"
    elif evaluation.norm and evaluation.minimum_norm:
        ball = f"minimum {evaluation.norm}"
    return _with_goal(ball, evaluation)


def threats(evaluations: Iterable[ThreatFields], *, most_listed: int = LONGEST_LIST) -> str:
    """Return several threat models in words, such as "Linf eps=2/255, 4/255 and 8/255".

    More values of eps than `most_listed` are given by their range.
    """
    by_kind: defaultdict[tuple[str, bool], list[ThreatFields]] = defaultdict(list)
    for evaluation in evaluations:
        by_kind[threat_without_eps(evaluation), evaluation.eps is None].append(evaluation)
    phrases = []
    for alike in by_kind.values():
        radii = sorted({evaluation.eps or 0 for evaluation in alike})
        values = list(dict.fromkeys(map(distance, radii)))
        if len(values) == 1 or not alike[0].norm:
            phrases.append(threat(alike[0]))
            continue
        eps = listed(values)
        if len(values) > most_listed:
            eps = f"{values[0]} to {values[-1]} ({len(values):,} values)"
        phrases.append(_with_goal(f"{alike[0].norm} eps={eps}", alike[0]))
    return listed(phrases)


def threat_without_eps(evaluation: ThreatFields) -> str:
    """Return what the threat models along a curve of accuracy against eps have in common."""
    return _with_goal(evaluation.norm, evaluation)


def _with_goal(ball: str | None, evaluation: ThreatFields) -> str:
    facts = []
    if evaluation.targeted:
        facts.append("targeted")
    if ball:
        facts.append(ball)
    facts += [_trait_in_words(trait, evaluation) for trait in evaluation.task]
    if evaluation.reject is not None:
        facts.append("rejection")
    return ", ".join(facts)


def _trait_in_words(trait: str, evaluation: ThreatFields) -> str:
    if trait == MARGIN:
        return terms.margin(evaluation)
    if trait == SEGMENTATION and evaluation.ignore_index is not None:
        return f"{trait} ignoring label {evaluation.ignore_index}"
    return trait


def _numeric_setting(evaluation: AttackFields, pattern: re.Pattern[str]) -> float | None:
    for name, value in evaluation.settings.items():
        if pattern.fullmatch(name) and isinstance(value, int | float):
            return value
    return None


def step_size(evaluation: Evaluation) -> float | None:
    """Return the attack's step size in the units of the input, if its settings have one."""
    size = _numeric_setting(evaluation, _STEP_SIZE)
    if size is not None:
        return size
    share_of_eps = evaluation.settings.get("rel_stepsize")
    if isinstance(share_of_eps, float) and evaluation.eps:
        return share_of_eps * evaluation.eps
    return None


def steps(evaluation: AttackFields) -> int | None:
    """Return the attack's number of steps. A single step and our own analyses give None."""
    count = _numeric_setting(evaluation, _STEP_COUNT)
    if evaluation.is_ours or count is None:
        return None
    return int(count) if count > 1 else None


def is_single_step(evaluation: Evaluation) -> bool:
    """Return whether the attack made so few queries that it must be like FGSM."""
    has_few_queries = 0 < evaluation.queries <= _SINGLE_STEP_PASSES * evaluation.samples
    return has_few_queries and not steps(evaluation)


def attack(evaluation: Evaluation) -> str:
    """Return the attack's usual name with its steps, such as "PGD-20"."""
    name = evaluation.attack
    spelled_out = _SPELLED_OUT.fullmatch(name.replace("_", "").lower())
    if spelled_out and evaluation.library != "handwritten":
        name = _ABBREVIATIONS[spelled_out[1]]
        if name == "FGM" and evaluation.norm == "Linf":
            name = "FGSM"
    step_count = steps(evaluation)
    if step_count:
        name += f"-{step_count}"
    if evaluation.on_target:
        name += ", transferred"
    return name


def attacks(evaluations: Sequence[Evaluation]) -> list[str]:
    """Return each evaluation's attack, with the settings that tell it from others of that name."""
    labels = [attack(evaluation) for evaluation in evaluations]
    indices_by_attack: defaultdict[tuple[str, str], list[int]] = defaultdict(list)
    libraries_by_name: defaultdict[str, set[str]] = defaultdict(set)
    for index, evaluation in enumerate(evaluations):
        indices_by_attack[labels[index], evaluation.library].append(index)
        libraries_by_name[labels[index]].add(evaluation.library)

    for (name, library), indices in indices_by_attack.items():
        differences = _differences([evaluations[index] for index in indices])
        for index, settings in zip(indices, differences, strict=True):
            words = [name, *settings]
            if len(libraries_by_name[name]) > 1:
                words.append(library)
            labels[index] = ", ".join(filter(None, words))
    return labels


def _differences(group: list[Evaluation]) -> list[tuple[str, ...]]:
    """Return for each evaluation of one attack the settings, in words, that tell them apart.

    A setting is taken only if it splits the group further than the threat models and the earlier
    settings do. So a step size that only follows eps is left out.
    """
    chosen: list[tuple[str, ...]] = [()] * len(group)
    if len(group) == 1:
        return chosen
    of_threat = [threat(evaluation) for evaluation in group]
    for words in _settings_in_words(group):
        if _count_distinct(of_threat, chosen, words) > _count_distinct(of_threat, chosen):
            chosen = [(*earlier, word) for earlier, word in zip(chosen, words, strict=True)]
    return chosen


def _count_distinct(*columns: Sequence[Hashable]) -> int:
    return len(set(zip(*columns, strict=True)))


def _settings_in_words(group: list[Evaluation]) -> Iterator[list[str]]:
    """Yield for each setting its value in each evaluation. The step size comes first."""
    yield _step_sizes_in_words(group)
    setting_names = dict.fromkeys(name for evaluation in group for name in evaluation.settings)
    for name in setting_names:
        if not _RADIUS.fullmatch(name):
            yield [_in_words(name, evaluation.settings.get(name)) for evaluation in group]


def _step_sizes_in_words(group: list[Evaluation]) -> list[str]:
    """Give the step sizes as shares of eps if that makes fewer distinct ones."""
    absolute = [""] * len(group)
    relative = [""] * len(group)
    # One size must read the same at every eps.
    eps = next((other.eps for other in group if is_in_grey_levels(other.eps)), None)
    for index, evaluation in enumerate(group):
        size = step_size(evaluation)
        if size:
            absolute[index] = f"step {length(size, eps)}"
        if size and evaluation.eps:
            relative[index] = f"step {size / evaluation.eps:.3g} eps"
    if all(relative) and len(set(relative)) < len(set(absolute)):
        return relative
    return absolute


def _in_words(name: str, value: Scalar) -> str:
    name = name.replace("_", " ")
    if value is None:
        return ""
    if isinstance(value, bool):
        return name if value else f"no {name}"
    if isinstance(value, float):
        return f"{name} {distance(value)}"
    return f"{name} {value}"
