"""Keeps a search's state in an Optuna storage, so that it resumes and processes can share it.

A search has one Optuna study for the trials of each round, and a further study for its decisions:
the surrogate, the order of the samples, and each round's winner. A decision is recorded under a
key. The first record counts, so all processes go on from the same one. The studies are named by a
hash of the problem and the budget, so one storage can hold many searches.
"""

import hashlib
import itertools
import math
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ...attacks import Problem
from ...core import StatedMargin
from ...core.sample_identity import exact_digests, task_keys
from ...reporting.notices import printable
from .. import migration
from ..evaluations import digest_of
from ..library_attacks import library
from .backbones import BACKBONES, backbones_for
from .budget import Budget
from .lock import JournalLock
from .stored import decode_stage, encode_threat, require, require_number

FORMAT = 1

_RANDOM_TRIALS = 2  # The sampler draws at least so many trials at random before it learns.
_SEED_STRIDE = 1009  # This keeps the samplers' seeds of neighbouring searches apart.
_CHANGE_BY_ROUNDING = 1e-4  # The same margin may move by this share of its scale, at the least.


class SearchState:
    """The studies of the search of this `name`. `storage` is as in `storage_of`."""

    def __init__(self, storage: Any, name: str) -> None:
        self.optuna = library("optuna")
        self._storage = storage_of(storage)
        self._name = name
        self._decisions = self.study("decisions")

    def study(self, part: str) -> Any:
        """Return the study for this part of the search, which is created if need be."""
        study = self.optuna.create_study(
            storage=self._storage,
            study_name=_study_name(self._name, part),
            direction="maximize",
            load_if_exists=True,
        )
        try:
            for trial in study.get_trials(deepcopy=False):
                _check_record(trial.user_attrs)
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"the stored search is damaged: {printable(error)}") from None
        return study

    def ask(self, study: Any, seed: int, first: list[dict[str, Any]]) -> Any:
        """Return the study's next trial. Its earliest trials get the parameters in `first`.

        A trial's draws depend on its number, so no two processes make the same.
        """
        samplers = self.optuna.samplers
        study.sampler = samplers.RandomSampler()  # This keeps `ask` from drawing anything yet.
        trial = study.ask()
        study.sampler = samplers.TPESampler(
            seed=(seed * _SEED_STRIDE + trial.number) % 2**32,
            n_startup_trials=max(_RANDOM_TRIALS, len(first)),
            multivariate=False,
        )
        if trial.number < len(first):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", self.optuna.exceptions.ExperimentalWarning)
                study.sampler = samplers.PartialFixedSampler(first[trial.number], study.sampler)
        return trial

    def finished_trials(self, study: Any) -> list[dict[str, Any]]:
        """Return the results of the study's finished trials, whichever process ran them."""
        return [
            migration.search_trial(trial.user_attrs["result"])
            for trial in study.get_trials(deepcopy=False)
            if trial.state.name == "COMPLETE"
        ]

    def decide(self, key: str, work: Callable[[], Any]) -> Any:
        """Return what any process first recorded under this key. If none has, record `work()`."""
        if not self._recorded(key):
            record = {"key": key, "value": work()}
            self._decisions.add_trial(self.optuna.create_trial(value=0, user_attrs=record))
        return migration.search_decision(key, self._recorded(key)[0])

    def _recorded(self, key: str) -> list[Any]:
        records = [trial.user_attrs for trial in self._decisions.get_trials(deepcopy=False)]
        return [record["value"] for record in records if _key_of(record) == key]


def open_search(
    storage: Any, problem: Problem, steer: bool, budget: Budget
) -> tuple[SearchState, Budget]:
    """Return the state of this search, new or stored, and the budget under which it goes on.

    A search that an earlier release has stored keeps the budget that it was begun with.
    """
    storage = storage_of(storage)
    backbones = backbones_for(problem)
    criterion = problem.model.readout.criterion
    if isinstance(criterion, StatedMargin):
        name = name_of(problem, steer, budget, backbones)
        return _state_of_margin(storage, name, problem, criterion), budget
    is_ours = {name: BACKBONES[name].is_ours for name in backbones}
    stored_studies = library("optuna").get_all_study_names(storage)
    for earlier in migration.earlier_searches(budget.argument, is_ours, is_plain=problem.is_plain):
        earlier_budget = Budget(**earlier.budget)
        name = name_of(problem, steer, earlier_budget, earlier.backbones)
        if _study_name(name, "decisions") in stored_studies:
            return SearchState(storage, name), earlier_budget
    return SearchState(storage, name_of(problem, steer, budget, backbones)), budget


def _state_of_margin(
    storage: Any, name: str, problem: Problem, criterion: StatedMargin
) -> SearchState:
    """Return the state of the search of this name that began with the same margins as this one.

    No hash can tell two functions apart, nor allow for rounding. So the searches that differ only
    in their margin are numbered, and each records its first values.
    """
    margins = problem.best.rank.tolist()
    allowed = max(_CHANGE_BY_ROUNDING, problem.model.noise or 0) * criterion.scale
    states = (SearchState(storage, f"{name}-{number}") for number in itertools.count())

    def has_same_margins(state: SearchState) -> bool:
        stored = state.decide("margins", lambda: margins)
        return all(abs(old - new) <= allowed for old, new in zip(stored, margins, strict=True))

    return next(filter(has_same_margins, states))


def name_of(problem: Problem, steer: bool, budget: Budget, backbones: list[str]) -> str:
    """Return the hash that names a search. Stored searches hold it, so it must not change."""
    samples: Any
    if problem.is_plain:
        samples = (exact_digests(problem.threat.clean), problem.goal.labels.tolist())
    else:
        samples = task_keys(problem.threat, problem.goal.names)
    settings: tuple[Any, ...] = (steer, budget.samples, budget.seconds, backbones)
    if math.isfinite(budget.queries):
        settings += (budget.queries,)
    identity = (digest_of(problem), samples, encode_threat(problem), settings)
    return hashlib.sha256(repr(identity).encode()).hexdigest()[:16]


def storage_of(given: Any) -> Any:
    """Return the Optuna storage for a file's path, a URL, or a storage. None is one in memory."""
    optuna = library("optuna")
    is_path = isinstance(given, os.PathLike) or (isinstance(given, str) and "://" not in given)
    if not is_path:
        return optuna.storages.get_storage(given)
    path = Path(given)
    if not path.parent.is_dir() or path.is_dir():
        raise FileNotFoundError(
            f"storage must be a file in a folder that exists: {printable(path)}"
        )
    if path.exists() and path.stat().st_size and not _is_journal(path):
        raise ValueError(f"{printable(path)} exists, and holds no search")
    path = path.resolve()  # Processes that reach the file through links must share one lock.
    backend = optuna.storages.journal.JournalFileBackend(str(path), JournalLock(path))
    return optuna.storages.JournalStorage(backend)


@contextmanager
def quiet() -> Iterator[None]:
    """Keep Optuna from logging anything but errors."""
    logging = library("optuna").logging
    verbosity = logging.get_verbosity()
    logging.set_verbosity(logging.ERROR)
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)


def _study_name(search: str, part: str) -> str:
    return f"ioaf-{FORMAT}-{search}-{part}"


def _is_journal(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(10) == b'{"op_code"'


def _key_of(record: dict[str, Any]) -> str | None:
    """Return a decision's key. Another process may not have written its value yet."""
    return record.get("key") if "value" in record else None


def _check_record(record: dict[str, Any]) -> None:
    """Check what the storage holds of one decision, or of one trial."""
    if "result" in record:
        _check_trial(migration.search_trial(record["result"]))
    key = _key_of(record)
    if key is None:
        return
    value = migration.search_decision(key, record["value"])
    if key.startswith("halving"):
        _check_trial(value)
    elif key.startswith("winner"):
        decode_stage(value)
    elif key.startswith("rows"):
        _check_rows(value, key)
    elif key == "margins":
        for margin in value:
            require_number(margin, "each of the margins")
    elif key.startswith("queries") and value is not None:
        require_number(value, key, 0, whole=True)


def _check_trial(result: dict[str, Any]) -> None:
    decode_stage(result["stage"])
    require_number(result["score"], "a trial's score")
    _check_rows(result["rows"], "a trial's rows")
    if result["state"] != "crashed":
        _check_rows(result["broke"], "a trial's broke")
    require_number(result["queries"], "a trial's queries", whole=True)
    require_number(result["seed"], "a trial's seed", whole=True)


def _check_rows(rows: Any, name: str) -> None:
    require(isinstance(rows, list), name, "a list", rows)
    for row in rows:
        require_number(row, f"each of {name}", 0, whole=True)
