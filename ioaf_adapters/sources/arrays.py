"""Samples in a pair of arrays, which are in memory or in an npz.

NumPy reads an array of an npz only as a whole, and 50,000 ImageNet images take 7.5 GB. So
`_RowsInNpz` reads just the rows that are asked for. Nothing is ever unpickled.
"""

import math
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy
from torch import Tensor

from .errors import SourceError, explained
from .stores import Store, keys_among, tensor_of


class Arrays(Store):
    """The inputs `x` and the labels `y`. Each has a shape, and takes a list of rows as an index."""

    def __init__(self, x: Any, y: Any, owner: str, notes: Sequence[str] = ()) -> None:
        if len(x.shape) < 2:
            raise SourceError(f"the inputs of {owner} have shape {tuple(x.shape)}, not (n, ...)")
        if tuple(y.shape[:1]) != (x.shape[0],):
            raise SourceError(
                f"{owner} has inputs of shape {tuple(x.shape)} and labels of shape "
                f"{tuple(y.shape)}: both must begin with the number of samples"
            )
        self.notes = notes
        self._x = x
        self._y = y
        if not isinstance(y, Tensor) and y.dtype.kind in "SUO" and len(self):
            texts = y[list(range(len(self)))].astype(str)
            names, numbers = np.unique(texts, return_inverse=True)
            self.label_names = names.tolist()
            self._y = numbers.reshape(texts.shape)

    def __len__(self) -> int:
        return int(self._x.shape[0])

    def read(self, positions: Sequence[int]) -> tuple[Tensor, Tensor]:
        rows = list(positions)
        return tensor_of(self._x[rows], "the inputs"), tensor_of(self._y[rows], "the labels")


def from_npz(path: Path, stated_keys: Sequence[str] | None) -> Arrays:
    """Return the samples in an npz."""
    if not zipfile.is_zipfile(path):
        raise SourceError(
            f"{path} is no npz, or is cut short. Save the test set with numpy.savez(FILE, x=x, "
            "y=y), or load it in a function and give that as file.py:function"
        )
    with explained(f"{path} is damaged"):
        archive = zipfile.ZipFile(path)
    names = [name for name in archive.namelist() if name.endswith(".npy")]
    members = {name.removesuffix(".npy"): name for name in names}
    if not members:
        raise SourceError(
            f"{path} holds no NumPy arrays. Unpack it if it holds images, or else load it in a "
            "function and give that as file.py:function"
        )
    keys = keys_among(members, stated_keys, str(path))
    notes = []
    if keys != ["x", "y"] and not stated_keys:
        notes.append(f"the inputs are {keys[0]}, and the labels {keys[1]}")
    x, y = (_RowsInNpz(archive, members[key], f"{key} in {path}") for key in keys)
    return Arrays(x, y, str(path), notes)


class _RowsInNpz:
    """One array of an npz. It is quickest to read its rows in their order."""

    def __init__(self, archive: zipfile.ZipFile, member: str, title: str) -> None:
        self._failure = f"{title} is damaged"
        self._whole: np.ndarray | None = None
        with explained(self._failure):
            self._file = archive.open(member)
            if npy.read_magic(self._file) == (1, 0):
                header = npy.read_array_header_1_0(self._file)
            else:
                header = npy.read_array_header_2_0(self._file)
            self.shape, is_by_column, self.dtype = header
            if self.dtype.hasobject:
                raise SourceError(
                    f"{title} holds pickled objects, which we never load. Save it as an array of "
                    "numbers, or keep images of several sizes in a folder"
                )
            self._start = self._file.tell()
            if is_by_column:  # A row is then spread over the whole file.
                self._file.seek(0)
                self._whole = npy.read_array(self._file, allow_pickle=False)

    def __getitem__(self, rows: list[int]) -> np.ndarray:
        if self._whole is not None:
            return self._whole[rows]
        row_bytes = self.dtype.itemsize * math.prod(self.shape[1:])
        content = bytearray()
        with explained(self._failure):
            for row in rows:
                self._file.seek(self._start + row * row_bytes)
                content += self._file.read(row_bytes)
            return np.frombuffer(content, self.dtype).reshape(len(rows), *self.shape[1:])
