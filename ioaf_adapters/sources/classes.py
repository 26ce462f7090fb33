"""Works out which of the model's classes each folder, or each label that is a text, stands for.

Unless `--classes` says how, the first of these readings that fits every name is used.

1. The names are those that the model has for its classes.
2. They are numbers.
3. They are WordNet ids or names of ImageNet, and the model has 1,000 classes.
4. There are as many as the model has classes, and they are sorted, as in torchvision's ImageFolder.

Names are compared without regard to case or punctuation. A class may have several, as in
"n01440764 tench, Tinca tinca".
"""

import difflib
import importlib.util
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .errors import SourceError, explained, imported, listed
from .stores import Store

_IMAGENET_CLASSES = 1000
_WORDNET_ID = re.compile(r"n\d{8}(?!\d)")
_HOW_TO_STATE = "give --classes FILE, whose first line names class 0, and so on"


class Reading(NamedTuple):
    """The class of each name, and the words that complete "the classes are ..."."""

    classes: list[int]
    words: str


def reading_of(
    store: Store, stated: str | None, model_names: Sequence[str], classes: int | None
) -> Reading:
    """Return the classes of the store's `label_names`, for a model with so many classes."""
    names = store.label_names
    if stated == "numbers":
        return _as_numbers(names, classes)
    if stated == "sorted":
        return _in_sorted_order(store, classes)
    if stated:
        return _by_name(names, _names_in_file(Path(stated), classes), f"the lines of {stated}")

    source = "the model's own names"
    if model_names and _all_among(names, model_names):
        return _by_name(names, model_names, source)
    if all(name.isdecimal() for name in names):
        return _as_numbers(names, classes)
    counts = (len(names), len(names) + len(store.empty_folders))
    if classes == _IMAGENET_CLASSES:
        are_wordnet_ids = all(_WORDNET_ID.match(name) for name in names)
        if are_wordnet_ids and classes in counts:  # ImageNet's classes are in the order of these.
            return _in_sorted_order(store, classes)
        if are_wordnet_ids or (not model_names and importlib.util.find_spec("timm")):
            model_names = _imagenet_names()
            source = "ImageNet's classes"
    known = _classes_by_name(model_names)
    is_partly_named = any(_key_of(name) in known for name in names)
    if model_names and (is_partly_named or classes not in counts):
        return _by_name(names, model_names, source)
    if classes in counts:
        return _in_sorted_order(store, classes)
    raise SourceError(
        f"the data names {len(names)} classes ({listed(names)}), and the model has "
        f"{classes or 'no class scores'}, so we cannot tell which is which. Name each by its "
        f"number; or {_HOW_TO_STATE}; or give --classes sorted if they are its first classes"
    )


def _as_numbers(names: Sequence[str], classes: int | None) -> Reading:
    others = [name for name in names if not name.isdecimal()]
    if others:
        raise SourceError(f"--classes numbers does not fit these names: {listed(others)}")
    numbers = [int(name) for name in names]
    if classes and max(numbers) >= classes:
        raise SourceError(
            f"the data names a class {max(numbers)}, but the model's are 0 to {classes - 1}. Give "
            f"--classes sorted if it was trained on an ImageFolder, or else {_HOW_TO_STATE}"
        )
    return Reading(numbers, "the numbers that name them")


def _in_sorted_order(store: Store, classes: int | None) -> Reading:
    order = sorted(store.label_names)
    if len(order) != classes:
        order = sorted([*order, *store.empty_folders])
    numbers = {name: number for number, name in enumerate(order)}
    examples = listed(f"{name} is {number}" for name, number in numbers.items())
    return Reading([numbers[name] for name in store.label_names], f"in sorted order: {examples}")


def _by_name(names: Sequence[str], class_names: Sequence[str], source: str) -> Reading:
    known = _classes_by_name(class_names)
    classes = []
    for name in names:
        fitting = known.get(_key_of(name), [])
        if not fitting:
            similar = difflib.get_close_matches(_key_of(name), known)
            hint = f" (similar are {listed(similar)})" if similar else ""
            raise SourceError(
                f"{name!r} is not among {source}{hint}. Rename it, or {_HOW_TO_STATE}"
            )
        if len(fitting) > 1:
            choices = " or ".join(f"{number} ({class_names[number]})" for number in fitting)
            raise SourceError(
                f"{name!r} may be class {choices}. Name the classes by their numbers, or "
                f"{_HOW_TO_STATE}"
            )
        classes.append(fitting[0])
    examples = listed(f"{name} is {number}" for name, number in zip(names, classes, strict=True))
    return Reading(classes, f"matched with {source}: {examples}")


def _all_among(names: Sequence[str], class_names: Sequence[str]) -> bool:
    known = _classes_by_name(class_names)
    return all(_key_of(name) in known for name in names)


def _classes_by_name(class_names: Sequence[str]) -> dict[str, list[int]]:
    """Return the classes that each name fits. A whole name outranks one of several synonyms."""
    by_synonym = defaultdict(list)
    by_whole_name = defaultdict(list)
    for number, text in enumerate(class_names):
        words = _WORDNET_ID.sub("", text)
        by_whole_name[_plain(words)].append(number)
        for synonym in {_key_of(text), *map(_plain, words.split(","))}:
            by_synonym[synonym].append(number)
    known = by_synonym | by_whole_name
    known.pop("", None)
    return known


def _key_of(name: str) -> str:
    """Return the WordNet id with which a name begins, or else the name in its plain form."""
    wordnet_id = _WORDNET_ID.match(name)
    return wordnet_id[0] if wordnet_id else _plain(name)


def _plain(name: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", unicodedata.normalize("NFC", name).casefold()))


def _names_in_file(path: Path, classes: int | None) -> list[str]:
    if not path.is_file():
        raise SourceError(f"--classes is numbers, sorted or a file, and there is no file {path}")
    with explained(f"{path} cannot be read as UTF-8 text"):
        lines = [line.strip() for line in path.read_text("utf-8-sig").rstrip().splitlines()]
    if not lines or (classes and len(lines) > classes):
        raise SourceError(
            f"{path} has {len(lines)} lines, and the model {classes} classes: give one name on "
            "each line, and no heading"
        )
    if "" in lines:
        raise SourceError(
            f"line {lines.index('') + 1} of {path} is empty: each line must name one class"
        )
    return lines


def _imagenet_names() -> list[str]:
    timm: Any = imported("timm", package="timm", purpose="the list of ImageNet's classes")
    imagenet = timm.data.ImageNetInfo()
    return [f"{name} {imagenet.label_name_to_description(name)}" for name in imagenet.label_names()]
