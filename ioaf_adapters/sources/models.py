"""Loads the model that MODEL names, and chooses its device."""

import argparse
import os
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import nn

from . import libraries
from .errors import SourceError, explained
from .functions import object_named
from .networks import Network, Normalised
from .seeding import seeded

_KINDS = "file.py:function, module:function, timm:NAME, hf:NAME or robustbench:NAME"


def device_named(name: str | None) -> torch.device:
    """Return the device of this name, or else a GPU if there is one. Each rank has its own GPU."""
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "cpu"
    with explained(f"--device {name} cannot be used"):
        device = torch.device(name)
        if device.type == "cuda":
            if not torch.cuda.is_available():
                raise SourceError(f"--device {name} cannot be used: PyTorch finds no GPU")
            if device.index is None:
                rank = int(os.environ.get("LOCAL_RANK", 0))
                device = torch.device("cuda", rank % torch.cuda.device_count())
            torch.cuda.set_device(device)  # The user's own `.cuda()` then goes there too.
        torch.zeros(1, device=device).cpu()
    return device


def network_of(options: argparse.Namespace, device: torch.device) -> Network:
    """Return the model in eval mode. A module is on the device, and a function stays as it is."""
    with seeded(0):
        network = _loaded(options)
    if isinstance(network.model, nn.Module):
        with explained(f"the model cannot be moved to {device}"):
            network.model.to(device)
        network.model.eval()
    if options.mean is None and options.std is None:
        return network
    if network.takes_pixels:
        raise SourceError(f"{options.model} has its own normalisation: leave --mean and --std out")
    if options.std and min(options.std) <= 0:
        raise SourceError("--std must be above 0")
    normalised = Normalised(network.model, options.mean or [0.0], options.std or [1.0])
    normalised.training = False
    return replace(network, model=normalised.to(device))


def _loaded(options: argparse.Namespace) -> Network:
    text: str = options.model
    kind, _, name = text.partition(":")
    if not name:
        raise SourceError(_advice_on(text))
    if kind == "timm":
        return libraries.from_timm(name)
    if kind == "hf":
        return libraries.from_hugging_face(name)
    if kind == "robustbench":
        return libraries.from_robustbench(name, options.model_dir)
    return _from_function(text)


def _advice_on(text: str) -> str:
    if text.endswith(".py"):
        return f"name the function that returns the model, as in {text}:load_model"
    if os.path.isfile(text):
        return (
            f"{text} is no Python file. Write a function that builds the network and loads its "
            "weights, and give it as file.py:function"
        )
    return f"MODEL is {_KINDS}, and not {text!r}"


def _from_function(text: str) -> Network:
    model = object_named(text)
    if callable(model) and not isinstance(model, nn.Module):
        with explained(f"{text} was called with no arguments to get the model, and failed"):
            model = model()
    if not callable(model):
        advice = "Return the model"
        if isinstance(model, Mapping):
            advice = "Load the weights into their network, and return that"
        raise SourceError(f"{text} gave a {type(model).__name__}, which is no model. {advice}")
    return Network(model, name=os.path.basename(text))
