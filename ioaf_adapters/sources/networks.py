"""A loaded model with what is known about its inputs, and the layer that normalises them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

Resizing = Callable[[Any], Tensor]
"""A function from a Pillow image to its resized and cropped pixels, as uint8 (channels, h, w)."""


@dataclass(frozen=True)
class Network:
    """A model, as MODEL gave it.

    Attributes:
        model: A function from a batch to its output.
        name: What a table calls it.
        takes_pixels: Whether it is known to take images in [0, 1], with their channels first.
        resizing: How its library resizes and crops an image.
        class_names: For each class, the text that names it, if the model has such names.
        framework: "tensorflow" or "jax", if the model takes that one's arrays and no tensors.
    """

    model: Callable[[Any], Any]
    name: str
    takes_pixels: bool = False
    resizing: Resizing | None = None
    class_names: Sequence[str] = ()
    framework: str | None = None


class Normalised(nn.Module):
    """A network that takes normalised inputs, as a model that takes pixels.

    `mean` and `std` have one value, or one for each channel. The channels are on axis 1.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, network: Callable[[Tensor], Any], mean: Any, std: Any) -> None:
        super().__init__()
        self.network = network
        self.register_buffer("mean", torch.as_tensor(mean, dtype=torch.float32, device="cpu"))
        self.register_buffer("std", torch.as_tensor(std, dtype=torch.float32, device="cpu"))

    def forward(self, x: Tensor) -> Any:
        shape = (-1,) + (1,) * (x.ndim - 2)
        return self.network((x - self.mean.view(shape)) / self.std.view(shape))


def scores_in(output: Any) -> Tensor | None:
    """Return the tensor of an output, which may also be its `logits` or the first of several."""
    if isinstance(output, Mapping):
        output = output.get("logits")
    elif isinstance(output, tuple | list) and output:
        output = output[0]
    return output if isinstance(output, Tensor) else None
