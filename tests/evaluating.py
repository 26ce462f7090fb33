"""Runs `ioaf evaluate` on a linear model of digits, whose robust accuracy is known exactly."""

import functools
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from oracle import linear_robust
from subjects import digits_as_bytes, write
from torch import nn

from ioaf_adapters import Report, cli, zoo

# The file "signal.txt" makes the process send itself a signal after so many passes.
LINEAR = """
    import os, pathlib, torch

    class Linear(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(784, 10)
            self.layer.load_state_dict(torch.load("linear.pt"))

        def forward(self, x):
            with open(f"passes-{os.environ.get('RANK', 0)}.txt", "a") as log:
                log.write("g" if x.requires_grad else "")
                passes = log.tell()
            if os.path.exists("signal.txt"):
                number, after = map(int, pathlib.Path("signal.txt").read_text().split())
                if passes >= after:
                    os.remove("signal.txt")
                    os.kill(os.getpid(), number)
            return self.layer(x.flatten(1))

    def detector(scores):
        return scores.abs().amax(1) - 1000
"""
COMMAND = ["evaluate", "exact.py:Linear", "digits.npz", "--device", "cpu", "--budget", "300"]


@functools.cache
def linear_layer():
    """Ridge regression on the training digits."""
    x, y = zoo.mnist("train")
    x = x.flatten(1)
    layer = nn.Linear(784, 10).requires_grad_(False)
    layer.weight[:] = torch.linalg.solve(x.T @ x + 100 * torch.eye(784), x.T @ torch.eye(10)[y]).T
    layer.bias.zero_()
    return layer


def set_up(folder, rows):
    """Write the model, and the test digits with these numbers. Return those as x and y."""
    write(folder / "exact.py", LINEAR)
    torch.save(linear_layer().state_dict(), folder / "linear.pt")
    x, y = (values[list(rows)] for values in digits_as_bytes(1000))
    np.savez(folder / "digits.npz", x=x, y=y)
    return torch.from_numpy(x).float() / 255, torch.from_numpy(y)


def truly_robust(x, y, eps):
    return linear_robust(linear_layer(), x, y, eps).float().tolist()


def evaluate(*arguments, command=COMMAND):
    return cli.main([*command, *map(str, arguments)])


def evaluations(path="ioaf-report.json"):
    return Report.load(path).evaluations


def without_times(evaluation):
    return replace(evaluation, repair=[replace(step, seconds=0) for step in evaluation.repair])


def gradient_passes(rank=0):
    log = Path(f"passes-{rank}.txt")
    return log.stat().st_size if log.exists() else 0
