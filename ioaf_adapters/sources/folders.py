"""Samples in a folder, which has one folder of images for each class.

The samples are in the order of their paths. A class's folder may have further folders in it.
"""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .errors import SourceError, listed
from .images import read_image
from .stores import Store

# Pillow cannot read the last few. They are here so that such a photo is named, and not left out.
_IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".jp2", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".avif", ".ppm", ".pgm", ".pbm", ".pnm", ".heic", ".heif", ".jxl", ".dcm"),
)
# File managers and tools leave these behind, besides names that begin with a dot.
_LITTER = ("__macosx", "__pycache__", "@eadir", "thumbs.db", "desktop.ini")
_SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}


class ImageFolder(Store):
    """The images below `root`."""

    is_sorted_by_class = True

    def __init__(self, root: Path) -> None:
        entries = _entries(root)
        folders = [entry for entry in entries if entry.is_dir()]
        splits = [folder for folder in folders if folder.name.lower() in _SPLITS]
        if splits and len(splits) == len(folders):
            raise SourceError(f"{root} holds splits, and not classes: give one of {listed(splits)}")
        other_files = [entry for entry in entries if not entry.is_dir()]
        names: list[str] = []
        self.empty_folders: list[str] = []
        self._paths: list[Path] = []
        self._labels: list[int] = []
        for folder in folders:
            files = list(_files_below(folder))
            images = [file for file in files if _is_image(file)]
            other_files += [file for file in files if not _is_image(file)]
            self._paths += images
            self._labels += [len(names)] * len(images)
            if images:
                names.append(folder.name)
            else:
                self.empty_folders.append(folder.name)
        if not names:
            raise SourceError(
                f"{root} has no folder with images in it. Put the images of each class into a "
                f"folder of their own, as in {root / 'cat' / 'photo.jpg'}"
            )
        self.label_names = names
        if other_files:
            left_out = listed(file.relative_to(root) for file in other_files)
            self.notes = [f"left out, since they are no images of a class: {left_out}"]

    def __len__(self) -> int:
        return len(self._paths)

    def read(self, positions: Sequence[int]) -> tuple[Iterator[Any], Tensor]:
        images = (read_image(self._paths[position]) for position in positions)
        return images, torch.tensor(
            [self._labels[position] for position in positions], device="cpu"
        )

    def name_of(self, position: int) -> str:
        return str(self._paths[position])


def _entries(folder: Path) -> list[Path]:
    names = sorted(os.listdir(folder))
    return [folder / name for name in names if name[0] != "." and name.lower() not in _LITTER]


def _files_below(folder: Path) -> Iterator[Path]:
    for entry in _entries(folder):
        if not entry.is_dir():
            yield entry
        elif not folder.resolve().is_relative_to(entry.resolve()):  # A link may lead back up.
            yield from _files_below(entry)


def _is_image(file: Path) -> bool:
    return file.suffix.lower() in _IMAGE_SUFFIXES
