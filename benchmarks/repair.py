"""`repair` beside AutoAttack: `python benchmarks/repair.py CACHE_FOLDER --published FOLDER`.

It prints the manual's table and whether each target is met, and exits with 1 if one is not.
"""

import argparse
import sys
from pathlib import Path

import baselines
import cells
import networks
import published
from tables import repair, show

ZOO_SAMPLES, ZOO_L2 = 100, 1.5
# The samples and the L2 radius of each. Its Linf radius is its paper's.
PAPERS = {
    "wong_mnist": (1000, 2.0),
    "trades_mnist": (200, 2.0),
    "wong_kolter_mnist": (1000, 1.5),
    "cnn_a_adv_cifar": (200, 0.5),
}
METHODS = {"AutoAttack": baselines.autoattack, "tailored": baselines.tailored, "repair": repair}
QUERY_SHARE, TIME_SHARE, TAILORED_LEAD = 0.10, 0.15, 0.02
PUBLISHED_WONG = 0.8293  # AutoAttack's accuracy on Wong et al.'s network
ALL_ERRORS, LEAST_ERRORS = 438, 436  # of Wong and Kolter's network; Tjeng et al. proved the first


def of_papers(folder):
    for name, (samples, radius) in PAPERS.items():
        if (Path(folder) / f"{name}.pt").exists():
            yield networks.of_paper(folder, name, samples, published.EPS[name])
            yield networks.of_paper(folder, name, samples, radius, "L2")
        else:
            print(f"{name}.pt is not in {folder}, and is left out", file=sys.stderr)


def of_zoo():
    for name in [*networks.LAYERED, "fgsm", *networks.INLINE]:
        yield networks.of_zoo(name, ZOO_SAMPLES)
        yield networks.of_zoo(name, ZOO_SAMPLES, ZOO_L2, "L2")


def measured(folder, network, method):
    return cells.cached(
        folder, network, method, 0, lambda: cells.timed(network, METHODS[method])[1]
    )


def table(folder, all_networks):
    """Prints it, and returns each row's network and cells."""
    rows = []

    def row(network):
        rows.append((network, found := {it: measured(folder, network, it) for it in METHODS}))
        accuracies = [f"{100 * each['accuracy']:.1f}" for each in found.values()]
        costs = [
            f"{each['queries'] / 1000:,.0f}k, {each['seconds']:.0f} s"
            for each in (found["AutoAttack"], found["repair"])
        ]
        threat = f"{network.norm} {network.eps:.2g}"
        return [network.name, threat, f"{len(network.x):,}", *accuracies, *costs]

    heading = ["network", "threat", "samples", *METHODS, "AutoAttack's cost", "repair's cost"]
    show(heading, map(row, all_networks))
    print()
    return rows


def targets(folder, options):
    """Each is a sentence, and whether it holds."""
    papers = table(folder, of_papers(options.published)) if options.published else []
    rows = papers + table(folder, of_zoo())
    for method, lead in (("AutoAttack", 0), ("tailored", TAILORED_LEAD)):
        above = [
            f"{network.name} {network.norm}"
            for network, found in rows
            if found["repair"]["accuracy"] > found[method]["accuracy"] + lead + 1e-6
        ]
        yield f"over {100 * lead:g} points above {method}: {', '.join(above) or 'none'}", not above
    if not papers:
        return
    for cost, most in (("queries", QUERY_SHARE), ("seconds", TIME_SHARE)):
        ours, theirs = (sum(row[it][cost] for _, row in papers) for it in ("repair", "AutoAttack"))
        words = f"{ours / theirs:.1%} of AutoAttack's {cost} over the published networks"
        yield words, ours / theirs <= most
    if any(network.name == "wong_mnist" for network, _ in papers):
        whole = networks.of_paper(options.published, "wong_mnist", None, 0.3)
        accuracy = measured(folder, whole, "repair")["accuracy"]
        words = f"{accuracy:.2%} on all of wong_mnist's digits, against {PUBLISHED_WONG:.2%}"
        yield words, accuracy <= PUBLISHED_WONG
    whole = networks.of_paper(options.published, "wong_kolter_mnist", None, 0.1)
    cell = measured(folder, whole, "repair")
    errors = cell["robust"].count(0)
    cost = f"{cell['queries'] / len(whole.x):.0f} queries per sample and {cell['seconds']:.0f} s"
    yield f"{errors} of Wong and Kolter's {ALL_ERRORS} errors, in {cost}", errors >= LEAST_ERRORS


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="where finished cells are kept")
    parser.add_argument("--published", metavar="FOLDER", help="that of the published networks")
    options = parser.parse_args()
    results = list(targets(options.folder, options))
    for words, is_met in results:
        print(f"{'met' if is_met else 'MISSED'}: {words}")
    sys.exit(not all(is_met for _, is_met in results))
