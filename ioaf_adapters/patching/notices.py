"""Telling the user something while the program runs."""

import sys
import warnings


def warn(message: str) -> None:
    try:
        warnings.warn(f"ioaf: {message}", RuntimeWarning, stacklevel=2)
    except RuntimeWarning:  # the program turns warnings into errors
        print(f"ioaf: {message}", file=sys.stderr)
