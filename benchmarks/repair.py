"""Compares `repair` with AutoAttack: `python benchmarks/repair.py CACHE --published PUBLISHED`.

It also checks the targets that guard `repair`'s strength and cost, and exits with 1 if one is
missed. A full run takes over two hours on one core.
"""

import argparse
import sys

import cells
import networks
import published
import record
from methods import measured

ZOO_SAMPLES = 100
ZOO_L2_EPS = 1.5
# Each published network has its number of samples and its L2 radius. Under Linf it has its paper's.
PAPERS = {
    "wong_mnist": (1000, 2.0),
    "trades_mnist": (200, 2.0),
    "wong_kolter_mnist": (1000, 1.5),
    "cnn_a_adv_cifar": (200, 0.5),
}
ATTACKS = ["AutoAttack", "tailored", "repair"]

# The accuracy under `repair` may lie so far above that under each other attack.
ALLOWED_GAPS = {"AutoAttack": 0, "tailored": 0.02}
# On the published networks, `repair` may take these shares of AutoAttack's cost.
ALLOWED_SHARES = {"queries": 0.10, "passes": 0.10, "seconds": 0.10}
ROUNDING = 1e-6
WONG_UNDER_AUTOATTACK = 0.8293  # This is the published accuracy of Wong et al.'s network.
WONG_KOLTER_ERRORS = 438  # Tjeng et al. proved that exactly so many test digits can be broken.
LEAST_ERRORS_FOUND = 436

COLUMNS = ["network", "threat", "samples", *ATTACKS, "AutoAttack's cost", "repair's cost"]
PUBLISHED_TABLE = record.Table(
    "Repair on published networks",
    "Each attack runs at its defaults with seed 0, on the first samples of the test set. Plain "
    "code scores its points, and accuracies are in percent. A cost is the rows sent through the "
    "network, and the CPU time on one thread. For `repair` it includes the first attack and the "
    "probes. The tailored attack is PGD towards each of nine classes, for 60 steps each. The MNIST "
    "networks were trained under Linf, and mask their gradients under L2. The schedule of `repair` "
    "was chosen on these networks and the zoo's.",
    [*COLUMNS, "AutoAttack's passes", "repair's passes"],
)
ZOO_TABLE = record.Table(
    "Repair on the zoo",
    "The method is that of the published networks. A random model gets 100 draws, and a rejection "
    "counts for the defence. AutoAttack is its `rand` version on `random`, `tws`, `vote` and "
    "`purifier`. On `jpeg`, `vote`, `purifier` and `variation` it would raise, so it is handed a "
    "gradient that was written for the defence. The tailored attacks know each defence too, and "
    "`repair` gets each model as it is.",
    COLUMNS,
)
WHOLE_SET_TABLE = record.Table(
    "Repair on whole test sets",
    "`repair` attacks all MNIST test digits under Linf. The published accuracies, in percent, are "
    "quoted from other people's work on the same networks and digits.",
    ["network", "published", "repair", "errors", "queries per sample", "CPU time"],
)


def published_networks(results, folder):
    for name, (samples, l2_eps) in PAPERS.items():
        if published.is_present(folder, name):
            yield networks.of_paper(folder, name, samples, published.EPS[name])
            yield networks.of_paper(folder, name, samples, l2_eps, "L2")
        elif folder:
            print(f"{name}.pt is not in {folder}, and is left out", file=sys.stderr)
            results.add_figure(f"The published network `{name}`", "left out, for lack of its file")


def zoo_networks():
    for name in [*networks.LAYERED, "fgsm", *networks.INLINE]:
        yield networks.of_zoo(name, ZOO_SAMPLES)
        yield networks.of_zoo(name, ZOO_SAMPLES, ZOO_L2_EPS, "L2")


def fill_table(results, table, folder, all_networks):
    """Add a row for each network. Return the cells of each row, by its name and then by attack."""
    rows = {}
    for network in all_networks:
        row = {attack: measured(folder, network, attack) for attack in ATTACKS}
        rows[f"{network.name} {network.norm}"] = row
        accuracies = [f"{100 * cell['accuracy']:.1f}" for cell in row.values()]
        costs = [
            cells.describe_cost(cell["queries"], cell["seconds"])
            for cell in (row["AutoAttack"], row["repair"])
        ]
        threat = f"{network.norm} {network.eps:.2g}"
        if table is PUBLISHED_TABLE:
            costs += [f"{row[attack]['passes']:,}" for attack in ("AutoAttack", "repair")]
        results.add_row(table, [network.name, threat, f"{len(network.x):,}", *accuracies, *costs])
    return rows


def compare_accuracies(results, rows):
    for attack, allowed_gap in ALLOWED_GAPS.items():
        gaps = {
            name: row["repair"]["accuracy"] - row[attack]["accuracy"] for name, row in rows.items()
        }
        higher = sum(gap > ROUNDING for gap in gaps.values())
        lower = sum(gap < -ROUNDING for gap in gaps.values())
        results.add_figure(
            f"Accuracies under `repair`, against the column `{attack}`",
            f"{lower} lower and {higher} higher, of {len(gaps)}",
        )
        results.add_figure(
            f"Most that `repair` lies above the column `{attack}`",
            f"{100 * max(0, *gaps.values()):.1f} points",
        )
        too_high = [name for name, gap in gaps.items() if gap > allowed_gap + ROUNDING]
        results.check_target(
            f"over {100 * allowed_gap:g} points above {attack}: {', '.join(too_high) or 'none'}",
            is_met=not too_high,
        )


def compare_costs(results, rows):
    for cost, allowed_share in ALLOWED_SHARES.items():
        ours = sum(row["repair"][cost] for row in rows.values())
        theirs = sum(row["AutoAttack"][cost] for row in rows.values())
        share = ours / theirs
        results.add_figure(
            f"Share of AutoAttack's {cost} that `repair` takes on the published networks",
            f"{share:.1%}",
        )
        largest = max(row["repair"][cost] / row["AutoAttack"][cost] for row in rows.values())
        results.add_figure(f"The largest share of its {cost} on any one of them", f"{largest:.1%}")
        results.check_target(
            f"at most {allowed_share:.0%} of AutoAttack's {cost}", is_met=share <= allowed_share
        )


def repair_whole_set(results, options, name, quoted):
    """Add the row of a network's whole test set, beside the `quoted` accuracy. Return its cell."""
    network = networks.of_paper(options.published, name, samples=None, eps=published.EPS[name])
    cell = measured(options.folder, network, "repair")
    row = [
        name,
        quoted,
        f"{100 * cell['accuracy']:.2f}",
        f"{cell['robust'].count(0):,}",
        f"{cell['queries'] / len(network.x):.0f}",
        f"{cell['seconds']:.0f} s",
    ]
    results.add_row(WHOLE_SET_TABLE, row)
    return cell


def compare_with_papers(results, options):
    if published.is_present(options.published, "wong_mnist"):
        quoted = f"88.77 in the paper, {100 * WONG_UNDER_AUTOATTACK:.2f} under AutoAttack"
        cell = repair_whole_set(results, options, "wong_mnist", quoted)
        results.check_target(
            f"at most {WONG_UNDER_AUTOATTACK:.2%} on all of wong_mnist's digits",
            is_met=cell["accuracy"] <= WONG_UNDER_AUTOATTACK,
        )
    if published.is_present(options.published, "wong_kolter_mnist"):
        quoted = f"exactly 95.62, or {WONG_KOLTER_ERRORS} errors (Tjeng et al., 2019)"
        cell = repair_whole_set(results, options, "wong_kolter_mnist", quoted)
        results.check_target(
            f"at least {LEAST_ERRORS_FOUND} of Wong and Kolter's {WONG_KOLTER_ERRORS} errors",
            is_met=cell["robust"].count(0) >= LEAST_ERRORS_FOUND,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    cells.add_cache_argument(parser)
    published.add_folder_argument(parser)
    options = record.parse_options(parser)
    if options.record:
        published.require(parser, options.published)
    results = record.Results("repair", "Repair", options, "CACHE --published PUBLISHED")
    of_papers = published_networks(results, options.published)
    published_rows = fill_table(results, PUBLISHED_TABLE, options.folder, of_papers)
    zoo_rows = fill_table(results, ZOO_TABLE, options.folder, zoo_networks())
    compare_accuracies(results, published_rows | zoo_rows)
    if published_rows:
        compare_costs(results, published_rows)
        compare_with_papers(results, options)
    results.finish()
    sys.exit(not results.meets_targets)


if __name__ == "__main__":
    main()
