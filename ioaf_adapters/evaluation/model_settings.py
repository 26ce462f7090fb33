"""Which of a model's plain values decide what it computes.

A value does if a query's code names it and never assigns it, and no attack has changed it. So a
defence's number of bits counts, but neither a counter of queries, nor the shard in a shared
configuration. A device is left out too, since each process of one evaluation has its own.
"""

import dis
import hashlib
import inspect
import re
from types import FunctionType
from typing import Any

import numpy as np
from torch import Tensor

from ..core import ModelState, state_of
from ..core.isolation.code_names import class_members, names_in, nested_code
from ..core.isolation.origins import is_of_the_user
from ..core.isolation.writes import writes_of

_ENTRIES = frozenset({"forward", "__call__", "predict"})
# `state_of` reaches a function's default arguments, a partial's and an enum's value by these names.
_UNNAMED_IN_CODE = frozenset({"defaults", "args", "_value_"})
_ASSIGNMENTS = frozenset({"STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF"})
_LONGEST_ARRAY = 16
_DEVICE = re.compile(r".*(device|gpu|local_rank).*")


class _QueryCode:
    """Holds the `functions` that a query may run, and the names that they read and assign."""

    def __init__(self, state: ModelState, wrappers: tuple[str, ...]) -> None:
        self.functions: list[FunctionType] = []
        self.read = set(_UNNAMED_IN_CODE)
        self.assigned: set[str] = set()
        skipped = (*wrappers, "torch.nn.modules.module.", "torch.nn.parallel.")
        classes = (part for part in dict.fromkeys(state.code) if isinstance(part, type))
        bases = dict.fromkeys(base for kind in classes for base in kind.__mro__)
        methods = [pair for base in bases for pair in class_members(base)]
        waiting = [("__call__", part) for part in (*state.code, *_changing_hooks(state))] + methods
        while waiting:
            names = (self.read | _ENTRIES) - {"__init__"}
            named = [member for name, member in waiting if name in names]
            if not named:
                break
            waiting = [(name, member) for name, member in waiting if name not in names]
            for function in filter(None, map(_function_of, named)):
                if not f"{function.__module__}.".startswith(skipped):
                    self._add(function)

    def _add(self, function: FunctionType) -> None:
        if function in self.functions:
            return
        self.functions.append(function)
        for code in nested_code(function.__code__):
            texts = (constant for constant in code.co_consts if isinstance(constant, str))
            arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
            self.read.update(code.co_names, code.co_freevars, arguments, texts)
            for step in dis.get_instructions(code):
                if step.opname in _ASSIGNMENTS and step.argval not in code.co_cellvars:
                    self.assigned.add(step.argval)
            for helper in map(function.__globals__.get, code.co_names):
                if not isinstance(helper, FunctionType):
                    continue
                if is_of_the_user(helper.__code__, helper.__globals__):
                    self._add(helper)

    def consults(self, name: str) -> bool:
        return name in self.read and name not in self.assigned and not _DEVICE.fullmatch(name)

    def consulted_part(self, value: Any) -> Any:
        """Leave out the keys of a dictionary that the code does not name."""
        if not isinstance(value, tuple):
            return value
        return tuple(
            item for item in value if not isinstance(item[0], str) or self.consults(item[0])
        )


def _changing_hooks(state: ModelState) -> list[FunctionType]:
    """Return the forward hooks that give a result, and so are a part of the model."""
    hooks = state.forward_hooks()
    functions = filter(None, (_function_of(getattr(hook, "__func__", hook)) for hook in hooks))
    return [function for function in functions if names_in(function.__code__).gives_a_result]


def _small_arrays(state: ModelState, code: _QueryCode) -> list[tuple[str, Any]]:
    """Return the modules' short tensors and arrays that no query writes, such as a mean."""
    held = [(name, vars(module)[name]) for module, name in state.attributes.values()]
    held += [named for module in state.modules for named in module._buffers.items()]
    writes = writes_of(function.__code__ for function in code.functions)
    written = {reference.name for reference in writes.written}
    return [
        (name, str(value.tolist()))
        for name, value in held
        if name not in written and code.consults(name) and _is_small_array(value)
    ]


def _is_small_array(value: object) -> bool:
    if type(value) is Tensor:
        return not value.is_meta and not value.is_sparse and value.numel() <= _LONGEST_ARRAY
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf" and value.size <= _LONGEST_ARRAY
    return False


def _function_of(member: object) -> FunctionType | None:
    if isinstance(member, property):
        member = member.fget
    elif isinstance(member, staticmethod | classmethod):
        member = member.__func__
    if isinstance(member, FunctionType):
        member = inspect.unwrap(member)
    return member if isinstance(member, FunctionType) else None


def _last_name(path: str) -> str:
    names = re.findall(r"[^\W\d]\w*", path)
    return names[-1] if names else ""


def stored_settings_digest(state: ModelState, volatile: set[str], wrappers: tuple[str, ...]) -> str:
    """Return what files hold of the settings: a hash, since a setting may be a secret."""
    code = _QueryCode(state, wrappers)
    settings = [item for item in state.settings.items() if item[0] not in volatile]
    # A collection that only a method's globals lead to may be a log, and we have not watched it.
    of_globals = state_of(tuple(code.functions)).settings.items()
    settings += [item for item in of_globals if not isinstance(item[1], tuple)]
    settings += _small_arrays(state, code)
    named = ((_last_name(path), value) for path, value in settings)
    consulted = [(name, code.consulted_part(value)) for name, value in named if code.consults(name)]
    return hashlib.sha256(repr(consulted).encode()).hexdigest()[:8]


def logs_among(
    changed: set[str], state: ModelState, before: dict[str, Any], wrappers: tuple[str, ...]
) -> set[str]:
    """Return those of the changed collections that a query writes to, or does not read."""
    now = state.settings
    values = ((path, before.get(path, ()), now.get(path, ())) for path in changed)
    collections = [path for path, old, new in values if type(old) is type(new) is tuple]
    if not collections:
        return set()
    code = _QueryCode(state, wrappers)
    logs = set()
    for path in collections:
        old = code.consulted_part(before.get(path, ()))
        new = code.consulted_part(now.get(path, ()))
        is_appended_to = "append" in code.read and (not new or new[: len(old)] == old)
        if old == new or is_appended_to or not code.consults(_last_name(path)):
            logs.add(path)
    return logs
