"""`Subject`, which is a model together with its test set, and how one is put together."""

import argparse
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from . import arrays, datasets, frameworks, images
from .classes import reading_of
from .conversion import Conversion, ModelFails, conversion_for, sizes_differ
from .errors import SourceError
from .folders import ImageFolder
from .models import device_named, networks_of
from .networks import Network, scores_in
from .stores import Store

_EXAMINED_SAMPLES = 64  # The first so many show the range of the inputs, and the labels' order.
_LARGEST_BATCH = 256
_VALUES_PER_BATCH = 64 * 3 * 224 * 224  # A batch has at most 64 ImageNet images, by default.


@dataclass(frozen=True)
class Subject:
    """A model and its test set. `len(subject)` is the number of samples.

    Attributes:
        model: A function from a batch to its output, in eval mode. It takes inputs on `device`, in
            the units of eps. That of another framework is an `OnTensors`, and gives no gradients.
        framework: "tensorflow" or "jax", or None for PyTorch.
        device: Where the model runs. Another framework chooses that itself, and gets CPU tensors.
        name: What a table calls the model.
        batch_size: The most inputs that the model should get at once.
        classes: How many classes the model has, or None if its output is no class scores.
        example: The first input, without a batch's axis.
        positions: Where each sample is in DATA. `--samples` leaves some out.
        notes: Each says how the model or the data was read, where there was a choice.
        store: All the samples of DATA, as they are stored.
        conversion: What turns stored inputs into a batch.
        convert_labels: What turns stored labels into `y`.
    """

    model: Callable[[Tensor], Any]
    framework: str | None
    device: torch.device
    name: str
    batch_size: int
    classes: int | None
    example: Tensor
    positions: Sequence[int]
    notes: Sequence[str]
    store: Store
    conversion: Conversion
    convert_labels: Callable[[Tensor], Tensor]

    def __len__(self) -> int:
        return len(self.positions)

    def batches(self, size: int | None = None) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield all samples as `(x, y)` on the CPU, in the same order and bits on every run."""
        size = size or self.batch_size
        for start in range(0, len(self), size):
            yield self.samples(range(start, min(start + size, len(self))))

    def samples(self, numbers: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Return `(x, y)` for the samples with these rising numbers, which count from 0."""
        positions = [self.positions[number] for number in numbers]
        inputs, labels = self.store.read(positions)
        x = self.conversion.batch(inputs, lambda row: self.name_of(numbers[row]))
        if x.shape[1:] != self.example.shape:
            raise sizes_differ(self.name_of(0), self.example, self.name_of(numbers[0]), x[0])
        return x, self.convert_labels(labels)

    def name_of(self, number: int) -> str:
        """Return what a message calls the sample with this number, such as its file."""
        return self.store.name_of(self.positions[number])


def subject_of(options: argparse.Namespace, *, y_as_stored: bool) -> Subject:
    """Return the model and the data that the options name."""
    device = device_named(options.device)
    store = _store_of(options)
    if not len(store):
        raise SourceError(f"{options.data} has no samples")
    networks = networks_of(options, device)
    positions, notes = _chosen_positions(store, options.samples)
    examined = positions[:_EXAMINED_SAMPLES]
    try:
        network, conversion, output = _first_that_runs(networks, store, examined, device, options)
    except SourceError:
        if options.device or device.type == "cpu" or isinstance(networks[0].model, nn.Module):
            raise
        device = torch.device("cpu")  # We cannot move a function, and it may run there.
        network, conversion, output = _first_that_runs(networks, store, examined, device, options)
    if network.framework:
        device = torch.device("cpu")
    stored_inputs, _ = store.read(positions[:1])
    (stored,) = stored_inputs
    (example,) = conversion.batch([stored], store.name_of)
    notes += [*store.notes, *_notes_on(stored, example, conversion, network)]

    classes = _classes_in(output)
    convert_labels: Callable[[Tensor], Tensor] = _as_stored if y_as_stored else _as_classes
    if store.label_names:
        reading = reading_of(store, options.classes, network.class_names, classes)
        notes.append(f"the classes are {reading.words}")
        convert_labels = _looked_up_in(torch.tensor(reading.classes, device="cpu"))
    elif options.classes:
        raise SourceError("--classes is for folders, or labels that are texts: these are numbers")
    fitting_batch = max(1, min(_LARGEST_BATCH, _VALUES_PER_BATCH // example.numel()))
    return Subject(
        model=frameworks.on_tensors(network.model, network.framework),
        framework=network.framework,
        device=device,
        name=network.name,
        batch_size=options.batch_size or fitting_batch,
        classes=classes,
        example=example,
        positions=positions,
        notes=notes,
        store=store,
        conversion=conversion,
        convert_labels=convert_labels,
    )


def _first_that_runs(
    networks: list[Network],
    store: Store,
    positions: Sequence[int],
    device: torch.device,
    options: argparse.Namespace,
) -> tuple[Network, Conversion, Any]:
    """Return the model in the framework whose arrays it accepts, its conversion and an output."""
    failures = []
    for network in networks:
        try:
            return network, *conversion_for(store, positions, network, device, options)
        except ModelFails as error:
            if len(networks) == 1:
                raise
            failures.append(f"{frameworks.TITLES[network.framework]}'s {error.failure}")
    raise ModelFails("; and on ".join(failures))


def _store_of(options: argparse.Namespace) -> Store:
    text: str = options.data
    path = Path(os.path.expanduser(text))
    if path.is_dir():
        return ImageFolder(path)
    if path.suffix == ".py":
        raise SourceError(f"name the function that returns the data, as in {text}:load_data")
    if path.exists():
        return arrays.from_npz(path, options.keys)
    if ":" in text and text.rpartition(":")[2].isidentifier():
        return datasets.from_function(text, options.keys)
    raise SourceError(f"there is no file or folder {text}")


def _chosen_positions(store: Store, wanted: int | None) -> tuple[Sequence[int], list[str]]:
    """Return the positions of the samples to use, and a note on the choice if there was one."""
    total = len(store)
    if wanted is None or wanted == total:
        return range(total), []
    if wanted > total:
        return range(total), [f"the data has only {total:,} samples, and all are used"]
    if not (store.is_sorted_by_class or _begins_sorted(store)):
        return range(wanted), [f"the samples are the first {wanted:,} of {total:,}"]
    # NumPy promises that this generator's numbers stay the same in later releases.
    chosen = np.random.RandomState(0).permutation(total)[:wanted]
    note = (
        f"the data is sorted by class, so the samples are {wanted:,} of {total:,} at random: "
        f"numpy.random.RandomState(0).permutation({total})[:{wanted}]"
    )
    return sorted(chosen.tolist()), [note]


def _begins_sorted(store: Store) -> bool:
    _, y = store.read(range(min(len(store), _EXAMINED_SAMPLES)))
    labels = _as_classes(y)
    if labels.ndim == 2:
        labels = labels.float().argmax(1)
    return labels.ndim == 1 and bool((labels.diff() >= 0).all() or (labels.diff() <= 0).all())


def _notes_on(stored: Any, example: Tensor, conversion: Conversion, network: Network) -> list[str]:
    notes = []
    shape = tuple(example.shape)
    if images.is_image(stored):
        if conversion.resizing:
            notes.append(f"the images are resized and cropped to {shape}")
        if conversion.mode == "L" and stored.mode != "L":
            notes.append("the model takes one channel, so the images are made grey")
    else:
        if conversion.divisor != 1:
            notes.append(f"the inputs are divided by {conversion.divisor}")
        if stored.shape != example.shape:
            notes.append(f"the model gets inputs of shape {tuple(stored.shape)} as {shape}")
        elif conversion.finished_shape:
            notes.append("the inputs have the model's size already, so they are not resized")
    config = getattr(network.model, "pretrained_cfg", None)
    if isinstance(config, dict) and "mean" in config and not network.takes_pixels:
        mean, std = (",".join(map(str, config[key])) for key in ("mean", "std"))
        notes.append(
            f"timm trains this network on normalised inputs: unless the data is normalised, give "
            f"--mean {mean} --std {std}"
        )
    if example.max() <= 1 and frameworks.rescales_bytes(network.model):
        notes.append(
            "the model has a Rescaling layer for pixels in 0 to 255, and gets them in [0, 1]: give "
            "--std 1/255, which multiplies them in the model"
        )
    return notes


def _classes_in(output: Any) -> int | None:
    scores = scores_in(output)
    if scores is None or not scores.is_floating_point() or scores.ndim not in (1, 2):
        return None
    return max(2, scores[0].numel())  # One score for each sample decides between two classes.


def _as_stored(y: Tensor) -> Tensor:
    return y


def _as_classes(y: Tensor) -> Tensor:
    """Return one whole number for each sample as int64, shape (n,), and anything else as it is."""
    if y.shape[1:] not in ((), (1,)) or not (y == y.long()).all():
        return y
    return y.long().reshape(-1)


def _looked_up_in(classes: Tensor) -> Callable[[Tensor], Tensor]:
    return lambda y: classes[y.reshape(-1)]
