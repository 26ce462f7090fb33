"""Turns stored inputs into the batches that the model takes.

Images are resized and cropped, bytes are divided by 255, and the axes are put in the model's order.
Floats keep their values. Only the model knows its order of axes, so we try each on two samples.
Where it accepts several, its framework's custom decides: the channels come first in PyTorch, and
last in TensorFlow and JAX.
"""

import argparse
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from . import frameworks, images
from .errors import SourceError, described
from .networks import Network, Resizing, scores_in
from .stores import Store

_CHANNEL_COUNTS = (1, 3, 4)
LEAST_WHITE = 16  # Floats that stay below this are not taken for pixels in 0 to 255.
_TRIED_SAMPLES = 2


class ModelFails(SourceError):
    """The model accepts the inputs in no order of axes. `failure` is what the tries gave."""

    def __init__(self, failure: str) -> None:
        super().__init__(
            f"the model fails on {failure}. If it takes images of another size, give --resize"
        )
        self.failure = failure


@dataclass(frozen=True)
class Conversion:
    """How stored inputs become a batch.

    Attributes:
        divisor: What the stored values are divided by.
        dtype: The batch's type.
        resizing: What resizes and crops an image, if anything does.
        finished_shape: The shape (channels, h, w) of an array that needs no more resizing.
        mode: Whether images are read as "RGB", or as "L", which is grey.
        layout: The batch's order of axes, as `--layout` names it.
        flattens_channels_last: Whether the layout "flat" keeps each pixel's channels together.
    """

    divisor: int
    dtype: torch.dtype
    resizing: Resizing | None = None
    finished_shape: tuple[int, ...] | None = None
    mode: str = "RGB"
    layout: str = "stored"
    flattens_channels_last: bool = False

    def batch(self, inputs: Any, name_of_row: Callable[[int], str]) -> Tensor:
        """Return the batch for the inputs that `Store.read` gave."""
        if isinstance(inputs, Tensor) and self.resizing is None:
            batch = self._scaled(inputs)
        else:
            rows = [self._row(stored) for stored in inputs]
            for number, row in enumerate(rows):
                if row.shape != rows[0].shape:
                    raise sizes_differ(name_of_row(0), rows[0], name_of_row(number), row)
            batch = torch.stack(rows)
        return _in_layout(
            batch, self.layout, channels_last=self.flattens_channels_last
        ).contiguous()

    def _row(self, stored: Any) -> Tensor:
        if images.is_image(stored):
            return self._scaled(self._pixels(stored))
        if self.resizing is None:
            return self._scaled(stored)
        pixels = _channels_first(self._scaled(stored)[None])[0]
        if pixels.shape == self.finished_shape:
            return pixels
        if pixels.min() < 0 or pixels.max() > 1:
            raise SourceError("only pixels in [0, 1] can be resized: give --divide-by")
        image = images.image_of((255 * pixels).round().to(torch.uint8))
        return (self._pixels(image).float() / 255).to(self.dtype)

    def _pixels(self, image: Any) -> Tensor:
        return (self.resizing or images.pixels_of)(images.in_mode(image, self.mode))

    def _scaled(self, values: Tensor) -> Tensor:
        values = values.to(self.dtype)
        return values if self.divisor == 1 else values / self.divisor


def sizes_differ(name: str, row: Tensor, other_name: str, other_row: Tensor) -> SourceError:
    """Return the error for two samples that cannot be in one batch."""
    return SourceError(
        f"{name} has shape {tuple(row.shape)}, and {other_name} has {tuple(other_row.shape)}. "
        "Give the size that the model takes, as in --resize 256 --crop 224"
    )


def conversion_for(
    store: Store,
    positions: Sequence[int],
    network: Network,
    device: torch.device,
    options: argparse.Namespace,
) -> tuple[Conversion, Any]:
    """Return the conversion that suits the samples at these positions, and an output under it."""
    inputs = list(store.read(positions)[0])
    conversion = Conversion(
        divisor=options.divide_by or _divisor(inputs, network),
        dtype=_dtype(inputs[0], network),
        flattens_channels_last=network.framework is not None,
    )
    if network.takes_pixels and not images.is_image(inputs[0]):
        _require_pixels(inputs, conversion.divisor, network)
    conversion = _with_resizing(conversion, network, options)

    # One sample would not do: a convolution takes (1, h, w) for one image without a batch.
    tried = (inputs * _TRIED_SAMPLES)[:_TRIED_SAMPLES]
    accepted = []
    failures: dict[type, str] = {}  # Another kind of error may show the real cause.
    for candidate in _candidates(conversion, inputs[0], network, options.layout):
        batch = candidate.batch(tried, lambda row: store.name_of(positions[row]))
        try:
            accepted.append((candidate, _output(network, batch.to(device))))
        except Exception as error:
            failure = f"inputs of shape {tuple(batch.shape)}: {described(error)}"
            failures.setdefault(type(error), failure)
        if accepted and not _has_colours_against_custom(inputs[0], network):
            break
    if not accepted:
        raise ModelFails("; and on ".join(failures.values()))
    accepted_layouts = [candidate.layout for candidate, _ in accepted[:2]]
    if accepted_layouts == ["stored", _customary_layouts(network)[0]]:
        raise SourceError(
            f"the data has its channels {'first' if network.framework else 'last'}, and the model "
            "accepts them first or last. Say which it was trained on: --layout NCHW or "
            "--layout NHWC"
        )
    return accepted[0]


def _divisor(inputs: list[Any], network: Network) -> int:
    if images.is_image(inputs[0]):
        return 255
    largest = max(float(row.max()) for row in inputs)
    if inputs[0].dtype == torch.uint8:
        if largest == 1:
            raise SourceError(
                "the inputs are uint8, and the first ones hold only 0 and 1. Give --divide-by 1 if "
                "the model takes them so, or --divide-by 255 if they are pixels"
            )
        return 255
    return 255 if network.takes_pixels and largest >= LEAST_WHITE else 1


def _dtype(stored: Any, network: Network) -> torch.dtype:
    """Return float32, unless the weights are doubles or have the type of the stored floats."""
    if isinstance(network.model, nn.Module):
        for weight in network.model.parameters():
            is_as_stored = weight.dtype == getattr(stored, "dtype", None)
            if weight.is_floating_point():
                return weight.dtype if is_as_stored or weight.element_size() == 8 else torch.float32
    return torch.float32


def _require_pixels(inputs: list[Tensor], divisor: int, network: Network) -> None:
    low = min(float(row.min()) for row in inputs)
    high = max(float(row.max()) for row in inputs)
    if low < 0 or high > divisor:
        raise SourceError(
            f"the inputs range from {low:.3g} to {high:.3g}, but {network.name} takes pixels, and "
            "normalises them itself. Give it the images without their normalisation"
        )


def _with_resizing(
    conversion: Conversion, network: Network, options: argparse.Namespace
) -> Conversion:
    if options.resize or options.crop:
        if options.no_resize:
            raise SourceError("--no-resize contradicts --resize and --crop")
        resizing = images.resizing_to(options.resize, options.crop or options.resize)
        return replace(conversion, resizing=resizing)
    if network.resizing is None or options.no_resize:
        return conversion
    finished = network.resizing(images.pillow().new("RGB", (256, 256)))
    return replace(conversion, resizing=network.resizing, finished_shape=tuple(finished.shape))


def _candidates(
    conversion: Conversion, stored: Any, network: Network, stated_layout: str | None
) -> Iterator[Conversion]:
    """Yield the conversions that the model may accept, with the likeliest first."""
    is_read_as_image = images.is_image(stored) or conversion.resizing is not None
    if stated_layout:
        layouts = [stated_layout]
    elif is_read_as_image:
        layouts = ["NHWC", "stored", "flat"] if network.framework else ["stored", "NHWC", "flat"]
    elif network.takes_pixels:
        layouts = ["NCHW"]
    elif _image_shape(stored.shape):
        layouts = ["stored", *_customary_layouts(network), "flat"]
    else:
        layouts = ["stored"]
    for layout in layouts:
        yield replace(conversion, layout=layout)
        if is_read_as_image:
            yield replace(conversion, layout=layout, mode="L")


def _customary_layouts(network: Network) -> list[str]:
    """Return the two orders of an image's axes, with the usual one of the framework first."""
    return ["NHWC", "NCHW"] if network.framework else ["NCHW", "NHWC"]


def _output(network: Network, batch: Tensor) -> Any:
    inputs = frameworks.as_array_of(network.framework, batch) if network.framework else batch
    output = network.model(inputs)  # A defence may need gradients of its own.
    framework = frameworks.framework_of_output(output)
    if framework != network.framework:
        raise TypeError(f"its output is not of {frameworks.TITLES[network.framework]}")
    if framework:
        output = frameworks.as_tensors(output)
    scores = scores_in(output)
    if scores is not None and scores.ndim > 1 and len(scores) != len(batch):
        raise ValueError(f"its output has shape {tuple(scores.shape)}")
    return output


def _has_colours_against_custom(stored: Any, network: Network) -> bool:
    """Return whether a model that flattens its input would accept this sample in a wrong order."""
    if images.is_image(stored) or stored.ndim != 3:
        return False
    usual_axis, other_axis = (2, 0) if network.framework else (0, 2)
    has_colours = stored.shape[other_axis] in _CHANNEL_COUNTS[1:]
    return has_colours and stored.shape[usual_axis] not in _CHANNEL_COUNTS


def _image_shape(shape: Sequence[int]) -> tuple[int, ...] | None:
    """Return (channels, h, w) if a sample of this shape may be an image."""
    if len(shape) == 1 and math.isqrt(shape[0]) ** 2 == shape[0]:
        return (1, math.isqrt(shape[0]), math.isqrt(shape[0]))
    if len(shape) == 2:
        return (1, *shape)
    if len(shape) == 3 and shape[0] in _CHANNEL_COUNTS:
        return tuple(shape)
    if len(shape) == 3 and shape[2] in _CHANNEL_COUNTS:
        return (shape[2], shape[0], shape[1])
    return None


def _channels_first(batch: Tensor) -> Tensor:
    shape = _image_shape(batch.shape[1:])
    if shape is None:
        raise SourceError(f"inputs of shape {tuple(batch.shape[1:])} are no images")
    if batch.ndim == 4 and batch.shape[1:] != shape:
        return batch.permute(0, 3, 1, 2)
    return batch.reshape(len(batch), *shape)


def _in_layout(batch: Tensor, layout: str, *, channels_last: bool = False) -> Tensor:
    if layout == "NCHW":
        return _channels_first(batch)
    if layout == "NHWC":
        return _channels_first(batch).permute(0, 2, 3, 1)
    if layout == "flat":
        return _in_layout(batch, "NHWC" if channels_last else "NCHW").flatten(1)
    return batch
