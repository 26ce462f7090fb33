"""Fills the cache, and prints what the plain loops and the tailored attacks leave.

Run it in benchmarks/, as `python -m other_outputs CACHE CAMVID`.
"""

import argparse

import torch
from torch import Tensor

from . import loops, segmentation, verification

# Each schedule has its steps, and its step size as a share of eps.
SCHEDULES = [(2, 0.5), (3, 0.25), (300, 0.1)]


def print_segmentation(folder: str, task: segmentation.Segmentation) -> None:
    def print_row(attack: str, points: Tensor) -> None:
        scores = task.score(points)
        print(f"  {attack:40} {scores.pixel_accuracy:7.2%} {scores.miou:7.2%}", flush=True)

    print(f"{task.name}, Linf {task.eps * 255:g}/255: pixel accuracy and mIoU")
    print_row("clean", task.x)
    for loop in (loops.pgd, loops.segpgd, loops.cospgd):
        for steps, share in SCHEDULES:
            torch.manual_seed(0)
            points = loop(task.model, task.x, task.y, task.eps, steps, share * task.eps)
            print_row(f"{loop.__name__}, {steps} steps of {share} eps", points)
    tailored = segmentation.tailored(folder, task)
    for loss, points in tailored.by_loss.items():
        print_row(f"SEA's {loss} loss", points)
    print_row("SEA, chosen for pixel accuracy", tailored.for_accuracy)
    print_row("SEA, chosen for mIoU", tailored.for_miou)
    print(f"  SEA made {tailored.queries:,} queries.")


def print_verification(folder: str, task: verification.Verification) -> None:
    def print_row(attack: str, points: Tensor) -> None:
        print(f"  {attack:40} {task.score(points):7.2%}", flush=True)

    print(f"{task.name}, Linf {task.eps * 255:g}/255: pairs with a cosine from {task.threshold} up")
    print_row("clean", task.x)
    for steps, share in SCHEDULES:
        torch.manual_seed(0)
        points = loops.cosine_pgd(task.model, task.x, task.y, task.eps, steps, share * task.eps)
        print_row(f"pgd, {steps} steps of {share} eps", points)
    points, queries = verification.tailored(folder, task)
    print_row("APGD on the cosine", points)
    print(f"  APGD made {queries:,} queries.")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m other_outputs", description=__doc__)
    parser.add_argument("folder", metavar="CACHE", help="the folder that keeps finished work")
    parser.add_argument("camvid", metavar="CAMVID", help="the folder that camvid.py describes")
    options = parser.parse_args()
    torch.set_num_threads(1)
    for name in segmentation.EPS:
        print_segmentation(options.folder, segmentation.load(options.folder, options.camvid, name))
    print_verification(options.folder, verification.load())


if __name__ == "__main__":
    main()
