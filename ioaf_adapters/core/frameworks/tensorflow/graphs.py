"""Runs a compiled function of TensorFlow node by node, so that we see the values inside it.

A function is known by the name under which TensorFlow has registered it. Calls, branches and loops
are run in Python. Every other node is handed to an `Execute`, and counts as an eager operation.
"""

import functools
import graphlib
import itertools
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context, execute
from tensorflow.python.framework import op_def_registry

from ...origins import is_ours
from ..backend import Array
from ..tracing import Frame, Stack, module_in

Execute = Callable[[str, int, list[Array], tuple[Any, ...]], Sequence[Array]]
"""It takes an operation's type, the number of its outputs, its inputs and its attributes."""

_KEPT_PLANS = 128  # A function has one for each batch size, and more for its branches and loops.
_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_BRANCHES = ("If", "StatelessIf", "Case", "StatelessCase")
_LOOPS = ("While", "StatelessWhile")
_OLD_CONTROL_FLOW = ("Switch", "Merge", "Enter", "RefSwitch", "RefEnter")
_READS = ("ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape", "Assert")


@dataclass(frozen=True)
class Node:
    """One node of a function, with the names of its inputs and outputs there.

    `custom_gradient` is the name of the gradient that is registered for this node alone, or "".
    """

    type: str
    inputs: list[str]
    outputs: list[str]
    attributes: tuple[Any, ...]
    stack: Stack
    custom_gradient: str

    def attribute(self, name: str) -> Any:
        return self.attributes[2 * self.attributes[::2].index(name) + 1]


@dataclass(frozen=True)
class Plan:
    """A function's nodes in an order in which they can run.

    `is_repeatable` says that a second call would give the same outputs, and change nothing.
    """

    arguments: list[str]
    constants: dict[str, Array]
    nodes: list[Node]
    results: list[str]
    is_repeatable: bool


class _Thread(threading.local):
    def __init__(self) -> None:
        self.running: list[Node | tf.Operation] = []


_thread = _Thread()


class on_behalf_of:
    """Says that the eager operations in this block do the work of this node of a graph."""

    def __init__(self, node: Node | tf.Operation) -> None:
        self._node = node

    def __enter__(self) -> None:
        _thread.running.append(self._node)

    def __exit__(self, *_: object) -> None:
        _thread.running.pop()


def stack_in_graphs() -> Stack:
    """Return the calls that made the node that is being run, and the nodes around it."""
    stack: Stack = ()
    for node in reversed(_thread.running):
        if isinstance(node, Node):
            stack += node.stack
        else:
            frames = [Frame(frame.filename, frame.lineno, frame.name) for frame in node.traceback]
            stack += (Frame("", 0, node.name), *reversed(frames))
    return stack


def custom_gradient_in_graph() -> str:
    """Return the name of the gradient that is registered for the running node alone, or ""."""
    if not _thread.running:
        return ""
    node = _thread.running[-1]
    return node.custom_gradient if isinstance(node, Node) else _custom_gradient(node.node_def)


def run_function(name: str | bytes, inputs: Sequence[Array], execute: Execute) -> list[Array]:
    """Return the outputs of a function that has a plan."""
    plan = plan_of(name)
    assert plan
    values = plan.constants | dict(zip(plan.arguments, inputs, strict=True))
    for node in plan.nodes:
        with on_behalf_of(node):
            outputs = run_node(node, [values[source] for source in node.inputs], execute)
        values.update(zip(node.outputs, outputs or (), strict=True))
    return [values[result] for result in plan.results]


def run_node(node: Node, inputs: list[Array], execute: Execute) -> Sequence[Array]:
    """Return the outputs of one node."""
    if node.type in _CALLS:
        return run_function(node.attribute("f").name, inputs, execute)
    if node.type in _BRANCHES:
        choice = inputs[0].numpy()
        if node.type.endswith("If"):
            branch = node.attribute("then_branch" if choice else "else_branch")
        else:
            branches = node.attribute("branches")
            branch = branches[choice if 0 <= choice < len(branches) else -1]
        return run_function(branch.name, inputs[1:], execute)
    if node.type in _LOOPS:
        while run_function(node.attribute("cond").name, inputs, execute)[0].numpy():
            inputs = run_function(node.attribute("body").name, inputs, execute)
        return inputs
    return execute(node.type, len(node.outputs), inputs, node.attributes)


@functools.lru_cache(maxsize=_KEPT_PLANS)
def plan_of(name: str | bytes) -> Plan | None:
    """Return the plan of a function, or None if it has nodes that cannot run eagerly."""
    definition = context.get_function_def(name)
    nodes = {node.name: node for node in definition.node_def}
    if any(not op_def_registry.get(n.op) or n.op in _OLD_CONTROL_FLOW for n in nodes.values()):
        return None
    results = [definition.ret[output.name] for output in definition.signature.output_arg]
    stacks = _stacks_in(name)
    constants = {}
    planned = []
    is_repeatable = True
    for node in _needed_in_order(nodes, [*results, *definition.control_ret.values()]):
        outputs = _output_names(node)
        if node.op == "Const":
            constants[outputs[0]] = _constant(node.attr["value"].tensor)
            continue
        inner_plans = [plan_of(function.name) for function in _functions_of(node)]
        if not all(inner_plans):
            return None
        is_repeatable &= all(plan and plan.is_repeatable for plan in inner_plans)
        is_repeatable &= bool(inner_plans) or _is_repeatable(node.op)
        inputs = [source for source in node.input if not source.startswith("^")]
        stack = _stack_of(node.name, stacks.get(node.name, []))
        attributes = eager_attributes(node)
        planned.append(Node(node.op, inputs, outputs, attributes, stack, _custom_gradient(node)))
    arguments = [argument.name for argument in definition.signature.input_arg]
    return Plan(arguments, constants, planned, results, is_repeatable)


def _needed_in_order(nodes: dict[str, Any], results: list[str]) -> list[Any]:
    """Return the nodes that these results depend on, each after its inputs."""

    def makers(sources: Iterable[str]) -> list[str]:
        names = (source.lstrip("^").partition(":")[0] for source in sources)
        return [name for name in names if name in nodes]

    needs: dict[str, list[str]] = {}
    waiting = makers(results)
    while waiting:
        name = waiting.pop()
        if name not in needs:
            needs[name] = makers(nodes[name].input)
            waiting += needs[name]
    return [nodes[name] for name in graphlib.TopologicalSorter(needs).static_order()]


def _output_names(node: Any) -> list[str]:
    names = []
    for output in op_def_registry.get(node.op).output_arg:
        count = 1
        if output.number_attr:
            count = node.attr[output.number_attr].i
        elif output.type_list_attr:
            count = len(node.attr[output.type_list_attr].list.type)
        names += [f"{node.name}:{output.name}:{index}" for index in range(count)]
    return names


def _constant(tensor: Any) -> Array:
    return tf.constant(tf.make_ndarray(tensor), tensor.dtype)


def _functions_of(node: Any) -> list[Any]:
    if node.op not in _CALLS + _BRANCHES + _LOOPS:
        return []
    values = node.attr.values()
    singles = [value.func for value in values if value.HasField("func")]
    return singles + [function for value in values for function in value.list.func]


def _is_repeatable(operation: str) -> bool:
    has_state = op_def_registry.get(operation).is_stateful and operation not in _READS
    return not has_state and "PyFunc" not in operation


def eager_attributes(node: Any) -> tuple[Any, ...]:
    """Return the attributes of a `NodeDef` for eager execution: each name, then its value."""
    attributes = []
    for declared in op_def_registry.get(node.op).attr:
        value = node.attr.get(declared.name, declared.default_value)
        kind = declared.type.removeprefix("list(").removesuffix(")")
        field = {"string": "s", "int": "i", "float": "f", "bool": "b"}.get(kind, kind)
        is_list = kind != declared.type
        items = list(getattr(value.list, field)) if is_list else [getattr(value, field)]
        if kind == "shape":
            items = [execute.make_shape(shape, declared.name) for shape in items]
        attributes += [declared.name, items if is_list else items[0]]
    return tuple(attributes)


def _custom_gradient(node: Any) -> str:
    return node.attr["_gradient_op_type"].s.decode() if "_gradient_op_type" in node.attr else ""


def _stacks_in(name: str | bytes) -> dict[str, list[Frame]]:
    """Return the calls that made each node of a function, the outermost first."""
    debug_info = context.context().get_graph_debug_info(name)
    frames = {
        key: Frame(debug_info.files[frame.file_index], frame.line, frame.func)
        for key, frame in debug_info.frames_by_id.items()
    }
    return {
        node: [frames[key] for key in debug_info.traces_by_id[trace].frame_id]
        for node, trace in debug_info.name_to_trace_id.items()
    }


def _stack_of(node: str, frames: list[Frame]) -> Stack:
    """Return a node's stack. The frames around one of ours belong to an earlier call."""
    inner = itertools.takewhile(lambda frame: not is_ours(module_in(frame.file)), reversed(frames))
    return (Frame("", 0, node), *inner)
