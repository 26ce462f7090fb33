"""Runs and audits programs for TensorFlow 1, under `ioaf run`.

Such a program builds a graph, and then runs parts of it in a session. `old_api` lets it do so on
today's TensorFlow. The other modules turn each run of a session into the events that `handwritten`
and `evaluation` know from PyTorch:

1. While the graph is built, `gradients` and `cleverhans_graphs` note what its tensors are.
2. `hooks` brings each run of a session to `watching`.
3. `passes` finds the model's passes among the run's operations, with `wiring`, `roles` and `links`.
4. The run also fetches their inputs, scores and gradients. `queries` reports those, and
   `cleverhans_runs` the library's attacks.
5. Our own queries go to a `model`, which is a `replay` of its operations outside the session.

We never add an operation to the program's graph, since the seed of a random operation depends on
how many came before it. Nor do we run a random operation in its session, which would shift that
stream. This module is loaded before the program imports TensorFlow or PyTorch, and imports neither.
"""

from functools import partial
from importlib import import_module
from typing import Any

import wrapt

from ..evaluation.session import Watching
from .failures import reported

# Each of our modules installs its hooks once the program has imported the other one.
_HOOKED_MODULES = {"hooks": "tensorflow", "cleverhans_graphs": "cleverhans.attacks.attack"}


def watch_sessions(watching: Watching) -> None:
    """Watch every session of TensorFlow from now on, if the program should ever import that."""
    for ours, theirs in _HOOKED_MODULES.items():
        wrapt.register_post_import_hook(partial(_install, ours, watching), theirs)


def _install(module: str, watching: Watching, imported: Any) -> None:
    with reported(watching):
        import_module(f".{module}", __name__).install(imported, watching)
