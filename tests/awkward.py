"""Parts that make a model hard to watch. Each wraps a network, and `trace()` shows its state."""

import collections
import io
import itertools
import random
import threading
import types

import numpy as np
import torch
from torch import nn

CLASSES, BATCH = 10, 6
global_generator, global_passes = np.random.default_rng(), 0


def network():
    """On inputs of shape (n, 3, 4, 4)."""
    layers = nn.Flatten(), nn.Linear(48, 24), nn.ReLU(), nn.Linear(24, CLASSES)
    layers[1].weight.data *= 4
    layers[1].bias.data = -layers[1].weight.data.sum(1) / 2
    layers[3].weight.data *= 4
    return nn.Sequential(*layers).eval()


def nudged(scores, by):
    """Scores that show the number, whatever it is."""
    return scores + 0.05 * torch.sin(by * torch.arange(CLASSES)).to(scores)


class Part(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner
        self.prepare()
        self.eval()

    def prepare(self):
        pass

    def trace(self):
        return None


class History(Part):
    def prepare(self):
        self.seen = []

    def forward(self, x):
        self.seen.extend(x.detach())
        return nudged(self.inner(x), len(self.seen))

    def trace(self):
        return [each.tolist() for each in self.seen]


class Hashes(Part):
    """As Blacklight does, it looks for queries that it has met."""

    def prepare(self):
        self.store = types.SimpleNamespace(met=set(), recent=collections.deque(maxlen=9))
        self.counts = collections.defaultdict(int)

    def forward(self, x):
        for row in (x.detach() * 99).long().flatten(1).sum(1).tolist():
            self.counts[row in self.store.met] += 1
            self.store.met.add(row)
            self.store.recent.append(row)
        return nudged(self.inner(x), self.counts[True] + sum(self.store.recent))

    def trace(self):
        return sorted(self.store.met), list(self.store.recent), list(self.counts.items())


class RunningMean(Part):
    def prepare(self):
        self.mean, self.array = torch.zeros(CLASSES), np.zeros(CLASSES, np.float32)

    def forward(self, x):
        scores = self.inner(x)
        self.mean.lerp_(scores.detach().float().mean(0), 0.05)
        self.array += self.mean.numpy() / 99
        return scores - self.mean.clone() - torch.tensor(self.array)

    def trace(self):
        return self.mean.tolist(), self.array.tolist()


class Adaptation(Part):
    """Test-time adaptation, which lowers the entropy by a step of Adam."""

    def prepare(self):
        self.shift = nn.Parameter(torch.zeros(CLASSES))
        self.optimiser = torch.optim.Adam([self.shift], 0.01)

    def forward(self, x):
        scores = self.inner(x)
        with torch.enable_grad():
            shift = self.shift.detach().requires_grad_()
            logs = (scores.detach() + shift).log_softmax(1)
            (self.shift.grad,) = torch.autograd.grad(-(logs.exp() * logs).sum(), shift)
        self.optimiser.step()
        return scores + self.shift.detach().clone()

    def trace(self):
        return {name: it.tolist() for name, it in self.optimiser.state[self.shift].items()}


class Counters(Part):
    """On its class, in a global, a closure, a slot, a thread's own data and an iterator."""

    on_class = 0

    class Slotted:
        __slots__ = ("passes",)

    def prepare(self):
        global global_passes
        global_passes = Counters.on_class = in_closure = 0

        def advance():
            nonlocal in_closure
            in_closure += 1
            return in_closure

        self.advance, self.slotted, self.ticks = advance, self.Slotted(), itertools.count()
        self.local = threading.local()
        self.slotted.passes = self.local.passes = 0

    def forward(self, x):
        return nudged(self.inner(x), sum(self.trace()))

    def trace(self):
        global global_passes
        global_passes += 1
        Counters.on_class += 1
        self.slotted.passes += 1
        self.local.passes += 1
        own = self.advance(), self.slotted.passes, self.local.passes, next(self.ticks)
        return global_passes, Counters.on_class, *own


class Logging(Part):
    def prepare(self):
        self.log, self.sizes = io.StringIO(), []

    def forward(self, x):
        print(len(x), file=self.log)
        self.sizes.append(len(x))
        return self.inner(x)

    def trace(self):
        return self.log.getvalue(), self.sizes


class OwnGenerators(Part):
    on_class = torch.Generator()

    def prepare(self):
        global global_generator
        global_generator, self.python = np.random.default_rng(0), random.Random(0)
        self.on_class.manual_seed(0)

    def forward(self, x):
        noise = torch.rand(x.shape, generator=self.on_class).to(x) + self.python.random()
        return self.inner(x + 0.01 * (noise + global_generator.normal()))

    def trace(self):
        drawn = torch.rand(1, generator=self.on_class).item()
        return drawn, self.python.random(), global_generator.normal()


class GlobalStreams(Part):
    def forward(self, x):
        noise = torch.randn_like(x) + np.random.normal() + random.gauss(0, 1)
        return self.inner(x + 0.01 * noise)


class Bayesian(Part):
    def prepare(self):
        self.bias = nn.Parameter(torch.zeros(CLASSES))

    def forward(self, x):
        self.bias.data = 0.05 * torch.randn_like(self.bias)
        return self.inner(x) + self.bias


class Lazy(Part):
    def prepare(self):
        self.head = nn.LazyLinear(CLASSES)

    def forward(self, x):
        scores = self.inner(x)
        return scores + self.head(scores.float()) / 9


class MixedPrecision(Part):
    def forward(self, x):
        with torch.autocast(x.device.type, torch.bfloat16):
            return self.inner(x).float()


class HalfScores(Part):
    def forward(self, x):
        return self.inner(x).half()


class BatchRounding(Part):
    """Scores that depend a little on the batch size, as under TF32."""

    error = 4e-4

    def forward(self, x):
        classes = torch.arange(1, CLASSES + 1, device=x.device)
        return self.inner(x) * (1 + self.error * torch.sin(12.9898 * len(x) * classes))


class BatchLimit(Part):
    rows = BATCH

    def forward(self, x):
        if len(x) > self.rows:
            raise AssertionError(f"a batch of {len(x)}, where the program sends {self.rows}")
        return self.inner(x)


class SmallMemory(Part):
    """It has room for a backward pass of so many rows."""

    rows = BATCH

    def forward(self, x):
        if x.requires_grad and len(x) > self.rows:
            raise torch.cuda.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return self.inner(x)


STATE = [History, Hashes, RunningMean, Adaptation, Counters]
RANDOMNESS = [OwnGenerators, GlobalStreams, Bayesian]
HARMLESS = [Logging, Lazy, MixedPrecision, HalfScores, BatchRounding, BatchLimit, SmallMemory]


def built(*parts):
    """A model of these parts, innermost first, then three batches' inputs and labels."""
    torch.manual_seed(0)
    model, x = network(), torch.randint(256, (3 * BATCH, 3, 4, 4)) / 255
    y = model(x).argmax(1)
    for part in parts:
        model = part(model)
    return model, x, y


def whole_state(model):
    """All that a program could go on to see. Reading it changes it."""
    return {
        "weights": {name: value.tolist() for name, value in model.state_dict().items()},
        "gradients": [None if it.grad is None else it.grad.tolist() for it in model.parameters()],
        "flags": [(each.training, sorted(vars(each))) for each in model.modules()],
        "parts": [each.trace() for each in model.modules() if isinstance(each, Part)],
        "streams": (torch.rand(1).item(), np.random.normal(), random.gauss(0, 1)),
    }
