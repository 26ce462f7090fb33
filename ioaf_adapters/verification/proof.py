"""Reads a proof. The file may come from a stranger, so nothing in it is unpickled or run.

docs/proofs.md describes the format.
"""

import json
import math
import zipfile
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

FORMAT = 1
LARGEST_ARRAY_BYTES = 2**30
ORDERS = {"Linf": math.inf, "L2": 2, "L1": 1, "L0": 0}

_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, MemoryError, RuntimeError, OverflowError)
_MALFORMED = (*_DAMAGE, AttributeError, LookupError, TypeError, ValueError)


class BadProof(ValueError):
    """The file is no proof that this release can read."""


@dataclass(frozen=True)
class Sample:
    """This is what a claim says of one sample.

    The model is right on a share `clean` of the passes over its input, and survives a share
    `robust` of those over its example. `point` and `limits` name arrays of the file: the example,
    and whatever narrows the claim's threat model for it. A curve gives the example's `distance`.
    """

    digest: str
    label: int | str
    clean: float
    robust: float
    point: str | None
    limits: dict[str, str]
    distance: float | None


@dataclass(frozen=True)
class Claim:
    """One row of the table: a model's accuracy on some samples under one threat model."""

    name: str
    model: str
    norm: str
    eps: float | None  # A curve has none.
    low: float
    high: float
    targeted: bool
    reject: int | str | None  # This is a class, or the name of a detector function.
    margin: str | None
    random: bool
    standard_error: float
    samples: list[Sample] = field(repr=False)


class Proof:
    """The `claims` of a file, and the rows of the table that it has `left_out`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._archive = zipfile.ZipFile(path)
            header = json.loads(self._array("header").tobytes())
            version = header["proof_format"]
            if version == FORMAT:
                self.claims = [_claim(stored) for stored in header["claims"]]
                self.left_out = [str(row) for row in header["left_out"]]
                _require(bool(self.claims), "it has no claim")
        except _MALFORMED as error:
            raise BadProof(f"{path} is damaged, or is no proof ({error!r:.200})") from None
        if version != FORMAT:
            raise BadProof(f"{path} has proof format {version!r:.20}; this release reads {FORMAT}")

    def numbers(self, name: str) -> np.ndarray:
        """Return the example or the limit of this name."""
        try:
            return self._array(name).astype(np.float64, casting="safe")
        except _MALFORMED as error:
            raise BadProof(f"{self._path} is damaged ({error!r:.200})") from None

    def _array(self, name: str) -> np.ndarray:
        member = self._archive.getinfo(f"{name}.npy")
        _require(member.file_size <= LARGEST_ARRAY_BYTES, f"{name} is over the limit of 1 GB")
        with self._archive.open(member) as file:
            return np.lib.format.read_array(file, allow_pickle=False)


def _claim(stored: dict[str, Any]) -> Claim:
    samples = [_sample(sample) for sample in stored["samples"]]
    _require(bool(samples), "a claim has no samples")
    _require(len({type(sample.label) for sample in samples}) == 1, "classes and tags are mixed")
    _require(stored["norm"] in ORDERS, "a claim has an unknown norm")
    _require(isinstance(stored["reject"], int | str | None), "reject is no class or name")
    low, high = stored["bounds"]
    return Claim(
        name=str(stored["name"]),
        model=str(stored["model"]),
        norm=stored["norm"],
        eps=None if stored["eps"] is None else _number(stored["eps"]),
        low=-math.inf if low is None else _number(low, least=-math.inf),
        high=math.inf if high is None else _number(high, least=-math.inf),
        targeted=bool(stored["targeted"]),
        reject=stored["reject"],
        margin=stored["margin"],
        random=bool(stored["random"]),
        standard_error=_number(stored["standard_error"], most=1),
        samples=samples,
    )


def _sample(stored: dict[str, Any]) -> Sample:
    label = stored["label"]
    are_tags = isinstance(label, str) and set(label) <= {"0", "1"}
    _require(are_tags or (type(label) is int and label >= 0), "a label is no class")
    return Sample(
        digest=str(stored["digest"]),
        label=label,
        clean=_number(stored["clean"], most=1),
        robust=_number(stored["robust"], most=1),
        point=str(stored["point"]["array"]) if "point" in stored else None,
        limits={name: str(limit["array"]) for name, limit in stored.get("limits", {}).items()},
        distance=_number(stored["distance"]) if "distance" in stored else None,
    )


def _number(value: Any, *, least: float = 0, most: float = math.inf) -> float:
    _require(least <= value <= most and math.isfinite(value), f"{value!r:.20} is out of range")
    return float(value)


def _require(holds: bool, problem: str) -> None:
    if not holds:
        raise ValueError(problem)
