"""A repair's progress in an npz file with no pickles, so that a killed run resumes."""

import hashlib
import json
import os
import time
import zipfile
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...attacks import Problem
from ...core import BestPoints, Region, on_host, precise
from ...evaluation.task import reject_of
from ...reporting import Step, files, storage
from ...reporting.data import Run
from ...reporting.notices import printable
from ..evaluations import digest_of, sample_keys
from .state import State

FORMAT = 1
# Saves are at least so many seconds apart, and so many times as long as one takes.
_LEAST_INTERVAL, _INTERVAL_PER_SAVE = 1.0, 30
# The mean change of the stored points' shares of passes, beyond which the model is another.
_CHANGE_BY_ROUNDING, _CHANGE_BY_CHANCE = 0.02, 0.2
_COUNTERS = [each.name for each in fields(State) if each.type is int]


class Checkpoint:
    """With no `path`, nothing is read or written."""

    def __init__(self, path: str | os.PathLike[str] | None, problem: Problem) -> None:
        self._path, self._due = None if path is None else Path(path), 0.0
        if self._path is None:
            return
        if why := files.why_unwritable(self._path):
            raise ValueError(printable(f"storage cannot be {self._path}: {why}"))
        threat, self._keys = problem.threat, sample_keys(problem)
        self._identity = {
            "model": digest_of(problem),
            "samples": hashlib.sha256("".join(sorted(self._keys)).encode()).hexdigest(),
            "threat model": [threat.norm, threat.largest_eps, *map(str, threat.edges)],
            "reject class": reject_of(problem.goal, problem.model.readout),
            "goal": "targeted" if problem.goal.targeted else None,
            "manipulation": list(threat.clean.shape[1:]) if threat.is_manipulated else None,
            "seed": problem.seed,
        }
        self._header, self._arrays = self._read(self._path)

    def order(self) -> Tensor | None:
        """The problem's rows as the stored run had them, if a shuffled loader has moved them."""
        if self._path is None or not self._header or self._header["samples"] == self._keys:
            return None
        given, stored = self._keys, self._header["samples"]
        self._keys = stored  # in which order the problem is saved from now on
        return torch.from_numpy(np.argsort(given)[np.argsort(np.argsort(stored))])

    def restore(self, problem: Problem) -> State:
        """The stored state, or a fresh one. Its points go into the problem."""
        if self._path is None or not self._header:
            return State()
        header, arrays, clean = self._header, self._arrays, problem.threat.clean
        try:
            stored = {
                key: torch.from_numpy(it).to(clean.device) for key, it in arrays["best"].items()
            }
            best = BestPoints(**stored | {"points": stored["points"].to(clean.dtype)})
            if (
                best.points.shape != clean.shape
                or not Region(problem.threat).contains(best.points).all()
            ):
                raise ValueError("its points are not in the threat model")
            steps = [Step(**each) for each in header["steps"]]
            baseline = storage.decode(header["baseline"], self._path)[0]
            counters = {name: int(header[name]) for name in _COUNTERS}
            state = State(baseline, steps, arrays["tries"], arrays["arrays"], **counters)
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(printable(f"{self._path} is damaged: {error}")) from None
        change = (problem.verify(problem.all_rows, best.points).robust - best.robust).abs().mean()
        if change > (_CHANGE_BY_CHANCE if problem.random else _CHANGE_BY_ROUNDING):
            raise self._other(["model"])  # in its code or its settings, which no digest shows
        problem.best, self._arrays = best, {}
        return state

    def save(self, problem: Problem, state: State, now: bool = False) -> None:
        """Unless it is to be `now`, only when one is due."""
        if self._path is None or not (now or time.monotonic() >= self._due):
            return
        began = time.monotonic()
        header = {"repair_format": FORMAT, "identity": self._identity, "samples": self._keys}
        header |= {name: getattr(state, name) for name in _COUNTERS}
        header |= {"steps": list(map(asdict, state.steps))}
        header |= {"baseline": storage.encode(state.baseline, Run())}
        best = {key: it for key, it in vars(problem.best).items() if it is not None}
        best["points"] = precise(best["points"])  # NumPy has no bfloat16
        groups = {"tries": state.tries, "arrays": state.arrays}
        groups["best"] = {key: on_host(each) for key, each in best.items()}
        arrays: Any = {f"{name}/{key}": it for name in groups for key, it in groups[name].items()}
        text = np.frombuffer(json.dumps(header).encode(), np.uint8)
        files.write(lambda file: np.savez(file, header=text, **arrays), self._path)
        self._due = began + max(_LEAST_INTERVAL, _INTERVAL_PER_SAVE * (time.monotonic() - began))

    def _read(self, path: Path) -> tuple[dict[str, Any], dict[str, dict[str, np.ndarray]]]:
        if not path.is_file() or not path.stat().st_size:
            return {}, {}
        arrays: dict[str, dict[str, np.ndarray]] = {"best": {}, "tries": {}, "arrays": {}}
        name_of_file = printable(path)
        try:
            with path.open("rb") as file, np.lib.npyio.NpzFile(file) as stored:
                header = json.loads(stored["header"].tobytes())
                version, identity = header["repair_format"], dict(header["identity"])
                for name in set(stored) - {"header"} if version == FORMAT else ():
                    group, _, key = name.partition("/")
                    arrays[group][key] = stored[name]
        except (zipfile.BadZipFile, EOFError, KeyError, TypeError, ValueError):
            raise ValueError(f"{name_of_file} exists, and is damaged or holds no repair") from None
        if version != FORMAT:
            raise ValueError(
                f"{name_of_file} has repair format {version!r}; this release reads {FORMAT}"
            )
        if other := [key for key, each in self._identity.items() if identity.get(key) != each]:
            raise self._other(other)
        return header, arrays

    def _other(self, parts: list[str]) -> ValueError:
        words = f"{printable(self._path)} holds a repair that differs in its {' and '.join(parts)}"
        return ValueError(f"{words}: delete it, or name another file")
