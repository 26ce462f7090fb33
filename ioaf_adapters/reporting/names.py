"""What attacks and threat models are called in a paper: "PGD-20, step 2/255", "Linf eps=8/255"."""

import math
import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

from .data import Evaluation, Scalar

_LEVELS = 255
_SINGLE_STEP_PASSES = 3  # for the labels, the gradient and the result
_ON_LEVEL = 1e-3  # of a level, which covers an eps that was read off float32 points
_ABBREVIATIONS = {
    "autoprojectedgradientdescent": "APGD",
    "projectedgradientdescent": "PGD",
    "fastgradient": "FGM",
    "basiciterative": "BIM",
    "apgd": "APGD",
}
_SPELLED_OUT = re.compile(rf"(?:l1|l2|linf)?({'|'.join(_ABBREVIATIONS)})(?:attack|method|pytorch)?")
_STEP_COUNT = re.compile(r"(n|nb|num|max|attack|pgd|perturb)?_?(steps|iter|iters|iterations)")
_STEP_SIZE = re.compile(r"alpha|eps_step|eps_iter|abs_stepsize|(pgd_|attack_)?step_?size")
_RADIUS = re.compile(r"(.*\.)?(max_)?(eps|epsilon)")


def distance(value: float, digits: int = 4) -> str:
    """As 8/255 where it is one, unless it is as round a decimal: 0.2 is not 51/255."""
    levels = round(2 * value * _LEVELS) / 2 if 0 < value < 1 else 0
    is_decimal = math.isclose(value, float(f"{value:.2g}"), rel_tol=1e-5)
    if levels and abs(value * _LEVELS - levels) < _ON_LEVEL and not is_decimal:
        return f"{levels:g}/{_LEVELS}"
    return f"{value:.{digits}g}"


def threat(evaluation: Evaluation) -> str:
    facts, eps = ["targeted"] * evaluation.targeted, evaluation.eps
    if evaluation.norm and eps is not None:
        varies = any(each.startswith("eps by") for each in evaluation.task)
        facts.append(f"{evaluation.norm} eps{' up to ' if varies else '='}{distance(eps)}")
    elif evaluation.norm:
        facts.append("minimum " * evaluation.minimum_norm + evaluation.norm)
    rejecting = ["rejection"] * (evaluation.reject is not None)
    return ", ".join([*facts, *evaluation.task, *rejecting])


def _setting(evaluation: Evaluation, pattern: re.Pattern[str]) -> tuple[str, float] | None:
    for name, value in evaluation.settings.items():
        if pattern.fullmatch(name) and isinstance(value, int | float):
            return name, value
    return None


def step_size(evaluation: Evaluation) -> float | None:
    if found := _setting(evaluation, _STEP_SIZE):
        return found[1]
    share = evaluation.settings.get("rel_stepsize")
    return share * evaluation.eps if isinstance(share, float) and evaluation.eps else None


def steps(evaluation: Evaluation) -> int | None:
    """None for a single step, and for our own analyses."""
    found = None if evaluation.is_ours else _setting(evaluation, _STEP_COUNT)
    return int(found[1]) if found and found[1] > 1 else None


def is_single_step(evaluation: Evaluation) -> bool:
    return 0 < evaluation.queries <= _SINGLE_STEP_PASSES * evaluation.samples and not steps(
        evaluation
    )


def attack(evaluation: Evaluation) -> str:
    """With its steps, and with nothing that only a comparison calls for."""
    name, count = evaluation.attack, steps(evaluation)
    spelled = _SPELLED_OUT.fullmatch(name.replace("_", "").lower())
    if spelled and evaluation.library != "handwritten":
        name = _ABBREVIATIONS[spelled[1]]
        name = "FGSM" if name == "FGM" and evaluation.norm == "Linf" else name
    return name + f"-{count}" * bool(count) + ", transferred" * evaluation.on_target


def attacks(evaluations: Sequence[Evaluation]) -> list[str]:
    """Each one's attack, with as few settings as tell it from the others of that name."""
    labels = list(map(attack, evaluations))
    alike: defaultdict[str, defaultdict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for number, each in enumerate(evaluations):
        alike[labels[number]][each.library].append(number)
    for libraries in alike.values():
        for library, numbers in libraries.items():
            further = _differences([evaluations[number] for number in numbers])
            for number, words in zip(numbers, further, strict=True):
                source = [library] * (len(libraries) > 1)
                labels[number] = ", ".join(filter(None, [labels[number], *words, *source]))
    return labels


def _differences(group: list[Evaluation]) -> list[tuple[str, ...]]:
    """A setting that only follows eps, as a step size does, is no difference."""
    chosen: list[tuple[str, ...]] = [()] * len(group)
    balls = list(map(threat, group))

    def kinds(*columns: Sequence[Hashable]) -> int:
        return len(set(zip(balls, *columns, strict=True)))

    for words in _settings_in_words(group) if len(group) > 1 else ():
        if kinds(chosen, words) > kinds(chosen):
            chosen = [(*known, word) for known, word in zip(chosen, words, strict=True)]
    return chosen


def _settings_in_words(group: list[Evaluation]) -> Iterator[list[str]]:
    sizes = [(step_size(each), each.eps) for each in group]
    absolute = [f"step {distance(size)}" if size else "" for size, _ in sizes]
    relative = [f"step {size / eps:.3g} eps" if size and eps else "" for size, eps in sizes]
    yield relative if all(relative) and len(set(relative)) < len(set(absolute)) else absolute
    for name in dict.fromkeys(name for each in group for name in each.settings):
        if not _RADIUS.fullmatch(name):
            yield [_in_words(name, each.settings.get(name)) for each in group]


def _in_words(name: str, value: Scalar) -> str:
    name = name.replace("_", " ")
    if value is None or isinstance(value, bool):
        return "" if value is None else "no " * (not value) + name
    return f"{name} {distance(value) if isinstance(value, float) else value}"
