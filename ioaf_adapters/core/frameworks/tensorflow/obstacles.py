"""Shows TensorFlow's operations to a tape, which finds and opens the obstacles among them.

Most eager operations are reported to a callback of their thread. The rest, and every call of a
compiled function, go through `execute.execute`, which we replace while any thread records. A
compiled function is run node by node. If calling it again does no harm, we do that too, since the
compiler may round differently, and the outputs must be the model's own.
"""

import inspect
import threading
from collections.abc import Sequence
from types import FrameType
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context, execute
from tensorflow.python.framework import op_def_registry, ops
from tensorflow.python.util import tf_stack

from ...restoring import restoring
from ..backend import Array
from ..tracing import Frame, Stack, Tape, live_stack
from . import graphs
from .operations import ARRAYS, registered_gradient, step_of


class TensorFlowTape(Tape):
    arrays = ARRAYS

    def __init__(self, inputs: list[Array]) -> None:
        super().__init__(inputs)
        self._first_number = ops.uid()  # TensorFlow numbers its tensors as they are made.
        self._computed: set[int] = set()

    def recording(self) -> restoring:
        return _Recording(self)

    def comes_from_outside(self, array: Array) -> bool:
        is_new = isinstance(array, ops.EagerTensor) and array._id > self._first_number
        return is_new and array._id not in self._computed

    def on_operation(
        self,
        operation: str,
        inputs: Sequence[Array],
        attributes: tuple[Any, ...] | None,
        outputs: Sequence[Array] | None,
        op_name: str | None = None,
        graph: Any = None,
    ) -> None:
        """See an operation that has run, or that has been added to a graph."""
        if graph is not None:
            return
        outputs = list(outputs or ())
        self._computed.update(output._id for output in outputs)
        if not any(list(map(self.follows, inputs))):
            return
        inputs = list(inputs)
        if operation == "Softmax":
            self.logits.append(inputs[0])
        elif operation == "ResourceGather":
            operation = "Gather"
            inputs[0] = tf.raw_ops.ReadVariableOp(resource=inputs[0], dtype=outputs[0].dtype)
        step = step_of(operation, inputs, attributes or (), outputs, self.stack)
        if step:
            if step.stand_in or self.is_locating:
                step.stack = self.stack()
            self.record(step)
        if self.is_locating:
            self._note_gradient(registered_gradient(graphs.custom_gradient_in_graph()), outputs)

    def stack(self) -> Stack:
        # AutoGraph rewrites the body of a `map_fn` even in eager code. It has a map of the lines.
        origins = tf_stack._source_mapper_stacks[threading.get_ident()][-1]
        lines = origins.get_effective_source_map()
        frames = [Frame(*lines.get(frame[:2], frame)) for frame in live_stack()]
        return (*graphs.stack_in_graphs(), *frames)

    def run(
        self, name: str, output_count: int, inputs: list[Array], attributes: tuple[Any, ...]
    ) -> Sequence[Array]:
        """Run an operation or a compiled function, and record what it does."""
        is_function = op_def_registry.get(name) is None
        plan = graphs.plan_of(name) if is_function and any(map(self.follows, inputs)) else None
        if plan:
            self._computed.update(constant._id for constant in plan.constants.values())
            results = graphs.run_function(name, inputs, self.run)
            if not plan.is_repeatable:
                return results
        outputs = execute.quick_execute(name, output_count, inputs, attributes, context.context())
        if plan:
            self._computed.update(output._id for output in outputs)
            self.record_copies(results, outputs)
        else:
            operation = "a graph that cannot run eagerly" if is_function else name
            self.on_operation(operation, inputs, attributes, outputs)
        return outputs

    def on_return(self, frame: FrameType) -> None:
        if frame.f_code.co_name == "_eager_mode_decorator":  # This is `tf.custom_gradient`.
            variables = frame.f_locals
            self._note_gradient(variables.get("grad_fn"), variables.get("flat_result", []))

    def _note_gradient(self, function: Any, outputs: list[Array]) -> None:
        """Note a gradient function, or the user's that `tf.custom_gradient` has wrapped in it."""
        for wrapped in ("tape_grad_fn", "grad_fn"):
            if inspect.isfunction(function):
                function = inspect.getclosurevars(function).nonlocals.get(wrapped, function)
        code = getattr(function, "__code__", None)
        if code:
            self.note_custom_backward(code.co_filename, code.co_firstlineno, outputs)


_tapes: dict[int, TensorFlowTape] = {}  # The key is the thread.
_lock = threading.RLock()
_execute_for_others = execute.quick_execute


def _execute(
    op_name: str | bytes, num_outputs: int, inputs: Any, attrs: Any, ctx: Any, name: Any = None
) -> Sequence[Array]:
    tape = _tapes.get(threading.get_ident())
    if tape:
        return tape.run(tf.compat.as_str(op_name), num_outputs, list(inputs), attrs)
    return _execute_for_others(op_name, num_outputs, inputs, attrs, ctx, name)


class _Recording(restoring):
    """Shows this thread's operations to a tape for the length of a block."""

    def __init__(self, tape: TensorFlowTape) -> None:
        self._tape = tape

    def __enter__(self) -> None:
        global _execute_for_others
        super().__enter__()
        context.context().add_op_callback(self._tape.on_operation)
        with _lock:
            _tapes[threading.get_ident()] = self._tape
            if execute.execute is not _execute:
                _execute_for_others = execute.execute
                execute.execute = _execute

    def restore(self) -> None:
        if self._tape.on_operation in context.context().op_callbacks:
            context.context().remove_op_callback(self._tape.on_operation)
        with _lock:
            _tapes.pop(threading.get_ident(), None)
            if execute.execute is _execute and not _tapes:
                execute.execute = _execute_for_others
