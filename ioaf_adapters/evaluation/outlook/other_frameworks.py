"""Recognises the statements and the frames with which TensorFlow, Keras and JAX train.

`effects` asks whether a statement *descends*, which it does if it

- applies gradients to weights, as `apply_gradients`, `assign_sub` and optax's `apply_updates` do;
- or has JAX take a gradient for weights, since a hand-written update may look like any arithmetic.

An attack does both for its perturbation, so we go by what the program calls the arrays.
"""

import sys
from collections.abc import Iterator
from itertools import dropwhile, takewhile
from types import CodeType, FrameType, FunctionType
from typing import Any

from ...core.bytecode.frames import stack_from
from ...core.bytecode.instructions import parameters_of
from ...core.frameworks.objects import framework_kind_of
from ...core.walker.parts import closure_variables, is_a
from ..steps import is_keras_optimiser
from ..weight_names import ALSO_OF_PERTURBATIONS, names_weights
from .scopes import UNKNOWN, CodeScope, package_of, wrapped_by
from .statements import BytecodeStatement, Chain

_UPDATES = frozenset({"apply_gradients", "apply_updates", "stateless_apply"})
_ASSIGNMENTS = ("assign", "assign_sub", "assign_add")
_TREES_OF_GRADIENTS = frozenset({"grads", "gradients"})
_UPDATES_OF_OPTIMISERS = frozenset({"apply", "minimize"})
_LISTS_OF_WEIGHTS = frozenset({"trainable_variables", "trainable_weights"})
_GRADIENTS = frozenset({"grad", "value_and_grad", "filter_grad", "filter_value_and_grad"})
_PACKAGES_OF_JAX = ("jax", "flax", "equinox")
_SCORING_METHODS = ("evaluate", "test_on_batch")
_CONSTANT_LOADS = ("LOAD_CONST", "LOAD_SMALL_INT")
_KERAS = ("keras", "tf_keras")


def descends(statement: BytecodeStatement, scope: CodeScope) -> bool:
    """Return whether the statement trains weights on the values that it reads."""
    if "tensorflow" not in sys.modules and "jax" not in sys.modules:
        return False
    if _applies_gradients(statement, scope) or _assigns_weights(statement, scope):
        return True
    return any(map(names_weights, _differentiated(statement, scope)))


def is_layer(value: object) -> bool:
    """Return whether this is a layer or a model of Keras, or a module of TensorFlow."""
    cls: type = type(value)
    return framework_kind_of(cls) == "layer"


def scores_with_keras(statement: BytecodeStatement, scope: CodeScope) -> bool:
    """Return whether the statement is like `model.evaluate(points, labels)`."""
    return any(
        chain[-1] in _SCORING_METHODS and len(chain) > 1 and is_layer(scope.value(chain[:-1]))
        for chain in statement.chains
    )


def is_fit_of_keras(frame: FrameType) -> bool:
    return frame.f_code.co_name == "fit" and package_of(frame.f_globals) in _KERAS


def is_keras_fitting() -> bool:
    """Return whether any thread is in Keras' `fit`, which reads its data in further threads."""
    stacks = map(stack_from, sys._current_frames().values())
    return any(is_fit_of_keras(frame) for stack in stacks for frame in stack)


def _applies_gradients(statement: BytecodeStatement, scope: CodeScope) -> bool:
    uses_optimiser = any(
        chain[-1] in _UPDATES_OF_OPTIMISERS and is_keras_optimiser(scope.value(chain[:-1]))
        for chain in statement.chains
        if len(chain) > 1
    )
    names = {*statement.variables, *statement.attributes}
    if "tree_map" in names or {"tree", "map"} <= names:
        return not _TREES_OF_GRADIENTS.isdisjoint(names)
    if not uses_optimiser and _UPDATES.isdisjoint(names):
        return False
    names.difference_update(ALSO_OF_PERTURBATIONS)
    return any(map(names_weights, names)) or _lists_weights(scope)


def _assigns_weights(statement: BytecodeStatement, scope: CodeScope) -> bool:
    """Return whether the statement is like `kernel.assign_sub(rate * gradient)`."""
    for chain in statement.chains:
        if len(chain) > 1 and chain[-1] in _ASSIGNMENTS:
            may_be_counter = chain[-1] == "assign_add"
            return names_weights(chain[-2]) or (_lists_weights(scope) and not may_be_counter)
    return False


def _lists_weights(scope: CodeScope) -> bool:
    return not _LISTS_OF_WEIGHTS.isdisjoint(scope.code.co_names)


def _differentiated(statement: BytecodeStatement, scope: CodeScope) -> Iterator[str]:
    """Yield the name of each parameter for which the statement has JAX take a gradient."""
    for number, chain in enumerate(statement.chains):
        value = scope.value(chain)
        if chain[-1] in _GRADIENTS and _is_of_jax(value, chain):
            constants = _constants_passed_to(chain[-1], statement)
            lambdas = (constant for constant in constants if isinstance(constant, CodeType))
            named = _functions_among(statement.chains[number + 1 :], scope)
            argnums = next(filter(_are_positions, constants), 0)
            yield from _parameters_at(next(lambdas, None) or next(named, None), argnums)
        elif callable(value):
            yield from _differentiated_by(value)


def _is_of_jax(value: Any, chain: Chain) -> bool:
    if value is UNKNOWN:  # The function that we read imports it.
        return chain[0] in _PACKAGES_OF_JAX
    return is_a(value, FunctionType) and str(value.__module__).split(".")[0] in _PACKAGES_OF_JAX


def _constants_passed_to(name: str, statement: BytecodeStatement) -> list[Any]:
    """Return the constants between this name and the next call, such as the 1 in `grad(f, 1)`."""
    from_name = dropwhile(lambda step: step.argument != name, statement.instructions)
    arguments = takewhile(lambda step: step.name != "CALL", from_name)
    return [step.argument for step in arguments if step.name in _CONSTANT_LOADS]


def _are_positions(constant: Any) -> bool:
    numbers = constant if type(constant) is tuple else (constant,)
    return all(type(number) is int for number in numbers)


def _functions_among(chains: list[Chain], scope: CodeScope) -> Iterator[CodeType]:
    """Yield the code of the user's functions that the chains name, even if yet to be defined."""
    for chain in chains:
        for constant in scope.code.co_consts:
            if isinstance(constant, CodeType) and constant.co_name == chain[0]:
                yield constant
        for function in scope.functions_behind(scope.value(chain)):
            yield function.code


def _differentiated_by(value: Any) -> list[str]:
    """Return the names for a function that `jax.grad` has made, even if it was compiled since."""
    for wrapper in wrapped_by(value):
        while is_a(wrapper, FunctionType) and package_of(wrapper.__globals__) == "jax":
            variables = closure_variables(wrapper)
            if "argnums" in variables and "fun" in variables:
                *_, function = wrapped_by(variables["fun"])
                return _parameters_at(getattr(function, "__code__", None), variables["argnums"])
            wrapper = variables.get("value_and_grad_f", variables.get("fun"))
    return []


def _parameters_at(code: CodeType | None, argnums: Any) -> list[str]:
    if code is None:
        return []
    parameters = [name for name in parameters_of(code) if name != "self"]
    positions = [argnums] if isinstance(argnums, int) else argnums
    return [name for position, name in enumerate(parameters) if position in positions]
