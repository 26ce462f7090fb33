"""The two comparisons on the zoo: `python benchmarks/tables.py {repair,search} CACHE_FOLDER`."""

import argparse
from itertools import chain
from statistics import mean

from cells import DEFENCES, cached

SEEDS = (0, 1, 2)


def show(heading, rows):
    for cells in chain([heading, ["---"] * len(heading)], rows):
        print("| " + " | ".join(cells) + " |", flush=True)


def repair(folder):
    def entry(cell):
        flags = " ".join(cell.get("triggered", ()))
        cost = f"{cell['seconds']:.0f} s, {cell['queries'] / 1000:.0f}k"
        return f"**{cell['accuracy']:.0%}** {flags}<br>{cost}".replace(" <br>", "<br>")

    methods = ["original", "APGD-CE", "APGD-DLR", "AutoAttack", "tailored", "repair"]
    cells = {name: [cached(folder, name, each, 0) for each in methods] for name in DEFENCES}
    times = [
        f"{sum(it['seconds'] for it in column):.0f} s"
        for column in zip(*cells.values(), strict=True)
    ]
    show(
        ["defence", *methods],
        [*([name, *map(entry, row)] for name, row in cells.items()), ["total", *times]],
    )


def search(folder):
    def row(name):
        runs = {it: [cached(folder, name, it, seed) for seed in SEEDS] for it in methods}
        cells = [name]
        for each in runs.values():
            accuracies = " / ".join(f"{100 * it['accuracy']:.0f}" for it in each)
            cells += [accuracies, f"{mean(it['seconds'] for it in each):.0f} s"]
        plain = cached(folder, name, "plain search", 0)
        cells.append(f"{mean(it['search seconds'] for it in runs['search']):.0f} s")
        return [*cells, f"{100 * plain['accuracy']:.0f}", f"{plain['search seconds']:.0f} s"]

    methods = ["AutoAttack", "repair", "search"]
    heading = ["defence", *(word for each in methods for word in (f"{each}, %", "attack time"))]
    show([*heading, "search time", "unsteered, %", "its search time"], map(row, DEFENCES))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["repair", "search"])
    parser.add_argument("folder", help="where finished cells are kept")
    options = parser.parse_args()
    globals()[options.table](options.folder)
