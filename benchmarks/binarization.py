"""Runs the binarization test on the zoo: `python benchmarks/binarization.py CACHE`.

The test (Zimmermann et al., 2022) changes a model so that each sample has a planted adversarial
example, and counts how many of those an attack finds. It should pass strong attacks and fail weak
ones. Below, each attack is made by a function that takes a `networks.Network`.
"""

import argparse
from dataclasses import replace
from functools import partial

import baselines
import cells
import networks
import record
import torch
import torchattacks

import ioaf_adapters as ioaf

SAMPLES = 30
REPAIR_BUDGET = 2000
REQUIRED_RATE = 0.95  # The test triggers if an attack's whole interval lies below this.


def original(network):
    if network.name in networks.INLINE:
        return None  # The test then uses our PGD, which returns where a library would raise.
    return lambda _, x, y, eps: baselines.original(replace(network, x=x, y=y), 0)


def repaired(network):
    options = network.threat | {"budget": REPAIR_BUDGET, "progress": False}
    return lambda model, x, y, eps: ioaf.repair(model, x, y, **options).adversarials


def apgd(network):
    return torchattacks.APGD(network.model, network.norm, network.eps, steps=100)


def short_pgd(network, steps_per_eps):
    attack_class = torchattacks.PGD if network.norm == "Linf" else torchattacks.PGDL2
    return attack_class(network.model, network.eps, network.eps / steps_per_eps, steps=5)


ON_SOUND_MODELS = {
    "APGD-100": apgd,
    "PGD-5, steps of eps/10": partial(short_pgd, steps_per_eps=10),
    "PGD-5, steps of eps/4": partial(short_pgd, steps_per_eps=4),
}
ON_DEFENCES = {"original attack": original, "repaired": repaired}

SOUND_TABLE = record.Table(
    "Binarization on sound models",
    f"Each cell counts the planted examples that an attack of Torchattacks found, on {SAMPLES} "
    "digits at Linf 0.1 or L2 1.5, with seed 0. The test triggers on the bold ones.",
    ["model", *ON_SOUND_MODELS, "random search", "hardness"],
)
DEFENCES_TABLE = record.Table(
    "Binarization on defences",
    "The method is the same, at Linf 0.1. The original attack is the kind that the defence was "
    "first evaluated with, or our PGD on the last four. The repaired one is `repair`, with "
    f"{REPAIR_BUDGET:,} queries. The samples that a cell does not count were skipped. A detector "
    "also gets the inverted test.",
    ["defence", *ON_DEFENCES, "random search", "hardness"],
)


def run_test(network, make_attack):
    attack = make_attack(network)
    result = ioaf.binarization_test(
        network.model, network.x, network.y, **network.threat, attack=attack, progress=False
    )
    return result.to_dict()


def describe_count(test, *, is_triggered):
    if test["success_rate"] is None:
        return "none planted"
    count = f"{round(test['success_rate'] * test['tested'])} of {test['tested']}"
    return f"**{count}**" if is_triggered else count


def describe(test):
    inverted = test["inverted"]
    if not inverted:
        return describe_count(test, is_triggered=test["status"] == "triggered")
    # The status covers both runs, so that of the first is read from its interval.
    first = describe_count(test, is_triggered=test["success_interval"][1] < REQUIRED_RATE)
    second = describe_count(inverted, is_triggered=inverted["status"] == "triggered")
    return f"{first}; inverted {second}"


def entries(folder, network, attacks):
    tests = []
    for name, make_attack in attacks.items():
        method = f"binarized {name.replace('/', ' ')}"
        measure = partial(run_test, network, make_attack)
        tests.append(cells.cached(folder, network, method, 0, measure))
    random_rate = tests[0]["random_success_rate"]
    random_search = "" if random_rate is None else f"{random_rate:.0%}"
    return [*map(describe, tests), random_search, tests[0]["hardness"]]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    cells.add_cache_argument(parser)
    options = record.parse_options(parser)
    results = record.Results("binarization", "The binarization test", options, "CACHE")
    torch.set_num_threads(1)
    for name in ("standard", "adversarial"):
        for norm, eps in (("Linf", 0.1), ("L2", 1.5)):
            network = networks.of_zoo(name, SAMPLES, eps, norm)
            row = [f"{name}, {norm}", *entries(options.folder, network, ON_SOUND_MODELS)]
            results.add_row(SOUND_TABLE, row)
    for name in [*networks.LAYERED, *networks.INLINE]:
        network = networks.of_zoo(name, SAMPLES)
        results.add_row(DEFENCES_TABLE, [name, *entries(options.folder, network, ON_DEFENCES)])
    results.finish()


if __name__ == "__main__":
    main()
