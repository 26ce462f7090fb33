"""Shows which indicators trigger on the zoo's defences: `python benchmarks/tables.py CACHE`.

This is our counterpart of Table 1 in "Indicators of Attack Failure" (Pintor et al., 2022).
"""

import argparse
from functools import partial

import cells
import networks
import record
import torch
from methods import METHODS, measured

import ioaf_adapters as ioaf

SAMPLES = 100
# AutoAttack's indicators come from so many samples. All of them would double the run time.
AUTOATTACK_SAMPLES = 20
ATTACKS = ["original", "APGD-CE", "APGD-DLR", "AutoAttack"]

TABLE = record.Table(
    "Indicators under four attacks",
    f"Each cell has the robust accuracy on {SAMPLES} digits at Linf 0.1 with seed 0, and the "
    "indicators that trigger. A rejection counts for the defence. The original attack is the kind "
    "that the defence was first evaluated with. AutoAttack's indicators come from a second run on "
    f"{AUTOATTACK_SAMPLES} samples. On `jpeg`, the original attack is transferred from the "
    "undefended network, and the others get a straight-through gradient.",
    ["defence", *ATTACKS],
)


def triggered_indicators(network, method):
    """Run the attack again while it is watched, and return the indicators that trigger."""
    torch.manual_seed(0)
    is_transferred = network.name == "jpeg" and method == "original"
    target = network.model if is_transferred else None
    if method == "AutoAttack":
        network = network.select(slice(AUTOATTACK_SAMPLES))
    with ioaf.audit(fix=False, reject=network.reject, target=target) as audit:
        METHODS[method](network, 0)
    return audit.report.evaluations[0].triggered


def entry(folder, network, method):
    measure = partial(triggered_indicators, network, method)
    indicators = cells.cached(folder, network, f"{method} flags", 0, measure)
    accuracy = measured(folder, network, method)["accuracy"]
    return " ".join([f"**{accuracy:.0%}**", *indicators])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    cells.add_cache_argument(parser)
    options = record.parse_options(parser)
    results = record.Results("tables", "Indicators", options, "CACHE")
    for name in networks.LAYERED:
        network = networks.of_zoo(name, SAMPLES)
        entries = [entry(options.folder, network, method) for method in ATTACKS]
        results.add_row(TABLE, [name, *entries])
    results.finish()


if __name__ == "__main__":
    main()
