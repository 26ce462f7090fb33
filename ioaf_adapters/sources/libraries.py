"""Loads a model of timm, Hugging Face or RobustBench, with that library's own preprocessing.

The preprocessing is split in two. Resizing and cropping happen as the data is read. Normalisation
happens inside the model, so that it takes pixels in [0, 1], and eps is in pixels.
"""

import difflib
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .errors import SourceError, explained, imported, listed
from .images import pillow
from .networks import Network, Normalised, Resizing

_TEST_IMAGE_SIZE = (256, 256)
# Its authors ask for this. The release on PyPI imports packages that it does not install.
_ROBUSTBENCH = "git+https://github.com/RobustBench/robustbench.git"


def from_timm(name: str) -> Network:
    """Return timm's pretrained model of this name."""
    timm: Any = imported("timm", package="timm", purpose=f"timm:{name}")
    transforms: Any = imported("torchvision.transforms", package="torchvision", purpose="timm")
    if ":" not in name and not timm.is_model(name):  # A colon follows hf-hub or local-dir.
        similar = difflib.get_close_matches(name.partition(".")[0], timm.list_models())
        hint = f": similar names are {listed(similar)}" if similar else ""
        raise SourceError(f"timm has no model {name}{hint}")
    with explained(f"timm could not load {name}"):
        network = timm.create_model(name, pretrained=True)
        config = timm.data.resolve_data_config({}, model=network)
        steps = timm.data.create_transform(**config).transforms
    resizing_steps = [step for step in steps if not isinstance(step, transforms.Normalize)]
    class_names = network.pretrained_cfg.get("label_names") or []
    if isinstance(class_names, dict):
        by_class = {int(number): text for number, text in class_names.items()}
        class_names = [by_class.get(number, "") for number in range(network.num_classes)]
    return Network(
        Normalised(network, config["mean"], config["std"]),
        name=os.path.basename(name.rstrip("/")),
        takes_pixels=True,
        resizing=_in_bytes(transforms.Compose(resizing_steps)),
        class_names=class_names,
    )


def from_hugging_face(name: str) -> Network:
    """Return the image classifier of this name on the Hugging Face Hub, or in this folder."""
    transformers: Any = imported("transformers", package="transformers", purpose=f"hf:{name}")
    place = os.path.expanduser(name)
    with explained(f"{name} could not be loaded as an image classifier of Hugging Face"):
        network, loading = transformers.AutoModelForImageClassification.from_pretrained(
            place, trust_remote_code=False, output_loading_info=True
        )
        processor = transformers.AutoImageProcessor.from_pretrained(place, trust_remote_code=False)
    untrained = [key for key in loading["missing_keys"] if "num_batches_tracked" not in key]
    if untrained:
        raise SourceError(
            f"{name} is no trained classifier: it has no weights for {listed(sorted(untrained))}"
        )
    with explained(f"the image processor of {name} failed"):
        split = _SplitProcessor(processor)
    labels = network.config.id2label
    class_names = [labels[number] for number in sorted(labels)]
    if class_names[0] == "LABEL_0":  # These stand in for names that nobody gave.
        class_names = []
    logits = _Logits(network.float(), reverses_channels=split.reverses_channels)
    return Network(
        Normalised(logits, split.mean, split.std),
        name=os.path.basename(os.path.abspath(place)) if os.path.isdir(place) else name,
        takes_pixels=True,
        resizing=_in_bytes(split.pixels),
        class_names=class_names,
    )


class _SplitProcessor:
    """Splits an image processor into its resizing and its normalisation.

    Processors state their normalisation in many ways, with offsets, factors and reversed channels.
    So we measure it, on a black, a white and a red image. `mean` and `std` are in RGB order.
    """

    def __init__(self, processor: Any) -> None:
        self._processor = processor
        self.reverses_channels = False
        self.reverses_channels = bool(self._colour("red")[0] == self._colour("black")[0])
        black = self._colour("black")
        self.std = 1 / (self._colour("white") - black)
        self.mean = -black * self.std

    def pixels(self, image: Any) -> Tensor:
        """Return the resized and cropped image in [0, 1], shape (3, h, w)."""
        return self._processed(image) * self.std[:, None, None] + self.mean[:, None, None]

    def _colour(self, name: str) -> Tensor:
        values = self._processed(pillow().new("RGB", _TEST_IMAGE_SIZE, name))
        return values[:, values.shape[1] // 2, values.shape[2] // 2]

    def _processed(self, image: Any) -> Tensor:
        values = self._processor(image, return_tensors="pt")["pixel_values"][0].double()
        return values.flip(0) if self.reverses_channels else values


class _Logits(nn.Module):
    """A classifier of Hugging Face, as a function from normalised RGB images to logits."""

    def __init__(self, network: nn.Module, *, reverses_channels: bool) -> None:
        super().__init__()
        self.network = network
        self.reverses_channels = reverses_channels

    def forward(self, x: Tensor) -> Tensor:
        if self.reverses_channels:
            x = x.flip(1)
        return self.network(pixel_values=x).logits


def from_robustbench(text: str, folder: str) -> Network:
    """Return the model `NAME` or `DATASET/THREAT/NAME`, whose weights are kept in the folder."""
    robustbench: Any = imported("robustbench", package=_ROBUSTBENCH, purpose=f"robustbench:{text}")
    dataset, threat, name = _robustbench_entry(text, robustbench.model_zoo.model_dicts)
    with explained(f"RobustBench could not load {name}"):
        model = robustbench.load_model(name, folder, dataset.value, threat.value)
        transform = robustbench.data.get_preprocessing(dataset, threat, name, None)
    return Network(
        model,  # These models normalise their inputs themselves.
        name=name,
        takes_pixels=True,
        resizing=_in_bytes(transform) if dataset.value == "imagenet" else None,
    )


def _robustbench_entry(text: str, model_zoo: Any) -> tuple[Any, Any, str]:
    """Return the data set, the threat model and the name of the one entry that the text fits."""
    *stated, name = text.split("/")
    entries = {
        f"{dataset.value}/{threat.value}/{known}": (dataset, threat, known)
        for dataset, by_threat in model_zoo.items()
        for threat, models in by_threat.items()
        for known in models
    }
    named = [path for path, entry in entries.items() if entry[2] == name]
    if not named:
        similar = difflib.get_close_matches(name, {entry[2] for entry in entries.values()})
        hint = f": similar names are {listed(similar)}" if similar else ""
        raise SourceError(f"RobustBench has no model {name}{hint}")
    words = {word.lower() for word in stated}
    fitting = [path for path in named if words <= set(path.lower().split("/"))]
    if len(fitting) != 1:
        choices = " or ".join(f"robustbench:{path}" for path in fitting or named)
        raise SourceError(f"give the data set and the threat model of {name}: {choices}")
    return entries[fitting[0]]


def _in_bytes(transform: Callable[[Any], Tensor]) -> Resizing:
    """Return the transform with its result as uint8. Libraries resize in uint8, so none is lost."""
    return lambda image: (255 * transform(image)).round().clamp(0, 255).to(torch.uint8)
