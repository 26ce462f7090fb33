"""Compares `robustness_curve` with the best minimum-norm attack of each norm.

    python benchmarks/curves.py --published PUBLISHED

The rivals are those of Rony and Ben Ayed's adversarial-library, which has to be installed:
`pip install --no-deps adv-lib`. AttackBench (Cinà et al., 2025) ranks attacks by the area under
their curves, and so does this benchmark. It measures every distance and counts every pass itself,
in the same way for both sides.
"""

import argparse
import math
import os
import sys
import tempfile
import types
from collections import Counter
from functools import partial
from importlib import metadata

import numpy as np
import published
import torch
from record import Results, Table, parse_options

import ioaf_adapters as ioaf

SAMPLES = 100  # The search was tuned on the last 80 samples of each set, and these are the first.
STEPS = 1000
ORDERS = {"L0": 0, "L1": 1, "L2": 2, "Linf": math.inf}
OURS = "robustness_curve"
COUNTS = ("forward calls", "backward calls", "forward rows", "backward rows")

METHOD = (
    "Each attack gets the first {samples} test samples, in one batch and with that batch size. The "
    "rivals come from adversarial-library {version}, with 1,000 steps and their default settings. "
    "FMN also runs with the first step of 10 that AttackBench gives it under Linf. A distance "
    "counts if the point is in [0, 1] and misclassified, and under L0 each changed value counts, "
    "so a colour pixel may count three times. As in AttackBench, the area under the curve of "
    "accuracy against eps ends at the largest of the samples' best known distances, and lower is "
    "better. We compare the exact areas. AttackBench's code approximates them by trapezoids, which "
    "can halve the area of an attack that breaks few samples in that range. The median is over the "
    "correctly classified samples. Calls and rows are counted around the model, forward / "
    "backward, and rows are per sample."
)


def rivals():
    """Return the attacks of each norm, by name."""
    # The library imports visdom for plots that these attacks do not draw.
    sys.modules.setdefault("visdom", types.SimpleNamespace(Visdom=object))
    from adv_lib import attacks

    fmn = partial(attacks.fmn, norm=math.inf, steps=STEPS)
    long_first_step = {"\N{GREEK SMALL LETTER ALPHA}_init": 10}
    return {
        "L0": {"sigma-zero": partial(attacks.sigma_zero, num_steps=STEPS)},
        "L1": {"PDPGD": partial(attacks.pdpgd, norm=1, num_steps=STEPS)},
        "L2": {"DDN": partial(attacks.ddn, steps=STEPS)},
        "Linf": {"FMN": fmn, "FMN, step 10": partial(fmn, **long_first_step)},
    }


def our_attack(model, x, y, *, norm):
    curve = ioaf.robustness_curve(model, x, y, norm=norm, batch_size=len(x), progress=False)
    return curve.adversarials


class Logged(torch.nn.Module):
    """A last layer that writes a line for each forward and backward pass to a file.

    It keeps no count in memory, since `robustness_curve` restores all that a model writes there.
    """

    def __init__(self, descriptor):
        super().__init__()
        self.descriptor = descriptor

    def forward(self, scores):
        self.log("forward", scores)
        if scores.requires_grad:
            scores.register_hook(partial(self.log, "backward"))
        return scores

    def log(self, direction, batch):
        os.write(self.descriptor, f"{direction} {len(batch)}\n".encode())


def counted_run(attack, model, x, y):
    """Return the attack's points, and how many calls and rows went through the model each way."""
    counts = Counter()
    with tempfile.TemporaryFile("w+") as log:
        points = attack(torch.nn.Sequential(*model, Logged(log.fileno())).eval(), x.clone(), y)
        log.seek(0)
        for direction, rows in map(str.split, log):
            counts[f"{direction} calls"] += 1
            counts[f"{direction} rows"] += int(rows)
    return points.detach(), counts


def distances_of(points, model, x, y, norm):
    """Return 0 for a misclassified sample, and infinity where the point is no success."""
    lengths = (points - x).flatten(1).double().norm(ORDERS[norm], dim=1)
    in_box = (points.flatten(1).amin(1) > -1e-6) & (points.flatten(1).amax(1) < 1 + 1e-6)
    is_success = in_box & (model(points).argmax(1) != y)
    return lengths.where(is_success, math.inf).where(model(x).argmax(1) == y, 0).numpy()


def area_under_curve(distances, largest_eps):
    """Return the exact area under the curve's steps, which is the mean of the clipped distances."""
    return float(distances.clip(max=largest_eps).mean())


def area_by_trapezoids(distances, largest_eps):
    """Return the approximation in AttackBench's code, which joins the distances by straight lines.

    An attack that breaks nothing below the largest eps gets half of its true area.
    """
    clipped = distances.clip(max=largest_eps)
    radii = np.unique([0, *clipped])
    accuracies = (clipped > radii[:, None]).mean(1)
    return float((np.diff(radii) * (accuracies[1:] + accuracies[:-1]) / 2).sum())


def compare(results, table, network, task, norm, attacks):
    """Add a row for each attack, and return our area as a share of each rival's."""
    samples = len(task[1])
    distances = {}
    counts = {}
    for name, attack in (attacks | {OURS: partial(our_attack, norm=norm)}).items():
        torch.manual_seed(0)
        points, counts[name] = counted_run(attack, *task)
        distances[name] = distances_of(points, *task, norm)
    best_known = np.min(list(distances.values()), axis=0)
    largest_eps = best_known[np.isfinite(best_known)].max()
    areas = {name: area_under_curve(values, largest_eps) for name, values in distances.items()}
    for name, values in distances.items():
        forward_calls, backward_calls, forward_rows, backward_rows = map(counts[name].get, COUNTS)
        cells = [
            f"{areas[name]:.4g}",
            f"{area_by_trapezoids(values, largest_eps):.4g}",
            f"{np.median(values[values > 0]):.4g}",
            np.isinf(values).sum(),
            f"{forward_calls} / {backward_calls}",
            f"{forward_rows / samples:.0f} / {backward_rows / samples:.0f}",
        ]
        results.add_row(table, [network, norm, name, *cells])
    for name in attacks:
        is_no_costlier = all(counts[OURS][kind] <= counts[name][kind] for kind in COUNTS)
        results.check_target(
            f"{network}, {norm}: no more area and no more passes than {name}",
            areas[OURS] <= areas[name] and is_no_costlier,
        )
    return [areas[OURS] / areas[name] for name in attacks]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    published.add_folder_argument(parser)
    parser.add_argument("--samples", type=int, default=SAMPLES)
    options = parse_options(parser)
    published.require(parser, options.published)
    results = Results("curves", "Robustness curves", options, "--published PUBLISHED")
    table = Table(
        "Curves against the best minimum-norm attacks",
        METHOD.format(samples=options.samples, version=metadata.version("adv-lib")),
        ["network", "norm", "attack", "area", "trapezoids", "median", "unbroken", "calls", "rows"],
    )
    shares = []
    for network in published.REQUIRED:
        model, x, y = published.load(options.published, network)
        task = (model.requires_grad_(False), x[: options.samples], y[: options.samples])
        for norm, attacks in rivals().items():
            shares += compare(results, table, network, task, norm, attacks)
    no_larger = sum(share <= 1 for share in shares)
    results.add_figure(
        "Comparisons in which our area is no larger", f"{no_larger} of {len(shares)}"
    )
    results.add_figure(
        "Our area as a share of the rival's", f"{min(shares):.0%} to {max(shares):.0%}"
    )
    results.finish()
    sys.exit(0 if results.meets_targets else 1)


if __name__ == "__main__":
    main()
