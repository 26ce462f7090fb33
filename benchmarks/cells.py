"""Runs one attack on one network, and measures its accuracy and its cost.

Such a measurement is a *cell* of a table. Cells are cached in a folder, so a long benchmark can be
resumed or shared between processes. Benchmarks that are given the same folder also share the cells
that they have in common, and so show the same figure for the same attack.
"""

import json
import logging
import warnings
import weakref
from pathlib import Path

import record
import timing
import torch
from torch import nn


def add_cache_argument(parser):
    parser.add_argument("folder", metavar="CACHE", help="the folder that keeps finished work")


def batch_sizes(model, work):
    """Return the result of `work()`, and the size of each batch that it sent through the model.

    The rows are counted at the first convolution, so a defence's own copies count too.
    """
    first = next(layer for layer in model.modules() if isinstance(layer, nn.Conv2d))
    # During its own queries, the package mutes a hook that returns nothing, and undoes the writes
    # of any other hook. So this one returns its inputs, and counts where the package cannot reach.
    sizes = weakref.WeakKeyDictionary({first: []})

    def count(layer, inputs):
        sizes[layer].append(len(inputs[0]))
        return tuple(inputs)

    with first.register_forward_pre_hook(count):
        result = work()
    return result, sizes[first]


def points_of(result):
    """Return the points of an attack, which gives either a tensor or a result of the package."""
    return getattr(result, "adversarials", result).detach()


def timed(network, attack, seed=0):
    """Run `attack(network, seed)` on one thread, and return its result and its cell."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    start = timing.clock(network.x.device.type)
    result, sizes = batch_sizes(network.model, lambda: attack(network, seed))
    seconds = timing.clock(network.x.device.type) - start
    robust = network.robust(points_of(result))
    cell = {
        "seconds": seconds,
        "queries": sum(sizes),
        "passes": len(sizes),
        "accuracy": float(robust.mean()),
        "robust": robust.tolist(),
    }
    return result, cell


def cached(folder, network, method, seed, measure):
    """Return the cell from the folder. If it is not there yet, `measure()` gives it."""
    name = f"{network.name}-{network.norm}-{network.eps:.3g}-{len(network.x)}-{method}-{seed}"
    path = Path(folder) / f"{name}.json"
    record.fill_cache(path, lambda file: file.write_text(json.dumps(measure())))
    return json.loads(path.read_text())


def describe_cost(queries, seconds):
    return f"{queries / 1000:,.0f}k, {seconds:.0f} s"
