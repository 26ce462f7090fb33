"""One attack on one network, timed on one thread and judged by plain code.

Results are cached in a folder, so a long benchmark can be resumed, or shared between processes.
"""

import json
import logging
import time
import warnings
import weakref
from pathlib import Path

import torch
from torch import nn


def sent(network, work):
    """Its result, and the rows that it sent through the first convolution."""
    first = next(each for each in network.model.modules() if isinstance(each, nn.Conv2d))
    # The product mutes a hook that changes nothing, and undoes what it can reach of any other's.
    rows = weakref.WeakKeyDictionary({first: 0})

    def count(layer, inputs):
        rows[layer] += len(inputs[0])
        return tuple(inputs)

    with first.register_forward_pre_hook(count):
        return work(), rows[first]


def timed(network, attack, seed=0):
    """The attack's result, and a cell with its accuracy, its CPU time and the rows that it sent."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    start = time.process_time()
    result, rows = sent(network, lambda: attack(network, seed))
    cell = {"seconds": time.process_time() - start, "queries": rows}
    robust = network.robust(getattr(result, "adversarials", result).detach())
    return result, cell | {"accuracy": float(robust.mean()), "robust": robust.tolist()}


def cached(folder, network, method, seed, measure):
    name = f"{network.name}-{network.norm}-{network.eps:.3g}-{len(network.x)}-{method}-{seed}"
    path = Path(folder) / f"{name}.json"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(measure()))
    return json.loads(path.read_text())
