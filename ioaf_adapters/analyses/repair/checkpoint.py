"""Stores a repair's progress in a file, so that a second call resumes a run that was killed.

The file is an npz with no pickles. Its array "header" holds JSON text: the counters and steps of
the `State`, the first attack's evaluations, and the identity of the run, which is its model, its
samples, its task and its seed. A file with another identity is refused. The other arrays are
named "<group>/<key>": the best points under "best", and the state's `tries` and `arrays`.
"""

import hashlib
import json
import os
import time
import zipfile
from collections.abc import Iterable
from dataclasses import asdict, fields
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...attacks import Problem
from ...core import BestPoints, Region, Segmentation, StatedMargin, Threat, on_host, precise
from ...core.sample_identity import task_keys
from ...evaluation.task_traits import reject_of
from ...reporting import Step, files, storage
from ...reporting.data import Run
from ...reporting.notices import printable
from .. import migration
from ..evaluations import digest_of
from .state import State

FORMAT = 1

_LEAST_INTERVAL = 1.0  # Saves are at least so many seconds apart.
_INTERVAL_PER_SAVE = 30  # They are also so many times further apart than one of them takes.
# The stored points are scored again. If the shares of passes that they withstand change by more
# than this on average, the model is another.
_CHANGE_BY_ROUNDING = 0.02
_CHANGE_BY_CHANCE = 0.2  # This limit is for a random model.
_CHANGE_OF_MARGINS = 0.01  # A stated margin may change by this share of its size.
_COUNTERS = [field.name for field in fields(State) if field.type is int]

_Groups = dict[str, dict[str, np.ndarray]]


class Checkpoint:
    """The file of one repair. With no `path`, nothing is read or written."""

    def __init__(
        self, path: str | os.PathLike[str] | None, problem: Problem, certified: Tensor | None
    ) -> None:
        self._path = None if path is None else Path(path)
        self._next_save = 0.0
        self._header: dict[str, Any] = {}  # This stays empty unless a run was stored.
        self._groups: _Groups = {}
        if self._path is None:
            return
        obstacle = files.why_unwritable(self._path)
        if obstacle:
            raise ValueError(printable(f"storage cannot be {self._path}: {obstacle}"))
        self._sample_keys = task_keys(problem.threat, problem.goal.names)
        self._identity = _identity_of(problem, self._sample_keys, certified)
        if self._path.is_file() and self._path.stat().st_size:
            self._header, self._groups = _read(self._path)
            self._check_identity(self._header["identity"])

    def order(self) -> Tensor | None:
        """Return the problem's rows in the stored run's order, or None if they are in it already.

        A shuffling loader moves them. The caller must reorder the problem before it goes on.
        """
        if not self._header or self._header["samples"] == self._sample_keys:
            return None
        rows_by_key = np.argsort(self._sample_keys)
        self._sample_keys = self._header["samples"]
        stored_ranks = np.argsort(np.argsort(self._sample_keys))
        return torch.from_numpy(rows_by_key[stored_ranks])

    def restore(self, problem: Problem) -> State:
        """Return the stored state, or a fresh one. The stored points go into the problem."""
        if not self._header:
            return State()
        try:
            best = _decode_points(self._groups["best"], problem.threat)
            state = self._decode_state()
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(printable(f"{self._path} is damaged: {error}")) from None
        now = problem.verify(problem.all_rows, best.points)
        allowed_change = _CHANGE_BY_CHANCE if problem.random else _CHANGE_BY_ROUNDING
        if (now.robust - best.robust).abs().mean() > allowed_change:
            # The model's code or settings have changed, which no digest shows.
            raise self._mismatch(["model"])
        # A margin is known only by its name, so its values have to show that it is the same.
        if problem.threat.references and not problem.random:
            change = (now.rank - best.rank).abs().mean()
            if change > _CHANGE_OF_MARGINS * best.rank.abs().mean():
                raise self._mismatch(["goal"])
        problem.best = best
        self._groups = {}  # This frees the stored copy of the points.
        return state

    def save(self, problem: Problem, state: State, *, now: bool = False) -> None:
        """Write the state and the best points, if a save is due or is wanted `now`."""
        began = time.monotonic()
        if self._path is None or (began < self._next_save and not now):
            return
        header = {
            "repair_format": FORMAT,
            "identity": self._identity,
            "samples": self._sample_keys,
            **{name: getattr(state, name) for name in _COUNTERS},
            "steps": [asdict(step) for step in state.steps],
            "baseline": storage.encode(state.baseline, Run()),
        }
        arrays: dict[str, Any] = {"header": np.frombuffer(json.dumps(header).encode(), np.uint8)}
        groups = {
            "tries": state.tries,
            "arrays": state.arrays,
            "best": _encode_points(problem.best),
        }
        for name, group in groups.items():
            for key, values in group.items():
                arrays[f"{name}/{key}"] = values
        files.write(lambda file: np.savez(file, **arrays), self._path)
        duration = time.monotonic() - began
        self._next_save = began + max(_LEAST_INTERVAL, _INTERVAL_PER_SAVE * duration)

    def _decode_state(self) -> State:
        steps = [Step(**step) for step in self._header["steps"]]
        baseline = storage.decode(self._header["baseline"], self._path)[0]
        counters = {name: int(self._header[name]) for name in _COUNTERS}
        return State(baseline, steps, self._groups["tries"], self._groups["arrays"], **counters)

    def _check_identity(self, stored: dict[str, Any]) -> None:
        differing = [part for part, value in self._identity.items() if stored.get(part) != value]
        if differing:
            raise self._mismatch(differing)

    def _mismatch(self, parts: list[str]) -> ValueError:
        return ValueError(
            f"{printable(self._path)} holds a repair that differs in its {' and '.join(parts)}: "
            "delete it, or name another file"
        )


def _identity_of(
    problem: Problem, sample_keys: list[str], certified: Tensor | None
) -> dict[str, Any]:
    """Return what a stored run must share with this one, by the names that an error gives."""
    threat = problem.threat
    identity: dict[str, Any] = {
        "model": digest_of(problem),
        "samples": _digest_of_set(sample_keys),
        "certified samples": None,
        "threat model": [threat.norm, threat.largest_eps, *map(str, threat.edges)],
        "reject class": reject_of(problem.goal, problem.model.readout),
        "goal": None,
        "manipulation": None,
        "seed": problem.seed,
    }
    if certified is not None:
        identity["certified samples"] = _digest_of_set(compress(sample_keys, certified.tolist()))
    if problem.goal.targeted:
        identity["goal"] = "targeted"
    criterion = problem.model.readout.criterion
    if isinstance(criterion, StatedMargin):
        identity["goal"] = f"margin {criterion.name}"
    if isinstance(criterion, Segmentation):
        identity["goal"] = f"segmentation without the label {criterion.ignore_index}"
    if threat.is_manipulated:
        identity["manipulation"] = list(threat.clean.shape[1:])
    return identity


def _digest_of_set(sample_keys: Iterable[str]) -> str:
    return hashlib.sha256("".join(sorted(sample_keys)).encode()).hexdigest()


def _read(path: Path) -> tuple[dict[str, Any], _Groups]:
    """Return the file's header, and its other arrays by group and key."""
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as stored:
            header = json.loads(stored["header"].tobytes())
            version = header["repair_format"]
            if version == FORMAT:
                return migration.repair_header(header), _groups_in(stored)
    except (zipfile.BadZipFile, EOFError, KeyError, TypeError, ValueError):
        raise ValueError(f"{printable(path)} exists, and is damaged or holds no repair") from None
    raise ValueError(
        f"{printable(path)} has repair format {version!r}; this release reads {FORMAT}"
    )


def _groups_in(stored: Any) -> _Groups:
    groups: _Groups = {"best": {}, "tries": {}, "arrays": {}}
    for name in stored:
        if name != "header":
            group, _, key = name.partition("/")
            groups[group][key] = stored[name]
    return groups


def _encode_points(best: BestPoints) -> dict[str, np.ndarray]:
    tensors = {key: values for key, values in vars(best).items() if values is not None}
    tensors["points"] = precise(best.points)  # NumPy has no bfloat16.
    return {key: on_host(values) for key, values in tensors.items()}


def _decode_points(arrays: dict[str, np.ndarray], threat: Threat) -> BestPoints:
    clean = threat.clean
    tensors = {key: torch.from_numpy(values).to(clean.device) for key, values in arrays.items()}
    tensors["points"] = tensors["points"].to(clean.dtype)
    best = BestPoints(**tensors)
    if best.points.shape != clean.shape or not Region(threat).contains(best.points).all():
        raise ValueError("its points are not in the threat model")
    return best
