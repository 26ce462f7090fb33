"""A search's state in Optuna's storage, so that it resumes and can be shared."""

import hashlib
import math
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from ...attacks import Problem
from ...core.tensors import digests
from ...reporting.notices import printable
from ..evaluations import digest_of, sample_keys
from ..library_attacks import library
from . import task
from .budget import Budget
from .lock import JournalLock
from .stored import decode_stage, require, require_number

FORMAT = 1

_RANDOM_TRIALS, _SEED_STRIDE = 2, 1009


def storage_of(given: Any) -> Any:
    """From a file's path, a URL, one of Optuna's own, or None for one in memory."""
    optuna = library("optuna")
    if isinstance(given, os.PathLike) or (isinstance(given, str) and "://" not in given):
        path = Path(given)
        if not path.parent.is_dir() or path.is_dir():
            raise FileNotFoundError(
                f"storage must be a file in a folder that exists: {printable(path)}"
            )
        if path.exists() and path.stat().st_size and not _is_journal(path):
            raise ValueError(f"{printable(path)} exists, and holds no search")
        path = path.resolve()  # Processes that reach the file through links must share one lock.
        backend = optuna.storages.journal.JournalFileBackend(str(path), JournalLock(path))
        given = optuna.storages.JournalStorage(backend)
    return optuna.storages.get_storage(given)


def holds(storage: Any, name: str) -> bool:
    return f"ioaf-{FORMAT}-{name}-decisions" in library("optuna").get_all_study_names(storage)


class SearchState:
    """`name` identifies the problem, so that one storage can hold many searches."""

    def __init__(self, storage: Any, name: str) -> None:
        self.optuna, self._storage = library("optuna"), storage_of(storage)
        self._name = f"ioaf-{FORMAT}-{name}"
        self._decisions = self.study("decisions")

    def study(self, part: str) -> Any:
        name, storage = f"{self._name}-{part}", self._storage
        create = partial(self.optuna.create_study, direction="maximize", load_if_exists=True)
        study = create(storage=storage, study_name=name)
        for trial in study.get_trials(deepcopy=False):
            _check(trial.user_attrs)
        return study

    def ask(self, study: Any, seed: int, first: list[dict[str, Any]]) -> Any:
        """The next trial. Its draws depend on its number, so no two workers make the same.

        The `first` trials have those parameters.
        """
        samplers = self.optuna.samplers
        study.sampler = samplers.RandomSampler()  # `ask` is to draw nothing yet
        trial = study.ask()
        seed = (seed * _SEED_STRIDE + trial.number) % 2**32
        study.sampler = samplers.TPESampler(
            seed=seed, n_startup_trials=max(_RANDOM_TRIALS, len(first)), multivariate=False
        )
        if trial.number < len(first):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", self.optuna.exceptions.ExperimentalWarning)
                study.sampler = samplers.PartialFixedSampler(first[trial.number], study.sampler)
        return trial

    def decide(self, key: str, work: Callable[[], Any]) -> Any:
        """What was first recorded under this key, by any worker. `work` makes it if nothing was."""
        if not self._recorded(key):
            attributes = {"key": key, "value": work()}
            self._decisions.add_trial(self.optuna.create_trial(value=0, user_attrs=attributes))
        return self._recorded(key)[0]

    def _recorded(self, key: str) -> list[Any]:
        attributes = (trial.user_attrs for trial in self._decisions.get_trials(deepcopy=False))
        return [each["value"] for each in attributes if each.get("key") == key and "value" in each]


def name_of(problem: Problem, steer: bool, budget: Budget, backbones: list[str]) -> str:
    """What tells a search from others. Stored states hold it, so its recipe must not change."""
    samples: Any = digests(problem.threat.clean), problem.goal.labels.tolist()
    samples = samples if problem.is_plain else sample_keys(problem)
    shape: tuple[Any, ...] = steer, budget.samples, budget.seconds, backbones
    shape += (budget.queries,) * math.isfinite(budget.queries)
    identity = digest_of(problem), samples, task.storable(task.arguments_of(problem)), shape
    return hashlib.sha256(repr(identity).encode()).hexdigest()[:16]


def _check(recorded: dict[str, Any]) -> None:
    """A trial's result or a decision, as the storage holds it."""
    key, value = recorded.get("key", ""), recorded.get("value")
    try:
        if result := value if key.startswith("halving") else recorded.get("result"):
            decode_stage(result["stage"])
            require_number(result["score"], "a trial's score")
            for name in ("rows", "broke"):
                _check_rows(result.get(name, []), f"a trial's {name}")
            for name in ("queries", "seed"):
                require_number(result.get(name, 0), f"a trial's {name}", whole=True)
        if key.startswith("winner"):
            decode_stage(value)
        elif key.startswith("rows"):
            _check_rows(value, key)
        elif key.startswith("queries") and value is not None:
            require_number(value, key, 0, whole=True)
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"the stored search is damaged: {printable(error)}") from None


def _check_rows(rows: Any, name: str) -> None:
    require(isinstance(rows, list), name, "a list", rows)
    for row in rows:
        require_number(row, f"each of {name}", 0, whole=True)


def _is_journal(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(10) == b'{"op_code"'


@contextmanager
def quiet() -> Iterator[None]:
    logging = library("optuna").logging
    before = logging.get_verbosity()
    logging.set_verbosity(logging.ERROR)
    try:
        yield
    finally:
        logging.set_verbosity(before)
