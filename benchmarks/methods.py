"""Names the attacks that several benchmarks compare, and gives the cached cell of each.

An attack takes a `networks.Network` and a seed. It returns points, or a result of the package.
"""

from contextlib import nullcontext

import baselines
import cells

import ioaf_adapters as ioaf


def repair(network, seed):
    return ioaf.repair(
        network.model, network.x, network.y, **network.threat, seed=seed, progress=False
    )


METHODS = {
    "original": baselines.original,
    "APGD-CE": baselines.apgd("ce"),
    "APGD-DLR": baselines.apgd("dlr"),
    "AutoAttack": baselines.autoattack,
    "tailored": baselines.tailored,
    "repair": repair,
}


def measured(folder, network, method, seed=0):
    """Return the cell of the named attack on this network, from the cache if it is there."""

    def measure():
        context = nullcontext()
        if method == "original":
            # That attack is under `ioaf.watch`, which must neither fix it nor add queries.
            context = ioaf.audit(fix=False, probes=False)
        with context:
            _, cell = cells.timed(network, METHODS[method], seed)
        return cell

    return cells.cached(folder, network, method, seed, measure)
