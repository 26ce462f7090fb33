"""Loads the zoo's models with the weights that ship with the package, and remakes those weights.

recipes.py says how each model is built and trained. Training rounds differently on each kind of
CPU, so only shipped weights are the same everywhere. They are stored in half precision, and loaded
as float32.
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

_TEST_SAMPLES = 500  # Made-up data ends with a test split of this size.


def load(name: str) -> nn.Module:
    """Return a trained model, on the CPU and in eval mode.

    `name` is one of `NAMES`. Loading leaves torch's random stream as it was.
    """
    recipe = _recipe(name)
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
        model = recipe.build()
        weights = _standard_weights(recipe)
        if recipe.epochs or recipe.calibrate:
            weights |= _read(name)
        model.load_state_dict(weights)
    return model.eval()


def data(name: str, split: str = "test") -> tuple[Tensor, Tensor]:
    """Return the inputs and the labels for a model.

    `name` is one of `NAMES`. `split` is "train" for the data that the model was trained on, or
    "test" for other data.
    """
    make = _recipe(name).data
    if make is None or split not in ("train", "test"):
        return mnist(split)  # This also refuses an unknown split.
    x, y = make()
    if split == "train":
        return x[:-_TEST_SAMPLES], y[:-_TEST_SAMPLES]
    return x[-_TEST_SAMPLES:], y[-_TEST_SAMPLES:]


def threat(name: str) -> dict[str, Any]:
    """Return a model's threat model, as keyword arguments of `repair`, `search` and the checks.

    `name` is one of `NAMES`.
    """
    stated = _recipe(name).threat
    if callable(stated):
        stated = stated(load(name))
    return {"eps": 0.1, "norm": "Linf", "bounds": (0.0, 1.0), "reject": None} | stated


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
    """Return the weights that a defence takes from the standard model, under its own keys."""
    if recipe.standard_at is None:
        return {}
    return {f"{recipe.standard_at}.{key}": value for key, value in _read("standard").items()}


def _read(name: str) -> dict[str, Tensor]:
    with np.load(WEIGHTS / f"{name}.npz") as arrays:
        return {key: torch.from_numpy(arrays[key]).float() for key in arrays}
