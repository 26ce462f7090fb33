"""Finds what a run of a session does: which passes of a model it makes, and whether it trains.

A *pass* leads from some points to their class scores. We find it from either end:

- The run computes an input gradient. The points are then its inputs, and the scores lie on the way
  to its loss.
- The run fetches scores, or makes predictions or a cross-entropy of them. The points are then the
  results of an attack in the graph, an attack's variable, or the batch that is fed.

All of this depends only on what is fetched and fed, so it is found once for each kind of run.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from . import projections, roles
from .cleverhans_graphs import Generated, attacks_in
from .gradients import InputGradient, gradients_in
from .run import Run
from .wiring import GraphTensor, Operation, Wiring

_IN_A_LOOP = (
    "it takes input gradients inside a loop or a branch of the graph, where we see neither the "
    "steps nor the threat model. Save the results, and give them to ioaf.check_examples"
)
_NO_SCORES = "it takes input gradients of a loss in which we found the class scores of no one model"
_NOT_FOLLOWED = "it takes input gradients in a partial run, or in one that is fed other tensors"
_COMPARISONS = ("Equal", "NotEqual")


@dataclass
class Judgement:
    """Says that the run takes the `top` classes of the `scores`, and compares them with `labels`.

    Without labels, the program gets the scores or the predictions. With them, the outcomes
    `are_summed` if the graph does nothing but add them up.
    """

    scores: GraphTensor
    labels: GraphTensor | None = None
    top: int = 1
    are_summed: bool = False


@dataclass
class Pass:
    """Holds the tensors of one pass. The gradients and `loss_labels` are None if it has none."""

    points: GraphTensor
    scores: GraphTensor
    gradient: GraphTensor | None = None
    score_gradient: GraphTensor | None = None
    loss_labels: GraphTensor | None = None
    has_penalty: bool = False  # The loss also depends on the points directly.
    as_classes: bool = False
    judgements: list[Judgement] = field(default_factory=list)

    def tensors(self) -> list[GraphTensor]:
        """Return the tensors whose values make a query of it."""
        tensors = [self.points, self.scores, self.gradient, self.score_gradient, self.loss_labels]
        for judgement in self.judgements:
            tensors += [judgement.scores, judgement.labels]
        return [tensor for tensor in tensors if tensor is not None]


class RunContents:
    """Holds what one kind of run does.

    Attributes:
        is_training: Whether it computes the gradient of some weights. It then has no `passes`.
        written: The variables that it assigns or updates.
        attacks: The attacks of CleverHans whose results it computes.
        passes: Its passes outside those attacks. The ones with a gradient come first.
        projections: Its operations that may show the threat model of a hand-written attack.
        unfollowed: A reason for each kind of input gradient that belongs to no pass and no attack.
    """

    def __init__(self, run: Run, wiring: Wiring) -> None:
        self.wiring = wiring
        self._graph = run.session.graph
        self._fetches = list(run.fetches)
        self._roots = [*(tensor.op for tensor in run.fetches), *run.targets]
        self.executed = dict.fromkeys(Wiring(frozenset(run.feeds)).executed(self._roots))
        self.written = set(map(roles.written_variable, self.executed)) - {None}
        self.is_training = computes_weight_gradient(self._graph, self.executed)
        self.attacks: list[Generated] = [
            attack for attack in attacks_in(self._graph) if self._computes(attack.result)
        ]
        self.passes: list[Pass] = []
        self.projections: list[projections.GraphProjection] = []
        self.unfollowed: set[str] = set()
        if self.is_training:
            return

        gradients = list(self._own_gradients())
        if not run.is_followed:
            if gradients or self.attacks:
                self.unfollowed.add(_NOT_FOLLOWED)
            self.attacks = []
            return
        if not gradients_in(self._graph).functions.isdisjoint(self._own_functions()):
            self.unfollowed.add(_IN_A_LOOP)
        for gradient in gradients:
            self._add_gradient(gradient)
        # What lies behind a branch or in a loop may not be computed, and cannot be fetched.
        certain = wiring.executed(self._roots, stop=("Merge", "Exit"))
        certain = [operation for operation in certain if not self._is_in_attack(operation)]
        for scores, judgement, loss in self._uses_of_scores(certain):
            self._add_use(scores, judgement, loss)
        attacked = {self._tensor(known.inputs) for known in gradients_in(self._graph).of_inputs}
        self.projections = projections.in_graph(certain, attacked, wiring)

    @property
    def takes_gradient(self) -> bool:
        """This is true if the run computes an input gradient outside CleverHans' attacks."""
        return bool(self.unfollowed) or any(found.gradient is not None for found in self.passes)

    def _tensor(self, name: str) -> GraphTensor:
        return self._graph.get_tensor_by_name(name)

    def _computes(self, name: str) -> bool:
        return self._tensor(name).op in self.executed

    def _is_in_attack(self, operation: Operation) -> bool:
        return any(operation.name in attack.operations for attack in self.attacks)

    def _own_gradients(self) -> Iterator[InputGradient]:
        """Yield the input gradients that the run computes outside CleverHans' attacks."""
        for gradient in gradients_in(self._graph).of_inputs:
            operation = self._tensor(gradient.result).op
            if operation in self.executed and not self._is_in_attack(operation):
                yield gradient

    def _own_functions(self) -> Iterator[str]:
        for operation in self.executed:
            if not self._is_in_attack(operation):
                yield from (value.func.name for value in operation.node_def.attr.values())

    def _add_gradient(self, gradient: InputGradient) -> None:
        wiring = self.wiring
        if not self._graph.is_fetchable(self._tensor(gradient.result).op):
            self.unfollowed.add(_IN_A_LOOP)
            return
        inputs = self._tensor(gradient.inputs)
        losses = list(map(self._tensor, gradient.losses))
        all_scores, has_penalty = roles.scores_in_loss(losses, inputs, wiring)
        if len({self._layers_of(scores, inputs) for scores in all_scores}) != 1:
            self.unfollowed.add(_NO_SCORES)
            return
        scores = _logits_of(all_scores[0])
        points = roles.assembled_points(inputs, scores, wiring)
        points = self._value_of(inputs, scores) if points is None else points
        if any(known.points is points and known.scores is scores for known in self.passes):
            return  # A Jacobian has several gradients for one pass.
        found = Pass(points, scores, has_penalty=has_penalty)
        found.gradient = self._computed(gradient.on_the_way.get(points.name, gradient.result))
        found.score_gradient = self._computed(gradient.on_the_way.get(scores.name))
        # Predictions show class scores even if this run does not make them.
        consumers = _after(scores, {"Softmax", *roles.RESHAPES})
        found.as_classes = any(consumer.type == "ArgMax" for consumer in consumers)
        found.as_classes |= any(tensor.op.type == "OneHot" for tensor in wiring.upstream(*losses))
        if all(tensor in wiring.fed or self._can_fetch(tensor) for tensor in (points, scores)):
            self.passes.append(found)
        else:
            self.unfollowed.add(_NO_SCORES)

    def _layers_of(self, scores: GraphTensor, inputs: GraphTensor) -> frozenset[GraphTensor]:
        """Return the kernels on the way to the scores, which are the same for copies of a model."""
        path = self.wiring.between(inputs, scores)
        kernels = (tensor.op.inputs[1] for tensor in path if tensor.op.type in roles.LAYERS)
        return frozenset(roles.source_of(kernel, roles.READS) for kernel in kernels)

    def _value_of(self, inputs: GraphTensor, scores: GraphTensor) -> GraphTensor:
        """Return the inputs, or if they are a variable, the tensor that first reads that."""
        if inputs.op.type not in roles.VARIABLES:
            return inputs
        _, first_read, *_ = self.wiring.between(inputs, scores)
        return first_read

    def _can_fetch(self, tensor: GraphTensor) -> bool:
        """Return whether fetching the tensor adds nothing that the program may notice."""
        if not self._graph.is_fetchable(tensor.op):
            return False
        further = self.wiring.upstream(tensor, stop=lambda part: part.op in self.executed)
        added = [part for part in further if part.op not in self.executed]
        return not any(roles.has_effect(part.op) or self._is_unfed(part) for part in added)

    def _is_unfed(self, tensor: GraphTensor) -> bool:
        return tensor.op.type == "Placeholder" and tensor not in self.wiring.fed

    def _computed(self, name: str | None) -> GraphTensor | None:
        return self._tensor(name) if name and self._computes(name) else None

    def _uses_of_scores(
        self, operations: list[Operation]
    ) -> Iterator[tuple[GraphTensor, Judgement | None, Operation | None]]:
        """Yield each table that is used as scores, with its judgement or else its cross-entropy."""
        for operation in operations:
            if operation.type in roles.CROSS_ENTROPIES:
                yield _without_reshapes(operation.inputs[0]), None, operation
            elif operation.type in ("ArgMax", "InTopK", "InTopKV2"):
                judgement = self._judgement(operation)
                if judgement:
                    yield judgement.scores, judgement, None
        for tensor in self._fetches:
            if roles.is_table(tensor) and roles.is_model_output(tensor, self.wiring):
                yield tensor, Judgement(tensor), None

    def _judgement(self, operation: Operation) -> Judgement | None:
        """Return what becomes of the predictions, or None if they only serve within the graph."""
        scores = operation.inputs[0]
        outcome = operation.outputs[0]
        if operation.type != "ArgMax":
            top = operation.get_attr("k") if operation.type == "InTopK" else _constant(operation, 2)
            if top is None:
                return None
            return Judgement(scores, operation.inputs[1], top, self._is_summed(outcome))
        if _constant(operation, 1) not in (1, -1):
            return None
        for consumer in self._executed_after(outcome):
            if consumer.type in _COMPARISONS:
                for labels in consumer.inputs:
                    if roles.source_of(labels, roles.RESHAPES) is not outcome:
                        return Judgement(scores, labels, 1, self._is_summed(consumer.outputs[0]))
        return Judgement(scores) if self._is_fetched(outcome) else None

    def _executed_after(self, tensor: GraphTensor) -> list[Operation]:
        return [
            consumer for consumer in _after(tensor, roles.RESHAPES) if consumer in self.executed
        ]

    def _is_fetched(self, tensor: GraphTensor) -> bool:
        return any(roles.source_of(fetch, roles.RESHAPES) is tensor for fetch in self._fetches)

    def _is_summed(self, flags: GraphTensor) -> bool:
        is_reduced = all(after.type in ("Sum", "Mean") for after in self._executed_after(flags))
        return is_reduced and not self._is_fetched(flags)

    def _add_use(
        self, scores: GraphTensor, judgement: Judgement | None, loss: Operation | None
    ) -> None:
        """Add the use to the pass that gives these scores, and first that pass if it is new."""
        if not roles.is_table(scores):
            return
        found = next((known for known in self.passes if self._is_same_table(known, scores)), None)
        if found is None:
            points = self._points_of(scores)
            # A table as wide as the points is their reconstruction.
            if points is None or roles.width(points) == roles.width(scores):
                return
            found = Pass(points, _logits_of(scores))
            self.passes.append(found)
        if judgement:
            found.judgements.append(judgement)
            found.as_classes |= judgement.labels is not None or scores not in self._fetches
        elif loss:
            found.as_classes = True
            labels = self.wiring.upstream(loss.inputs[1])
            if not any(tensor.op.type in roles.LAYERS for tensor in labels):
                found.loss_labels = loss.inputs[1]

    def _is_same_table(self, known: Pass, scores: GraphTensor) -> bool:
        """Return whether the scores are those of the pass, apart from a softmax."""
        through = {"Softmax", *roles.RESHAPES}
        return roles.source_of(known.scores, through) is roles.source_of(scores, through)

    def _points_of(self, scores: GraphTensor) -> GraphTensor | None:
        """Return the points of a pass that takes no gradient."""
        points = self._latest_source(scores)
        if points is None or not (points in self.wiring.fed or self._can_fetch(points)):
            return None
        return points if self._layers_of(scores, points) else None

    def _latest_source(self, scores: GraphTensor) -> GraphTensor | None:
        wiring = self.wiring
        upstream = wiring.upstream(scores)
        for attack in reversed(self.attacks):
            if self._tensor(attack.result) in upstream:
                return self._tensor(attack.result)
        gradients = gradients_in(self._graph).of_inputs
        for gradient in reversed(gradients):
            if self._tensor(gradient.result) in upstream:
                return roles.assembled_points(self._tensor(gradient.result), scores, wiring)
        variables = [roles.variable_of(self._tensor(gradient.inputs)) for gradient in gradients]
        sources = [variable for variable in variables if variable in upstream]
        sources += [
            tensor
            for tensor in upstream
            if tensor in wiring.fed and tensor not in wiring.links and _may_be_batch(tensor)
        ]
        if not sources:
            return None
        points = roles.assembled_points(sources[0], scores, wiring)
        return self._value_of(sources[0], scores) if points is None else points


def computes_weight_gradient(graph: object, executed: Collection[Operation]) -> bool:
    """Return whether any of the operations gives the gradient of a weight."""
    of_weights = gradients_in(graph).of_weights
    return any(tensor.name in of_weights for operation in executed for tensor in operation.outputs)


def _after(tensor: GraphTensor, through: Collection[str]) -> Iterator[Operation]:
    """Yield the operations that use the tensor, after any number of those of these types."""
    for consumer in tensor.consumers():
        if consumer.type in through:
            yield from _after(consumer.outputs[0], through)
        else:
            yield consumer


def _without_reshapes(scores: GraphTensor) -> GraphTensor:
    while scores.op.type in roles.RESHAPES and roles.is_table(scores.op.inputs[0]):
        scores = scores.op.inputs[0]
    return scores


def _logits_of(scores: GraphTensor) -> GraphTensor:
    """Go back through a softmax, unless the program mistakes its probabilities for logits."""
    scores = _without_reshapes(scores)
    users = {operation.type for operation in _after(scores, roles.RESHAPES)}
    source = scores.op
    if source.type in ("Add", "AddV2") and roles.rank(source.inputs[1]) == 0:
        source = source.inputs[0].op  # A small number keeps the logarithm finite.
    if source.type == "Softmax" and users.isdisjoint(roles.CROSS_ENTROPIES):
        return _without_reshapes(source.inputs[0])
    return scores


def _constant(operation: Operation, position: int) -> int | None:
    """Return the integer that the operation has as this input, if that is a constant."""
    source = operation.inputs[position].op
    if source.type != "Const":
        return None
    value = source.get_attr("value")
    return next(iter([*value.int_val, *value.int64_val]), 0)


def _may_be_batch(tensor: GraphTensor) -> bool:
    return tensor.dtype.is_floating and (roles.rank(tensor) or 0) > 1
