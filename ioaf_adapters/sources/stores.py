"""What every kind of DATA has in common: samples that can be read by their positions."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .errors import SourceError, listed

# The usual names of the inputs and of the labels, in lower case. A test set's come first.
_USUAL_KEYS = (
    (("x",), ("y",)),
    (
        ("x_test", "test_x", "xtest", "test_images", "test_data", "images_test"),
        ("y_test", "test_y", "ytest", "test_labels", "labels_test"),
    ),
    (
        ("x", "images", "image", "imgs", "img", "inputs", "input", "pixel_values", "data"),
        ("y", "labels", "label", "targets", "target"),
    ),
    (("arr_0",), ("arr_1",)),
)


class Store:
    """Samples as they are stored.

    Attributes:
        label_names: Every label, if they are texts. `read` then gives positions in this list.
        empty_folders: The names of further folders, which may be classes that have no samples.
        notes: What the user should know about how the samples were found.
        is_sorted_by_class: Whether it is known that the samples of each class are together.
    """

    label_names: Sequence[str] = ()
    empty_folders: Sequence[str] = ()
    notes: Sequence[str] = ()
    is_sorted_by_class = False

    def __len__(self) -> int:
        raise NotImplementedError

    def read(self, positions: Sequence[int]) -> tuple[Any, Tensor]:
        """Return the inputs and the labels at these rising positions.

        The inputs are one tensor, or else yield a tensor or a Pillow image for each sample.
        """
        raise NotImplementedError

    def name_of(self, position: int) -> str:
        """Return what a message calls the sample."""
        return f"sample {position}"


def keys_among(arrays: Mapping[str, Any], stated: Sequence[str] | None, owner: str) -> list[str]:
    """Return the keys of the inputs and of the labels: the `stated` ones, or the usual ones."""
    if stated:
        missing = [key for key in stated if key not in arrays]
        if missing:
            raise SourceError(f"{owner} has no {missing[0]!r}: it holds {listed(arrays)}")
        return list(stated)
    for input_names, label_names in _USUAL_KEYS:
        inputs = [key for key in arrays if str(key).lower() in input_names]
        labels = [key for key in arrays if str(key).lower() in label_names]
        if len(inputs) == len(labels) == 1:
            return inputs + labels
    raise SourceError(
        f"{owner} holds {listed(arrays) or 'nothing'}, and not x and y. Say which are the inputs "
        "and the labels with --keys X,Y"
    )


def tensor_of(values: Any, what: str) -> Tensor:
    """Return a copy of some numbers as a tensor on the CPU. Wider integers become int64."""
    if isinstance(values, Tensor):
        return values.detach().as_subclass(Tensor).to("cpu", copy=True)
    array = np.asarray(values)
    if array.dtype.kind not in "biuf":
        raise SourceError(f"{what} must be real numbers, and not of type {array.dtype}")
    dtype = array.dtype.newbyteorder("=")
    if dtype.kind in "iu" and dtype != np.uint8:
        dtype = np.dtype(np.int64)
    return torch.from_numpy(np.array(array, dtype, order="C"))
