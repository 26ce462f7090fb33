"""A search's state in Optuna's storage, so that it resumes and can be shared."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from ..library_attacks import library
from .stored import decode_stage, require, require_number

FORMAT = 1


class SearchState:
    """`name` identifies the problem, so that one storage can hold many searches."""

    def __init__(self, storage: Any, name: str) -> None:
        self.optuna = optuna = library("optuna")
        if isinstance(storage, os.PathLike) or (isinstance(storage, str) and "://" not in storage):
            path = Path(storage)
            if not path.parent.is_dir() or path.is_dir():
                raise FileNotFoundError(f"storage must be a file in a folder that exists: {path}")
            if path.exists() and path.stat().st_size and not _is_journal(path):
                raise ValueError(f"{path} exists, and holds no search")
            journal = optuna.storages.journal
            storage = optuna.storages.JournalStorage(journal.JournalFileBackend(str(path)))
        self._storage = optuna.storages.get_storage(storage)
        self._name = f"ioaf-{FORMAT}-{name}"
        self._decisions = self.study("decisions")

    def study(self, part: str, seed: int = 0, startup: int = 1) -> Any:
        name, storage = f"{self._name}-{part}", self._storage
        create = partial(self.optuna.create_study, direction="maximize", load_if_exists=True)
        study = create(storage=storage, study_name=name)
        for trial in study.get_trials(deepcopy=False):
            _check(trial.user_attrs)
        # A resumed or second worker must not draw what has been drawn.
        others = os.getpid() if study.get_trials(deepcopy=False) else 0
        sampler = self.optuna.samplers.TPESampler
        study.sampler = sampler(seed=(seed + others) % 2**32, n_startup_trials=startup)
        return study

    def decide(self, key: str, work: Callable[[], Any]) -> Any:
        """What was first recorded under this key, by any worker. `work` makes it if nothing was."""
        if not self._recorded(key):
            attributes = {"key": key, "value": work()}
            self._decisions.add_trial(self.optuna.create_trial(value=0, user_attrs=attributes))
        return self._recorded(key)[0]

    def _recorded(self, key: str) -> list[Any]:
        attributes = (trial.user_attrs for trial in self._decisions.get_trials(deepcopy=False))
        return [each["value"] for each in attributes if each.get("key") == key and "value" in each]


def _check(recorded: dict[str, Any]) -> None:
    """A trial's result or a decision, as the storage holds it."""
    key, value = recorded.get("key", ""), recorded.get("value")
    try:
        if result := recorded.get("result"):
            decode_stage(result["stage"])
            require_number(result["score"], "a trial's score")
        if key.startswith("winner"):
            decode_stage(value)
        elif key.startswith("rows"):
            require(isinstance(value, list), key, "a list", value)
            for row in value or ():
                require_number(row, f"each of {key}", 0, whole=True)
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"the stored search is damaged: {error}") from None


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
