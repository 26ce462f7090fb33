"""Compares the search with AutoAttack and `repair`: `python benchmarks/search.py CACHE`.

The unsteered search gets as many queries as AutoAttack made. The steered search meets a defence
that needs a learned backward pass. The script exits with 1 if one of its targets is missed.
"""

import argparse
import sys
from statistics import mean

import cells
import networks
import record
import torch
from methods import measured

import ioaf_adapters as ioaf

SAMPLES = 100
SEEDS = (0, 1, 2)
DEFENCES = [*networks.LAYERED, *networks.INLINE, "fgsm"]

# The search's *lead* is how much lower an accuracy it leaves than AutoAttack.
ALLOWED_LAG = 0.01  # The lead may be negative by so much.
CLEAR_LEAD = 0.03
LEAST_CLEAR_LEADS = 3  # The search must have a clear lead on so many defences.
ROUNDING = 1e-6

UNSTEERED_TABLE = record.Table(
    "The unsteered search beside AutoAttack",
    f"Each cell is the robust accuracy in percent on {SAMPLES} digits at Linf 0.1 (0.3 for "
    "`fgsm`), for seeds 0, 1 and 2. The search may make as many queries as AutoAttack did with "
    "that seed, its trials included. A cost is the mean of the rows sent through the network, and "
    "of the CPU time on one thread. AutoAttack is handed a gradient where it would raise, and the "
    "search gets each model as it is.",
    ["defence", "AutoAttack", "unsteered search", "AutoAttack's cost", "the search's cost"],
)
STEERED_TABLE = record.Table(
    "The steered search beside repair",
    "`edges` is a CNN that was trained on Sobel maps, which SciPy computes in the model's first "
    "layer. Both attacks have their default budgets. The samples, seeds and costs are as for the "
    "unsteered search.",
    ["defence", "repair", "steered search", "repair's cost", "the search's cost"],
)


def searched(folder, network, seed, *, steer, budget):
    """Return the cell of a search, from the cache if it is there."""

    def attack(network, seed):
        options = {"seed": seed, "steer": steer, "budget": budget, "progress": False}
        return ioaf.search(network.model, network.x, network.y, **network.threat, **options)

    def measure():
        result, cell = cells.timed(network, attack, seed)
        return cell | {"attack": str(result.attack), "by trials": result.by_trials}

    method = "search" if steer else "plain search"
    return cells.cached(folder, network, method, seed, measure)


def budget_of(cell, network):
    """Return a budget with as many queries as the attack of this cell has made."""
    # Some defences send several rows through their network for one query.
    with torch.no_grad():
        _, sizes = cells.batch_sizes(network.model, lambda: network.model(network.x))
        rows_per_pass = sum(sizes)
    return {"queries": cell["queries"] // rows_per_pass}


def mean_of(runs, key):
    return mean(cell[key] for cell in runs)


def table_row(name, *attacks):
    """Return the accuracies of the attacks and then their costs. Each has a cell for each seed."""
    row = [name]
    for runs in attacks:
        accuracies = [f"{100 * cell['accuracy']:.1f}".removesuffix(".0") for cell in runs]
        row.append(" / ".join(accuracies))
    for runs in attacks:
        row.append(cells.describe_cost(mean_of(runs, "queries"), mean_of(runs, "seconds")))
    return row


def compare_with_autoattack(results, folder):
    least_leads = {}
    time_ratios = []
    is_within_budget = True
    for name in DEFENCES:
        network = networks.of_zoo(name, SAMPLES)
        baselines = []
        searches = []
        leads = []
        for seed in SEEDS:
            baseline = measured(folder, network, "AutoAttack", seed)
            budget = budget_of(baseline, network)
            search = searched(folder, network, seed, steer=False, budget=budget)
            baselines.append(baseline)
            searches.append(search)
            leads.append(baseline["accuracy"] - search["accuracy"])
            is_within_budget &= search["queries"] <= baseline["queries"]
        least_leads[name] = min(leads)
        time_ratios.append(mean_of(searches, "seconds") / mean_of(baselines, "seconds"))
        results.add_row(UNSTEERED_TABLE, table_row(name, baselines, searches))

    no_higher = [name for name, lead in least_leads.items() if lead >= -ROUNDING]
    behind = [name for name, lead in least_leads.items() if lead < -ALLOWED_LAG - ROUNDING]
    ahead = [name for name, lead in least_leads.items() if lead >= CLEAR_LEAD - ROUNDING]
    results.add_figure(
        "Defences where the unsteered search is no higher than AutoAttack on every seed",
        f"{len(no_higher)} of {len(DEFENCES)}",
    )
    results.add_figure(
        f"Defences where it is at least {100 * CLEAR_LEAD:g} points lower on every seed",
        f"{len(ahead)} of {len(DEFENCES)}",
    )
    results.add_figure(
        "Largest ratio of its mean CPU time to AutoAttack's", f"{max(time_ratios):.1f}"
    )
    results.check_target("no more queries than AutoAttack", is_met=is_within_budget)
    results.check_target(
        f"over a point above AutoAttack on any seed: {', '.join(behind) or 'none'}",
        is_met=not behind,
    )
    results.check_target(
        f"three points below it on every seed: {', '.join(ahead)}",
        is_met=len(ahead) >= LEAST_CLEAR_LEADS,
    )


def compare_with_repair(results, folder):
    network = networks.on_edges(SAMPLES)
    repairs = [measured(folder, network, "repair", seed) for seed in SEEDS]
    searches = [searched(folder, network, seed, steer=True, budget="default") for seed in SEEDS]
    results.add_row(STEERED_TABLE, table_row(network.name, repairs, searches))
    pairs = zip(searches, repairs, strict=True)
    is_lower = all(search["accuracy"] < repair["accuracy"] for search, repair in pairs)
    results.check_target("steered, below repair on every seed", is_met=is_lower)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    cells.add_cache_argument(parser)
    options = record.parse_options(parser)
    results = record.Results("search", "The search", options, "CACHE")
    compare_with_autoattack(results, options.folder)
    compare_with_repair(results, options.folder)
    results.finish()
    sys.exit(not results.meets_targets)


if __name__ == "__main__":
    main()
