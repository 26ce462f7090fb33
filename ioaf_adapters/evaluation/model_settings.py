"""Decides which of a model's plain values count for what it computes, and hashes those for reports.

Two runs with `--bits 8` and `--bits 1` attack the same weights, but must not be joined into one
evaluation. Two runs with `--shard 0` and `--shard 1` should be. So each report holds a digest of
the settings that count, as `model_settings`.

A value counts if the code of a query names it and never assigns it, and if it is not *volatile*,
which means that we have seen it change without making another model. So a defence's number of bits
counts, but neither a counter of queries, nor the shard in a shared configuration. A device is left
out too, since each process of one evaluation has its own.

Settings go by their paths in the model's outline (see `core/walker/outline.py`), where a list, a
set or a dictionary is one setting: a tuple of its keys and values.
"""

import hashlib
import re
from typing import Any

import numpy as np
from torch import Tensor

from ..core import ModelState, state_of
from ..core.bytecode.writes import writes_of
from ..core.walker.hooks import forward_hooks_in_model
from ..core.walker.outline import ArrayScalar
from ..core.walker.query_code import QueryCode

_LONGEST_ARRAY = 16  # A tensor or an array with more values is no setting.
_DEVICE = re.compile(r".*(device|gpu|local_rank).*")


def stored_settings_digest(state: ModelState, volatile: set[str], wrappers: tuple[str, ...]) -> str:
    """Return what files hold of the settings: a hash, since a setting may be a secret.

    `volatile` has the paths of the settings to leave out. `wrappers` are the prefixes of the Python
    modules whose code only holds a model.
    """
    code = QueryCode(state, wrappers)
    settings = [(path, value) for path, value in state.settings.items() if path not in volatile]
    # A collection that only a method's globals lead to may be a log, and we have not watched it.
    of_globals = state_of(tuple(code.functions)).settings
    settings += [(path, value) for path, value in of_globals.items() if not _is_collection(value)]
    settings += _small_arrays(state, code)
    counted = []
    for path, value in settings:
        name = _last_name(path)
        if _counts(name, code) and not isinstance(value, ArrayScalar):
            counted.append((name, _counted_part(value, code)))
    return hashlib.sha256(repr(counted).encode()).hexdigest()[:8]


def logs_among(
    changed: set[str], state: ModelState, before: dict[str, Any], wrappers: tuple[str, ...]
) -> set[str]:
    """Return the paths of those changed collections that a query writes to, or does not read.

    `before` has the settings at the previous call, and `changed` the paths of those that differ.
    """
    collections = []
    for path in changed:
        old = before.get(path, ())
        new = state.settings.get(path, ())
        if type(old) is tuple and type(new) is tuple:
            collections.append((path, old, new))
    if not collections:
        return set()
    code = QueryCode(state, wrappers, forward_hooks_in_model(state))
    return {path for path, old, new in collections if _is_log(path, old, new, code)}


def _is_log(path: str, old: Any, new: Any, code: QueryCode) -> bool:
    old = _counted_part(old, code)
    new = _counted_part(new, code)
    has_grown_or_is_emptied = not new or new[: len(old)] == old
    is_appended_to = "append" in code.read and has_grown_or_is_emptied
    return old == new or is_appended_to or not _counts(_last_name(path), code)


def _counts(name: str, code: QueryCode) -> bool:
    """Return whether a value of this name is one that decides what the model computes."""
    return name in code.read and name not in code.assigned and not _DEVICE.fullmatch(name)


def _counted_part(value: Any, code: QueryCode) -> Any:
    """Return a setting without those keys of a dictionary that do not count."""
    if not _is_collection(value):
        return value
    return tuple(
        (key, item) for key, item in value if not isinstance(key, str) or _counts(key, code)
    )


def _is_collection(setting: object) -> bool:
    return isinstance(setting, tuple)


def _small_arrays(state: ModelState, code: QueryCode) -> list[tuple[str, Any]]:
    """Return the modules' short tensors and arrays that no query writes, such as a mean."""
    values = [(name, vars(module)[name]) for module, name in state.attributes.values()]
    for module in state.modules:
        values += module._buffers.items()
    writes = writes_of(function.__code__ for function in code.functions)
    written = {reference.name for reference in writes.written}
    return [
        (name, str(value.tolist()))
        for name, value in values
        if name not in written and _counts(name, code) and _is_small_array(value)
    ]


def _is_small_array(value: object) -> bool:
    if type(value) is Tensor:
        return not value.is_meta and not value.is_sparse and value.numel() <= _LONGEST_ARRAY
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf" and value.size <= _LONGEST_ARRAY
    return False


def _last_name(path: str) -> str:
    """Return the last name in a path: "bits" in ".squeezer.bits.0"."""
    names = re.findall(r"[^\W\d]\w*", path)
    return names[-1] if names else ""
