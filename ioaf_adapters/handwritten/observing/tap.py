"""Makes whole queries of one thread's module calls and operations, and gives them to a listener.

A *query* is one pass from a model's inputs to its class scores. It may take several modules and
some operations after them, so a module's return does not end it. `queries` sends a `QueryTap` each
module call and each PyTorch operation. The tap runs it unchanged, and shows it to four helpers:

- `Heads` follows a module's output until it is used as class scores, and then announces the query.
- `OtherOutputs` takes the calls that give no class scores.
- `Comparisons` follows those scores to the program's predictions.
- `Projections` keeps the clamps and norms that may show a threat model.

Our own work runs in `_own_work`, where nothing is observed and an error goes to the listener
instead of the program. `QueryTap.run` is called at every operation, so it does such work only after
a cheap test.
"""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from types import FrameType
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ...core import Readout, is_same
from ...core.autocast import current_autocast
from ...core.cuda import is_capturing
from ...core.restoring import restoring
from ...core.scores import is_single
from . import direct_calls, graphs, task_hints
from .comparisons import Comparisons
from .gradients import await_gradient
from .heads import Heads, Node, PendingCall, outputs_in
from .module_kinds import (
    are_scores,
    inputs_among,
    is_encoder,
    is_loss,
    is_weightless,
    only_normalises,
    tensors_among,
)
from .network import Network
from .operations import TorchOperation
from .other_outputs import OtherOutputs
from .postponed import PostponedQueries
from .projections import Projections
from .query import Backward, Query, Uses, moment_of, route_of, user_frames
from .returns import Returns
from .threads import has_drawn, is_always_listening, paused, thread

_single_readouts: Any = WeakIdKeyDictionary()  # Each model with one output has its readout.
_take_integers: Any = WeakIdKeyDictionary()  # These classifiers also take integers.


class Listener(Protocol):
    """Receives a thread's queries. It looks for attacks, or follows one that the user has named."""

    tap: "QueryTap"

    @property
    def is_idle(self) -> bool:
        """This is true while no query can be a step of an attack in progress, or score a result."""

    @property
    def has_margin(self) -> bool:
        """This is true if the user's margin judges every output, so that none has class scores."""

    @property
    def takes_unjudged(self) -> bool:
        """This is true unless a gradient through no class scores belongs to a known attack."""

    def on_query(self, query: Query) -> None:
        """Take a whole query."""

    def on_backward(self, rows: int, inside: object = None) -> None:
        """Note a backward pass. `rows` counts its inputs if it has reached no query, or else is 0.

        `inside` is the module that has run it within its own call, if one has.
        """

    def on_return(self, frame: FrameType, value: Any) -> None:
        """Take the value that one of the program's functions returns, if returns are awaited."""

    def on_captured_backward(self, rows: int) -> None:
        """Note a backward pass to so many inputs within a CUDA graph's capture. Read no tensor."""

    def on_error(self, error: Exception) -> None:
        """Take an error of ours, which must not reach the program."""

    def before_weights_change(self, weights: Iterable[Tensor], stepped: bool = False) -> None:
        """Note that these weights are about to change, by an optimiser if `stepped`."""


class QueryTap:
    """Takes one thread's module calls and operations, and gives its listener whole queries."""

    def __init__(self, listener: Listener) -> None:
        self.returns = Returns(self._on_return)
        self.direct_call: direct_calls.DirectCall | None = None
        self._listener = listener
        self._others = OtherOutputs(self._deliver)
        self._heads = Heads(self._announce, self._others.on_call)
        self._comparisons = Comparisons()
        self._postponed = PostponedQueries(self._comparisons, self._pass_on)
        self._direct_start: PendingCall | None = None
        self._withheld: list[Query] | None = None  # See `_with_integers`.
        self._classified: Tensor | None = None  # These inputs got class scores most recently.
        self._embedded: torch.Size | None = None  # The latest embeddings of tokens had this shape.

    @contextmanager
    def _own_work(self) -> Iterator[None]:
        with paused():
            try:
                yield
            except Exception as error:
                self._heads.forget()
                self._listener.on_error(error)

    def flush(self) -> None:
        """Pass on the calls that are still pending."""
        if self._heads.nodes or self._postponed or self._withheld is not None:
            with restoring(), self._own_work():
                self._heads.flush()
                self._postponed.release()
                self._release()

    def before_backward(self, differentiated: Any) -> None:
        """Pass on the pending calls, before a backward pass that starts from these tensors."""
        self.flush()
        with restoring(), self._own_work():
            # Asking the listener walks the stack, which a classifier's steps need not pay for.
            takes_unjudged = self._others.has_unjudged_call and self._listener.takes_unjudged
            self._others.before_backward(differentiated, takes_unjudged=takes_unjudged)

    def run(self, operation: TorchOperation) -> Any:
        """Run one PyTorch operation of the program, and return its result."""
        heads = self._heads
        pending = []
        if self._postponed and any(map(self._comparisons.is_scores, operation.tensors)):
            with self._own_work():
                self._postponed.release()
        if heads.follows(operation.tensors):
            with self._own_work():
                pending = heads.before(operation, self._comparisons.is_scores)
        result = operation.function(*operation.args, **operation.kwargs)
        noted = self._comparisons.notes.by_id
        if pending:
            with self._own_work():
                heads.after(operation, pending, result)
        elif operation.name == "interpolate" and operation.args[0].ndim == 4:
            self._begin_resizing(operation, result)
        if any(id(tensor) in noted for tensor in operation.tensors):
            with self._own_work():
                self._comparisons.after(operation, result)
        if operation.name in task_hints.BY_OPERATION:
            self._others.hint = task_hints.BY_OPERATION[operation.name]
        if operation.name in Projections.NAMES:
            with self._own_work():
                thread.projections.note(operation, result)
        return result

    def _begin_resizing(self, operation: TorchOperation, result: Any) -> None:
        """Follow resized images, since a model may begin with that outside its modules."""
        with self._own_work():
            inputs = inputs_among(operation.tensors, operation.args)
            if inputs is not None:
                call = replace(_call_of(operation.function, inputs), has_module=False)
                call.may_classify = not self._listener.has_margin
                is_idle = self._listener.is_idle
                self._heads.begin(call, operation.args, operation.kwargs, result, is_idle=is_idle)

    def call(self, model: Any, run: Callable[[], Any], args: Any, kwargs: Any) -> Any:
        """Return `run()`, which calls a module with these arguments. Note it if it is a model."""
        with paused():
            tensors = tensors_among([*args, *kwargs.values()])
            inputs = inputs_among(tensors, args)
            has_integers = not all(tensor.is_floating_point() for tensor in tensors)
            is_of_scores = any(map(self._is_traced, tensors[:1]))
            # A loss or a softmax is such a module. We observe the operations inside it.
            is_transparent = is_of_scores and (has_integers or is_weightless(model))
            if inputs is None and not is_transparent and is_encoder(model, tensors):
                if isinstance(model, nn.Embedding) and tensors:
                    self._embedded = torch.Size([*tensors[0].shape, model.embedding_dim])
                return run()
        if inputs is None or is_transparent:
            return run()
        if has_integers:
            return self._with_integers(model, inputs, run, args, kwargs)
        with paused():
            start = self._start(model, inputs)
            gradients = thread.inner_gradients
            output = run()
        self._finish(model, inputs, start, args, kwargs, output)
        if gradients != thread.inner_gradients:
            with self._own_work(), graphs.outside_transforms():
                self._listener.on_backward(len(inputs), model)
        return output

    def _is_traced(self, tensor: Tensor) -> bool:
        return id(tensor) in self._heads.nodes or self._comparisons.is_scores(tensor)

    def _start(
        self, model: Any, inputs: Tensor, caller: FrameType | None = None
    ) -> PendingCall | None:
        """Copy a module's inputs before it runs. Return None if they are another's output."""
        with self._own_work():
            is_further_part = self._heads.continues(inputs)
            self._heads.copy_scores()
            if not is_further_part:
                return _call_of(model, inputs, caller)
        return None

    def _finish(
        self,
        model: Any,
        inputs: Tensor,
        start: PendingCall | None,
        args: Any,
        kwargs: Any,
        output: Any,
    ) -> None:
        """Begin to follow the output of a module that has run. `start` is what `_start` gave."""
        with self._own_work():
            if start is None:
                if self._heads.continues(inputs):
                    query = self._heads.nodes[id(inputs)].calls[0].query
                    thread.latest_passes.add(model, outputs_in(output), query)
                    self._heads.add_module(model, inputs, args, kwargs, output)
            elif not only_normalises(model, inputs, output) and not vars(model).get("_is_replica"):
                query = start.query
                query.is_on_tokens = "inputs_embeds" in kwargs or inputs.shape == self._embedded
                start.may_classify = not self._listener.has_margin
                if is_always_listening() and not _is_further_step(query):
                    with graphs.outside_transforms():
                        query.drawn = has_drawn()
                thread.latest_passes.add(model, outputs_in(output), query)
                self._heads.begin(start, args, kwargs, output, is_idle=self._listener.is_idle)
                if graphs.is_transformed(inputs) and not inputs.requires_grad:
                    self._heads.flush()  # Its tensors die when `vmap` returns.

    def _with_integers(
        self, model: Any, inputs: Tensor, run: Callable[[], Any], args: Any, kwargs: Any
    ) -> Any:
        """Run a module that is given integers beside its inputs.

        Those may be a classifier's further input, such as lengths or the tokens of texts. Or they
        are labels, and this is an attack or a loss with the model inside it. So the queries within
        are withheld until the module returns, or takes a gradient.
        """
        with paused():
            is_attacked = inputs.requires_grad or graphs.is_transformed(inputs)
            is_attacked = is_attacked or model in _take_integers
            may_classify = is_attacked and self._withheld is None and not is_weightless(model)
        if not may_classify:
            return run()
        self.flush()
        start = self._start(model, inputs)
        within: list[Query] = []
        self._withheld = within
        try:
            output = run()
            with self._own_work():
                is_model = are_scores(output, inputs, self._heads)
                if self._listener.has_margin or task_hints.of_output(output):
                    is_model = not is_loss(output, inputs)
                if self._withheld is within and is_model:
                    self._heads.forget()
                    _take_integers[model] = True
                    self._withheld = None
                    self._finish(model, inputs, start, args, kwargs, output)
            return output
        finally:
            with self._own_work():
                self._release()

    def _release(self) -> None:
        """Give the listener the queries that `_with_integers` has withheld."""
        withheld = self._withheld
        self._withheld = None
        for query in withheld or ():
            with graphs.outside_transforms():
                self._listener.on_query(query)

    def is_inside_a_direct_call(self) -> bool:
        """Return whether the program is inside `model.forward(x)`, which no module hook sees."""
        if self.direct_call is None:
            call = direct_calls.enclosing_call(sys._getframe(3))  # This skips our own three frames.
            if call and self.returns.is_available:
                with paused():
                    if inputs_among(tensors_among(call.args), call.args) is not None:
                        self._direct_start = self._start(
                            call.module, call.args[0], call.frame.f_back
                        )
                        self.direct_call = call
                        self.returns.set_reason("direct call", is_wanted=True)
        return self.direct_call is not None

    def _on_return(self, frame: FrameType, value: Any) -> None:
        call = self.direct_call
        if call is None:
            if not is_capturing():
                self._listener.on_return(frame, value)
        elif frame is call.frame:
            start = self._direct_start
            self._direct_start = None
            self.direct_call = None
            self.returns.set_reason("direct call", is_wanted=False)
            self._finish(call.module, call.args[0], start, call.args, {}, value)

    def _announce(self, node: Node, values: Sequence[Tensor]) -> None:
        """Complete the query whose scores `Heads` has found, and pass it on now or later."""
        call = node.calls[0]
        scores = node.value
        query = call.query
        if query.takes_gradient:
            outputs = [output for member in node.calls for output in member.outputs]
            # Only `ioaf run` follows the backward passes, and empties this set before each.
            reached = thread.reached if is_always_listening() else set()
            await_gradient(query.backward, call.inputs, scores, outputs, reached)
            self._others.note_awaiting(query)
        query.uses.as_classes = any(member.query.uses.as_classes for member in node.calls)
        query.output = None
        query.uses.shape = tuple(scores.shape) or (1,)
        self._comparisons.add_scores(values, query.uses)
        with graphs.outside_transforms():
            query.network = Network(node.step.history(), query.network.autocast)
            if node.copy is None:
                query.scores = graphs.plain_values(scores).clone()
            else:
                query.scores = node.copy
        if self._may_postpone(node):
            self._postponed.add(query)
            return
        self._postponed.release()
        is_intact = node.copy is None and not graphs.is_transformed(scores)
        on_graph = scores if is_intact else None
        self._pass_on(query, on_graph)

    def _may_postpone(self, node: Node) -> bool:
        """Return whether nothing needs this query yet, so that its tensors can stay unread."""
        query = node.calls[0].query
        if query.takes_gradient or any(call.is_used for call in node.calls):
            return False
        if self._withheld is not None or not self._listener.is_idle:
            return False
        if not node.value.requires_grad:
            return True
        # The variables of a function that has returned would keep the graph alive.
        running = {frame for frame, _ in user_frames()}
        return all(frame in running for frame, _ in query.frames)

    def _pass_on(self, query: Query, on_graph: Tensor | None = None) -> None:
        """Give the listener a query. A model with one output gets scores for two classes.

        `on_graph` has the same scores. Its graph shows whether such an output is a probability.
        """
        with graphs.outside_transforms():
            if not is_single(query.scores):
                if query.uses.as_classes:
                    self._classified = query.points
            elif self._classified is not None and is_same(query.points, self._classified):
                return  # This is a detector beside the classifier.
            else:
                readout = _single_readouts.setdefault(
                    query.network.parts[-1], Readout(is_single=True)
                )
                query.network = Network(query.network.steps, query.network.autocast, readout)
                logit = query.scores if on_graph is None else on_graph
                query.scores = readout(logit, len(query.points)).detach()
            self._deliver(query)

    def _deliver(self, query: Query) -> None:
        if self._withheld is None:
            self._listener.on_query(query)
        else:
            self._withheld.append(query)


def _is_further_step(query: Query) -> bool:
    """Return whether the query comes from where a gradient was just taken, and so is no scoring."""
    differentiated = {backward.route for backward in thread.reached}
    return query.takes_gradient and query.route in differentiated


def _call_of(model: Any, inputs: Tensor, caller: FrameType | None = None) -> PendingCall:
    """Return a pending call of the model, with a query that has its inputs and no scores yet."""
    frames = user_frames(caller)
    leaves = []
    if torch.is_grad_enabled():
        leaves = graphs.optimised_leaves(inputs)
    with graphs.outside_transforms():
        points = graphs.plain_values(inputs).clone()  # The program may overwrite its own.
    if leaves and graphs.is_transformed(inputs):
        leaves = [points]
    thread.projections.features = points.shape[1:].numel()
    query = Query(
        network=Network([], current_autocast()),
        points=points,
        scores=points[:0],
        frames=frames,
        leaves=leaves,
        is_grad_enabled=torch.is_grad_enabled(),
        drawn=False,
        moment=moment_of(frames),
        operations=thread.projections.count,
        uses=Uses(),
        backward=Backward(route_of(frames)),
    )
    return PendingCall(model, inputs, query)
