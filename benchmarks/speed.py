"""Patched attacks against bare ones: `python benchmarks/speed.py [--device cuda] [CASE...]`.

The two take turns in one process. On the CPU they run on one thread and are timed in CPU seconds.
Run it on an idle machine.
"""

import contextlib
import functools
import gc
import statistics
import subprocess
import sys
import tempfile
import weakref

import timing
import torch
from timing import OPTIONS, drivers, patched, row, timed
from torch import nn
from torch.nn import functional

import ioaf_adapters as ioaf
from ioaf_adapters import zoo

pgd = functools.partial(drivers.pgd, art_batch=256)


def ratios(run, rounds, *options):
    """For each set of options, the median ratio of its time to that of the bare runs around it."""
    found, before = [], timed(run)
    for _ in range(OPTIONS.rounds or rounds):
        watched = [timed(run, lambda it=it: ioaf.audit(strict=True, **it)) for it in options]
        after = timed(run)
        found.append([2 * each / (before + after) for each in watched])
        before = after
    return [statistics.median(column) for column in zip(*found, strict=True)]


def rows(cases, attack, rounds):
    """`cases` maps a name and a target to options."""
    found = {
        library: ratios(functools.partial(attack, library), rounds, *cases.values())
        for library in OPTIONS.libraries
    }
    for index, (name, target) in enumerate(cases):
        row(name, target, {library: values[index] for library, values in found.items()})


def digits(count):
    x, y = (
        torch.cat(pair)[:count] for pair in zip(zoo.mnist("test"), zoo.mnist("train"), strict=True)
    )
    return x.to(DEVICE), y.to(DEVICE)


WATCH, THRIFTY = {"probes": False}, {"probes": False, "early_stop": True}


def resnet():
    import real_networks  # needs Foolbox and pyautoattack, which ship its images and weights

    model, x, y = (part.to(DEVICE) for part in real_networks.cifar10())
    cases = {
        ("Undefended ResNet-18, 50 steps, batch 16", 1.03): WATCH,
        ("The same, `early_stop`", 0.15): THRIFTY,
    }
    rows(cases, lambda it: pgd(it, model, x[:16], y[:16], 8 / 255, 50), 5)


def cnn():
    model, (x, y) = zoo.load("standard").to(DEVICE), digits(256)
    cases = {
        ("Undefended CNN, 100 steps, batch 256", 1.10): WATCH,
        ("The same, `early_stop`", 0.40): THRIFTY,
    }
    rows(cases, lambda it: pgd(it, model, x, y, 0.2, 100), 9)
    if "art" in OPTIONS.libraries:
        (ratio,) = ratios(lambda: drivers.pgd("art", model, x, y, 0.2, 100), 9, WATCH)
        print(f"ART at its default batch of 32, watched: {ratio:.2f} (target 1.10)")


def robust():
    model, (x, y) = zoo.load("adversarial").to(DEVICE), digits(256)
    cases = {("Adversarially trained CNN, `early_stop`", 0.90): THRIFTY}
    rows(cases, lambda it: pgd(it, model, x, y, 0.16, 100), 5)
    points = pgd(OPTIONS.libraries[0], model, x, y, 0.16, 100)
    print(f"({(model(points).argmax(1) == y).float().mean():.0%} robust)")


def many():
    model, (x, y) = zoo.load("standard").to(DEVICE), digits(SAMPLES)

    def ratio(library):
        bare = watched = 0
        for batch in zip(x.split(256), y.split(256), strict=True):
            run = functools.partial(pgd, library, model, *batch, 0.1, 100)
            bare, watched = bare + timed(run), watched + timed(run, patched)
        evaluation = ioaf.report().evaluations[-1]
        assert evaluation.samples == len(x) and evaluation.overstatement.samples
        return watched / bare

    values = {library: ratio(library) for library in OPTIONS.libraries}
    row(f"The CNN on {len(x):,} samples, the default options", 1.15, values)
    ioaf.reset()  # or its summary is printed at exit


def loop():
    model, (x, y) = zoo.load("standard").to(DEVICE), digits(1024)

    def attack(x, y, eps=0.1):
        delta = torch.zeros_like(x, requires_grad=True)
        for _ in range(100):
            (gradient,) = torch.autograd.grad(functional.cross_entropy(model(x + delta), y), delta)
            delta.data = (delta + eps / 4 * gradient.sign()).clamp(-eps, eps).clamp(-x, 1 - x)
        return x + delta.detach()

    batches = list(zip(x.split(256), y.split(256), strict=True))
    print(timed(lambda: [model(attack(*batch)) for batch in batches]))


def discovery():
    """`ioaf run` cannot be switched off within a process, so this takes two."""

    def seconds(*launcher):
        command = [sys.executable, *launcher, __file__, "--device", DEVICE, "loop"]
        return float(subprocess.check_output(command, stderr=subprocess.DEVNULL))

    with tempfile.TemporaryDirectory() as folder:
        watched = ["-m", "ioaf_adapters", "run", "-o", f"{folder}/report.json"]
        runs = [(seconds(), seconds(*watched, "--no-probes"), seconds(*watched)) for _ in range(3)]
    bare, alone, whole = map(statistics.median, zip(*runs, strict=True))
    print(f"ioaf run, discovery alone: {alone / bare:.2f} (target 1.20)")
    print(f"with the probes and the counter-attack: {whole / bare:.2f}")


_LOGS = weakref.WeakKeyDictionary()  # The product would take its own passes out of a plain list.


class Meter(nn.Module):
    """Counts forward passes, and weighs the live tensors at one of them."""

    def __init__(self, model, when=0):
        super().__init__()
        self.model = model
        self.when = when
        self.eval()

    @property
    def log(self):
        return _LOGS.setdefault(self, [])

    def forward(self, x):
        self.log.append(0)
        if len(self.log) == self.when:
            live = [it.untyped_storage() for it in gc.get_objects() if type(it) is torch.Tensor]
            self.log[0] = sum({it.data_ptr(): it.nbytes() for it in live}.values())
        return self.model(x)


def secml(tracked):
    def run(model, x, y, steps):
        from secmlt.adv.evasion.pgd import PGDNative
        from secmlt.trackers import trackers

        kinds = [trackers.LossTracker, trackers.PredictionTracker, trackers.SampleTracker]
        attack = PGDNative(
            "linf", 0.1, steps, 0.025, True, trackers=[it() for it in kinds] if tracked else None
        )
        attack(model, torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), len(x)))

    return run


def summary_writer(tracked):
    def run(model, x, y, steps):
        from art.attacks.evasion import ProjectedGradientDescent
        from art.summary_writer import SummaryWriterDefault

        with tempfile.TemporaryDirectory() as folder:
            writer = tracked and SummaryWriterDefault(folder, True, True, True, True)
            options = {"max_iter": steps, "batch_size": len(x), "verbose": False}
            classifier = drivers.art_classifier(model, x)
            drivers.generate(
                ProjectedGradientDescent(
                    classifier, eps=0.1, eps_step=0.025, summary_writer=writer, **options
                ),
                x,
                y,
            )

    return run


def ours(tracked):
    def run(model, x, y, steps):
        with ioaf.audit(probes=False) if tracked else contextlib.nullcontext():
            pgd("torchattacks", model, x, y, 0.1, steps)

    return run


def peers():
    """Needs tensorboardX."""
    model, (x, y) = zoo.load("standard").to(DEVICE), digits(64)

    def measure(run, steps):
        meter = Meter(model)
        run(meter, x, y, steps)
        scale = Meter(model, len(meter.log) - 3)
        gc.collect()
        run(scale, x, y, steps)
        return len(meter.log), scale.log[0]

    def cost(make):
        bare, tracked = (functools.partial(make(it), model, x, y, 100) for it in (False, True))
        return statistics.median(timed(tracked) / timed(bare) for _ in range(5))

    print("| recorder | time | forward passes, 20 steps | extra memory, 20 steps | 200 steps |")
    for name, make in {
        "ours": ours,
        "secml-torch": secml,
        "ART SummaryWriter": summary_writer,
    }.items():
        make(True)(model, x, y, 2)
        (bare, tracked), (long_bare, long) = (
            [measure(make(it), n) for it in (False, True)] for n in (20, 200)
        )
        memory = " | ".join(
            f"{(a[1] - b[1]) / 2**20:.2f} MB" for a, b in ((tracked, bare), (long, long_bare))
        )
        print(f"| {name} | {cost(make):.2f} | {bare[0]} → {tracked[0]} | {memory} |")


def scaling():
    from ioaf_adapters.core.goal import Goal
    from ioaf_adapters.core.threat import Threat
    from ioaf_adapters.recording.run import Run

    def matching(count, kept):
        x, y = digits(count)
        run, scores = (
            Run(Threat(x, torch.inf, 0.1, 0.0, 1.0), Goal(y), None),
            torch.rand(count, 10).to(x),
        )
        rows = slice(int(kept * count))
        return timed(
            lambda: [run.observe(x[rows], scores[rows], scores[rows], False) for _ in range(50)]
        )

    for name, kept in (("in order", 1), ("a subset, with no hint", 0.5)):
        print(
            f"row matching, {name}, 2000 to 200: {matching(2000, kept) / matching(200, kept):.1f}"
        )
    weights = []
    for batches in (4, 40):
        meter = Meter(zoo.load("standard").to(DEVICE), 7 * batches - 3)
        x, y = digits(40 * 32)
        with ioaf.audit(probes=False):
            for batch in list(zip(x.split(32), y.split(32), strict=True))[:batches]:
                pgd("torchattacks", meter, *batch, steps=5)
        weights.append(meter.log[0])
    print(f"live tensors after 40 batches, less after 4: {(weights[1] - weights[0]) / 1024:.0f} kB")


CASES = [resnet, cnn, robust, many, discovery, peers, scaling]

if __name__ == "__main__":
    parser = timing.parser(__doc__, CASES, drivers.LIBRARIES)
    parser.add_argument("--samples", type=int, default=5000, help="for the case `many`")
    timing.start(parser)
    DEVICE, SAMPLES = OPTIONS.device, OPTIONS.samples
    if OPTIONS.cases != ["loop"]:
        network, few = zoo.load("standard").to(DEVICE), digits(4)
        for library in OPTIONS.libraries:  # imports, and first calls
            first = functools.partial(pgd, library, network, *few, steps=2)
            timed(first)
            timed(first, lambda: ioaf.audit(strict=True))
        timing.heading("case", "target", *OPTIONS.libraries)
    for case in OPTIONS.cases:
        globals()[case]()
