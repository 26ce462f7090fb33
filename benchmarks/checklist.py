"""Runs the sanity checks and the masking metrics on the zoo: `python benchmarks/checklist.py`."""

import argparse
import time

import record
import torch
from networks import first_digits

import ioaf_adapters as ioaf
from ioaf_adapters import zoo

SAMPLES = 100

CHECKS_TABLE = record.Table(
    "Sanity checks",
    f"`sanity_checks` runs with its default attack on {SAMPLES} digits at Linf 0.1, on one thread. "
    "The worst case is the accuracy that survives all attacks of the checks. The median distance "
    "is that from a sample to the nearest adversarial example that was found.",
    ["model", "PGD", "worst case", "median distance", "triggered", "CPU time"],
)
METRICS_METHOD = (
    f"Each cell has the mean and the standard deviation of a metric over {SAMPLES} digits at Linf "
    "0.3, under the default definitions or the author's. The `fgsm` model has overfitted "
    "catastrophically."
)


def add_checks(results, name):
    x, y = first_digits(SAMPLES)
    start = time.process_time()
    result = ioaf.sanity_checks(zoo.load(name), x, y, eps=0.1, progress=False)
    seconds = time.process_time() - start
    triggered = [key for key, check in result.checks.items() if check.status == "triggered"]
    row = [
        name,
        f"{result.report.evaluations[0].accuracy.reported:.0%}",
        f"{result.robust_accuracy:.0%}",
        f"{result.checks['eps_monotonic'].figures['median_distance']:.3f}",
        ", ".join(triggered) or "none",
        f"{seconds:.0f} s",
    ]
    results.add_row(CHECKS_TABLE, row)


def describe(metric):
    if metric.mean is None:
        return "undefined"
    return f"{metric.mean:.2g} ± {metric.std:.2g}"


def add_metrics(results, name, definitions):
    x, y = first_digits(SAMPLES)
    metrics = ioaf.masking_metrics(zoo.load(name), x, y, eps=0.3, definitions=definitions).metrics
    table = record.Table("Masking metrics", METRICS_METHOD, ["model, definitions", *metrics])
    results.add_row(table, [f"{name}, {definitions}", *map(describe, metrics.values())])


def main():
    options = record.parse_options(argparse.ArgumentParser(description=__doc__))
    results = record.Results("checklist", "Checks and metrics", options)
    torch.set_num_threads(1)
    for name in ("standard", "adversarial", "distilled", "jpeg", "kwta"):
        add_checks(results, name)
    for definitions in ("default", "author"):
        for name in ("standard", "adversarial", "fgsm"):
            add_metrics(results, name, definitions)
    results.finish()


if __name__ == "__main__":
    main()
