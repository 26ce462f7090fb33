"""Lets a program for TensorFlow 1 run on today's TensorFlow, under `ioaf run --legacy`.

| module | job |
| --- | --- |
| `detection` | Reads the program's source, to tell whether it was written for TensorFlow 1. |
| `names` | Gives such a program the old API under the name `tensorflow`. |
| `modules` | Answers the imports of modules that have been removed or renamed. |
| `contrib` | Has the parts of `tf.contrib` that live on elsewhere, and names the others. |
| `mnist` | Stands in for `tensorflow.examples.tutorials.mnist.input_data`. |

Nothing happens until the program imports TensorFlow or Keras, and nothing at all for a program that
uses none of the old names.
"""

import importlib.util
import os
import sys
from typing import Any

import wrapt

from . import detection, modules, names


def restore_when_needed() -> None:
    """Decide at the first import of TensorFlow or Keras whether the program gets the old API."""
    sys.meta_path.insert(0, _FirstImport())


class _FirstImport:
    """An import finder that decides before TensorFlow is loaded, since that chooses its Keras."""

    def __init__(self) -> None:
        self._has_decided = False

    def find_spec(self, name: str, *_: Any) -> Any:
        if self._has_decided or name not in ("tensorflow", "keras"):
            return None
        self._has_decided = True
        if not detection.is_for_tensorflow_1(sys._getframe(1)):
            return None
        has_old_keras = importlib.util.find_spec("tf_keras") is not None
        if has_old_keras:
            os.environ["TF_USE_LEGACY_KERAS"] = "1"
        wrapt.register_post_import_hook(names.restore, "tensorflow")
        finder = modules.RemovedModules(has_old_keras=has_old_keras)
        sys.meta_path.insert(0, finder)
        # Python goes on through the list from its present position, and so misses the new finder.
        return finder.find_spec(name)
