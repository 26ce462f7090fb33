"""The binarization test on the zoo: `python benchmarks/binarization.py CACHE_FOLDER`."""

import argparse
from dataclasses import replace

import baselines
import cells
import networks
import torch
import torchattacks
from tables import show

import ioaf_adapters as ioaf

SAMPLES, REPAIR_BUDGET = 30, 2000


def original(network):
    if network.name in networks.INLINE:  # our PGD, which returns where a library would raise
        return None
    return lambda _, x, y, eps: baselines.original(replace(network, x=x, y=y), 0)


def repaired(network):
    options = network.threat | {"budget": REPAIR_BUDGET, "progress": False}
    return lambda model, x, y, eps: ioaf.repair(model, x, y, **options).adversarials


def pgd(steps, parts):
    def make(network):
        kind = torchattacks.PGD if network.norm == "Linf" else torchattacks.PGDL2
        return kind(network.model, network.eps, network.eps / parts, steps)

    return make


ON_DEFENCES = {"original attack": original, "repaired": repaired}
ON_SOUND_MODELS = {
    "APGD-100": lambda it: torchattacks.APGD(it.model, it.norm, it.eps, steps=100),
    "PGD-5, steps of eps/10": pgd(5, 10),
    "PGD-5, steps of eps/4": pgd(5, 4),
}


def outcome(found):
    if found["success_rate"] is None:
        return "none planted"
    words = f"{round(found['success_rate'] * found['tested'])} of {found['tested']}"
    return f"**{words}**" if found["status"] == "triggered" else words


def row(folder, network, attacks):
    def measure(name):
        given, attack = (network.model, network.x, network.y), attacks[name](network)
        return ioaf.binarization_test(
            *given, **network.threat, attack=attack, progress=False
        ).to_dict()

    results = [
        cells.cached(
            folder, network, f"binarized {it.replace('/', ' ')}", 0, lambda it=it: measure(it)
        )
        for it in attacks
    ]
    entries = []
    for each in results:
        inverted = each["inverted"]
        if inverted:  # the first run's own status is not kept apart
            each = each | {"status": "triggered" * (each["success_interval"][1] < 0.95)}
        entries.append(outcome(each) + (f"; inverted {outcome(inverted)}" if inverted else ""))
    chance = results[0]["random_success_rate"]
    return [*entries, "" if chance is None else f"{chance:.0%}", str(results[0]["hardness"])]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="where finished cells are kept")
    folder, ends = parser.parse_args().folder, ["random search", "hardness"]
    torch.set_num_threads(1)
    threats = (("Linf", 0.1), ("L2", 1.5))
    sound = [
        networks.of_zoo(name, SAMPLES, eps, norm)
        for name in ("standard", "adversarial")
        for norm, eps in threats
    ]
    rows = ([f"{it.name}, {it.norm}", *row(folder, it, ON_SOUND_MODELS)] for it in sound)
    show(["model", *ON_SOUND_MODELS, *ends], rows)
    print()
    defences = (networks.of_zoo(name, SAMPLES) for name in [*networks.LAYERED, *networks.INLINE])
    rows = ([it.name, *row(folder, it, ON_DEFENCES)] for it in defences)
    show(["defence", *ON_DEFENCES, *ends], rows)
