"""Turns the arguments MODEL and DATA of `ioaf evaluate` and `ioaf verify` into a model and batches.

    sources.add_arguments(parser)
    subject = sources.opened(parser.parse_args())
    for x, y in subject.batches(100):
        output = subject.model(x.to(subject.device))

The verifier must share no code with our attacks, so this package imports nothing else of ours.
Importing it does not import torch.
"""

import argparse
from typing import TYPE_CHECKING

from .arguments import add_arguments
from .errors import SourceError
from .functions import function_named

if TYPE_CHECKING:
    from .subject import Subject

__all__ = ["SourceError", "add_arguments", "function_named", "opened"]


def opened(options: argparse.Namespace, *, y_as_stored: bool = False) -> "Subject":
    """Load the model and open the data that the options of `add_arguments` name.

    Labels that are stored as floats, or with shape (n, 1), become integers of shape (n,). A margin
    may take any `y`, so its caller passes `y_as_stored`.

    Raises:
        SourceError: The model or the data is bad, or can be read in several ways.
    """
    from .subject import subject_of  # This imports torch.

    return subject_of(options, y_as_stored=y_as_stored)
