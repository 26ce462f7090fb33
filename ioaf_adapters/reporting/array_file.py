"""This module stores plain data with arrays in it as one npz file, without pickles.

The array "header" holds the data as JSON text. In the place of each array it has `{"array": NAME}`,
where NAME is another array of the file. Arrays are written and read one at a time, so a file may be
larger than the memory.
"""

import importlib
import json
import zipfile
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO

from . import files

_OPEN_FILES = 8


def numpy() -> Any:
    """Import NumPy, which reports do not otherwise need. Whoever has arrays has it."""
    return importlib.import_module("numpy")


def write(data: Any, path: Path, permissions_from: files.FilePath | None) -> None:
    """Write the data to `path`, as `files.write` does. An array that recurs is stored once."""
    arrays: dict[int, tuple[str, Any]] = {}

    def reference_to(array: Any) -> dict[str, str]:
        name, _ = arrays.setdefault(id(array), (f"arrays/{len(arrays)}", array))
        return {"array": name}

    text = json.dumps(data, default=reference_to)
    header = numpy().frombuffer(text.encode(), "uint8")

    def write_archive(file: BinaryIO) -> None:
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in [("header", header), *arrays.values()]:
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    numpy().save(member, numpy().asarray(array), allow_pickle=False)

    files.write(write_archive, path, permissions_from=permissions_from)


def read(path: Path) -> Any:
    """Return the data that `write` stored. Its arrays stay in the file until NumPy needs them."""
    file = _File(path)
    arrays: dict[str, _StoredArray] = {}

    def with_arrays(value: dict[str, Any]) -> Any:
        if value.keys() != {"array"}:
            return value
        return arrays.setdefault(value["array"], _StoredArray(file, value["array"]))

    return json.loads(_opened(file)["header"].tobytes(), object_hook=with_arrays)


@dataclass(frozen=True, eq=False)
class _File:
    """This stands for one reading of a path, whose file may be replaced before the next."""

    path: Path


@lru_cache(_OPEN_FILES)
def _opened(file: _File) -> Any:
    return numpy().load(file.path)


@dataclass(frozen=True, eq=False)
class _StoredArray:
    file: _File
    name: str

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return numpy().asarray(_opened(self.file)[self.name], dtype)
