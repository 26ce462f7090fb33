"""Tells which tensors of a graph are a model's scores, its inputs and its variables.

Nothing in a graph marks where the model begins and ends, so we go by the types of the operations:

- The *scores* are the last table that only layers, softmaxes and plain arithmetic have made. What
  follows has met the labels, or is a loss.
- The *points* are what the model gets. An attack may step on them directly, or on a perturbation
  that the graph adds to the clean inputs and then clips.

Where the program goes on to score other tensors than we took for the attacked model, and gets other
scores, those become a model of their own (see `runner/scorings.py`).
"""

import re
from collections.abc import Collection

from .wiring import GraphTensor, Operation, Wiring


def _types(names: str) -> frozenset[str]:
    return frozenset(names.split())


LAYERS = _types("MatMul BatchMatMul BatchMatMulV2 Einsum Conv2D Conv3D DepthwiseConv2dNative")
VARIABLES = _types("Variable VariableV2 VarHandleOp")
CROSS_ENTROPIES = _types("SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits")
READS = _types("Identity ReadVariableOp Enter RefEnter")
RESHAPES = _types("Identity Reshape Cast Squeeze ExpandDims")
_CLIPS = _types("Minimum Maximum ClipByValue")
_SUMS = _types("Add AddV2 Sub")
_SCALINGS = _types("Mul RealDiv")
ARITHMETIC = READS | _CLIPS | _SUMS | _SCALINGS | VARIABLES | {"Const", "Placeholder", "Sign"}
# A model may end with these after its last layer.
_HEADS = (
    RESHAPES
    | _SUMS
    | _SCALINGS
    | _types("BiasAdd Softmax Sigmoid StridedSlice Slice Mean AvgPool ConcatV2 Pack AddN")
    | _types("Merge Switch CheckNumerics")
)
_RANDOM = re.compile(r"Random|TruncatedNormal|Multinomial")
_WRITES = re.compile(r"(Resource)?(Sparse)?(Assign|Apply|Scatter(?!Nd$))")


def rank(tensor: GraphTensor) -> int | None:
    return tensor.shape.ndims


def width(tensor: GraphTensor) -> int | None:
    """Return how many values each row has, if the graph says so."""
    count: int | None = tensor.shape[1:].num_elements() if (rank(tensor) or 0) > 1 else None
    return count


def is_random(operation: Operation) -> bool:
    return bool(_RANDOM.search(operation.type))


def has_effect(operation: Operation) -> bool:
    """Return whether running it once more may change the program, as drawing or dequeuing does."""
    return bool(operation.op_def.is_stateful) and operation.type not in VARIABLES | READS


def source_of(tensor: GraphTensor, through: Collection[str]) -> GraphTensor:
    """Return the tensor from which operations of these types have made this one."""
    while tensor.op.type in through:
        tensor = tensor.op.inputs[0]
    return tensor


def variable_of(tensor: GraphTensor) -> GraphTensor | None:
    """Return the variable whose value the tensor is, if it is one's."""
    source = source_of(tensor, READS | {"Switch", "RefSwitch"})
    return source if source.op.type in VARIABLES else None


def writes(kind: str) -> bool:
    """Return whether an operation of this type assigns or updates a variable."""
    return bool(_WRITES.match(kind))


def written_variable(operation: Operation) -> GraphTensor | None:
    """Return the variable that the operation assigns or updates, if any."""
    return variable_of(operation.inputs[0]) if writes(operation.type) else None


def is_table(tensor: GraphTensor) -> bool:
    """Return whether the tensor has a row of several floats for each sample."""
    if not tensor.dtype.is_floating or rank(tensor) != 2:
        return False
    return (tensor.shape.as_list()[1] or 0) > 1


def is_model_output(tensor: GraphTensor, wiring: Wiring) -> bool:
    """Return whether the tensor comes from layers, and has met no labels since."""
    head = wiring.upstream(tensor, stop=lambda part: not _is_in_head(part))
    ends = [part for part in head if not _is_in_head(part) and part.dtype.is_floating]
    for part in head:
        if part.op.type == "Mul" and any(map(_may_be_mask, part.op.inputs)):
            return False
    others = [end for end in ends if end.op.type not in LAYERS]
    return len(others) < len(ends) and all(rank(end) in (0, 1) or _is_bias(end) for end in others)


def _is_in_head(tensor: GraphTensor) -> bool:
    return tensor.dtype.is_floating and tensor.op.type in _HEADS


def _is_bias(tensor: GraphTensor) -> bool:
    return tensor.op.type in VARIABLES and tensor.shape.as_list()[:1] == [1]


def _may_be_mask(factor: GraphTensor) -> bool:
    """Return whether the factor may pick one class of each sample's scores."""
    source = source_of(factor, RESHAPES)
    return rank(factor) != 0 and source.op.type in ("OneHot", "Const", "Placeholder", *VARIABLES)


def scores_in_loss(
    losses: Collection[GraphTensor], inputs: GraphTensor, wiring: Wiring
) -> tuple[list[GraphTensor], bool]:
    """Return the scores through which the losses depend on the inputs, in the graph's order.

    Also return whether they depend on the inputs directly, as through a penalty on the distance.
    """
    path = wiring.between(inputs, *losses)

    def is_scores(tensor: GraphTensor) -> bool:
        return tensor in path and is_table(tensor) and is_model_output(tensor, wiring)

    def is_end(tensor: GraphTensor) -> bool:
        return tensor not in path or not tensor.dtype.is_floating or is_scores(tensor)

    terms = wiring.upstream(*losses, stop=is_end)
    return [tensor for tensor in path if tensor in terms and is_scores(tensor)], inputs in terms


def assembled_points(
    source: GraphTensor, scores: GraphTensor, wiring: Wiring
) -> GraphTensor | None:
    """Return the points that the graph makes from this perturbation and some clean inputs.

    `source` may also be a gradient. Return None if it never meets clean inputs.
    """
    path = wiring.between(source, scores)
    in_model: set[GraphTensor] = set()
    points = None
    scalings_left = 0
    for tensor in path:
        operation = tensor.op.type
        operands = wiring.inputs(tensor) if tensor is not source else []
        if (operation in LAYERS and operands) or not in_model.isdisjoint(operands):
            in_model.add(tensor)
            continue
        others = [operand for operand in operands if operand not in path]
        if operation in _SUMS | _CLIPS and any(is_data(other, tensor, wiring) for other in others):
            points = tensor
        elif any(operand is points for operand in operands):
            if operation in _CLIPS or operation in ("Tanh", "Identity", "StopGradient"):
                points = tensor
                scalings_left = 2 * (operation == "Tanh")  # These map tanh's range to the box.
            elif scalings_left and operation in _SUMS | _SCALINGS:
                points = tensor
                scalings_left -= 1
    return points


def is_data(operand: GraphTensor, like: GraphTensor, wiring: Wiring) -> bool:
    """Return whether the operand may be a batch of clean inputs, and is no mean and no noise."""
    if rank(operand) != rank(like) or not rank(like):
        return False
    rows, *row_shape = operand.shape.as_list()
    like_rows, *like_row_shape = like.shape.as_list()
    if row_shape != like_row_shape or (rows == 1 and like_rows != 1):
        return False
    return not any(is_random(tensor.op) for tensor in wiring.upstream(operand))
