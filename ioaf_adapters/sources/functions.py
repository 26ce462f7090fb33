"""Finds what `file.py:name` or `module:name` names on a command line.

A file is imported as Python would import it from its own folder, so it may import its neighbours.
It runs once, however often it is named, and its block `if __name__ == "__main__"` does not run.
"""

import importlib
import importlib.machinery
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .errors import SourceError, explained, listed


def function_named(text: str) -> Callable[..., Any]:
    """Return the function that `file.py:function` or `module:function` names."""
    function = object_named(text)
    if not callable(function):
        raise SourceError(f"{text} is a {type(function).__name__}, and not a function")
    return function


def object_named(text: str) -> Any:
    """Return whatever `file.py:name` or `module:name` names."""
    place, _, name = text.rpartition(":")
    if not place or not name.isidentifier():
        raise SourceError(f"{text!r} is not file.py:function or module:function")
    with explained(f"{place} failed as it was imported"), _without_our_arguments(place):
        is_module = all(part.isidentifier() for part in place.split("."))
        if place.endswith(".py") or not is_module:
            module = _import_file(place)
        else:
            module = _import_module(place)
    if not hasattr(module, name):
        defined = [
            key
            for key, value in vars(module).items()
            if callable(value) and getattr(value, "__module__", None) == module.__name__
        ]
        raise SourceError(f"{place} has no {name!r}: it defines {listed(defined) or 'no function'}")
    return getattr(module, name)


def imported_from(real_path: str) -> Any:
    """Return the module that this process has imported from the file, or None."""
    for module in list(sys.modules.values()):
        # A lazy module would load itself if it were asked for an attribute.
        names = object.__getattribute__(module, "__dict__") if inspect.ismodule(module) else {}
        file = names.get("__file__")
        if isinstance(file, str) and os.path.realpath(file) == real_path:
            return module
    return None


@contextmanager
def _without_our_arguments(place: str) -> Iterator[None]:
    """A research script often parses its command line as it is imported."""
    arguments = sys.argv
    sys.argv = [place]
    try:
        yield
    finally:
        sys.argv = arguments


def _import_file(file: str) -> Any:
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise SourceError(f"there is no file {file}")
    module = imported_from(str(path))
    if module is not None:
        return module
    _search_first(os.getcwd())
    _search_first(str(path.parent))
    name = path.stem
    while name in sys.modules:  # The file is named like another module, which must stay.
        name += "_"
    loader = importlib.machinery.SourceFileLoader(name, str(path))
    spec: Any = importlib.util.spec_from_file_location(name, path, loader=loader)
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    try:
        loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _import_module(name: str) -> Any:
    _search_first(os.getcwd())  # `python -m` does this, and the command `ioaf` does not.
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise SourceError(f"there is no module {name}, here or among the installed ones") from None


def _search_first(folder: str) -> None:
    if folder not in sys.path:
        sys.path.insert(0, folder)
