"""Stands in for the MNIST reader of TensorFlow 1's tutorials, and reads local files only.

Programs call `input_data.read_data_sets(folder)`, which used to download the four files of Yann
LeCun's MNIST. We open no network connection, so they have to be in the folder already.
"""

import gzip
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

_CLASSES = 10
_SOURCE = "https://storage.googleapis.com/cvdf-datasets/mnist/"


class DataSet:
    """Holds `images` and `labels`, and hands them out in batches, epoch after epoch."""

    def __init__(self, images: np.ndarray, labels: np.ndarray) -> None:
        self.images = images
        self.labels = labels
        self.num_examples = len(images)
        self.epochs_completed = 0
        self._position = 0

    def next_batch(self, batch_size: int, shuffle: bool = True) -> tuple[np.ndarray, np.ndarray]:
        """Return the next images and labels. NumPy's global stream shuffles each epoch."""
        if shuffle and not self.epochs_completed and not self._position:
            self._shuffle()
        start = self._position
        self._position += batch_size
        images = self.images[start : self._position]
        labels = self.labels[start : self._position]
        if self._position <= self.num_examples:
            return images, labels
        self.epochs_completed += 1
        self._position -= self.num_examples
        if shuffle:
            self._shuffle()
        images = np.concatenate([images, self.images[: self._position]])
        return images, np.concatenate([labels, self.labels[: self._position]])

    def _shuffle(self) -> None:
        order = np.random.permutation(self.num_examples)
        self.images = self.images[order]
        self.labels = self.labels[order]


class DataSets(NamedTuple):
    train: DataSet
    validation: DataSet
    test: DataSet


def read_data_sets(
    train_dir: str,
    *,
    one_hot: bool = False,
    dtype: Any = np.float32,
    reshape: bool = True,
    validation_size: int = 5000,
    seed: int | None = None,
    source_url: str = _SOURCE,
) -> DataSets:
    """Read MNIST from the folder. The images are in [0, 1], unless `dtype` is `tf.uint8`.

    They have shape (n, 784), or (n, 28, 28, 1) without `reshape`. The first `validation_size`
    training images are set apart. A `seed` is given to NumPy's global stream.
    """

    def read(part: str) -> tuple[np.ndarray, np.ndarray]:
        images = _read_idx(Path(train_dir, f"{part}-images-idx3-ubyte.gz"), source_url)
        images = images.reshape(len(images), -1) if reshape else images[..., None]
        if getattr(dtype, "as_numpy_dtype", dtype) != np.uint8:
            images = images.astype(np.float32) * (1 / 255)
        labels = _read_idx(Path(train_dir, f"{part}-labels-idx1-ubyte.gz"), source_url)
        if one_hot:
            labels = np.eye(_CLASSES)[labels]
        return images, labels

    images, labels = read("train")
    if not 0 <= validation_size <= len(images):
        raise ValueError(f"validation_size is {validation_size}, of {len(images)} training images")
    if seed is not None:
        np.random.seed(seed)
    return DataSets(
        train=DataSet(images[validation_size:], labels[validation_size:]),
        validation=DataSet(images[:validation_size], labels[:validation_size]),
        test=DataSet(*read("t10k")),
    )


def _read_idx(path: Path, source_url: str) -> np.ndarray:
    """Read an array of bytes. The file's fourth byte counts its axes, whose lengths follow."""
    if not path.is_file():
        url = source_url + path.name
        raise FileNotFoundError(f"{path} is missing, and we download nothing: get it from {url}")
    content = gzip.decompress(path.read_bytes())
    shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
    return np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape).copy()
