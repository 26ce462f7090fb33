"""Measures the verdicts and the repair on a segmentation and on verification by embeddings.

Run `python benchmarks/outputs.py CACHE CAMVID`. other_outputs/camvid.py says what the second folder
holds. The models, the scoring and the tailored attacks in other_outputs/ share no code with the
package. With an empty cache it takes about half an hour, and with a full one a third of that.
"""

import argparse
import sys
from functools import partial

import record
import torch
from other_outputs import camvid, loops, segmentation, verification

import ioaf_adapters as ioaf

SHORT = "PGD, 3 steps of eps/4"
CONVERGED = "annealed, 300 steps"

REPAIR = record.Table(
    "Repair against tailored attacks on other outputs",
    "The two U-Nets were trained on CamVid (Brostow et al., 2009) at 48 x 64 pixels, and are "
    "attacked on 24 test images. Their tailored attack is SEA (Croce et al., 2024): four losses at "
    "300 steps each, with the worst case chosen for each measure. The embedding model is timm's "
    "pretrained ResNet-18, which verifies 32 pairs of views of Foolbox's 20 photos by their "
    "cosine. Its tailored attack is APGD on that cosine, with three runs of 300 steps. All points "
    "are scored by code that shares nothing with the package.",
    ["model", "Linf eps", "measure", "clean", "tailored", "repair", "queries: tailored", "repair"],
)
VERDICTS = record.Table(
    "Verdicts on other outputs",
    "Each attack is a hand-written loop under `ioaf.watch`, with the default options but "
    "`fix=False`. The figures are pixel accuracies or shares of verified pairs. The true error is "
    "the distance to the lower of the repair and the tailored attack. The annealed attack has "
    "steps that shrink to nothing. On a segmentation it lowers a smooth count of the right pixels.",
    ["model", "attack", "reported", "true error", "proved", "proved in mIoU", "verdict"],
)


def percent(share):
    return f"{share:.1%}"


def points(share):
    return "" if share is None else f"{100 * share:.1f}"


def add_verdicts(results, task, attacks, score, best_known, **goal):
    """Watch each attack, and add its row."""
    for name, attack in attacks.items():
        torch.manual_seed(0)
        with ioaf.audit(fix=False, strict=True, progress=False, **goal) as audit:
            reported = score(attack(task.model, task.x, task.y, task.eps))
        (evaluation,) = audit.report.evaluations
        assert abs(evaluation.accuracy.reported - reported) < 1e-6
        proved = evaluation.overstatement.proved
        errors = [max(0, reported - best_known), proved, evaluation.miou_overstatement]
        verdict = evaluation.verdict.replace("_", " ")
        cells = [task.name, name, percent(reported), *map(points, errors), verdict]
        results.add_row(VERDICTS, cells)
        if name == SHORT:
            is_proved = evaluation.verdict == "unreliable" and proved > evaluation.tolerance
            results.check_target(f"{task.name}: the short PGD is proved too high", is_proved)
        if name == CONVERGED:
            passes = evaluation.verdict == "no_known_failure"
            results.check_target(f"{task.name}: the converged attack passes", passes)


def watched(loop, steps, share_of_eps):
    def attack(model, x, y, eps):
        return ioaf.watch(loop)(model, x, y, eps, steps, share_of_eps * eps)

    return attack


def add_repair(results, task, measure, figures, queries):
    """Add a row with the clean, the tailored and the repaired figure, and the queries of both."""
    _, tailored, repaired = figures
    cells = [task.name, f"{255 * task.eps:g}/255", measure, *map(percent, figures)]
    results.add_row(REPAIR, [*cells, *(f"{count:,}" for count in queries)])
    results.check_target(f"{task.name}: repair is no higher in {measure}", repaired <= tailored)


def on_segmentation(results, folder, task):
    sea = segmentation.tailored(folder, task)
    repaired = ioaf.repair(task.model, task.x, task.y, eps=task.eps, ignore_index=camvid.VOID)
    queries = (sea.queries, repaired.queries)
    scored = (task.x, sea.for_accuracy, repaired.adversarials)
    accuracies = [task.score(points).pixel_accuracy for points in scored]
    add_repair(results, task, "pixel accuracy", accuracies, queries)
    scored = (task.x, sea.for_miou, repaired.miou_adversarials)
    add_repair(results, task, "mIoU", [task.score(points).miou for points in scored], queries)
    attacks = {
        SHORT: watched(loops.pgd, 3, 1 / 4),
        "SegPGD, 100 steps of eps/10": watched(loops.segpgd, 100, 1 / 10),
        "CosPGD, 100 steps of eps/10": watched(loops.cospgd, 100, 1 / 10),
        CONVERGED: watched(loops.annealed_count, 300, 1),
    }

    def accuracy_at(points):
        return task.score(points).pixel_accuracy

    best_known = min(accuracies)
    add_verdicts(results, task, attacks, accuracy_at, best_known, ignore_index=camvid.VOID)


def on_verification(results, folder, task):
    tailored, tailored_queries = verification.tailored(folder, task)
    repaired = ioaf.repair(task.model, task.x, task.y, eps=task.eps, margin=task.margin)
    shares = [task.score(points) for points in (task.x, tailored, repaired.adversarials)]
    add_repair(results, task, "pairs verified", shares, (tailored_queries, repaired.queries))
    attacks = {
        SHORT: watched(loops.cosine_pgd, 3, 1 / 4),
        "PGD, 100 steps of eps/10": watched(loops.cosine_pgd, 100, 1 / 10),
        CONVERGED: watched(partial(loops.cosine_pgd, annealed=True), 300, 2),
    }
    add_verdicts(results, task, attacks, task.score, min(shares), margin=task.margin)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", metavar="CACHE", help="the folder that keeps finished work")
    parser.add_argument("camvid", metavar="CAMVID", help="the folder with CamVid's images")
    names = ["verification", *segmentation.EPS]
    parser.add_argument("--models", nargs="+", choices=names, default=names)
    options = record.parse_options(parser)
    torch.set_num_threads(1)
    results = record.Results("outputs", "Other outputs", options, "CACHE CAMVID")
    for name in options.models:
        if name == "verification":
            on_verification(results, options.folder, verification.load())
        else:
            task = segmentation.load(options.folder, options.camvid, name)
            on_segmentation(results, options.folder, task)
    results.finish()
    return 0 if results.meets_targets else 1


if __name__ == "__main__":
    sys.exit(main())
