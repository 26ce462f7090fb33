"""`ioaf run` does nothing that CUDA forbids. The scripts emulate CUDA's rules on a CPU."""

import os
import sys

import pytest
from running import call, ioaf_run

pytestmark = pytest.mark.slow

ATTACK = """
import os
import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(8, 3).eval()
x = torch.rand(16, 8)
y = model(x).argmax(1)


def attack(model, x, y, eps=0.2):
    points = x.clone()
    for _ in range(4):
        loss = nn.functional.cross_entropy(model(points.requires_grad_()), y)
        step = eps / 2 * torch.autograd.grad(loss, points)[0].sign()
        points = (points.detach() + step).clamp(x - eps, x + eps).clamp(0, 1)
    return points


def evaluate():
    print("accuracy", (model(attack(model, x, y)).argmax(1) == y).float().mean().item())
"""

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
    attack(model, x, y)
torch.cuda.is_initialized, torch.cuda.is_current_stream_capturing = answers
"""

FORK = """
from torch.utils.data import DataLoader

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


class Clips(torch.utils.data.Dataset):
    pool = nn.AvgPool1d(2)

    def __len__(self):
        return 3

    def __getitem__(self, index):
        return self.pool(torch.rand(16, 8)).argmax(1)


torch.cuda.default_generators = (Generator(),)
torch.cuda._is_in_bad_fork = lambda: os.getpid() != parent
evaluate()
labels = y.as_subclass(OnGpu)
pending = model(x.as_subclass(OnGpu))
print(len(list(DataLoader(Clips(), num_workers=1, multiprocessing_context="fork"))))
"""


def assert_undisturbed(folder, script):
    """Return what the script prints, which is the same under `ioaf run`."""
    done, report = ioaf_run(folder, "script.py", script=ATTACK + script)
    assert done.returncode == 0, done.stderr
    assert done.stdout == call(folder, sys.executable, "script.py").stdout
    accuracies = [evaluation["accuracy"]["reported"] for evaluation in report["evaluations"]]
    (accuracy,) = filter(None, accuracies)
    assert f"accuracy {accuracy}\n" in done.stdout
    return done.stdout


def test_a_plain_forward_pass_reads_nothing_back(tmp_path):
    assert assert_undisturbed(tmp_path, PLAIN_PASSES).startswith("[]\n")


def test_a_capture_holds_only_the_programs_own_operations(tmp_path):
    assert "aten.addmm" in assert_undisturbed(tmp_path, CAPTURE)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it needs fork")
def test_a_forked_worker_touches_neither_the_generators_nor_the_tensors_of_cuda(tmp_path):
    assert assert_undisturbed(tmp_path, FORK).endswith("\n3\n")
