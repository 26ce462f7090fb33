"""Models that are compiled, that run on cuDNN's recurrent kernels, or that are sharded."""

import contextlib

import pytest
import torch
from awkward import built
from drivers import audited, pgd
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import ioaf_adapters as ioaf


@pytest.mark.parametrize("way", ["module", "in place", "function"])
def test_our_queries_compile_nothing(way):
    def compilations(watching):
        torch._dynamo.reset()
        network, x, y = built()
        graphs = []

        def backend(graph, _):
            graphs.append(graph)
            return graph.forward

        options = {"backend": backend, "dynamic": False, "fullgraph": True}
        model = nn.Sequential(network).eval()
        if way == "module":
            model = torch.compile(model, **options)
        elif way == "in place":
            model.compile(**options)
        else:
            model.forward = torch.compile(lambda x: network(x), **options)
        with watching:
            pgd("torchattacks", model, x, y, 0.02, steps=3)
        model(x[:5])
        return len(graphs)

    assert compilations(ioaf.audit(strict=True)) == compilations(contextlib.nullcontext())


class Recurrent(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer
        self.head = nn.Linear(8, 4)

    def forward(self, x):
        return 20 * self.head(self.layer(x - 0.5)[0].mean(1))


class LikeCudnn(TorchDispatchMode):
    """Refuses the backward pass of a recurrent layer in eval mode while cuDNN is switched on."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        is_recurrent = "rnn_layer_backward" in str(operation) or "tanh_backward" in str(operation)
        if is_recurrent and torch.backends.cudnn.enabled:
            raise RuntimeError("cudnn RNN backward can only be called in training mode")
        return operation(*args, **(kwargs or {}))


@pytest.mark.costly_except("LSTM")
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_a_recurrent_model_in_eval_mode_has_a_gradient(kind):
    torch.manual_seed(0)
    model = Recurrent(kind(200, 8, batch_first=True)).eval()
    x = torch.rand(12, 4, 200)
    y = model(x).argmax(1)
    options = {"eps": 0.01, "budget": 200, "progress": False}
    expected = ioaf.repair(model, x, y, **options)
    with LikeCudnn():
        result = ioaf.repair(model, x, y, **options)
        with pytest.raises(RuntimeError, match="training mode"):
            model(x).sum().backward()
    assert torch.equal(result.adversarials, expected.adversarials)
    assert "I1" not in result.report.evaluations[0].triggered


@pytest.fixture
def sharded():
    from torch.distributed.fsdp import fully_shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    model, x, y = built()
    torch.distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (2,))
        fully_shard(model[1], mesh=mesh)
        yield fully_shard(model, mesh=mesh), x, y
    finally:
        torch.distributed.destroy_process_group()


def test_a_sharded_model_is_never_queried_and_the_reason_is_plain(sharded):
    model, x, y = sharded
    gathers = []
    model[1].register_forward_pre_hook(lambda *_: gathers.append(1))
    _, evaluation = audited(lambda: pgd("torchattacks", model, x, y, 0.02, steps=3))
    assert len(gathers) == 3
    assert evaluation["verdict"] == "not_checked" and evaluation["samples"] == len(x)
    assert evaluation["reason"].startswith("the model's weights are sharded")
    with pytest.raises(ValueError, match="sharded over processes"):
        ioaf.repair(model, x, y, eps=0.02, progress=False)
