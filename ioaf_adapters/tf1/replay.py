"""Runs a model's operations in a graph eagerly, one after the other.

To our back end, the model is then a function like any of TensorFlow 2: a tape can differentiate it,
and its obstacles can be opened. It also outlives the program's session, and touches neither that
nor the graph. An imported graph would not do, since a tape cannot differentiate the branches and
loops of TensorFlow 1. Here they become those of Python:

- `Switch` passes its value to one of its two outputs. All that needs the other one is not computed,
  and `Merge` takes the input that has been.
- A loop's `Exit` runs the loop. `Enter` brings a value in, and each `Merge` holds a loop variable.
"""

import hashlib
from collections import ChainMap
from collections.abc import Callable, MutableMapping, Sequence
from functools import partial
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context, execute
from tensorflow.python.ops import script_ops

from ..core.frameworks.tensorflow.graphs import Node, eager_attributes, on_behalf_of, run_node
from . import roles
from .stand_ins import STAND_INS
from .wiring import GraphTensor, Operation, Wiring, inputs_first

_NOT_TAKEN = object()  # This is the value of a tensor in a branch that is not taken.
_SWITCHES = ("Switch", "RefSwitch")

Values = MutableMapping[GraphTensor, Any]


class Unsupported(Exception):
    """We cannot run the model outside its session. The message says why."""


class Replay:
    """Computes the `scores` from the `points`, and from its `further_inputs`.

    Those are the variables and the fed tensors that it needs.
    """

    def __init__(self, points: GraphTensor, scores: GraphTensor, wiring: Wiring) -> None:
        self.points = points
        self._scores = scores
        self._links = wiring.links

        def is_given(tensor: GraphTensor) -> bool:
            is_fed = tensor in wiring.fed and tensor not in wiring.links
            return tensor is points or is_fed or tensor.op.type in roles.VARIABLES

        needed = inputs_first([scores], lambda part: [] if is_given(part) else self._operands(part))
        self.further_inputs = [part for part in needed if is_given(part) and part is not points]
        self.operations = list(dict.fromkeys(part.op for part in needed if not is_given(part)))
        self._nodes = {operation: _node(operation) for operation in self.operations}
        self._constants: Values = {}
        self._orders: dict[tuple[GraphTensor, ...], list[GraphTensor]] = {}

    def __call__(self, points: Any, further_values: Sequence[Any]) -> Any:
        values = dict(zip(self.further_inputs, further_values, strict=True))
        return self._compute([self._scores], values | {self.points: points})[0]

    def digest(self) -> str:
        """Return a digest of the operations, which is the same for each call of one model."""
        hashed = hashlib.sha256()
        for operation in self.operations:
            if operation.type in roles.READS:
                continue
            hashed.update(operation.type.encode())
            for name, value in sorted(operation.node_def.attr.items()):
                if not name.startswith(("_", "seed")):
                    hashed.update(value.SerializeToString(deterministic=True))
        return hashed.hexdigest()[:8]

    def python_functions(self) -> list[Callable[..., Any]]:
        """Return the program's functions that the operations call, as `tf.py_func` has them do."""
        calls = (operation for operation in self.operations if "PyFunc" in operation.type)
        return [script_ops._py_funcs._funcs[call.get_attr("token").decode()] for call in calls]

    def _operands(self, tensor: GraphTensor) -> list[GraphTensor]:
        linked = [self._links[tensor]] if tensor in self._links else []
        return [*tensor.op.inputs, *_guards(tensor.op), *linked]

    def _compute(self, wanted: Sequence[GraphTensor], values: Values) -> list[Any]:
        for tensor in self._order(tuple(wanted), values):
            if tensor in values:
                continue
            if tensor.op.type == "Exit":
                self._run_loop(tensor.op, values)
                continue
            with on_behalf_of(tensor.op):
                if tensor in self._links:
                    values[tensor] = self._linked_value(tensor, values)
                else:
                    outputs = self._outputs(tensor.op, values)
                    values.update(zip(tensor.op.outputs, outputs, strict=False))
        return [values[tensor] for tensor in wanted]

    def _order(self, wanted: tuple[GraphTensor, ...], known: Values) -> list[GraphTensor]:
        """Return the tensors that lead to the wanted ones. The same are `known` each time."""

        def needed(tensor: GraphTensor) -> list[GraphTensor]:
            if tensor in known:
                return []
            return self._entering(tensor.op) if tensor.op.type == "Exit" else self._operands(tensor)

        if wanted not in self._orders:
            self._orders[wanted] = inputs_first(wanted, needed)
        return self._orders[wanted]

    def _linked_value(self, tensor: GraphTensor, values: Values) -> Any:
        """Return what the program feeds. The gradient goes to what the graph would compute."""
        fed = values[self._links[tensor]]
        if not tensor.op.inputs:
            return fed
        approximation = self._outputs(tensor.op, values)[tensor.value_index]
        return tf.stop_gradient(fed) + (approximation - tf.stop_gradient(approximation))

    def _outputs(self, operation: Operation, values: Values) -> Sequence[Any]:
        inputs = [values[tensor] for tensor in operation.inputs]
        if operation.type == "Merge":
            return [next((value for value in inputs if value is not _NOT_TAKEN), _NOT_TAKEN)]
        guards = [values[tensor] for tensor in _guards(operation)]
        if any(value is _NOT_TAKEN for value in (*inputs, *guards)):
            return [_NOT_TAKEN] * len(operation.outputs)
        if operation.type in _SWITCHES:
            value, condition = inputs
            return [_NOT_TAKEN, value] if condition.numpy() else [value, _NOT_TAKEN]
        if operation.type == "Const":
            if operation not in self._constants:
                array = tf.make_ndarray(operation.get_attr("value"))
                self._constants[operation] = tf.constant(array, operation.get_attr("dtype"))
            return [self._constants[operation]]
        return run_node(self._nodes[operation], inputs, partial(_run, operation))

    def _entering(self, exit_operation: Operation) -> list[GraphTensor]:
        """Return the tensors that enter the exit's loop."""
        merge = exit_operation.inputs[0].op.inputs[0].op
        frame = merge.inputs[0].op.get_attr("frame_name")
        entries = (step for step in self.operations if step.type in ("Enter", "RefEnter"))
        return [entry.outputs[0] for entry in entries if entry.get_attr("frame_name") == frame]

    def _run_loop(self, exit_operation: Operation, values: Values) -> None:
        """Run the loop, and give all of its exits their values."""
        condition = exit_operation.inputs[0].op.inputs[1]
        switches = [step for step in condition.consumers() if step in self._nodes]
        variables = [switch.inputs[0] for switch in switches]
        state = [values[variable.op.inputs[0]] for variable in variables]
        while all(value is not _NOT_TAKEN for value in state):
            iteration = ChainMap(dict(zip(variables, state, strict=True)), values)
            if not self._compute([condition], iteration)[0].numpy():
                break
            state = self._compute([variable.op.inputs[1] for variable in variables], iteration)
        for switch, value in zip(switches, state, strict=True):
            for leaving in switch.outputs[0].consumers():
                values[leaving.outputs[0]] = value


def _node(operation: Operation) -> Node:
    outputs = [tensor.name for tensor in operation.outputs]
    return Node(operation.type, [], outputs, eager_attributes(operation.node_def), (), "")


def _guards(operation: Operation) -> list[GraphTensor]:
    """Return the outputs of the `tf.cond` switches that the operation waits for."""
    guards = []
    for awaited in operation.control_inputs:
        if awaited.type == "Identity" and awaited.inputs[0].op.type == "Switch":
            branch = awaited.inputs[0]
            if branch.op.inputs[1].op.type != "LoopCond":
                guards.append(branch)
    return guards


def _run(
    within: Operation, kind: str, outputs: int, inputs: list[Any], attributes: tuple[Any, ...]
) -> Sequence[Any]:
    """Run an operation, which is `within` or a part of its functions, and tell the tapes."""
    by_name = dict(zip(attributes[::2], attributes[1::2], strict=True))
    gradient_type = _gradient_type(within) if kind == within.type else None
    if kind in STAND_INS and not gradient_type:
        return STAND_INS[kind](*inputs, **by_name)
    if "seed2" in by_name or roles.writes(kind):
        raise Unsupported(f"we cannot run the model's operation {kind} outside its session")
    results = execute.execute(kind.encode(), outputs, inputs, attributes, context.context())
    execute.record_gradient(gradient_type or kind, inputs, attributes, results)
    return results


def _gradient_type(operation: Operation) -> str | None:
    """Return the name of the gradient that the program has given the operation, if it has."""
    try:
        return str(operation.get_attr("_gradient_op_type").decode())
    except ValueError:
        return None
