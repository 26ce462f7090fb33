"""Measures our cost on real models: `python benchmarks/passes.py [--cache CACHE] [CASE]`.

A *pass* is one call of the model on a batch. On a GPU, the time goes by passes.

- `counts` counts our passes beside those of the attack.
- `photos` times a small and a large evaluation of a pretrained ResNet-18.
- `repair` compares `repair` with AutoAttack on that network.

It exits with 1 if a target is missed. Run it on an idle machine.
"""

import statistics
import sys
import tempfile
from functools import partial

import cells
import networks
import record
import timing
from methods import measured
from speed import batches_of, digits, load
from timing import OPTIONS, drivers, timed

import ioaf_adapters as ioaf

LEAST_ALLOWED_PASSES = 80
SCORING_PASSES = 2  # of each call
ALLOWED_SHARE_OF_AUTOATTACK = 0.1

# Each evaluation has its samples, its batch size and its steps.
EVALUATIONS = [(32, 16, 10), (200, 20, 20), (1000, 250, 20), (1000, 1000, 20), (2000, 100, 50)]
COUNTS_TABLE = record.Table(
    "Passes beside the attack's",
    "The PGD of Torchattacks attacks digits at Linf 0.1 under our default options. A hook on the "
    "model counts the passes and the rows of a bare run and of a watched one. Ours are the "
    "difference, less the two passes that score each call. `kwta` masks its gradient, so it has "
    "the [raised budget](speed.md#the-budget).",
    ["model", "samples, batch, attack", "its passes", "ours", "our rows", "our batch sizes"],
)
PHOTOS = {
    "imagenet": "The ResNet-18 is timm's `resnet18.a1_in1k`. The photos are random crops of the 20 "
    "from ImageNet that Foolbox ships, reduced from 224 to 96 pixels for the sake of the CPU. All "
    "are classified correctly, and Linf eps is 0.25/255.",
    "cifar10": "The ResNet-18 is that of pyautoattack. The photos are random crops of the 20 from "
    "CIFAR-10 that Foolbox ships. All are classified correctly, and Linf eps is 0.5/255.",
}


def evaluate(model, x, y, eps, batch_size, steps):
    for batch in batches_of(x, y, batch_size):
        drivers.pgd("torchattacks", model, *batch, eps, steps)


def count_passes(model, run):
    """Return the batch sizes of the bare run and of the watched one, and our evaluation."""
    drivers.seed()
    _, bare = cells.batch_sizes(model, run)
    drivers.seed()
    with ioaf.audit(strict=True) as audit:
        _, watched = cells.batch_sizes(model, run)
    (evaluation,) = audit.report.evaluations
    assert evaluation.own_passes == len(watched) - len(bare)
    return bare, watched, evaluation


def allowed_passes(attack_passes):
    return max(LEAST_ALLOWED_PASSES, attack_passes // 2)


def counts(results):
    rows = [("adversarial", *evaluation) for evaluation in EVALUATIONS]
    rows.append(("kwta", 1000, 250, 20))
    for name, samples, batch_size, steps in rows:
        model = load(name)
        run = partial(evaluate, model, *digits(samples), 0.1, batch_size, steps)
        bare, watched, evaluation = count_passes(model, run)
        our_passes = len(watched) - len(bare) - SCORING_PASSES * evaluation.calls
        our_rows = sum(watched) - sum(bare) - SCORING_PASSES * samples
        case = f"{samples:,}, {batch_size:,}, PGD-{steps}"
        row = [name, case, f"{len(bare):,}", our_passes, f"{our_rows:,}", len(set(watched))]
        results.add_row(COUNTS_TABLE, row)
        allowed = None if name == "kwta" else allowed_passes(len(bare))
        timing.add_json_row(f"Our passes on {name}: {case}", {"passes": our_passes}, allowed)
        if allowed:
            results.check_target(f"at most {allowed} passes: {case}", our_passes <= allowed)


def photos(results):
    method = (
        f"{PHOTOS[OPTIONS.photos]} The PGD of Torchattacks attacks them in batches of 16. A time "
        "is that of the watched evaluation under our default options, divided by the bare one. On "
        "a CPU it is CPU time on one thread. The small case is the median of three rounds."
    )
    for samples, steps, rounds, target in ((32, 10, 3, 3.0), (256, 50, 1, 1.3)):
        network = networks.on_photos(OPTIONS.photos, samples, OPTIONS.device)
        run = partial(evaluate, network.model, network.x, network.y, network.eps, 16)
        timed(partial(run, 1))  # This pays for the imports, and for the choice of kernels.
        ratios = []
        for _ in range(rounds):
            bare_seconds = timed(partial(run, steps))
            with ioaf.audit(strict=True) as audit:
                ratios.append(timed(partial(run, steps)) / bare_seconds)
        (evaluation,) = audit.report.evaluations
        case = f"{samples} photos, PGD-{steps}"
        ratio = {"time": statistics.median(ratios)}
        timing.add_row(results, "A pretrained ResNet-18", method, case, ratio, target)
        our_passes = evaluation.own_passes - SCORING_PASSES * evaluation.calls
        survivors = round(evaluation.accuracy.best_point * samples)
        results.add_figure(
            f"{case}: survivors, the attack's passes and ours",
            f"{survivors}, {evaluation.passes} and {our_passes}",
        )
        allowed = allowed_passes(evaluation.passes)
        results.check_target(f"at most {allowed} passes: {case}", our_passes <= allowed)


def repair(results):
    network = networks.on_photos(OPTIONS.photos, 32, OPTIONS.device)
    with tempfile.TemporaryDirectory() as temporary:
        ours = measured(temporary, network, "repair")
        theirs = measured(OPTIONS.folder or temporary, network, "AutoAttack")
    method = (
        "Both attack the 32 photos of the small case with their defaults. A cell is the figure of "
        "`repair` divided by that of AutoAttack."
    )
    shares = {cost: ours[cost] / theirs[cost] for cost in ("passes", "queries", "seconds")}
    title = "Repair on that ResNet-18"
    timing.add_row(results, title, method, "32 photos", shares, ALLOWED_SHARE_OF_AUTOATTACK)
    for name, cell in (("`repair`", ours), ("AutoAttack", theirs)):
        results.add_figure(
            f"{name} on the 32 photos",
            f"{cell['accuracy']:.1%}, in {cell['passes']:,} passes and {cell['seconds']:.0f} s",
        )
    results.check_target("repair is no higher", ours["accuracy"] <= theirs["accuracy"])


CASES = {case.__name__: case for case in (counts, photos, repair)}


def main():
    parser = timing.make_parser(__doc__, CASES, ["torchattacks"])
    parser.add_argument("--photos", choices=PHOTOS, default="imagenet")
    parser.add_argument("--cache", dest="folder", help="a folder that keeps AutoAttack's result")
    timing.start(parser)
    results = record.Results("passes", "Passes and time on real models", OPTIONS, "--cache CACHE")
    timing.run_cases(CASES, results)
    results.finish()
    # A GPU run keeps a missed target in its rows, and would take the status for a crash.
    sys.exit(not results.meets_targets and not OPTIONS.json)


if __name__ == "__main__":
    main()
