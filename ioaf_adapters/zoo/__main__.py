"""`python -m ioaf_adapters.zoo [NAME ...]` remakes the weights that ship with the package.

Run it after a change to a model or to its recipe in recipes.py, and commit the files that change.
"""

import argparse
from collections.abc import Sequence

import torch

from . import store
from .recipes import RECIPES


def main(arguments: Sequence[str] | None = None) -> None:
    """Remake the models that the command-line `arguments` name, and those that depend on them."""
    parser = argparse.ArgumentParser(
        prog="python -m ioaf_adapters.zoo",
        description=f"Train the zoo's models again, and replace their files in {store.WEIGHTS}.",
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help="all models by default")
    chosen = set(parser.parse_args(arguments).names or RECIPES)
    unknown = sorted(chosen - set(RECIPES))
    if unknown:
        parser.error(f"the zoo has no model {unknown[0]!r}: choose from {', '.join(RECIPES)}")
    # A model that was taught by a remade one, or calibrated on it, is out of date too.
    for name, recipe in RECIPES.items():
        if recipe.teacher in chosen or (recipe.calibrate and "standard" in chosen):
            chosen.add(name)
        if name in chosen:
            store.remake(name)


if __name__ == "__main__":
    torch.set_num_threads(1)  # Otherwise the rounding would depend on the number of cores.
    main()
