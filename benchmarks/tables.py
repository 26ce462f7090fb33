"""The indicators under four attacks on the zoo: `python benchmarks/tables.py CACHE_FOLDER`."""

import argparse
from contextlib import nullcontext
from itertools import chain

import baselines
import cells
import networks
import torch

import ioaf_adapters as ioaf

SAMPLES, SEEDS = 100, (0, 1, 2)
_WATCHED = 20  # samples of AutoAttack's second run; on all, it would double the benchmark


def repair(network, seed):
    given = network.model, network.x, network.y
    return ioaf.repair(*given, **network.threat, seed=seed, progress=False)


METHODS = {
    "original": baselines.original,
    "APGD-CE": baselines.apgd("ce"),
    "APGD-DLR": baselines.apgd("dlr"),
    "AutoAttack": baselines.autoattack,
    "repair": repair,
}


def measured(folder, network, method, seed=0):
    def measure():
        with ioaf.audit(fix=False, probes=False) if method == "original" else nullcontext():
            return cells.timed(network, METHODS[method], seed)[1]

    return cells.cached(folder, network, method, seed, measure)


def triggered(network, method):
    torch.manual_seed(0)
    target = network.model if (network.name, method) == ("jpeg", "original") else None
    with ioaf.audit(fix=False, reject=network.reject, target=target) as seen:
        METHODS[method](network.select(slice(_WATCHED if method == "AutoAttack" else None)), 0)
    return seen.report.evaluations[0].triggered


def show(heading, rows):
    for row in chain([heading, ["---"] * len(heading)], rows):
        print("| " + " | ".join(row) + " |", flush=True)


def indicators(folder, defences):
    def entry(network, method):
        flags = cells.cached(
            folder, network, f"{method} flags", 0, lambda: triggered(network, method)
        )
        return " ".join([f"**{measured(folder, network, method)['accuracy']:.0%}**", *flags])

    methods = ["original", "APGD-CE", "APGD-DLR", "AutoAttack"]
    show(["defence", *methods], ([it.name, *(entry(it, by) for by in methods)] for it in defences))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="where finished cells are kept")
    options = parser.parse_args()
    defences = [networks.of_zoo(name, SAMPLES) for name in networks.LAYERED]
    indicators(options.folder, defences)
