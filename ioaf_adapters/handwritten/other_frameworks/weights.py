"""Tells whether a gradient is taken for weights or for inputs, by shapes and names.

Several arrays are weights, unless they all begin with one axis as the parts of a batch do. A single
vector or matrix is a weight if the program calls it one. All else counts as an input, so that a
doubtful gradient is listed and not lost.
"""

import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ...evaluation.weight_names import ALSO_OF_PERTURBATIONS, names_weights

_NOT_THE_PROGRAM = ("ioaf_adapters", "tensorflow", "keras", "tf_keras", "jax")

# For each line that differentiates a single array, this says whether that was a weight.
_by_line: dict[tuple[Any, ...], bool] = {}


def are_inputs(arrays: Sequence[Any], names: Iterable[str], others: Sequence[Any] = ()) -> bool:
    """Return whether a gradient for these arrays is one for inputs.

    `names` are what the arrays are known to be called. `others` are the further arguments of the
    differentiated function.
    """
    shapes = [tuple(array.shape) for array in arrays]
    if not any(shapes):  # There are only scalars, such as a temperature.
        return False
    if len(shapes) > 1:
        is_batch = len({shape[:1] for shape in shapes}) == 1
        return is_batch and not any(map(names_weights, names))
    return len(shapes[0]) > 2 or not _is_named_as_weight(arrays[0], names, others)


def _is_named_as_weight(array: Any, names: Iterable[str], others: Sequence[Any]) -> bool:
    frame = sys._getframe()
    while frame.f_back and str(frame.f_globals.get("__name__")).split(".")[0] in _NOT_THE_PROGRAM:
        frame = frame.f_back
    all_names = list(names)
    line = frame.f_code, frame.f_lineno, *all_names
    if line not in _by_line:
        variables = list(_variables_and_fields(frame.f_globals | dict(frame.f_locals)))
        all_names += [name for name, value in variables if value is array]
        weight_names = set(filter(names_weights, all_names))
        neighbours = [*others, *(value for _, value in variables)]
        if any(_has_same_shape(other, array) for other in neighbours if other is not array):
            weight_names.difference_update(ALSO_OF_PERTURBATIONS)
        _by_line[line] = bool(weight_names)
    return _by_line[line]


def _variables_and_fields(variables: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield each variable with its name, and so the attributes of `self`."""
    yield from variables.items()
    yield from list(getattr(variables.get("self"), "__dict__", {}).items())


def _has_same_shape(value: Any, array: Any) -> bool:
    is_array = hasattr(type(value), "shape")
    return is_array and value.shape == array.shape
