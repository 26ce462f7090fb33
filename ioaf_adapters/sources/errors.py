"""The error for a bad model or bad data, and the ways in which other errors become it."""

import importlib
import os
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType

_MOST_LISTED = 5
_QUOTED_LENGTH = 300
# A line in one of these places is not the user's own.
_FOREIGN_PLACES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    os.path.dirname(os.path.dirname(__file__)),
    "<",
)


class SourceError(ValueError):
    """The model or the data cannot be used. The message says why, and what to do."""


def imported(module: str, *, package: str, purpose: str) -> ModuleType:
    """Import an optional module, or say how to install the package that has it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        if error.name == module.partition(".")[0]:
            raise SourceError(f"{purpose} needs a package: pip install {package}") from None
        raise SourceError(
            f"{module} cannot be imported ({described(error)}). Install what it lacks, or install "
            f"it anew: pip install {package}"
        ) from error


@contextmanager
def explained(failure: str) -> Iterator[None]:
    """Run other people's code, and turn its error into one that begins with `failure`."""
    try:
        yield
    except SourceError:
        raise
    except (Exception, SystemExit) as error:
        raise SourceError(f"{failure}: {described(error)}") from error


def described(error: BaseException) -> str:
    """Return an error in one line, with the last line of the user's own code that led to it."""
    message = " ".join(str(error).split())[:_QUOTED_LENGTH].removesuffix(".")
    text = f"{type(error).__name__}: {message}"
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not frame.filename.startswith(_FOREIGN_PLACES):
            return f"{text} (at {os.path.basename(frame.filename)}:{frame.lineno})"
    return text


def listed(items: Iterable[object]) -> str:
    """Return the first few items for a message, with the number of the others."""
    words = [str(item) for item in items]
    text = ", ".join(words[:_MOST_LISTED])
    if len(words) > _MOST_LISTED:
        text += f" and {len(words) - _MOST_LISTED:,} more"
    return text
