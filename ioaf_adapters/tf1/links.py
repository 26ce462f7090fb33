"""Joins the parts of a model that a program runs one after the other.

A program may run its defence by itself, and feed the output to the classifier:

    encoded = sess.run(defence, {image: x})
    sess.run(predictions, {classifier_input: encoded})

The model is then both parts. So we remember the outputs of the latest run that had no pass of a
model. If the next run is fed one of them unchanged, a *link* leads from the fed tensor to the
fetched one, and the earlier run's feeds count as this one's.

To differentiate such a defence, an attack feeds its output in the place of a smooth approximation
(BPDA, by Athalye, Carlini and Wagner). That is a link as well.
"""

from dataclasses import dataclass, field

import numpy as np

from . import roles
from .run import Run
from .wiring import GraphTensor, Wiring


@dataclass
class EarlierRun:
    """Holds the `outputs` of a run that may be a defence's, and its `feeds`. All are copies."""

    outputs: dict[GraphTensor, np.ndarray] = field(default_factory=dict)
    feeds: dict[GraphTensor, np.ndarray] = field(default_factory=dict)

    def links_into(self, run: Run, *, takes_gradient: bool) -> dict[GraphTensor, GraphTensor]:
        """Return the links from the tensors that the run is fed to our outputs.

        A gradient ends at a placeholder, so a run that takes one gets no link from those.
        """
        links: dict[GraphTensor, GraphTensor] = {}
        if not self.feeds.keys().isdisjoint(run.feeds):
            return links
        for fed, value in run.feeds.items():
            if takes_gradient and not fed.op.inputs:
                continue
            for fetched, output in self.outputs.items():
                if np.array_equal(value, output) and fed not in Wiring().upstream(fetched):
                    links[fed] = fetched
        return links


def may_be_defence(fetched: GraphTensor, wiring: Wiring) -> bool:
    """Return whether the tensor is a batch that has been changed by more than an attack's step."""
    if not fetched.dtype.is_floating or (roles.rank(fetched) or 0) < 2:
        return False
    return any(tensor.op.type not in roles.ARITHMETIC for tensor in wiring.upstream(fetched))
