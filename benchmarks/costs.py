"""What watching adds where the model costs nothing: `python benchmarks/costs.py [CASE...]`.

The time of one small call, what large data and other threads add to it, the time and memory of a
long run, and the peak memory on a test set.
"""

import functools
import gc
import os
import statistics
import subprocess
import sys
import tempfile
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import timing
import torch
from timing import OPTIONS, drivers, heading, patched, row, timed
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import ioaf_adapters as ioaf

SETTLING_CALLS = 300  # the probes take their samples from the first calls of an evaluation
CALLS_PER_ROUND = 50
FIFTHS = ("first", "second", "third", "fourth", "last")


def small_calls(library):
    """A function that makes so many calls of 3-step PGD, each on one new 8 x 8 image."""
    drivers.seed()
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 8 * 8, 10)).eval().to(OPTIONS.device)
    images = torch.Generator().manual_seed(0)

    def run(count):
        x = (torch.randint(256, (count, 3, 8, 8), generator=images) / 255).to(OPTIONS.device)
        y = nn.functional.linear(x.flatten(1), model[1].weight, model[1].bias).argmax(1)
        for image, label in zip(x.split(1), y.split(1), strict=True):
            drivers.pgd(library, model, image, label, eps=0.01, steps=3)

    return run


def call():
    def added_ms(library, options):
        run, watched = small_calls(library), functools.partial(patched, **options)
        run(1)
        timed(lambda: run(SETTLING_CALLS), watched)
        one_round, rounds = functools.partial(run, CALLS_PER_ROUND), OPTIONS.rounds or 9
        added = [timed(one_round, watched) - timed(one_round) for _ in range(rounds)]
        seen = sum(each.samples for each in ioaf.report().evaluations)
        assert seen == SETTLING_CALLS + rounds * CALLS_PER_ROUND, f"{seen} calls were watched"
        ioaf.reset()
        return 1000 * statistics.median(added) / CALLS_PER_ROUND

    heading("case", "target", *OPTIONS.libraries)
    for name, options in {"the default options": {}, "`fix=False`": {"fix": False}}.items():
        values = {library: added_ms(library, options) for library in OPTIONS.libraries}
        row(f"A one-image call, {name}: ms over the bare attack", 2, values)


class WithData(nn.Module):
    """A small network that holds `data`, and reads one item of it."""

    def __init__(self, data):
        super().__init__()
        self.layer = nn.Linear(3 * 8 * 8, 10)
        self.data_held = data

    def forward(self, x):
        assert self.data_held[0] is not None
        return self.layer(x.flatten(1))


def state():
    """What large data that the model only reads, and an idle thread, add to a call."""

    def added_ms(data):
        drivers.seed()
        model = WithData(data).eval().to(OPTIONS.device)

        def run():
            x = torch.rand(32, 3, 8, 8, device=OPTIONS.device)
            drivers.pgd("torchattacks", model, x, model(x).argmax(1), eps=0.01, steps=10)

        for _ in range(SETTLING_CALLS // 10):
            timed(run, patched)
        added = [timed(run, patched) - timed(run) for _ in range(CALLS_PER_ROUND)]
        ioaf.reset()
        return {"torchattacks": 1000 * statistics.median(added)}

    heading("ms that we add to a call of PGD-10 on 32 samples", "target", "torchattacks")
    row("No data", None, added_ms([0]))
    row("An array of 1 GB", None, added_ms(np.ones(2**28, np.float32)))
    row("A tensor of 1 GB", None, added_ms(torch.ones(2**28)))
    row("A parameter of 1 GB", None, added_ms(nn.Parameter(torch.ones(2**28), False)))
    row("A list of 300,000 records", None, added_ms([{"id": number} for number in range(300_000)]))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int)
        row("No data, beside another thread", None, added_ms([0]))


def resident_mb():
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / 2**20


def fifths(way):
    """One long run, in this process."""
    run, count = small_calls("torchattacks"), OPTIONS.calls // len(FIFTHS)
    if way == "patch_all()":
        ioaf.patch_all(strict=True)
    run(1)
    times, memory = {}, {}
    for fifth in FIFTHS:
        sizes = [len(each) for each in torch.arange(count).split(CALLS_PER_ROUND)]
        times[fifth] = 1000 * sum(timed(functools.partial(run, size)) for size in sizes) / count
        memory[fifth] = resident_mb()
    row(f"{way}: ms a call", None, times)
    row(f"{way}: resident MB", None, memory)


def long():
    """Each row should be flat. Needs Linux, and takes a process for each way of watching."""
    heading(f"{OPTIONS.calls:,} one-image calls of Torchattacks, by fifth", "target", *FIFTHS)
    sys.stdout.flush()
    with tempfile.TemporaryDirectory() as folder:
        ioaf_run = ["-m", "ioaf_adapters", "run", "-o", f"{folder}/report.json"]
        for way, launcher in {"bare": [], "patch_all()": [], "ioaf run": ioaf_run}.items():
            command = [sys.executable, *launcher, __file__, *sys.argv[1:], "--fifths", way]
            if (done := subprocess.run(command, stderr=subprocess.PIPE, text=True)).returncode:
                sys.exit(done.stderr)


class LiveTensors(TorchDispatchMode):
    """`peak` is the most bytes held at once by the tensors that were made inside the block."""

    def __init__(self):
        super().__init__()
        self.known, self.bytes, self.peak = weakref.WeakSet(), 0, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.known.update(self._storages((args, kwargs)))  # a view of one of these takes no more
        result = function(*args, **(kwargs or {}))
        for storage in self._storages(result):
            if storage not in self.known:
                self.known.add(storage)
                self._count(storage.nbytes())
                weakref.finalize(storage, self._count, -storage.nbytes())
        return result

    def _count(self, change):
        self.bytes += change
        self.peak = max(self.peak, self.bytes)

    @staticmethod
    def _storages(tree):
        return [it.untyped_storage() for it in tree_leaves(tree) if isinstance(it, torch.Tensor)]


def memory():
    drivers.seed()
    model = nn.Sequential(nn.AvgPool2d(8), nn.Flatten(), nn.Linear(48, 10)).eval()
    model, x = model.to(OPTIONS.device), torch.randint(256, (2000, 3, 32, 32)) / 255
    x = x.to(OPTIONS.device)
    y = model(x).argmax(1)

    def peak():
        attack = drivers.ensemble(model, x, ["apgd-ce"], eps=0.03, steps=5)
        gc.collect()
        with LiveTensors() as live:
            attack.run_standard_evaluation(x, y, batch_size=50)
        return live.peak / x.nbytes

    bare = peak()
    with ioaf.audit(strict=True) as run:
        watched = peak()
    assert run.report.evaluations[0].samples == len(x)
    heading("case", "target", "autoattack")
    name = f"Peak live tensors on {len(x):,} images, in test sets"
    row(f"{name}: bare", None, {"autoattack": bare})
    row(f"{name}: watched, less bare", 2, {"autoattack": watched - bare})


if __name__ == "__main__":
    parser = timing.parser(__doc__, [call, state, long, memory], drivers.INTEGRATIONS)
    parser.add_argument("--calls", type=int, default=50_000, help="for the case `long`")
    parser.add_argument("--fifths", metavar="NAME", help="be one process of the case `long`")
    timing.start(parser)
    if OPTIONS.fifths:
        fifths(OPTIONS.fifths)
    else:
        for case in OPTIONS.cases:
            globals()[case]()
