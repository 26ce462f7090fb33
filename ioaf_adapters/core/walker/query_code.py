"""Finds the functions in a model's outline that a query may run, and the names that they use.

We start from `forward`, `__call__` and `predict`, from the functions in the outline, and from the
hooks that return a result. A method of one of the model's classes joins them once any of them uses
its name, and so does a global function of the user's. A method such as `fit` stays out, so the
settings that only it reads do not tell two models apart.

The stored digest of a model's settings depends on these functions and on their order, so the rules
must not change.
"""

from collections.abc import Iterable
from types import FunctionType
from typing import Any

from ..bytecode.instructions import nested_code
from ..bytecode.names import assigned_outside_names, names_in, outside_names
from ..origins import is_of_the_user
from .outline import Outline
from .parts import called_function, class_members, undecorated_function

_ENTRY_METHODS = frozenset({"forward", "__call__", "predict"})
# An outline has a function's default arguments, a partial's, and an enum's value under these names.
_READ_WITHOUT_A_NAME = frozenset({"defaults", "args", "_value_"})
_WRAPPERS_OF_PYTORCH = ("torch.nn.modules.module.", "torch.nn.parallel.")


class QueryCode:
    """The `functions` that a query may run, and the names that they `read` and have `assigned`."""

    def __init__(
        self, outline: Outline, wrappers: tuple[str, ...], hooks: Iterable[Any] = ()
    ) -> None:
        """`wrappers` are the prefixes of the Python modules whose code only holds a model.

        The query also runs these further `hooks`. The stored digest is made without any.
        """
        self.functions: list[FunctionType] = []
        self.read = set(_READ_WITHOUT_A_NAME)
        self.assigned: set[str] = set()
        skipped = (*wrappers, *_WRAPPERS_OF_PYTORCH)
        waiting = _candidates(outline)
        for function in map(called_function, hooks):
            waiting.append(("__call__", getattr(function, "__func__", function)))
        while waiting:
            names = (self.read | _ENTRY_METHODS) - {"__init__"}
            named = [member for name, member in waiting if name in names]
            if not named:
                break
            waiting = [(name, member) for name, member in waiting if name not in names]
            for function in filter(None, map(undecorated_function, named)):
                if not f"{function.__module__}.".startswith(skipped):
                    self._add(function)

    def _add(self, function: FunctionType) -> None:
        """Add a function, and the global functions of the user's that it names."""
        if function in self.functions:
            return
        self.functions.append(function)
        for code in nested_code(function.__code__):
            self.read |= outside_names(code)
            self.assigned |= assigned_outside_names(code)
            for helper in map(function.__globals__.get, code.co_names):
                if not isinstance(helper, FunctionType):
                    continue
                if is_of_the_user(helper.__code__, helper.__globals__):
                    self._add(helper)


def _candidates(outline: Outline) -> list[tuple[str, Any]]:
    """Return all that a query might run, each with the name that some code must use to run it."""
    always_run = [*outline.code, *_hooks_with_results(outline)]
    candidates = [("__call__", part) for part in always_run]
    classes = (part for part in dict.fromkeys(outline.code) if isinstance(part, type))
    for base in dict.fromkeys(base for cls in classes for base in cls.__mro__):
        candidates += class_members(base)
    return candidates


def _hooks_with_results(outline: Outline) -> list[FunctionType]:
    """Return the functions of the forward hooks that replace a module's input or output."""
    functions = []
    for hook in outline.forward_hooks():
        function = undecorated_function(getattr(hook, "__func__", hook))
        if function and names_in(function.__code__).gives_a_result:
            functions.append(function)
    return functions
