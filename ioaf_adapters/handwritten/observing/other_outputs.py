"""Makes queries of the module calls that give no table of class scores.

A *query* is one forward pass of a model. `heads` ends a call here if it found no scores in it. What
becomes of the call depends on what may judge its output:

- Under a stated margin, or where the program uses it as a segmentation's scores, it is a query.
- Any other call that takes a gradient may be a step of an attack with a loss that we do not know,
  or only a further term in the loss of an attack on a classifier. So it waits for the backward
  pass, and becomes a query if no other query awaits that.

Before each backward pass, the queries that await it are also told the loss, and the task that the
loss hints at.
"""

from collections import deque
from collections.abc import Callable
from typing import Any

from torch import Tensor

from . import graphs
from .gradients import await_gradient
from .heads import PendingCall
from .network import Network, flattened
from .query import Backward, Query
from .threads import is_always_listening, thread

_MOST_AWAITING = 16


class OtherOutputs:
    """Serves one `QueryTap`, and gives its queries to `pass_on`."""

    def __init__(self, pass_on: Callable[[Query], None]) -> None:
        self.hint: str | None = None  # An operation since the latest backward pass has shown this.
        self._pass_on = pass_on
        self._awaiting: deque[Backward] = deque(maxlen=_MOST_AWAITING)
        self._unjudged: PendingCall | None = None

    @property
    def has_unjudged_call(self) -> bool:
        """This is true while a call waits for the backward pass to show what it is."""
        return self._unjudged is not None

    def note_awaiting(self, query: Query) -> None:
        """Note a query whose gradient the next backward pass may take."""
        self._awaiting.append(query.backward)

    def on_call(self, call: PendingCall) -> None:
        """Take a call that has ended without class scores."""
        query = call.query
        may_be_judged = query.output is not None
        if may_be_judged and call.may_classify and query.takes_gradient:
            may_be_judged = query.uses.by_pixel
        if may_be_judged:
            self._announce(call)
        elif query.takes_gradient:
            self._unjudged = call

    def before_backward(self, differentiated: Any, *, takes_unjudged: bool) -> None:
        """Take what a backward pass is about to differentiate."""
        call = self._unjudged
        self._unjudged = None
        is_awaited = any(backward.is_pending for backward in self._awaiting)
        if call and takes_unjudged and not is_awaited:
            with graphs.outside_transforms():
                call.query.variable = graphs.plain_values(call.query.leaves[0]).clone()
            self._announce(call)
        if self._awaiting:
            loss = _total_of(differentiated)
            for backward in self._awaiting:
                backward.loss = loss
                backward.hint = self.hint
        self._awaiting.clear()
        self.hint = None

    def _announce(self, call: PendingCall) -> None:
        assert call.output_step is not None
        query = call.query
        query.of_classes = False
        if query.takes_gradient and call.outputs:
            reached = thread.reached if is_always_listening() else set()
            scores = next((part for part in call.outputs if part.requires_grad), call.outputs[0])
            await_gradient(query.backward, call.inputs, scores, call.outputs, reached)
            self.note_awaiting(query)
        with graphs.outside_transforms():
            query.network = Network(call.output_step.history(), query.network.autocast)
            query.scores = query.points.new_zeros(len(query.points), 2)
            self._pass_on(query)


def _total_of(differentiated: Any) -> Tensor | None:
    """Return the loss as one number off the graph, or None if it is no single loss."""
    losses = [value for value in flattened([differentiated]) if isinstance(value, Tensor)]
    if len(losses) != 1 or losses[0].numel() != 1 or graphs.is_transformed(losses[0]):
        return None
    return losses[0].detach().reshape(()).clone()
