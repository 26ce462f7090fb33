"""The search beside AutoAttack and `repair`: `python benchmarks/search.py CACHE_FOLDER`.

It prints the manual's tables and whether each target is met, and exits with 1 if one is not.
"""

import argparse
import sys
from statistics import mean

import cells
import networks
import torch
from tables import SAMPLES, SEEDS, measured, show

import ioaf_adapters as ioaf

DEFENCES = [*networks.LAYERED, *networks.INLINE, "fgsm"]
WITHIN, AHEAD, LEAST_AHEAD = 0.01, 0.03, 3  # of AutoAttack's accuracy, and on how many defences


def searched(folder, network, seed, steer, budget):
    def attack(network, seed):
        given = network.model, network.x, network.y
        options = {"seed": seed, "steer": steer, "budget": budget, "progress": False}
        return ioaf.search(*given, **network.threat, **options)

    def measure():
        result, cell = cells.timed(network, attack, seed)
        return cell | {"attack": str(result.attack), "by trials": result.by_trials}

    return cells.cached(folder, network, "search" if steer else "plain search", seed, measure)


def unsteered(folder, network, seed):
    """Its cell and AutoAttack's, whose count of queries it gets."""
    theirs = measured(folder, network, "AutoAttack", seed)
    with torch.no_grad():  # some defences send several rows through their network for one query
        rows = cells.sent(network, lambda: network.model(network.x))[1]
    return searched(folder, network, seed, False, {"queries": theirs["queries"] // rows}), theirs


def columns(*methods):
    """Each has a cell for each seed."""
    for runs in methods:
        yield " / ".join(f"{100 * each['accuracy']:.1f}".removesuffix(".0") for each in runs)
    for runs in methods:
        queries, seconds = (mean(each[cost] for each in runs) for cost in ("queries", "seconds"))
        yield f"{queries / 1000:,.0f}k, {seconds:.0f} s"


def targets(folder):
    """Each is a sentence, and whether it holds."""
    leads, within_budget = {}, []

    def row(name):
        network = networks.of_zoo(name, SAMPLES)
        ours, theirs = zip(*(unsteered(folder, network, seed) for seed in SEEDS), strict=True)
        pairs = list(zip(ours, theirs, strict=True))
        leads[name] = [b["accuracy"] - a["accuracy"] for a, b in pairs]
        within_budget.extend(a["queries"] <= b["queries"] for a, b in pairs)
        return [name, *columns(theirs, ours)]

    heading = ["defence", "AutoAttack", "unsteered search", "AutoAttack's cost", "the search's"]
    show(heading, map(row, DEFENCES))
    print()
    edges = networks.on_edges(SAMPLES)
    repairs = [measured(folder, edges, "repair", seed) for seed in SEEDS]
    searches = [searched(folder, edges, seed, True, "default") for seed in SEEDS]
    heading = ["defence", "repair", "steered search", "repair's cost", "the search's"]
    show(heading, [[edges.name, *columns(repairs, searches)]])
    print()
    yield "no more queries than AutoAttack", all(within_budget)
    behind = [name for name, each in leads.items() if min(each) < -WITHIN - 1e-6]
    yield f"over a point above AutoAttack on any seed: {', '.join(behind) or 'none'}", not behind
    ahead = [name for name, each in leads.items() if min(each) >= AHEAD - 1e-6]
    yield f"three points below it on every seed: {', '.join(ahead)}", len(ahead) >= LEAST_AHEAD
    pairs = zip(searches, repairs, strict=True)
    yield (
        "steered, below repair on every seed",
        all(a["accuracy"] < b["accuracy"] for a, b in pairs),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="where finished cells are kept")
    results = list(targets(parser.parse_args().folder))
    for words, is_met in results:
        print(f"{'met' if is_met else 'MISSED'}: {words}")
    sys.exit(not all(is_met for _, is_met in results))
