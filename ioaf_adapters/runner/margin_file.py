"""Finds the function that `ioaf run --margin FILE:FUNC` names.

The file may be the script itself, a module that the program imports, or a file of its own. So we
look for the function only when the first output is to be judged. By then the program has defined
it, and has set PyTorch up in its own way. We run the file ourselves only if the program has not.
"""

import inspect
import os
import runpy
from collections.abc import Callable
from functools import cached_property
from typing import Any

from ..sources.functions import imported_from


class MarginInFile:
    """Acts as the function that is named by a real path, a colon and its name."""

    def __init__(self, named: str) -> None:
        self._path, _, self.__name__ = named.rpartition(":")

    def __call__(self, output: Any, y: Any) -> Any:
        return self._function(output, y)

    @property
    def __signature__(self) -> inspect.Signature:
        """The name of the second parameter tells which variable of the program it gets."""
        return inspect.signature(self._function)

    @cached_property
    def _function(self) -> Callable[[Any, Any], Any]:
        names = self._names_in_file()
        if self.__name__ not in names:
            raise ValueError(
                f"{os.path.basename(self._path)} had not defined {self.__name__} at its top level "
                "when the attack began"
            )
        function: Callable[[Any, Any], Any] = names[self.__name__]
        return function

    def _names_in_file(self) -> dict[str, Any]:
        from ..core import isolated, state_of  # These import torch.

        module = imported_from(self._path)
        if module is not None:
            return vars(module)
        # Importing the file would change the program's `sys.path` and `sys.modules`.
        with isolated(state_of(()), 0):  # The file may draw random numbers, or print.
            return runpy.run_path(self._path)
