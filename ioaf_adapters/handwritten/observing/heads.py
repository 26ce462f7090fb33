"""Follows a module's output until the program uses it as class scores, to find the whole model.

A model may go on outside its modules, as in `image_encoder(x) @ text_embeddings.T`. We call those
further operations its *head*, and need them to query the same model as the program does. `tap`
gives `Heads` each module call and each operation, and gets back a *query*: one whole pass from
inputs to scores.

A module call is *pending* while its output only goes through operations that we can replay on other
inputs. Each value that comes from it has a `Node`, with the `ReplayStep` that replays it. The call
becomes a query at the first of these events:

- A loss or a prediction treats the values as class scores.
- They leave PyTorch, or meet something that belongs to this batch alone, such as its labels.
- The program goes on to a backward pass or to other inputs.

A call that ended with no use as class scores may have given embeddings, whose head comes later. So
the latest such calls are set aside, and become pending again if the program goes on with them.

A call that ends with no scores at all is given to `other_outputs`, with its last module's output.
"""

import operator
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ...core.goals.segmentation import dense_tensors_in
from ...core.references import map_tensors
from ...core.scores import scores_in
from . import class_uses, graphs, task_hints
from .network import INPUTS, ROWS, ReplayStep, substituted
from .operations import TorchOperation
from .query import Backward, Query, Uses

_MOST_OPERATIONS = 48  # A longer computation is no head, but a loop of the program's.
_MOST_SET_ASIDE = 2  # Each call that is set aside keeps its tensors alive.
_MOST_PENDING = 12  # The members of an ensemble are all pending until their scores are added.

_COPIES = {"data", "detach"}  # They are not replayed, since we need the gradient.
_CONVERSIONS = {*_COPIES, "clone", "contiguous", "cpu", "cuda", "double", "float", "to", "type"}
_SQUASHES = {"softmax", "log_softmax", "sigmoid", "log_sigmoid"}
_NEW_VARIABLES = {"requires_grad", "set"}  # An attack may start from a module's output.
_PRODUCTS = {"matmul", "rmatmul", "mm", "linear", "einsum", "cdist"}  # Their constants are weights.


@dataclass(eq=False)
class PendingCall:
    """Holds a pending call. Its `query` still lacks the scores and the steps that lead to them."""

    module: Any
    inputs: Tensor
    query: Query
    has_module: bool = True  # So far it may only have resized the inputs.
    outputs: list[Tensor] = field(default_factory=list)
    latest: "Node | None" = None  # This is the latest value that may be scores.
    announced_shape: torch.Size | None = None  # It has been a query with scores of this shape.
    is_used: bool = False  # The program has computed with its outputs.
    may_classify: bool = True  # Under a stated margin, no output is read as class scores.
    keeps_output: bool = False  # An attack may need its output, if that has no class scores.
    output_step: ReplayStep | None = None  # This replays the output of its last module.
    is_dense: bool = False  # That output may have scores for each pixel.


@dataclass(eq=False)
class Node:
    """Holds a `value` that this `step` has computed from the outputs of these `calls`."""

    step: ReplayStep
    value: Tensor
    calls: list[PendingCall]
    depth: int = 0  # It takes so many operations after the first module.
    name: str = ""  # This is the name of the step's operation.
    source: "Node | None" = None  # The value is a function of this one's alone, entry by entry.
    copy: Tensor | None = None  # The value was this before a later pass.

    @property
    def has_score_shape(self) -> bool:
        """This is true if it has a score for each class, or the one that a module returned."""
        rows = len(self.calls[0].inputs)
        if not self.calls[0].has_module or not self.calls[0].may_classify:
            return False
        if self.value.ndim == 2 and self.value.shape[1] > 1:
            return len(self.value) == rows
        outputs = self.calls[0].outputs
        return self.value.numel() == rows and any(out.numel() == rows for out in outputs)

    def unsquashed(self, *, keeps_softmax: bool) -> "Node":
        """Return the logits, if these are their probabilities or a converted copy.

        Cross-entropy on probabilities is a fault of the attack, so there the model `keeps_softmax`.
        """
        node = self
        while node.name in _CONVERSIONS and node.source:
            node = node.source
        if keeps_softmax and node.name == "softmax":
            return node
        logits = node
        while node.source:
            if node.name in _SQUASHES:
                logits = node.source.unsquashed(keeps_softmax=False)
            node = node.source
        return logits


Announce = Callable[[Node, Sequence[Tensor]], None]
"""This callback is given a query's scores, and all tensors that come from the same calls."""


class Heads:
    """Follows one thread's pending calls, and announces each one that becomes a query."""

    def __init__(self, announce: Announce, on_other: Callable[[PendingCall], None]) -> None:
        self.nodes: dict[int, Node] = {}  # They are keyed by the ids of their values.
        self._pending: list[PendingCall] = []
        self._set_aside: deque[dict[int, Node]] = deque()
        self._announce = announce
        self._on_other = on_other

    def follows(self, tensors: Sequence[Tensor]) -> bool:
        """Return whether a tensor comes from a pending call. One that was set aside resumes."""
        if any(id(tensor) in self.nodes for tensor in tensors):
            return True
        for nodes in self._set_aside:
            node = next((nodes[id(tensor)] for tensor in tensors if id(tensor) in nodes), None)
            if node and not node.calls[0].query.backward.happened:
                self._set_aside.remove(nodes)
                self.nodes |= nodes
                for call in node.calls:
                    call.query = replace(
                        call.query, uses=Uses(), backward=Backward(call.query.route)
                    )
                    self._pending.append(call)
                return True
        return False

    def flush(self) -> None:
        """End all pending calls, since the program has gone on to something else."""
        while self._pending:
            self._settle(self._pending[0])

    def forget(self) -> None:
        """Drop all calls without announcing them."""
        self._pending.clear()
        self._set_aside.clear()
        self.nodes.clear()

    def copy_scores(self) -> None:
        """Copy what may be scores, before another pass. A CUDA graph would overwrite them."""
        nodes = list(self.nodes.values())
        for node in nodes:
            if node.copy is None and node.has_score_shape:
                with graphs.outside_transforms():
                    node.copy = graphs.plain_values(node.value).clone()
                if node.source:
                    nodes.append(node.source)

    def begin(
        self,
        call: PendingCall,
        args: Any,
        kwargs: dict[str, Any],
        output: Any,
        *,
        is_idle: bool = False,
    ) -> None:
        """Take the call of a module, or a resizing, on new inputs.

        While the listener `is_idle`, the inputs of unused calls are not read.
        """

        def with_placeholder(value: Any) -> Any:
            return INPUTS if value is call.inputs else value

        step = _step(call.module, args, kwargs, with_placeholder)
        step = replace(step, is_module=call.has_module)
        call.query.network = replace(call.query.network, steps=[step])
        call.keeps_output = call.query.takes_gradient or not is_idle
        for earlier in list(self._pending):
            if (
                earlier in self._pending
                and call.has_module
                and _is_over(earlier, call, is_idle=is_idle)
            ):
                self._settle(earlier)
        if len(self._pending) >= _MOST_PENDING:
            self._settle(self._pending[0])
        self._pending.append(call)
        self._add_output(step, output, [call], depth=0)

    def continues(self, inputs: Tensor) -> bool:
        """Return whether a module on these inputs is a further part of a pending call's model."""
        is_new_variable = inputs.requires_grad and inputs.is_leaf
        if is_new_variable or not self.follows([inputs]):
            return False
        call = self.nodes[id(inputs)].calls[0]
        return call.has_module or call.inputs.shape != inputs.shape

    def add_module(self, module: Any, inputs: Tensor, args: Any, kwargs: Any, output: Any) -> None:
        """Follow the output of a module that has gone on from a pending call's value."""
        node = self.nodes[id(inputs)]
        node.calls[0].has_module = True
        step = _step(module, args, kwargs, self._replayed)
        self._add_output(replace(step, is_module=True), output, node.calls, node.depth + 1)

    def before(self, operation: TorchOperation, is_scores: Callable[[Tensor], bool]) -> list[Node]:
        """Announce the queries that the operation ends. Otherwise return its pending operands.

        `is_scores` tells the tensors that come from earlier queries.
        """
        nodes = [self.nodes[id(tensor)] for tensor in operation.tensors if id(tensor) in self.nodes]
        if not nodes or class_uses.takes_only_the_shape(operation):
            return []
        if operation.name not in _CONVERSIONS:
            for node in nodes:
                node.calls[0].is_used = True
        if nodes[0].calls[0].is_dense:
            class_uses.note_use_by_pixel(operation, nodes[0].value, nodes[0].calls[0].query.uses)
        if operation.name in _PRODUCTS:
            return self._without_weights(nodes)
        first = nodes[0]
        if operation.name in _NEW_VARIABLES:
            del self.nodes[id(first.value)]
            return []
        if class_uses.picks_the_lowest(operation) and first.has_score_shape and first.depth:
            # These are distances to the classes, so their negatives are the scores.
            negation = ReplayStep(operator.neg, (first.step,))
            first.calls[0].query.uses.as_classes = True
            self._end(Node(negation, -first.value, first.calls))
            return []
        use = class_uses.use_of(operation, first.value)
        if operation.name in _SQUASHES:
            for call in first.calls:
                call.query.uses.as_classes |= use == "classes"
            return nodes
        if use is None and self._can_replay(operation, nodes, is_scores):
            return nodes
        for node in nodes:
            if id(node.value) in self.nodes:
                self._end_at(node, operation, use)
        return []

    def after(self, operation: TorchOperation, nodes: list[Node], result: Any) -> None:
        """Follow the result of an operation that can be replayed."""
        first = nodes[0]
        calls = list(dict.fromkeys(call for node in nodes for call in node.calls))
        rows = len(calls[0].inputs)
        step = first.step
        if operation.name not in _COPIES:
            function, args = _for_any_batch(operation, result, rows)
            kwargs = operation.kwargs if function is operation.function else {}
            step = _step(function, args, kwargs, self._replayed)
            step = replace(step, is_in_place=operation.is_in_place)
        if operation.is_in_place:
            result = operation.args[0]
        depth = max(node.depth for node in nodes) + 1
        for part_step, part in _parts(step, result):
            if part is first.value and not operation.is_in_place:
                continue
            node = Node(part_step, part, calls, depth, operation.name)
            is_by_entry = len(operation.tensors) == 1 and part.shape == first.value.shape
            if is_by_entry and not operation.is_in_place:
                node.source = first
            self._add(node)
        call = calls[0]
        # A segmentation's scores are often resized to the images outside its modules.
        is_resized = operation.name == "interpolate" and call.is_dense and call.may_classify
        if (
            is_resized
            and result.shape[2:] == call.inputs.shape[2:]
            and not call.query.uses.by_pixel
        ):
            _note_output(call, step, result)

    def _add_output(
        self, step: ReplayStep, output: Any, calls: list[PendingCall], depth: int
    ) -> None:
        parts = list(_parts(step, output))
        calls[0].outputs = [part for _, part in parts]
        for part_step, part in parts:
            self._add(Node(part_step, part, calls, depth))
        if not calls[0].has_module:
            return
        _note_output(calls[0], step, output)
        if not calls[0].may_classify:
            return
        try:
            scores = scores_in(output, len(calls[0].inputs))
        except (TypeError, ValueError, IndexError):
            return
        # The whole output is replayed, since a detector may read its other parts.
        node = Node(step, scores, calls, depth)
        calls[0].latest = node
        if scores is not output:
            node = replace(node, step=ReplayStep(scores_in, (step, ROWS)), source=node, name="data")
        self.nodes[id(scores)] = node

    def _add(self, node: Node) -> None:
        self.nodes[id(node.value)] = node
        if node.has_score_shape:
            for call in node.calls:
                call.latest = node

    def _replayed(self, value: Any) -> Any:
        """Return what stands for this argument in a replay: its step, or else the constant."""
        if id(value) in self.nodes:
            return self.nodes[id(value)].step
        return value.detach() if isinstance(value, Tensor) else value

    def _without_weights(self, nodes: list[Node]) -> list[Node]:
        """Return the operands of a product that come from the attacked inputs, and drop the rest.

        In a product of two encoders' outputs, those of the texts or the gallery act as weights.
        """

        def is_attacked(node: Node) -> tuple[bool, int]:
            return node.calls[0].query.takes_gradient, node.calls[0].inputs.ndim

        attacked = max(nodes, key=is_attacked)
        for node in nodes:
            if not _have_same_inputs(node.calls[0], attacked.calls[0]):
                self._remove(node.calls)
        return [node for node in nodes if id(node.value) in self.nodes]

    def _can_replay(
        self, operation: TorchOperation, nodes: list[Node], is_scores: Callable[[Tensor], bool]
    ) -> bool:
        """Return whether the operation would be the same on another batch of inputs."""
        first = nodes[0]
        if first.depth >= _MOST_OPERATIONS or class_uses.selects_rows(operation):
            return False
        if operation.is_in_place and not operation.args:  # `nn.init` passes its tensor by name.
            return False
        if not all(_have_same_inputs(node.calls[0], first.calls[0]) for node in nodes):
            return False
        for tensor in operation.tensors:
            if id(tensor) not in self.nodes:
                is_alike = tensor.shape == first.value.shape
                if class_uses.is_by_row(tensor, first.value) or (is_alike and is_scores(tensor)):
                    return False
        return True

    def _end_at(self, node: Node, operation: TorchOperation, use: class_uses.Use | None) -> None:
        """End the calls behind a node, whose value goes into an operation that is not replayed."""
        for call in node.calls:
            call.query.uses.as_classes |= use == "classes"
            call.query.uses.are_read |= use == "read"
        is_one_logit = (
            use == "classes"
            and node.calls[0].has_module
            and node.calls[0].may_classify
            and node.value.numel() == len(node.calls[0].inputs)
        )
        if node.has_score_shape or is_one_logit:
            self._end(node.unsquashed(keeps_softmax=operation.name == "cross_entropy"))
        for call in node.calls:
            if call in self._pending:
                self._settle(call)

    def _settle(self, call: PendingCall) -> None:
        """End a call at its latest value that may be scores, or forget it if it has none."""
        node = None
        if call.latest:
            node = call.latest.unsquashed(keeps_softmax=False)
        if node and all(member in self._pending for member in node.calls):
            self._end(node)
        else:
            self._remove([call])
            if call.output_step and not call.latest:
                self._on_other(call)

    def _end(self, scores: Node) -> None:
        """Announce a query with these scores, after ending the calls that began before it."""
        position = min(map(self._pending.index, scores.calls))
        earlier = self._pending[:position]
        nodes = self._remove(scores.calls)
        for call in earlier:
            is_detector = call.latest is not None and call.latest.value.shape[1:].numel() == 1
            if is_detector and scores.value.shape[1:].numel() > 1:
                self._remove([call])
            elif call in self._pending:
                self._settle(call)
        first = scores.calls[0]
        as_classes = any(call.query.uses.as_classes for call in scores.calls)
        is_new = first.announced_shape is None
        if is_new or (as_classes and scores.value.shape != first.announced_shape):
            first.announced_shape = scores.value.shape
            self._announce(scores, [node.value for node in nodes.values()])
        holds_idle_graph = scores.value.requires_grad and not first.query.takes_gradient
        if not as_classes and not holds_idle_graph and len(scores.calls) == 1:
            if len(self._set_aside) == _MOST_SET_ASIDE:
                _let_go(self._set_aside.popleft())
            self._set_aside.append(
                {key: node for key, node in nodes.items() if node.calls == [first]}
            )
        else:
            _let_go(nodes)

    def _remove(self, calls: list[PendingCall]) -> dict[int, Node]:
        """Stop following these calls, and return the nodes that came from them."""
        self._pending = [call for call in self._pending if call not in calls]
        keys = [key for key, node in self.nodes.items() if not set(calls).isdisjoint(node.calls)]
        return {key: self.nodes.pop(key) for key in keys}


def _note_output(call: PendingCall, step: ReplayStep, output: Any) -> None:
    """Note what the call has given so far. Keep a copy if a margin or masks may judge it."""
    tensors = dense_tensors_in(output)
    call.output_step = step
    call.is_dense = bool(tensors) and tensors[0].ndim > 2
    query = call.query
    query.uses.hint = query.uses.hint or task_hints.of_output(output)
    query.output = None
    if call.keeps_output and (call.is_dense or not call.may_classify):
        with graphs.outside_transforms():
            query.output = map_tensors(lambda part: graphs.plain_values(part).clone(), output)


def _let_go(nodes: dict[int, Node]) -> None:
    """Break the cycle between each call and its latest node, which keeps tensors alive."""
    for node in nodes.values():
        for call in node.calls:
            if call.announced_shape is not None:
                call.latest = None


def _step(function: Any, args: Any, kwargs: Any, substitute: Callable[[Any], Any]) -> ReplayStep:
    keywords = {name: substituted(value, substitute) for name, value in kwargs.items()}
    return ReplayStep(function, tuple(substituted(value, substitute) for value in args), keywords)


def outputs_in(result: Any) -> list[Tensor]:
    """Return each batch of floating-point values in a module's result."""
    return [part for _, part in _parts(ReplayStep(bool, ()), result)]


def _parts(step: ReplayStep, result: Any) -> Iterator[tuple[ReplayStep, Tensor]]:
    """Yield each batch of floating-point values in a result, with the step that gives it."""
    if isinstance(result, Tensor):
        if result.ndim and result.is_floating_point():
            yield step, result
    elif isinstance(result, Mapping | tuple | list):
        keys = result if isinstance(result, Mapping) else range(len(result))
        for key in keys:
            yield from _parts(ReplayStep(operator.getitem, (step, key)), result[key])


def _for_any_batch(
    operation: TorchOperation, result: Any, rows: int
) -> tuple[Any, tuple[Any, ...]]:
    """Return the function and the arguments that replay an operation on a batch of any size.

    The size in `view(len(x), -1)` must follow the batch.
    """
    is_reshaping = operation.name in ("view", "view_as", "reshape", "reshape_as")
    if is_reshaping and result.shape[:1] == (rows,) and operation.args:
        return torch.reshape, (operation.args[0], (ROWS, *result.shape[1:]))
    return operation.function, operation.args


def _have_same_inputs(first: PendingCall, second: PendingCall) -> bool:
    if first.inputs is second.inputs:
        return True
    points = first.query.points
    return points.device == second.query.points.device and torch.equal(points, second.query.points)


def _is_over(earlier: PendingCall, later: PendingCall, *, is_idle: bool) -> bool:
    """Return whether a later module call shows that an earlier one has no further head.

    Another module on the same inputs may join an ensemble, and one on texts may feed the head.
    """
    if earlier.module is later.module:
        return True
    takes_gradient = earlier.query.takes_gradient or later.query.takes_gradient
    if is_idle and not earlier.is_used and not takes_gradient:
        return False
    is_same_kind = earlier.inputs.shape[1:] == later.inputs.shape[1:]
    return is_same_kind and not _have_same_inputs(earlier, later)
