"""Finds a claim's samples in the reviewer's data, by their digests and their labels.

A sample counts at most as often as the data has it. So a claim cannot give its broken samples more
weight by listing them again, and a program that attacked a sample twice does not count it twice.
"""

import hashlib
from collections import defaultdict

import numpy as np

from .proof import Claim, Sample

_LEVELS = 255


def digest_of(x: np.ndarray) -> str:
    """Return an input's digest. An 8-bit image gets the same one, however it was divided."""
    levels = np.abs((x * _LEVELS).round())
    if x.ndim > 1 and np.abs(x * _LEVELS - levels).max() < 1e-3:
        x = levels / _LEVELS
    return _hash(x.astype(np.float32).tobytes())


def _hash(data: bytes) -> str:
    return hashlib.sha1(data, usedforsecurity=False).hexdigest()[:12]


class Matcher:
    """Hands out the samples of one claim while the data goes by.

    `other_labels` has the position in the data of each digest that came with another label.
    """

    def __init__(self, claim: Claim) -> None:
        self._claim = claim
        self._waiting: defaultdict[str, dict[int | str, list[Sample]]] = defaultdict(dict)
        for sample in claim.samples:
            self._waiting[sample.digest].setdefault(sample.label, []).append(sample)
        self._found: set[tuple[str, int | str]] = set()
        self.other_labels: dict[str, int] = {}

    def take(self, digest: str, y: np.ndarray, position: int) -> list[Sample]:
        """Return the samples that this row of the data stands for, with one for each target."""
        claim = self._claim
        keys = [digest]
        if claim.margin:  # Its samples' digests cover `y`, unless it takes none.
            with_y = digest + _hash(y.astype(np.float32).tobytes())
            keys = [_hash(with_y.encode()), _hash(digest.encode())]
        taken = []
        for key in keys:
            for label, samples in self._waiting.get(key, {}).items():
                # A targeted claim has its targets as labels, and a margin has no labels.
                if not (claim.targeted or claim.margin or _is_label(label, y)):
                    self.other_labels[key] = position
                elif samples:
                    taken.append(samples.pop())
                    self._found.add((key, label))
        return taken

    def missing(self) -> list[Sample]:
        """Return the samples that the data has not had even once."""
        samples = self._claim.samples
        return [sample for sample in samples if (sample.digest, sample.label) not in self._found]


def _is_label(label: int | str, y: np.ndarray) -> bool:
    """Return whether the data's `y` is this label. It may be a class, one-hot, or tags."""
    if isinstance(label, str):
        return y.ravel().tolist() == [int(tag) for tag in label]
    return label == (y.item() if y.size == 1 else y.argmax())
