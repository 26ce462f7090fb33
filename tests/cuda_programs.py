"""Parts of the programs that test CUDA's rules, both in emulation and on a GPU."""

import inspect
import sys

import torch
from running import call, ioaf_run
from torch import nn


def handwritten(model, x, y, eps):
    points = x.clone()
    for _ in range(5):
        scores = model(points.requires_grad_())
        (gradient,) = torch.autograd.grad(nn.functional.cross_entropy(scores, y), points)
        points = points.detach() + eps / 3 * gradient.sign()
        points = points.clamp(x - eps, x + eps).clamp(0, 1)
    return points


class Clips(torch.utils.data.Dataset):
    """Calls a module for each item, as a data set that resamples sound does."""

    pool = nn.AvgPool1d(2)

    def __len__(self):
        return 3

    def __getitem__(self, index):
        return self.pool(torch.rand(16, 8)).argmax(1)


START = f"""
import sys
import torch
from torch import nn

{inspect.getsource(handwritten)}
{inspect.getsource(Clips)}
torch.manual_seed(0)
model = nn.Linear(8, 3).to(sys.argv[1]).eval()
x = torch.rand(16, 8).to(sys.argv[1])
y = model(x).argmax(1)


def evaluate():
    points = handwritten(model, x, y, 0.2)
    print("accuracy", (model(points).argmax(1) == y).float().mean().item())


def load_in_a_fork():
    loader = torch.utils.data.DataLoader(Clips(), num_workers=1, multiprocessing_context="fork")
    print("loaded", len(list(loader)))
"""


def undisturbed_output(folder, script, device="cpu"):
    """Return what `START` and the script print, and check that `ioaf run` changes none of it."""
    done, report = ioaf_run(folder, "script.py", device, script=START + script)
    assert done.returncode == 0, done.stderr
    assert done.stdout == call(folder, sys.executable, "script.py", device).stdout
    accuracies = [evaluation["accuracy"]["reported"] for evaluation in report["evaluations"]]
    (accuracy,) = [accuracy for accuracy in accuracies if accuracy is not None]
    assert f"accuracy {accuracy}\n" in done.stdout
    return done.stdout
