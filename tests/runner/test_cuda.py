"""`ioaf run` does nothing that CUDA forbids. The scripts emulate CUDA's rules on a CPU."""

import json
import os

import pytest
from cuda_programs import undisturbed_output

pytestmark = pytest.mark.slow

PLAIN_PASSES = """
from torch.overrides import TorchFunctionMode

READS = "item cpu numpy tolist equal allclose nonzero __bool__ __float__ __int__".split()
reads = []


class Reading(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in READS:
            reads.append(function.__name__)
        return function(*args, **kwargs or {})


binary = nn.Linear(8, 1).eval()
model(x)
with Reading():
    for has_graph in (False, True):
        with torch.set_grad_enabled(has_graph):
            for _ in range(10):
                scores = model(torch.rand(16, 8))
            for _ in range(10):
                model(torch.rand(16, 8))
                binary(torch.rand(16, 8))
print(reads)
evaluate()
"""

CAPTURE = """
from torch.utils._python_dispatch import TorchDispatchMode


class Capturing(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        print(function)
        return function(*args, **kwargs or {})


def step(points):
    scores = model(points)
    nn.functional.cross_entropy(scores, y).backward()
    return (scores.argmax(1) == y).sum()


evaluate()
static = x.clone().requires_grad_()
step(static)
model(x)
answers = torch.cuda.is_initialized, torch.cuda.is_current_stream_capturing
torch.cuda.is_initialized = torch.cuda.is_current_stream_capturing = lambda: True
with Capturing():
    step(static)
    handwritten(model, x, y, 0.2)
torch.cuda.is_initialized, torch.cuda.is_current_stream_capturing = answers
"""

FORK = """
import os

parent = os.getpid()


def refuse_in_a_child():
    if os.getpid() != parent:
        os._exit(3)


class Generator:
    def get_state(self):
        refuse_in_a_child()
        return torch.zeros(16, dtype=torch.uint8)


class OnGpu(torch.Tensor):
    is_cuda = True

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function.__name__ not in ("__get__", "numel", "__len__"):
            refuse_in_a_child()
        return super().__torch_function__(function, types, args, kwargs)


torch.cuda.default_generators = (Generator(),)
torch.cuda._is_in_bad_fork = lambda: os.getpid() != parent
evaluate()
labels = y.as_subclass(OnGpu)
pending = model(x.as_subclass(OnGpu))
load_in_a_fork()
"""


@pytest.mark.costly
def test_a_plain_forward_pass_reads_nothing_back(tmp_path):
    assert undisturbed_output(tmp_path, PLAIN_PASSES).startswith("[]\n")


@pytest.mark.costly
def test_a_capture_holds_only_the_programs_own_operations(tmp_path):
    assert "aten.addmm" in undisturbed_output(tmp_path, CAPTURE)
    evaluations = json.loads((tmp_path / "report.json").read_text())["evaluations"]
    captured = [entry for entry in evaluations if "is captured" in (entry["reason"] or "")]
    assert {entry["attack"] for entry in captured} == {"step", "handwritten"}


@pytest.mark.costly
@pytest.mark.skipif(not hasattr(os, "fork"), reason="it needs fork")
def test_a_forked_worker_touches_neither_the_generators_nor_the_tensors_of_cuda(tmp_path):
    assert undisturbed_output(tmp_path, FORK).endswith("loaded 3\n")
