"""Makes the user's code draw the same random numbers in every run.

A function may split its data at random, and a Dataset may crop at random. A resumed run, another
rank and the verifier must all get the very same samples.
"""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import wrapt


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global generators of Python, NumPy and PyTorch's CPU, and then restore them."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    torch_state = torch.get_rng_state()
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)


@contextmanager
def seeded_loading() -> Iterator[None]:
    """Seed the code that loads a model or a data set, which may import TensorFlow as it runs."""
    is_loading = True

    def seed_tensorflow(tensorflow: Any) -> None:
        if is_loading:  # The hook cannot be withdrawn.
            tensorflow.random.set_seed(0)

    wrapt.register_post_import_hook(seed_tensorflow, "tensorflow")
    try:
        with seeded(0):
            yield
    finally:
        is_loading = False
        if sys.modules.get("tensorflow"):
            sys.modules["tensorflow"].random.set_seed(None)
