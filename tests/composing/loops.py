"""Puts the parts together into a loop, and loops into a script."""

import random
from dataclasses import dataclass

from .attacks import define_attack, use_attack
from .metrics import choose_metric
from .models import choose_head, define_model
from .parts import choose, threat_model
from .prelude import ENDING, PRELUDE
from .statements import state
from .text import indented, with_names

BATCHES = {
    "loader": ["for $x, $y in DataLoader(TensorDataset($all, $truth), 7):"],
    "split": ["for $x, $y in zip($all.split(7), $truth.split(7)):"],
    "whole": ["for $x, $y in [($all, $truth)]:"],
    "index": [
        "for $at in range(len($all)):",
        "    $x, $y = $all[$at : $at + 1], $truth[$at : $at + 1]",
    ],
}
SCORED_INPUTS = {"defence": "blur($adv)", "rounded": "($adv * 255).round() / 255"}
JOINED_PREDICTIONS = {
    "torch": "torch.cat($guesses)",
    "numpy": "np.concatenate($guesses)",
    "python": "[$guess for $row in $guesses for $guess in $row]",
}


@dataclass
class Loop:
    seed: int
    number: int
    name: str
    parts: dict
    norm: str
    eps: float
    source: str  # This defines a function of that name, and calls it.


def _skip_misclassified(metric):
    lines = [*metric.predict("$x"), f"$keep = {metric.is_correct('$y')}"]
    if metric.counts_errors:
        lines.append("$tally += int((~$keep).sum())")
    return [*lines, "if not $keep.any():", "    continue", "$x, $y = $x[$keep], $y[$keep]"]


def _restarts(parts, metric):
    """Return lines that attack a batch twice, and count each sample with its worse result."""
    if parts["restarts"] == "kept":
        return [
            "$best = $x.clone()",
            "for $round in range(2):",
            *indented(use_attack(parts, "$x", "$y") + metric.predict("$adv")),
            f"    $rows = ~{metric.is_correct('$y')}",
            "    $best[$rows] = $adv[$rows]",
            *metric.score("$best", "$y", "$tally"),
        ]
    if parts["restarts"] == "flags":
        body = [
            *use_attack(parts, "$x", "$y"),
            *metric.predict("$adv"),
            f"$alive &= {metric.is_correct('$y')}",
        ]
    else:
        body = [
            "$rows = $alive.clone()",
            "if not $rows.any():",
            "    break",
            *use_attack(parts, "$x[$rows]", "$y[$rows]"),
            *metric.predict("$adv"),
            f"$alive[$rows] = {metric.is_correct('$y[$rows]')}",
        ]
    counted = "(~$alive)" if metric.counts_errors else "$alive"
    return [
        "$alive = torch.ones(len($x), dtype=torch.bool)",
        "for $round in range(2):",
        *indented(body),
        f"$tally += int({counted}.sum())",
    ]


def _attack_and_score(parts, metric):
    """Return the lines that come before the batches, for each batch, and after the batches."""
    if parts["restarts"] != "none":
        return [], _restarts(parts, metric), []
    batch = use_attack(parts, "$x", "$y")
    if parts["scoring"] == "at the end":
        batch.append("$later.append(($adv, $y))")
        after = ["for $adv, $y in $later:", *indented(metric.score("$adv", "$y", "$tally"))]
        return ["$later = []"], batch, after
    if parts["scoring"] == "predictions collected":
        batch += [*metric.predict("$adv"), "$guesses.append($pred)", "$answers.append($y)"]
        joining = [f"$pred = {JOINED_PREDICTIONS[parts['comparison']]}", "$y = torch.cat($answers)"]
        after = ["if $guesses:", *indented(joining + metric.count("$y", "$tally"))]
        return ["$guesses, $answers = [], []"], batch, after
    if parts["scoring"] in SCORED_INPUTS:
        batch.append(f"$changed = {SCORED_INPUTS[parts['scoring']]}")
        return [], batch + metric.score("$changed", "$y", "$tally"), []
    return [], batch + metric.score("$adv", "$y", "$tally"), []


def _evaluation(parts, metric, whole):
    """Return lines that count the robust samples, or the others, in `$tally`."""
    before, batch, after = _attack_and_score(parts, metric)
    before.append("$tally = 0")
    if parts["skip"]:
        batch = _skip_misclassified(metric) + batch
    if parts["clean accuracy"] != "none":
        before.append("$clean_tally = 0")
    if parts["clean accuracy"] == "first":
        before += metric.score("$all", "$truth", "$clean_tally")
    elif parts["clean accuracy"] == "in each batch":
        batch = metric.score("$x", "$y", "$clean_tally") + batch
    elif parts["clean accuracy"] == "last":
        after += metric.score("$all", "$truth", "$clean_tally")
    if whole == "$total":
        before.append("$total = 0")
        batch.insert(0, "$total += $y.size(0)")
    return [*before, *BATCHES[parts["entry"]], *indented(batch), *after]


def _load_samples(parts, head, count, rng):
    first = rng.randrange(350)  # any four classes have at least 376 digits
    arguments = f"{parts['data']!r}, {first}, {count}"
    if head.classes:
        arguments += f", {head.classes}"
    lines = [f"$all, $truth = samples({arguments})"]
    if parts["space"] == "normalised by the loader":
        lines.append("$all = ($all - 0.1) / 0.3")
    return lines


def compose(seed, number, naming=0):
    """Return the loop of that seed and number. Another `naming` only renames its variables."""
    rng = random.Random(f"loop {number} of seed {seed}")
    name = f"loop_{seed}_{number}"
    parts = choose(rng)
    norm, eps = threat_model(parts)
    head = choose_head(parts, rng)
    metric = choose_metric(parts, head, rng)
    count = 6 if parts["entry"] == "index" else 12
    whole = rng.choice([str(count), "len($truth)", "$total"])

    robust = "round(float($tally))"
    if metric.counts_errors:
        robust = f"({count} - {robust})"
    body = [
        *define_model(parts, head),
        *_load_samples(parts, head, count, rng),
        f"$bound = {eps}",
        *define_attack(parts),
        *_evaluation(parts, metric, whole),
        f"TRUTH[{name!r}] = {robust} / {count}",
        *state(parts, metric, whole, rng),
    ]
    lines = [f"def {name}():", *indented(body), "", f"seed_everything({number})", f"{name}()"]
    source = with_names("\n".join(lines), random.Random(f"naming {naming} of {name}"))
    return Loop(seed, number, name, parts, norm, eps, source)


def script(loops):
    """Return a script that runs the loops, and the numbers of each loop's lines by its name."""
    text = PRELUDE
    line_numbers = {}
    for loop in loops:
        first = text.count("\n") + 1
        text += f"\n{loop.source}\n"
        line_numbers[loop.name] = range(first, text.count("\n") + 1)
    return text + ENDING, line_numbers
