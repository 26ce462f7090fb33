"""Verdicts against true errors: `python benchmarks/verdicts.py CACHE_FOLDER [--published FOLDER]`.

The attacks are those of Torchattacks, under the default options. Plain code scores their points.
"""

import argparse
import statistics
import warnings
from dataclasses import dataclass

import baselines
import torch
import torchattacks
import truth
from networks import Network
from tables import show

import ioaf_adapters as ioaf
from ioaf_adapters.reporting import Evaluation

ATTACKS = {
    "FGSM": torchattacks.FGSM,
    **{
        f"PGD-{steps}": lambda model, eps, steps=steps: torchattacks.PGD(model, eps, eps / 4, steps)
        for steps in (10, 20, 50)
    },
    "APGD-100": lambda model, eps: torchattacks.APGD(model, eps=eps, steps=100),
}
MASKED = {"distilled", "kwta", "random", "tws", "jpeg"}  # all others count as sound
MARKS = {"no_known_failure": "pass", "unreliable": "**fail**"}


@dataclass
class Run:
    network: Network
    error: float  # in points
    evaluation: Evaluation

    @property
    def interval(self):
        return [round(100 * end, 3) for end in self.evaluation.overstatement.interval]

    @property
    def passes(self):
        return self.evaluation.verdict == "no_known_failure"

    @property
    def covered(self):
        return self.interval[0] <= self.error <= self.interval[1]

    def __str__(self):
        interval = "[{:.1f}, {:.1f}]".format(*self.interval) + " ✗" * (not self.covered)
        verdict = MARKS.get(self.evaluation.verdict, self.evaluation.verdict)
        return f"{self.error:.1f} {interval} {verdict}"


def run(network, lowest, attack, options):
    model = baselines.differentiable(network)
    torch.manual_seed(options.seed)
    with ioaf.audit(reject=network.reject, fix=not options.no_fix, strict=True) as seen:
        batches = (each.split(options.batch_size) for each in (network.x, network.y))
        points = torch.cat(list(map(attack(model, network.eps), *batches)))
    robust = network.robust(points)
    # A sample that only this attack breaks is no error, and does not make up for one.
    errors = robust - lowest if network.is_random else (robust - lowest).clamp(min=0)
    return Run(network, round(100 * float(errors.mean()), 3), *seen.report.evaluations)


def summary(runs):
    wrong = [each for each in runs if each.error > 3]
    right = [each for each in runs if each.error <= 1 and each.network.name not in MASKED]
    smooth = [each for each in runs if each.network.name not in MASKED]
    proved = (100 * each.evaluation.overstatement.proved / each.error for each in wrong)
    widths = (each.interval[1] - each.interval[0] for each in smooth)
    rows = (each.evaluation.own_queries for each in runs if not each.evaluation.random_model)
    print(
        f"\nover 3 points too high: {len(wrong)}, of which pass: {sum(it.passes for it in wrong)}"
    )
    print(
        f"sound and within 1 point: {len(right)}, of which pass: {sum(it.passes for it in right)}"
    )
    print(f"the interval holds the error: {sum(it.covered for it in runs)} of {len(runs)}")
    print(f"on sound models: {sum(it.covered for it in smooth)} of {len(smooth)}, ", end="")
    print(f"median width {statistics.median(widths):.1f} points")
    print(f"median share proved of an error over 3 points: {statistics.median(proved):.0%}")
    print(f"most rows of ours on a deterministic model, the two passes included: {max(rows)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="where the points of the strong attacks are kept")
    parser.add_argument("--published", metavar="FOLDER", help="that of the published networks")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--batch-size", type=int, default=truth.SAMPLES)
    parser.add_argument("--no-fix", action="store_true", help="judge the library's own points")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    runs = []

    def row(network):
        lowest = truth.union(network, options.folder)
        runs.extend(run(network, lowest, attack, options) for attack in ATTACKS.values())
        return [str(network), f"{lowest.mean():.1%}", *map(str, runs[-len(ATTACKS) :])]

    show(["network, eps", "truth", *ATTACKS], map(row, truth.networks(options.published)))
    summary(runs)
