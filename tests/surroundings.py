"""What a program does beside its attack: other threads, signal handlers, hooks and compilation.

Each is a context manager that takes the model. It yields the model to attack, and a list that
holds, once the block has ended, all that the program would find of its own work.
"""

import contextlib
import random
import signal
import threading
import types

import numpy as np
import torch
from awkward import Part, nudged
from oracle import Calling
from torch import nn


class Configured(Part):
    """Reads one setting of an object that the rest of the program writes to."""

    def prepare(self):
        self.run = types.SimpleNamespace(temperature=1.0, results=[], latest={}, ticks=0)
        self.run.totals = torch.zeros(2)
        self.run.sums = np.zeros(2)

    def forward(self, x):
        return self.inner(x) / self.run.temperature


def tick(run):
    run.results.append(run.ticks)
    run.latest[run.ticks] = True
    run.totals += 1
    run.sums += 1
    run.ticks += 1


def holds_every_tick(run, ticks):
    sizes = [len(run.results), len(run.latest), run.ticks, int(run.totals[0]), int(run.sums[0])]
    return ticks > 0 and sizes == [ticks] * 5


@contextlib.contextmanager
def in_background(work):
    """Call `work` again and again in another thread. Yields a list of its results."""
    done = threading.Event()
    results = []

    def repeat():
        results.append(work())
        while not done.wait(0.002):
            results.append(work())

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield results
    finally:
        done.set()
        thread.join()


@contextlib.contextmanager
def collecting_thread(model):
    model = Configured(model)
    outcome = []
    with in_background(lambda: tick(model.run)) as calls:
        yield model, outcome
    outcome.append(holds_every_tick(model.run, len(calls)))


@contextlib.contextmanager
def handling(number, handler):
    before = signal.signal(number, handler)
    try:
        yield
    finally:
        assert signal.signal(number, before) is handler


@contextlib.contextmanager
def signal_handler(model):
    """A signal arrives during every pass, the product's too."""
    model = Configured(model)
    sent = []
    outcome = []

    def send(_):
        sent.append(1)
        signal.raise_signal(signal.SIGUSR1)

    with handling(signal.SIGUSR1, lambda *_: tick(model.run)):
        yield Calling(model, send), outcome
    outcome.append(holds_every_tick(model.run, len(sent)))


@contextlib.contextmanager
def collecting_hooks(model):
    layer = next(module for module in model.modules() if isinstance(module, nn.Linear))
    outcome = []
    rows = 0

    def keep_features(module, inputs, output):
        outcome.append(output.detach().float().sum().item())

    def count_and_pass_on(module, inputs):
        nonlocal rows
        rows += len(inputs[0])
        return tuple(inputs)

    def keep_any_input(module, inputs):
        if module is layer:
            outcome.append(len(inputs[0]))

    with (
        layer.register_forward_hook(keep_features),
        layer.register_forward_pre_hook(count_and_pass_on),
        layer.register_full_backward_hook(lambda *_: outcome.append("backward")),
        layer.weight.register_hook(lambda gradient: outcome.append("weight")),
        nn.modules.module.register_module_forward_pre_hook(keep_any_input),
    ):
        yield model, outcome
    outcome.append(rows)


class Compiled(Part):
    def prepare(self):
        self.head = torch.compile(nn.Tanhshrink().forward, backend="eager", dynamic=False)

    def forward(self, x):
        scores = self.inner(x)
        return nudged(scores + 0.01 * self.head(scores), 1)


@contextlib.contextmanager
def compilation(model):
    torch._dynamo.reset()
    outcome = []
    before = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    yield Compiled(model), outcome
    outcome.append(torch._dynamo.utils.counters["stats"]["unique_graphs"] - before)


def draw_from_global_streams():
    return random.random(), np.random.rand(), torch.rand(1).item()


SURROUNDINGS = [collecting_thread, signal_handler, collecting_hooks, compilation]
