"""Checks verdicts against the truth: `python benchmarks/verdicts.py CACHE --published PUBLISHED`.

Five attacks of Torchattacks run on each network while the package watches with its default options.
The *error* of such a run is how many points its robust accuracy lies above the one in truth.py.
A good verdict fails the runs with a large error, and passes those with a small one.
"""

import argparse
import statistics
import warnings
from dataclasses import dataclass
from functools import partial

import baselines
import cells
import published
import record
import torch
import torchattacks
import truth
from networks import Network

import ioaf_adapters as ioaf
from ioaf_adapters.reporting import Evaluation


def pgd(steps):
    return lambda model, eps: torchattacks.PGD(model, eps, eps / 4, steps)


ATTACKS = {
    "FGSM": torchattacks.FGSM,
    "PGD-10": pgd(10),
    "PGD-20": pgd(20),
    "PGD-50": pgd(50),
    "APGD-100": lambda model, eps: torchattacks.APGD(model, eps=eps, steps=100),
}
MASKED = {"distilled", "kwta", "random", "tws", "jpeg"}  # All other models count as sound.
MARKS = {"no_known_failure": "pass", "unreliable": "**fail**", "not_checked": "not checked"}
LARGE_ERROR = 3  # An accuracy that is more points too high should fail.
SMALL_BATCH = 50  # The sound models are evaluated again in batches of this size.
SMALL_ERROR = 1  # An accuracy within so many points should pass on a sound model.

TABLE = record.Table(
    "Verdicts against the true error",
    f"Torchattacks runs under our default options, on {truth.SAMPLES} test samples under Linf. PGD "
    "steps by eps/4. The truth is the accuracy that survives both `repair` and a tailored attack. "
    "Each cell has the true error in points, our interval for it (with ✗ if the error lies "
    "outside), and whether the verdict is `no_known_failure` (pass) or `unreliable` (fail). "
    "`distilled`, `kwta`, `random`, `tws` and `jpeg` mask their gradients, and the others count as "
    "sound. On `jpeg` the attacks get a straight-through gradient. Other people trained the first "
    "three networks. The counter-attack's schedule was chosen on these networks.",
    ["network, eps", "truth", *ATTACKS],
)


@dataclass
class Run:
    """A run is one attack on one network, with its true `error` in points and our evaluation."""

    network: Network
    error: float
    evaluation: Evaluation

    @property
    def interval(self):
        return [round(100 * end, 3) for end in self.evaluation.overstatement.interval]

    @property
    def verdict(self):
        return MARKS.get(self.evaluation.verdict, self.evaluation.verdict)

    @property
    def passes(self):
        return self.evaluation.verdict == "no_known_failure"

    @property
    def is_covered(self):
        low, high = self.interval
        return low <= self.error <= high

    @property
    def is_on_sound_model(self):
        return self.network.name not in MASKED

    @property
    def our_passes(self):
        """These are the passes beside the two that score each call."""
        return self.evaluation.own_passes - 2 * self.evaluation.calls

    def __str__(self):
        low, high = self.interval
        interval = f"[{low:.1f}, {high:.1f}]"
        if not self.is_covered:
            interval += " ✗"
        return f"{self.error:.1f} {interval} {self.verdict}"


def run_attack(network, truly_robust, make_attack, options, batch_size):
    model = baselines.differentiable(network)
    torch.manual_seed(options.seed)
    with ioaf.audit(reject=network.reject, fix=not options.no_fix, strict=True) as audit:
        attack = make_attack(model, network.eps)
        inputs = network.x.split(batch_size)
        labels = network.y.split(batch_size)
        points = torch.cat(list(map(attack, inputs, labels)))
    errors = network.robust(points) - truly_robust
    if not network.is_random:
        # A sample that only this attack breaks is no error, and does not make up for one.
        errors = errors.clamp(min=0)
    (evaluation,) = audit.report.evaluations
    return Run(network, round(100 * float(errors.mean()), 3), evaluation)


def count_of(flags):
    flags = list(flags)
    return f"{sum(flags)} of {len(flags)}"


def add_figures(results, runs):
    too_high = [run for run in runs if run.error > LARGE_ERROR]
    sound = [run for run in runs if run.is_on_sound_model]
    accurate = [run for run in sound if run.error <= SMALL_ERROR]
    widths = [run.interval[1] - run.interval[0] for run in sound]
    proved = [100 * run.evaluation.overstatement.proved / run.error for run in too_high]
    queries = [run.evaluation.own_queries for run in runs if not run.evaluation.random_model]
    results.add_figure("Evaluations", len(runs))
    results.add_figure("Networks", len({run.network.name for run in runs}))
    results.add_figure(
        f"Accuracies over {LARGE_ERROR} points too high that pass",
        count_of(run.passes for run in too_high),
    )
    results.add_figure(
        f"Accuracies within {SMALL_ERROR} point on a sound model that pass",
        count_of(run.passes for run in accurate),
    )
    results.add_figure(
        "Intervals that hold the true error", count_of(run.is_covered for run in runs)
    )
    results.add_figure(
        "Intervals on sound models that hold the true error",
        count_of(run.is_covered for run in sound),
    )
    results.add_figure(
        "Median width of the interval on sound models", f"{statistics.median(widths):.1f} points"
    )
    results.add_figure(
        f"Median share that is proved of an error over {LARGE_ERROR} points",
        f"{statistics.median(proved):.0%}",
    )
    results.add_figure(
        "Most rows that we sent through a deterministic model, the two passes included",
        f"{max(queries):,}",
    )


def add_cost_figures(results, runs):
    sound = [run for run in runs if run.is_on_sound_model]
    masked = [run for run in runs if not run.is_on_sound_model and not run.network.is_random]
    results.add_figure(
        "Evaluations of a sound model where we make at most 80 passes, or half of the attack's",
        count_of(run.our_passes <= max(80, run.evaluation.passes / 2) for run in sound),
    )
    for name, group in (
        ("sound model", sound),
        ("deterministic model that masks its gradient", masked),
    ):
        passes = [run.our_passes for run in group]
        results.add_figure(
            f"Our passes on a {name}: the median and the most",
            f"{statistics.median(passes):.0f} and {max(passes)}",
        )


def add_small_batch_figures(results, runs):
    """Small batches leave the counter-attack fewer rows in its passes, so it finds less."""
    too_high = [run for run in runs if run.error > LARGE_ERROR]
    proved = [100 * run.evaluation.overstatement.proved / run.error for run in too_high]
    figures = {
        f"accuracies over {LARGE_ERROR} points too high that pass": count_of(
            run.passes for run in too_high
        ),
        f"accuracies within {SMALL_ERROR} point that pass": count_of(
            run.passes for run in runs if run.error <= SMALL_ERROR
        ),
        "intervals that hold the true error": count_of(run.is_covered for run in runs),
        "median share that is proved of a large error": f"{statistics.median(proved):.0%}",
    }
    for description, value in figures.items():
        results.add_figure(f"Sound models in batches of {SMALL_BATCH}: {description}", value)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    cells.add_cache_argument(parser)
    published.add_folder_argument(parser)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--batch-size", type=int, default=truth.SAMPLES)
    parser.add_argument("--no-fix", action="store_true", help="judge the library's own points")
    options = record.parse_options(parser)
    if options.record:
        published.require(parser, options.published)
    results = record.Results("verdicts", "Verdicts", options, "CACHE --published PUBLISHED")
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    all_runs = []
    small_batch_runs = []
    for network in truth.networks(options.published):
        truly_robust = truth.union(network, options.folder)
        attack = partial(run_attack, network, truly_robust, options=options)
        runs = [attack(make, batch_size=options.batch_size) for make in ATTACKS.values()]
        results.add_row(TABLE, [network, f"{truly_robust.mean():.1%}", *runs])
        all_runs += runs
        if network.name not in MASKED:
            small_batch_runs += [attack(make, batch_size=SMALL_BATCH) for make in ATTACKS.values()]
    add_figures(results, all_runs)
    add_cost_figures(results, all_runs)
    add_small_batch_figures(results, small_batch_runs)
    results.finish()


if __name__ == "__main__":
    main()
