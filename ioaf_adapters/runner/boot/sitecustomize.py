"""Starts watching a child process of `ioaf run`. Python imports this module when the child starts.

Python imports only the first `sitecustomize` on its path, so this one takes its folder off the path
and imports the one that it would otherwise hide.
"""

import importlib.util
import os
import sys


def _hand_over_to_hidden_module() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != here]
    this_module = sys.modules.pop("sitecustomize")
    if importlib.util.find_spec("sitecustomize"):
        importlib.import_module("sitecustomize")
    else:
        sys.modules["sitecustomize"] = this_module  # The import in progress expects to find it.


def _start_watching() -> None:
    # The child may be the Python of another environment, which lacks our package.
    if "IOAF_RUN" in os.environ and importlib.util.find_spec("ioaf_adapters"):
        importlib.import_module("ioaf_adapters.runner.process").start_as_child()


_hand_over_to_hidden_module()
_start_watching()
