"""Keeps the models that one session has run, and their weights up to date.

A session has its own values of the graph's variables. We read a variable when a model first needs
it, and again after a run has written it. Reading one changes nothing in the session.
"""

from collections import OrderedDict
from collections.abc import Collection, Hashable, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from .model import GraphFunction, TensorFlowGraph, Weight
from .replay import Replay, Unsupported
from .wiring import GraphTensor, Wiring

_MOST_MODELS = 32  # A program may feed its model another setting in each run.


class SessionModels:
    """Holds them without the session itself, which may be freed."""

    def __init__(self) -> None:
        self._weights: dict[GraphTensor, Weight] = {}
        self._outdated: set[GraphTensor] = set()
        self._replays: dict[Hashable, Replay] = {}
        self._models: OrderedDict[Hashable, TensorFlowGraph] = OrderedDict()

    def parameters(self, variables: Collection[GraphTensor]) -> list[Tensor]:
        """Return the parameters that hold any of these variables."""
        return [self._weights[known].parameter for known in self._weights.keys() & variables]

    def note_written(self, variables: Collection[GraphTensor]) -> None:
        self._outdated.update(variables)

    def model(
        self,
        session: Any,
        ends: tuple[GraphTensor, GraphTensor],
        wiring: Wiring,
        feeds: Mapping[GraphTensor, np.ndarray],
        *,
        is_single: bool = False,
    ) -> TensorFlowGraph:
        """Return the model between the `ends`, which are its points and its scores."""
        part = ends, frozenset(wiring.links.items())
        if (part, wiring.fed) not in self._replays:
            self._replays[part, wiring.fed] = Replay(*ends, wiring)
        replay = self._replays[part, wiring.fed]

        settings = {fed: np.array(feeds[fed]) for fed in replay.further_inputs if fed in feeds}
        for fed, value in settings.items():
            if value.ndim:
                raise Unsupported(
                    f"the model is also fed {fed.name}, an array that we cannot supply"
                )
        variables = [tensor for tensor in replay.further_inputs if tensor not in feeds]
        self._read(session, variables)

        key = part, tuple((fed, value.item()) for fed, value in settings.items())
        if key not in self._models:
            weights = {variable: self._weights[variable] for variable in variables}
            self._models[key] = TensorFlowGraph(GraphFunction(replay, weights, settings, is_single))
        self._models.move_to_end(key)
        if len(self._models) > _MOST_MODELS:
            self._models.popitem(last=False)
        return self._models[key]

    def _read(self, session: Any, variables: list[GraphTensor]) -> None:
        up_to_date = self._weights.keys() - self._outdated
        lacking = [variable for variable in variables if variable not in up_to_date]
        if not lacking:
            return
        trainable = {known.name for known in session.graph.get_collection("trainable_variables")}
        values = session.run(list(map(_readable, lacking)))
        for variable, value in zip(lacking, values, strict=True):
            if variable in self._weights:
                self._weights[variable].update(value)
            else:
                self._weights[variable] = Weight(value, is_trainable=variable.name in trainable)
        if not self._outdated.isdisjoint(lacking):
            for model in self._models.values():
                model.forget_expected()
        self._outdated.difference_update(lacking)


def _readable(variable: GraphTensor) -> GraphTensor:
    """Return the tensor that has the variable's value. A resource variable's own is a handle."""
    if variable.op.type != "VarHandleOp":
        return variable
    return variable.graph.get_tensor_by_name(f"{variable.op.name}/Read/ReadVariableOp:0")
