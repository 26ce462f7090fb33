"""Loads the weights that ship with the package, and remakes them from the recipes.

Training rounds differently on each kind of CPU, so only shipped weights are the same everywhere.
"""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from rich.console import Console
from rich.progress import Progress
from torch import Tensor, nn

from .digits import mnist
from .recipes import RECIPES, Recipe, train

NAMES = tuple(RECIPES)
WEIGHTS = Path(__file__).parent / "weights"


def load(name: str) -> nn.Module:
    """The named model, on the CPU and in eval mode. Leaves torch's random stream as it was."""
    recipe = _recipe(name)
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
        model = recipe.build()
        weights = _standard_weights(recipe)
        if recipe.epochs or recipe.calibrate:
            weights |= _read(name)
        model.load_state_dict(weights)
    return model.eval()


def data(name: str, split: str = "test") -> tuple[Tensor, Tensor]:
    """The named model's inputs and labels."""
    if (make := _recipe(name).data) is None or split not in ("train", "test"):
        return mnist(split)
    x, y = make()
    rows = slice(0, -500) if split == "train" else slice(-500, None)
    return x[rows], y[rows]


def threat(name: str) -> dict[str, Any]:
    """The named model's threat model, as arguments of `repair`, `search` and `sanity_checks`."""
    stated = _recipe(name).threat
    own = stated(load(name)) if callable(stated) else stated
    return {"eps": 0.1, "norm": "Linf", "bounds": (0.0, 1.0), "reject": None} | own


def _recipe(name: str) -> Recipe:
    if name not in RECIPES:
        raise ValueError(f"the zoo has no model {name!r}: choose from {', '.join(NAMES)}")
    return RECIPES[name]


def remake(name: str) -> None:
    """Follow the model's recipe from a fixed seed, and replace its file, in half precision.

    The file leaves out the standard model's weights. A defence that has no others has no file.
    """
    recipe = _recipe(name)
    x, y = data(name, "train")
    if recipe.teacher:
        y = load(recipe.teacher)(x).detach().softmax(1)
    shared = _standard_weights(recipe)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(NAMES.index(name))
        model = recipe.build()
        model.load_state_dict(shared, strict=False)
        if recipe.epochs:
            with Progress(console=Console(stderr=True), redirect_stdout=False) as progress:
                task = progress.add_task(f"training {name:<11}", total=recipe.epochs)
                train(model, recipe, x, y, lambda: progress.advance(task))
        if recipe.calibrate:
            with torch.no_grad():
                recipe.calibrate(model, x, y)
    state = model.half().state_dict()
    arrays = {key: state[key].numpy() for key in state if key not in shared}
    if arrays:
        np.savez(WEIGHTS / f"{name}.npz", **arrays)


def _standard_weights(recipe: Recipe) -> dict[str, Tensor]:
    """The weights that a defence takes from the standard model, under the defence's keys."""
    if recipe.standard_at is None:
        return {}
    return {f"{recipe.standard_at}.{key}": value for key, value in _read("standard").items()}


def _read(name: str) -> dict[str, Tensor]:
    with np.load(WEIGHTS / f"{name}.npz") as arrays:
        return {key: torch.from_numpy(arrays[key]).float() for key in arrays}
