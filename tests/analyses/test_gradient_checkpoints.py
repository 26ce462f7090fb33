"""Gradient checkpointing changes none of the gradients that we give a model."""

import threading

import awkward
import pytest
import torch
from flawed import Rounding
from torch import nn
from torch.utils import checkpoint as torch_checkpoint
from torch.utils.checkpoint import checkpoint

import ioaf_adapters as ioaf
from ioaf_adapters import mitigations
from ioaf_adapters.attacks.bpda import bpda
from ioaf_adapters.attacks.overriding import overriding
from ioaf_adapters.attacks.soft_relu import soft_relus
from ioaf_adapters.attacks.tracing.obstacles import obstacles
from ioaf_adapters.core import input_gradient

KINDS = ["reentrant", "not reentrant"]
pytestmark = pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")


class Checkpointed(nn.Module):
    def __init__(self, body, kind):
        super().__init__()
        self.body = body
        self.kind = kind
        self.eval()

    def forward(self, x):
        if self.kind is None:
            return self.body(x)
        return checkpoint(self.body, x, use_reentrant=self.kind == "reentrant")


def by_identity(original, x):
    return bpda(original, x)


def with_soft_relus(model, x):
    return mitigations.SoftBackward(model, 0.7)(x)


def with_bpda(model, x):
    with overriding(model.body[0], by_identity):
        return model(x)


def with_both(model, x):
    with soft_relus(0.7):
        return with_bpda(model, x)


def on_logits(model, x):
    with overriding(model.body[0], by_identity):
        return mitigations.Logits(model, "body.1")(x)


def traced(model, x):
    return mitigations.Differentiable(model)(x)


@pytest.fixture
def rounded():
    return nn.Sequential(Rounding(), awkward.network(), nn.Softmax(1))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("change", [with_soft_relus, with_bpda, with_both, on_logits, traced])
def test_a_changed_gradient_is_that_of_the_plain_model(change, kind, rounded):
    def gradient(kind):
        model = Checkpointed(body, kind)
        return input_gradient(lambda points: change(model, points)[:, 0], x)

    body = rounded[1:] if change is with_soft_relus else rounded
    x = torch.rand(8, 3, 4, 4)
    expected = gradient(None)
    assert expected.any()
    torch.testing.assert_close(gradient(kind), expected)


@pytest.mark.parametrize("outer", KINDS)
@pytest.mark.parametrize("inner", KINDS)
@pytest.mark.parametrize("when", ["within", "afterwards"])
@pytest.mark.parametrize("where", ["this thread", "another, as on a GPU"])
def test_nested_checkpoints_are_recomputed_alike_anywhere(where, when, inner, outer, rounded):
    def backward(scores):
        if where == "this thread":
            scores[:, 0].sum().backward()
        else:
            thread = threading.Thread(target=scores[:, 0].sum().backward)
            thread.start()
            thread.join()

    def gradient(outer, inner):
        model = Checkpointed(Checkpointed(rounded, inner), outer)
        points = x.clone().requires_grad_()
        with soft_relus(0.7), overriding(rounded[0], by_identity):
            scores = model(points)
            if when == "within":
                backward(scores)
        if when == "afterwards":
            backward(scores)
        return points.grad

    x = torch.rand(8, 3, 4, 4)
    expected = gradient(None, None)
    assert expected.any()
    torch.testing.assert_close(gradient(outer, inner), expected)


@pytest.mark.parametrize("kind", KINDS)
def test_a_checkpoint_still_saves_memory_and_nothing_of_ours_stays(kind, rounded):
    passes = []
    rounded.register_forward_pre_hook(lambda *_: passes.append(torch.is_grad_enabled()))
    names = dict(vars(torch_checkpoint))
    methods = dict(vars(torch_checkpoint.CheckpointFunction))
    scores = with_both(Checkpointed(rounded, kind), torch.rand(8, 3, 4, 4, requires_grad=True))
    scores.sum().backward()
    assert passes == [True, True]
    assert vars(torch_checkpoint) == names
    assert dict(vars(torch_checkpoint.CheckpointFunction)) == methods
    assert "forward" not in vars(rounded[0])


def test_another_thread_keeps_its_own_checkpoints(rounded):
    def run():
        points = torch.rand(8, 3, 4, 4, requires_grad=True)
        nodes.append(type(Checkpointed(rounded, "reentrant")(points).grad_fn).__name__)

    nodes = []
    with soft_relus(0.7):
        thread = threading.Thread(target=run)
        thread.start()
        thread.join()
    assert nodes == ["CheckpointFunctionBackward"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_checkpoint_is_no_obstacle_and_hides_none(kind, rounded):
    x = torch.rand(8, 3, 4, 4)
    expected = obstacles(Checkpointed(rounded, None), x)
    assert expected
    assert obstacles(Checkpointed(rounded, kind), x) == expected


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_repair_goes_through_a_checkpointed_obstacle(kind, rounded):
    def repaired(kind):
        model = Checkpointed(rounded, kind)
        result = ioaf.repair(model, x, y, eps=0.04, budget=300, progress=False)
        return result.robust_accuracy, [step.action for step in result.steps]

    x = torch.rand(16, 3, 4, 4)
    y = rounded(x).argmax(1)
    accuracy, actions = repaired(None)
    assert accuracy < 1
    assert any("BPDA" in action for action in actions)
    assert repaired(kind) == (accuracy, actions)
