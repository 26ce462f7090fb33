"""Measures what watching adds to a model that costs nothing: `python benchmarks/costs.py [CASE]`.

- `call` times one small call in each library.
- `handwritten` times one small call of a hand-written attack, under `audit` and under `ioaf run`.
- `state` times a call on a model that holds large data, and beside another thread.
- `long` follows the time and the memory of many calls. It needs Linux.
- `memory` finds the peak memory of an attack on a test set.
"""

import argparse
import functools
import gc
import json
import os
import statistics
import subprocess
import sys
import tempfile
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import record
import timing
import torch
from timing import OPTIONS, drivers, patched, timed
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import ioaf_adapters as ioaf

CALLS_BEFORE_STATE = 30  # of the case `state`, which pay for the probes
CALLS_PER_ROUND = 50
ROUNDS = 9
LIBRARY_TARGET_MS = 3
HANDWRITTEN_TARGET_MS = 10
FLOATS_IN_A_GB = 2**28
FIFTHS = ("first", "second", "third", "fourth", "last")


def small_calls(attack):
    """Return a function that makes a number of calls of 3-step PGD, each on a new 8 x 8 image.

    `attack(model, x, y, eps, steps)` makes one call.
    """
    drivers.seed()
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 8 * 8, 10)).eval().to(OPTIONS.device)
    generator = torch.Generator().manual_seed(0)

    def run(count):
        x = (torch.randint(256, (count, 3, 8, 8), generator=generator) / 255).to(OPTIONS.device)
        y = nn.functional.linear(x.flatten(1), model[1].weight, model[1].bias).argmax(1)
        for image, label in zip(x.split(1), y.split(1), strict=True):
            attack(model, image, label, eps=0.01, steps=3)

    return run


def time_small_calls(library, options):
    """Return the seconds of the first watched calls, and the ms of a later one: bare, and added."""
    run = small_calls(functools.partial(drivers.pgd, library))
    watched = functools.partial(patched, **options)
    run(1)
    settling_seconds = timed(lambda: run(OPTIONS.first_calls), watched)
    one_round = functools.partial(run, CALLS_PER_ROUND)
    rounds = OPTIONS.rounds or ROUNDS
    bare = []
    added = []
    for _ in range(rounds):
        watched_seconds = timed(one_round, watched)
        bare_seconds = timed(one_round)
        bare.append(bare_seconds)
        added.append(watched_seconds - bare_seconds)
    calls = sum(evaluation.samples for evaluation in ioaf.report().evaluations)
    assert calls == OPTIONS.first_calls + rounds * CALLS_PER_ROUND, f"{calls} calls were watched"
    ioaf.reset()
    bare_ms = 1000 * statistics.median(bare) / CALLS_PER_ROUND
    added_ms = 1000 * statistics.median(added) / CALLS_PER_ROUND
    return settling_seconds, bare_ms, added_ms


def call(results):
    method = (
        "Each call is 3-step PGD on one 8 x 8 image, with a linear model. A cell has the "
        "milliseconds of CPU time that watching adds to a call after the evaluation's first "
        f"{OPTIONS.first_calls:,} calls. About 2,000 calls spend the budget of the probes and the "
        f"counter-attack. It is the median of {ROUNDS} rounds of {CALLS_PER_ROUND} calls."
    )
    for name, options in {"the default options": {}, "`fix=False`": {"fix": False}}.items():
        added = {}
        for library in OPTIONS.libraries:
            settling_seconds, bare_ms, added[library] = time_small_calls(library, options)
            if library == "torchattacks" and not options:
                results.add_figure("A bare one-image call of Torchattacks", f"{bare_ms:.1f} ms")
                results.add_figure(
                    f"The mean of its first {OPTIONS.first_calls:,} watched calls, with the probes "
                    "and the counter-attack",
                    f"{1000 * settling_seconds / OPTIONS.first_calls:.1f} ms",
                )
        row_name = f"A one-image call, {name}: ms over the bare attack"
        timing.add_row(results, "Small calls", method, row_name, added, LIBRARY_TARGET_MS)


def handwritten_pgd(model, x, y, eps, steps):
    """Run Linf PGD in [0, 1] from a random start."""
    points = (x + torch.empty_like(x).uniform_(-eps, eps)).clamp(0, 1)
    for _ in range(steps):
        points.requires_grad_()
        (gradient,) = torch.autograd.grad(nn.functional.cross_entropy(model(points), y), points)
        stepped = points.detach() + eps / 4 * gradient.sign()
        points = (x + (stepped - x).clamp(-eps, eps)).clamp(0, 1)
    return points


def ms_of_handwritten_call(attack):
    """Return the milliseconds of one call of the attack, and of the pass that scores its result."""

    def attack_and_score(model, x, y, eps, steps):
        points = attack(model, x, y, eps, steps)
        with torch.no_grad():
            return (model(points).argmax(1) == y).sum().item()

    run = small_calls(attack_and_score)
    rounds = OPTIONS.rounds or ROUNDS
    counts = [OPTIONS.first_calls, *[CALLS_PER_ROUND] * rounds]
    _, *seconds = [timed(functools.partial(run, count)) for count in counts]
    return 1000 * statistics.median(seconds) / CALLS_PER_ROUND


def handwritten(results):
    method = (
        "Each call is a hand-written 3-step PGD on one 8 x 8 image, with a linear model, and the "
        "program scores its result. A cell has the milliseconds of CPU time that watching adds to "
        f"both, after the evaluation's first {OPTIONS.first_calls:,} calls. It is "
        f"the median of {ROUNDS} rounds of {CALLS_PER_ROUND} calls. Under `audit` the attack is "
        "named with `ioaf.watch`, and `ioaf run` has to find it."
    )
    rounds = OPTIONS.rounds or ROUNDS
    bare_ms = ms_of_handwritten_call(handwritten_pgd)
    with ioaf.audit(strict=True) as audit:
        audit_ms = ms_of_handwritten_call(ioaf.watch(handwritten_pgd))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "report.json")
        ioaf_run = [sys.executable, "-m", "ioaf_adapters", "run", "-o", str(path)]
        script = [__file__, f"--device={OPTIONS.device}", f"--rounds={rounds}", "--handwritten-run"]
        script.append(f"--first-calls={OPTIONS.first_calls}")
        run_ms = float(subprocess.check_output([*ioaf_run, *script], stderr=subprocess.DEVNULL))
        run_report = json.loads(path.read_text())
    for report in (audit.to_dict(), run_report):
        (evaluation,) = report["evaluations"]
        assert evaluation["samples"] == OPTIONS.first_calls + rounds * CALLS_PER_ROUND
    ioaf.reset()
    added = {"`audit`": audit_ms - bare_ms, "`ioaf run`": run_ms - bare_ms}
    name = "A hand-written one-image call: ms over the bare attack"
    timing.add_row(results, "Small hand-written calls", method, name, added, HANDWRITTEN_TARGET_MS)


class WithData(nn.Module):
    """This small network holds `data`, and reads one item of it."""

    def __init__(self, data):
        super().__init__()
        self.layer = nn.Linear(3 * 8 * 8, 10)
        self.data_held = data

    def forward(self, x):
        assert self.data_held[0] is not None
        return self.layer(x.flatten(1))


def ms_added_with(data):
    """Return the milliseconds that watching adds to a call on a model that holds this data."""
    drivers.seed()
    model = WithData(data).eval().to(OPTIONS.device)

    def run():
        x = torch.rand(32, 3, 8, 8, device=OPTIONS.device)
        drivers.pgd("torchattacks", model, x, model(x).argmax(1), eps=0.01, steps=10)

    for _ in range(CALLS_BEFORE_STATE):
        timed(run, patched)
    added = [timed(run, patched) - timed(run) for _ in range(CALLS_PER_ROUND)]
    ioaf.reset()
    return 1000 * statistics.median(added)


def state(results):
    method = (
        "The model is one layer that reads a single item of the data that it holds. A cell has the "
        "milliseconds of CPU time that watching adds to a call of PGD-10 on 32 samples, as the "
        f"median of {CALLS_PER_ROUND} calls."
    )

    def add_row(name, data):
        values = {"torchattacks": ms_added_with(data)}
        timing.add_row(results, "Large data and other threads", method, name, values)

    add_row("No data", [0])
    add_row("An array of 1 GB", np.ones(FLOATS_IN_A_GB, np.float32))
    add_row("A tensor of 1 GB", torch.ones(FLOATS_IN_A_GB))
    add_row("A parameter of 1 GB", nn.Parameter(torch.ones(FLOATS_IN_A_GB), requires_grad=False))
    add_row("A list of 300,000 records", [{"id": number} for number in range(300_000)])
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int)  # This starts the pool's thread, which then stays idle.
        add_row("No data, beside another thread", [0])


def resident_mb():
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / 2**20


def print_long_run(way):
    """Make one long run in this process, and print the time and memory of each fifth as JSON."""
    run = small_calls(functools.partial(drivers.pgd, "torchattacks"))
    calls = OPTIONS.calls // len(FIFTHS)
    if way == "patch_all()":
        ioaf.patch_all(strict=True)
    run(1)
    times = {}
    memory = {}
    for fifth in FIFTHS:
        seconds = 0
        for done in range(0, calls, CALLS_PER_ROUND):
            seconds += timed(functools.partial(run, min(CALLS_PER_ROUND, calls - done)))
        times[fifth] = 1000 * seconds / calls
        memory[fifth] = resident_mb()
    print(json.dumps({"ms a call": times, "resident MB": memory}))


def long(results):
    method = (
        f"Torchattacks makes {OPTIONS.calls:,} one-image calls, in a process for each way of "
        "watching. Each column is one fifth of the run. Memory grows by each sample's row of the "
        "report."
    )
    script = [__file__, f"--device={OPTIONS.device}", f"--calls={OPTIONS.calls}"]
    with tempfile.TemporaryDirectory() as folder:
        ioaf_run = ["-m", "ioaf_adapters", "run", "-o", f"{folder}/report.json"]
        for way, launcher in {"bare": [], "patch_all()": [], "ioaf run": ioaf_run}.items():
            command = [sys.executable, *launcher, *script, "--long-run", way]
            finished = subprocess.run(command, capture_output=True, text=True)
            if finished.returncode:
                sys.exit(finished.stderr)
            for unit, values in json.loads(finished.stdout).items():
                timing.add_row(results, "A long run", method, f"{way}: {unit}", values)


class LiveTensors(TorchDispatchMode):
    """Finds the `peak`, which is the most bytes held at once by the tensors made in the block."""

    def __init__(self):
        super().__init__()
        self.known = weakref.WeakSet()
        self.bytes = 0
        self.peak = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.known.update(self._storages((args, kwargs)))  # A view of these takes no more memory.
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
        tensors = [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
        return [tensor.untyped_storage() for tensor in tensors]


def memory(results):
    drivers.seed()
    model = nn.Sequential(nn.AvgPool2d(8), nn.Flatten(), nn.Linear(48, 10))
    model = model.eval().to(OPTIONS.device)
    x = (torch.randint(256, (2000, 3, 32, 32)) / 255).to(OPTIONS.device)
    y = model(x).argmax(1)

    def peak():
        attack = drivers.ensemble(model, x, ["apgd-ce"], eps=0.03, steps=5)
        gc.collect()
        with LiveTensors() as live:
            attack.run_standard_evaluation(x, y, batch_size=50)
        return live.peak / x.nbytes

    bare = peak()
    with ioaf.audit(strict=True) as audit:
        watched = peak()
    assert audit.report.evaluations[0].samples == len(x)
    method = (
        "AutoAttack runs five steps of APGD in batches of 50. A cell has the most memory that its "
        "tensors held at once, as a multiple of the test set's size."
    )
    add_row = functools.partial(timing.add_row, results, "Peak memory", method)
    name = f"Peak live tensors on {len(x):,} images, in test sets"
    add_row(f"{name}: bare", {"autoattack": bare})
    add_row(f"{name}: watched, less bare", {"autoattack": watched - bare}, target=2)


CASES = {case.__name__: case for case in (call, handwritten, state, long, memory)}


def main():
    parser = timing.make_parser(__doc__, CASES, drivers.INTEGRATIONS)
    parser.add_argument("--calls", type=int, default=50_000, help="the calls of the case `long`")
    parser.add_argument(
        "--first-calls", type=int, default=2500, help="the small calls before the timed ones"
    )
    parser.add_argument("--long-run", help=argparse.SUPPRESS)  # `long` gives its processes this.
    # The case `handwritten` gives its process this option.
    parser.add_argument("--handwritten-run", action="store_true", help=argparse.SUPPRESS)
    timing.start(parser)
    if OPTIONS.handwritten_run:
        print(ms_of_handwritten_call(handwritten_pgd))
        return
    if OPTIONS.long_run:
        print_long_run(OPTIONS.long_run)
        return
    results = record.Results("costs", "Fixed costs", OPTIONS)
    timing.run_cases(CASES, results)
    results.finish()


if __name__ == "__main__":
    main()
