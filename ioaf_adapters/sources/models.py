"""Loads the model that MODEL names, and chooses its device."""

import argparse
import os
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import nn

from . import libraries
from .errors import SourceError, explained, imported
from .frameworks import NormalisedArrays, is_network, possible_frameworks
from .functions import object_named
from .networks import Network, Normalised
from .seeding import seeded_loading

_KINDS = "file.py:function, module:function, FILE.keras, timm:NAME, hf:NAME or robustbench:NAME"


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


def networks_of(options: argparse.Namespace, device: torch.device) -> list[Network]:
    """Return the model, once for each framework that it may be written in.

    A module is in eval mode and on the device, and a function stays as it is.
    """
    with seeded_loading():
        network = _loaded(options)
    if isinstance(network.model, nn.Module):
        with explained(f"the model cannot be moved to {device}"):
            network.model.to(device)
        network.model.eval()
    return [
        _normalised(replace(network, framework=framework), options, device)
        for framework in possible_frameworks(network.model)
    ]


def _normalised(network: Network, options: argparse.Namespace, device: torch.device) -> Network:
    if options.mean is None and options.std is None:
        return network
    if network.takes_pixels:
        raise SourceError(f"{options.model} has its own normalisation: leave --mean and --std out")
    if options.std and min(options.std) <= 0:
        raise SourceError("--std must be above 0")
    mean = options.mean or [0.0]
    std = options.std or [1.0]
    if network.framework:
        return replace(network, model=NormalisedArrays(network.model, mean, std))
    normalised = Normalised(network.model, mean, std)
    normalised.training = False
    return replace(network, model=normalised.to(device))


def _loaded(options: argparse.Namespace) -> Network:
    text: str = options.model
    if text.endswith(".keras") and not text.startswith(("timm:", "hf:")):
        return _from_keras_file(text)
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


def _from_keras_file(path: str) -> Network:
    """Keras refuses a file that would run code of its own, such as a `Lambda` layer's."""
    if not os.path.isfile(os.path.expanduser(path)):
        raise SourceError(f"there is no file {path}")
    keras = imported("keras", package="tensorflow", purpose=path)
    failure = f"{path} cannot be loaded. If it has layers of your own, give file.py:function"
    with explained(failure):
        model = keras.saving.load_model(os.path.expanduser(path), compile=False)
    return Network(model, name=os.path.basename(path))


def _from_function(text: str) -> Network:
    model = object_named(text)
    if callable(model) and not is_network(model):
        with explained(f"{text} was called with no arguments to get the model, and failed"):
            model = model()
    if not callable(model):
        advice = "Return the model"
        if isinstance(model, Mapping):
            advice = "Load the weights into their network, and return that"
        raise SourceError(f"{text} gave a {type(model).__name__}, which is no model. {advice}")
    return Network(model, name=os.path.basename(text))
