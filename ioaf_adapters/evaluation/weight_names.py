"""Knows what programs in TensorFlow and JAX call their weights.

PyTorch marks a weight by its class. In JAX a weight is an array like any other, and in TensorFlow
an attack's perturbation may be a variable too. So there the name is often the only sign of whether
a gradient trains a model or attacks it. A name never gives a figure.
"""

import re

_WEIGHTS = re.compile(
    r"(.*_)?(w|b|weights?|bias(es)?|kernel|embeddings|params?|parameters|theta|coef\w*|variables|vars"
    r"|state)_?\d*|p|model|net|network",
    re.IGNORECASE,
)

ALSO_OF_PERTURBATIONS = ("w", "p")  # Carlini and Wagner call their variable w.


def names_weights(name: str) -> bool:
    """Return whether a variable or a parameter of this name usually holds weights."""
    return bool(_WEIGHTS.fullmatch(name))
