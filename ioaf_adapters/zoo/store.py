"""Loads a model's weights from the cache, training it first if need be."""

import hashlib
import os
import sys
import uuid
import zipfile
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


def load(name: str) -> nn.Module:
    """The named model, on the CPU and in eval mode. Leaves torch's random stream as it was."""
    _recipe(name)
    path = _cache_folder() / f"{name}-{_revision()}.npz"
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.enable_grad():
        model = _untrained(name)
        if not _restore(model, path):
            model = _trained(name)
            _save(model, path)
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


def _cache_folder() -> Path:
    if chosen := os.environ.get("IOAF_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ioaf_adapters"


def _revision() -> str:
    """Weights from an older recipe must not be mistaken for this one's."""
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()[:10]


def _untrained(name: str) -> nn.Module:
    torch.default_generator.manual_seed(NAMES.index(name))
    return RECIPES[name].build()


def _trained(name: str) -> nn.Module:
    recipe = RECIPES[name]
    x, y = data(name, "train")
    if recipe.wrap:
        base, model = load("standard"), _untrained(name)
        with torch.no_grad():
            recipe.wrap(model, base, x, y)
        return model
    if recipe.teacher:
        y = load(recipe.teacher)(x).detach().softmax(1)
    model = _untrained(name)
    with Progress(console=Console(stderr=True), redirect_stdout=False) as progress:
        task = progress.add_task(f"training {name:<11}", total=recipe.epochs)
        train(model, recipe, x, y, lambda: progress.advance(task))
    return model


def _restore(model: nn.Module, path: Path) -> bool:
    try:
        with path.open("rb") as file, np.load(file) as arrays:
            model.load_state_dict({key: torch.from_numpy(arrays[key]) for key in arrays})
    except (OSError, ValueError, EOFError, RuntimeError, zipfile.BadZipFile):
        return False  # absent or damaged: train it again
    return True


def _save(model: nn.Module, path: Path) -> None:
    draft = path.with_name(f"{uuid.uuid4().hex}.tmp.npz")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        np.savez(draft, **{key: value.numpy() for key, value in model.state_dict().items()})
        os.replace(draft, path)
    except OSError as error:
        print(
            f"ioaf: the model is not cached ({error}). Set IOAF_CACHE to a folder.", file=sys.stderr
        )
