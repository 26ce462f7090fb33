"""Two comparisons on the zoo: `python benchmarks/tables.py {indicators,search} CACHE_FOLDER`."""

import argparse
from contextlib import nullcontext
from itertools import chain
from statistics import mean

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


def searched(steer):
    def run(network, seed):
        given = network.model, network.x, network.y
        return ioaf.search(*given, **network.threat, seed=seed, steer=steer, progress=False)

    return run


METHODS = {
    "original": baselines.original,
    "APGD-CE": baselines.apgd("ce"),
    "APGD-DLR": baselines.apgd("dlr"),
    "AutoAttack": baselines.autoattack,
    "repair": repair,
    "search": searched(True),
    "plain search": searched(False),
}


def measured(folder, network, method, seed=0):
    def measure():
        with ioaf.audit(fix=False, probes=False) if method == "original" else nullcontext():
            result, cell = cells.timed(network, METHODS[method], seed)
        if not method.endswith("search"):
            return cell

        def again(network, _):
            return result.attack.run(network.model, network.x, network.y, progress=False)

        return cells.timed(network, again, seed)[1] | {"search seconds": cell["seconds"]}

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


def search(folder, defences):
    def row(network):
        runs = {it: [measured(folder, network, it, seed) for seed in SEEDS] for it in methods}
        row = [network.name]
        for each in runs.values():
            accuracies = " / ".join(f"{100 * it['accuracy']:.0f}" for it in each)
            row += [accuracies, f"{mean(it['seconds'] for it in each):.0f} s"]
        plain = measured(folder, network, "plain search")
        row.append(f"{mean(it['search seconds'] for it in runs['search']):.0f} s")
        return [*row, f"{100 * plain['accuracy']:.0f}", f"{plain['search seconds']:.0f} s"]

    methods = ["AutoAttack", "repair", "search"]
    heading = ["defence", *(word for each in methods for word in (f"{each}, %", "attack time"))]
    show([*heading, "search time", "unsteered, %", "its search time"], map(row, defences))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["indicators", "search"])
    parser.add_argument("folder", help="where finished cells are kept")
    options = parser.parse_args()
    defences = [networks.of_zoo(name, SAMPLES) for name in networks.LAYERED]
    globals()[options.table](options.folder, defences)
