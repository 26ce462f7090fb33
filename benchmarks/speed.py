"""Times watched attacks against bare ones: `python benchmarks/speed.py [--device cuda] [CASE]`.

The two take turns in one process. On the CPU they run on one thread and are timed in CPU seconds.
Run it on an idle machine. These are the cases:

- `resnet`, `cnn` and `robust` time one call on an undefended or an adversarially trained network.
- `many` times a whole evaluation with the default options.
- `discovery` times a hand-written attack under `ioaf run`.
- `peers` compares our recorder with those of two libraries. It needs tensorboardX.
- `scaling` shows how time and memory grow with the samples.
"""

import argparse
import contextlib
import gc
import importlib.util
import statistics
import subprocess
import sys
import tempfile
import weakref
from functools import partial

import record
import timing
import torch
from timing import OPTIONS, drivers, patched, timed
from torch import nn
from torch.nn import functional

import ioaf_adapters as ioaf
from ioaf_adapters import zoo

BATCH_SIZE = 256
WATCHING = {"probes": False}
STOPPING_EARLY = {"probes": False, "early_stop": True}

RATIOS_METHOD = (
    "A cell is the CPU time of a watched attack divided by that of the bare attack, on one thread. "
    "The attack is PGD, or APGD in AutoAttack, and ART is given the whole batch. Each ratio is the "
    "median of five or nine rounds, and the last row is a sum over its batches. The fix is on in "
    "all rows, and the probes and the counter-attack only in the last. Linf eps is 8/255 on "
    "CIFAR-10 for the ResNet. On MNIST it is 0.2, then 0.16 on the trained CNN, and then 0.1."
)

pgd = partial(drivers.pgd, art_batch=BATCH_SIZE)


def load(name):
    return zoo.load(name).to(OPTIONS.device)


def digits(count):
    """Return so many digits and their labels. The training digits follow the test digits."""
    test_x, test_y = zoo.mnist("test")
    train_x, train_y = zoo.mnist("train")
    x = torch.cat([test_x, train_x])[:count]
    y = torch.cat([test_y, train_y])[:count]
    return x.to(OPTIONS.device), y.to(OPTIONS.device)


def batches_of(x, y, size):
    return list(zip(x.split(size), y.split(size), strict=True))


def median_ratios(run, all_options, rounds):
    """Return, for each set of options, the ratio of its time to that of the bare runs around it."""
    audits = [partial(ioaf.audit, strict=True, **options) for options in all_options]
    ratios_by_round = []
    before = timed(run)
    for _ in range(OPTIONS.rounds or rounds):
        watched = [timed(run, audit) for audit in audits]
        after = timed(run)
        ratios_by_round.append([2 * seconds / (before + after) for seconds in watched])
        before = after
    return [statistics.median(ratios) for ratios in zip(*ratios_by_round, strict=True)]


def add_ratios(results, name, ratios, target):
    timing.add_row(
        results, "Watched attacks against bare ones", RATIOS_METHOD, name, ratios, target
    )


def compare(results, attack, rows, rounds):
    """Time `attack(library)` in each library. Each row has a name, our options and a target."""
    all_options = [options for _, options, _ in rows]
    ratios = {}
    for library in OPTIONS.libraries:
        ratios[library] = median_ratios(partial(attack, library), all_options, rounds)
    for index, (name, _, target) in enumerate(rows):
        add_ratios(results, name, {library: ratios[library][index] for library in ratios}, target)


def resnet(results):
    import real_networks  # This needs Foolbox and pyautoattack, which ship its images and weights.

    model, x, y = (part.to(OPTIONS.device) for part in real_networks.cifar10())
    rows = [
        ("Undefended ResNet-18, 50 steps, batch 16", WATCHING, 1.03),
        ("Undefended ResNet-18, `early_stop`", STOPPING_EARLY, 0.15),
    ]
    compare(
        results, lambda library: pgd(library, model, x[:16], y[:16], 8 / 255, 50), rows, rounds=5
    )


def cnn(results):
    model = load("standard")
    x, y = digits(BATCH_SIZE)
    rows = [
        ("Undefended CNN, 100 steps, batch 256", WATCHING, 1.10),
        ("Undefended CNN, `early_stop`", STOPPING_EARLY, 0.40),
    ]
    compare(results, lambda library: pgd(library, model, x, y, 0.2, 100), rows, rounds=9)
    if "art" in OPTIONS.libraries:
        run = partial(drivers.pgd, "art", model, x, y, 0.2, 100)
        (ratio,) = median_ratios(run, [WATCHING], rounds=9)
        results.add_figure("The undefended CNN in ART, at its default batch of 32", f"{ratio:.2f}")


def robust(results):
    model = load("adversarial")
    x, y = digits(BATCH_SIZE)

    def attack(library):
        return pgd(library, model, x, y, 0.16, 100)

    rows = [("Adversarially trained CNN, `early_stop`", STOPPING_EARLY, 0.90)]
    compare(results, attack, rows, rounds=5)
    points = attack(OPTIONS.libraries[0])
    accuracy = (model(points).argmax(1) == y).float().mean()
    results.add_figure("Robust accuracy of the adversarially trained CNN", f"{accuracy:.0%}")


def many(results):
    model = load("standard")
    x, y = digits(OPTIONS.samples)
    ratios = {}
    for library in OPTIONS.libraries:
        bare = 0
        watched = 0
        for batch in batches_of(x, y, BATCH_SIZE):
            run = partial(pgd, library, model, *batch, 0.1, 100)
            bare += timed(run)
            watched += timed(run, patched)
        evaluation = ioaf.report().evaluations[-1]
        assert evaluation.samples == len(x) and evaluation.overstatement.samples
        ratios[library] = watched / bare
    add_ratios(results, f"The CNN on {len(x):,} samples, the default options", ratios, target=1.15)
    ioaf.reset()  # Otherwise the evaluations' summary is printed at exit.


def print_loop_seconds():
    """Time a hand-written attack in this process, which `discovery` has started."""
    model = load("standard")

    def attack(x, y, eps=0.1):
        delta = torch.zeros_like(x, requires_grad=True)
        for _ in range(100):
            (gradient,) = torch.autograd.grad(functional.cross_entropy(model(x + delta), y), delta)
            delta.data = (delta + eps / 4 * gradient.sign()).clamp(-eps, eps).clamp(-x, 1 - x)
        return x + delta.detach()

    x, y = digits(1024)
    batches = batches_of(x, y, BATCH_SIZE)
    print(timed(lambda: [model(attack(*batch)) for batch in batches]))


def discovery(results):
    """Each timing takes a process of its own, since `ioaf run` cannot be switched off in one."""

    def seconds(*launcher):
        command = [sys.executable, *launcher, __file__, "--device", OPTIONS.device, "--loop"]
        return float(subprocess.check_output(command, stderr=subprocess.DEVNULL))

    rounds = []
    with tempfile.TemporaryDirectory() as folder:
        ioaf_run = ["-m", "ioaf_adapters", "run", "-o", f"{folder}/report.json"]
        for _ in range(OPTIONS.rounds or 3):
            rounds.append((seconds(), seconds(*ioaf_run, "--no-probes"), seconds(*ioaf_run)))
    bare, without_probes, with_probes = map(statistics.median, zip(*rounds, strict=True))
    method = (
        "A hand-written PGD-100 attacks 1,024 digits on the undefended CNN. A cell is its CPU time "
        "under `ioaf run` divided by its time alone, from the medians of three processes."
    )
    add_row = partial(timing.add_row, results, "A hand-written attack", method)
    add_row("`ioaf run --no-probes`", {"time": without_probes / bare}, target=1.20)
    add_row("`ioaf run`, with the probes and the counter-attack", {"time": with_probes / bare})


# The package undoes what its own passes write into a model, so the meters keep their counts here.
_READINGS = weakref.WeakKeyDictionary()


class Meter(nn.Module):
    """Counts a model's forward passes, and adds up the live tensors at the pass `weigh_at`."""

    def __init__(self, model, weigh_at=0):
        super().__init__()
        self.model = model
        self.weigh_at = weigh_at
        self.eval()

    @property
    def readings(self):
        return _READINGS.setdefault(self, {"passes": 0, "bytes": 0})

    def forward(self, x):
        self.readings["passes"] += 1
        if self.readings["passes"] == self.weigh_at:
            self.readings["bytes"] = live_bytes()
        return self.model(x)


def live_bytes():
    tensors = [value for value in gc.get_objects() if type(value) is torch.Tensor]
    storages = [tensor.untyped_storage() for tensor in tensors]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def with_secml_trackers(model, x, y, steps, *, is_recorded):
    from secmlt.adv.evasion.pgd import PGDNative
    from secmlt.trackers.trackers import LossTracker, PredictionTracker, SampleTracker

    trackers = None
    if is_recorded:
        trackers = [LossTracker(), PredictionTracker(), SampleTracker()]
    attack = PGDNative("linf", 0.1, steps, 0.025, random_start=True, trackers=trackers)
    attack(model, drivers.secmlt_loader(x, y))


def with_summary_writer(model, x, y, steps, *, is_recorded):
    from art.attacks.evasion import ProjectedGradientDescent
    from art.summary_writer import SummaryWriterDefault

    with tempfile.TemporaryDirectory() as folder:
        writer = False
        if is_recorded:
            writer = SummaryWriterDefault(folder, ind_1=True, ind_2=True, ind_3=True, ind_4=True)
        attack = ProjectedGradientDescent(
            drivers.art_classifier(model, x),
            eps=0.1,
            eps_step=0.025,
            max_iter=steps,
            batch_size=len(x),
            summary_writer=writer,
            verbose=False,
        )
        drivers.generate(attack, x, y)


def with_our_recorder(model, x, y, steps, *, is_recorded):
    context = ioaf.audit(probes=False) if is_recorded else contextlib.nullcontext()
    with context:
        pgd("torchattacks", model, x, y, 0.1, steps)


RECORDERS = {
    "ours": with_our_recorder,
    "secml-torch": with_secml_trackers,
    "ART SummaryWriter": with_summary_writer,
}
RECORDERS_TABLE = record.Table(
    "Other recorders",
    "PGD attacks 64 digits with each recorder, and is compared with the same attack without it. "
    "The time is a ratio at 100 steps, and the median of five. The memory is that of the live "
    "tensors shortly before the attack ends. SecML-Torch tracks losses, predictions and samples. "
    "ART's `SummaryWriter` has its four indicators on, and writes to disk.",
    ["recorder", "time", "forward passes, 20 steps", "extra memory, 20 steps", "200 steps"],
)


def peers(results):
    model = load("standard")
    x, y = digits(64)

    def passes_and_bytes(run, steps):
        counter = Meter(model)
        run(counter, x, y, steps)
        passes = counter.readings["passes"]
        weigher = Meter(model, weigh_at=passes - 3)
        gc.collect()
        run(weigher, x, y, steps)
        return passes, weigher.readings["bytes"]

    def seconds(run):
        return timed(partial(run, model, x, y, 100))

    for name, attack in RECORDERS.items():
        bare = partial(attack, is_recorded=False)
        recorded = partial(attack, is_recorded=True)
        recorded(model, x, y, 2)  # This pays for the imports.
        passes = {}
        extra_memory = {}
        for steps in (20, 200):
            bare_passes, bare_bytes = passes_and_bytes(bare, steps)
            recorded_passes, recorded_bytes = passes_and_bytes(recorded, steps)
            passes[steps] = f"{bare_passes} → {recorded_passes}"
            extra_memory[steps] = f"{(recorded_bytes - bare_bytes) / 2**20:.2f} MB"
        ratio = statistics.median(seconds(recorded) / seconds(bare) for _ in range(5))
        row = [name, f"{ratio:.2f}", passes[20], extra_memory[20], extra_memory[200]]
        results.add_row(RECORDERS_TABLE, row)


def matching_seconds(samples, queried_share):
    """Time 50 queries of the first samples, whose rows the recorder must match to the samples."""
    from ioaf_adapters.core.goals import Goal
    from ioaf_adapters.core.threat import Threat
    from ioaf_adapters.recording.run import AttackRun

    x, y = digits(samples)
    run = AttackRun(Threat(x, torch.inf, 0.1, 0.0, 1.0), Goal(y), None)
    scores = torch.rand(samples, 10).to(x)
    rows = slice(int(queried_share * samples))

    def observe():
        for _ in range(50):
            run.observe(x[rows], scores[rows], scores[rows], False)

    return timed(observe)


def bytes_after(batches):
    """Return the size of the live tensors during the last of so many watched batches."""
    passes_per_batch = 7  # Five are the attack's steps, and two are ours.
    meter = Meter(load("standard"), weigh_at=passes_per_batch * batches - 3)
    x, y = digits(40 * 32)
    with ioaf.audit(probes=False):
        for batch in batches_of(x, y, 32)[:batches]:
            pgd("torchattacks", meter, *batch, steps=5)
    return meter.readings["bytes"]


def scaling(results):
    table = record.Table(
        "Growth with the samples",
        "Row matching is timed over 50 queries, on 2,000 samples and on 200, so a ratio of 10 is "
        "linear. The subset is the same half of the samples each time, and the library does not "
        "say which. The live tensors are added up during an evaluation in batches of 32.",
        ["case", "measured"],
    )
    for name, share in (("in order", 1), ("on a subset", 0.5)):
        ratio = matching_seconds(2000, share) / matching_seconds(200, share)
        results.add_row(table, [f"Row matching {name}, 2,000 samples against 200", f"{ratio:.1f}"])
    early_bytes = bytes_after(4)
    growth = (bytes_after(40) - early_bytes) / 1024
    results.add_row(
        table, ["Live tensors after 40 batches, less those after 4", f"{growth:.0f} kB"]
    )


def warm_up():
    """Pay for each library's imports and first calls, bare and watched."""
    model = load("standard")
    x, y = digits(4)
    for library in OPTIONS.libraries:
        run = partial(pgd, library, model, x, y, steps=2)
        timed(run)
        timed(run, partial(ioaf.audit, strict=True))


CASES = {case.__name__: case for case in (resnet, cnn, robust, many, discovery, peers, scaling)}


def main():
    parser = timing.make_parser(__doc__, CASES, drivers.LIBRARIES)
    parser.add_argument("--samples", type=int, default=5000, help="the samples of the case `many`")
    # The case `discovery` gives its processes this option.
    parser.add_argument("--loop", action="store_true", help=argparse.SUPPRESS)
    timing.start(parser)
    if OPTIONS.loop:
        print_loop_seconds()
        return
    if "peers" in OPTIONS.cases and importlib.util.find_spec("tensorboardX") is None:
        parser.error("the case `peers` needs another package: pip install tensorboardX")
    results = record.Results("speed", "Speed", OPTIONS)
    warm_up()
    timing.run_cases(CASES, results)
    results.finish()


if __name__ == "__main__":
    main()
