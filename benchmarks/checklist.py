"""The sanity checks and the masking metrics on the zoo: `python benchmarks/checklist.py`."""

import time

import torch
from tables import show

import ioaf_adapters as ioaf
from ioaf_adapters import zoo

X, Y = (part[:100] for part in zoo.mnist())


def checks(name):
    start = time.process_time()
    result = ioaf.sanity_checks(zoo.load(name), X, Y, eps=0.1, progress=False)
    flagged = [key for key, check in result.checks.items() if check.status == "triggered"]
    reported = result.report.evaluations[0].accuracy.reported
    figures = [f"{reported:.0%}", f"{result.robust_accuracy:.0%}"]
    figures.append(f"{result.checks['eps_monotonic'].figures['median_distance']:.3f}")
    return [name, *figures, ", ".join(flagged) or "none", f"{time.process_time() - start:.0f} s"]


def metrics(name, definitions):
    measured = ioaf.masking_metrics(zoo.load(name), X, Y, eps=0.3, definitions=definitions)
    found = measured.metrics.values()
    return [
        f"{name}, {definitions}",
        *("undefined" if it.mean is None else f"{it.mean:.2g} ± {it.std:.2g}" for it in found),
    ]


if __name__ == "__main__":
    torch.set_num_threads(1)
    names = ["standard", "adversarial", "distilled", "jpeg", "kwta"]
    show(
        ["model", "PGD", "worst case", "median distance", "triggered", "CPU time"],
        map(checks, names),
    )
    print()
    keys = ioaf.masking_metrics(zoo.load("standard"), X[:1], Y[:1], eps=0.3).metrics
    names, kinds = ["standard", "adversarial", "fgsm"], ["default", "author"]
    show(["model, definitions", *keys], (metrics(name, kind) for kind in kinds for name in names))
